"""Turn the chosen records into rows, and count what went into them."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from calib_data.options import Options
from calib_data.rows.calibration_set import TokenRow
from calib_data.selection.packing import Packer, Piece
from calib_data.selection.scanning import Entry

T = TypeVar("T")


@dataclass(frozen=True)
class Shaped:
    rows: list[TokenRow]
    entries: list[Entry]  # in the order of the rows
    tokens: list[int]  # what each of those gave
    changed: Counter[str]  # records, by what was done to them
    lost: dict[str, int]  # tokens, by reason


def ordered(
    items: Sequence[T], options: Options, entry: Callable[[T], Entry], size: Callable[[T], int]
) -> list[T]:
    result = sorted(items, key=lambda item: entry(item).position)
    if options.order == "shuffled":
        # Hashed again: in key order, rare strata would all come last.
        result.sort(key=lambda item: hashlib.blake2b(entry(item).key).digest())
    elif options.order != "read":
        result.sort(key=size, reverse=options.order == "descending")
    return result


def one_row_each(entries: Sequence[Entry], options: Options) -> Shaped:
    entries = ordered(entries, options, lambda e: e, lambda e: len(e.tokens.ids))
    return Shaped(
        [TokenRow(e.tokens.ids, e.tokens.type_ids, e.labelled, e.tokens.answers) for e in entries],
        entries,
        [len(entry.tokens.ids) for entry in entries],
        _changes(entries),
        {"truncated": sum(entry.tokens.trimmed for entry in entries)},
    )


def packed(pieces: Sequence[Piece], packer: Packer, options: Options) -> Shaped:
    pieces = ordered(pieces, options, lambda piece: piece.entry, lambda piece: piece.size)
    rows, tail = packer.pack(pieces, keep_tail=options.keep_tail)
    answers = packer.answers(pieces)
    entries = [piece.entry for piece in pieces]
    unused = [len(piece.entry.tokens.ids) - (piece.stop - piece.start) for piece in pieces]
    return Shaped(
        [TokenRow(row, answers=tuple(answers.get(at, ()))) for at, row in enumerate(rows)],
        entries,
        [piece.size for piece in pieces],
        _changes(entries) + Counter(partly_sampled=sum(map(bool, unused))),
        {"not_sampled": sum(unused), "tail": tail},
    )


def _changes(entries: Sequence[Entry]) -> Counter[str]:
    return Counter(note for entry in entries for note in entry.tokens.notes)
