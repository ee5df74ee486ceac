"""Join documents into rows of exactly `seq_len` tokens.

A sample takes a few rows' worth of each document, from a seeded offset. `--order` applies to the
records, before they are joined.
"""

import hashlib
import itertools
from dataclasses import dataclass

import numpy as np

from calib_data.options import Options
from calib_data.selection.scanning import Entry
from ckpt_run.records.token_ids import IdArray
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import ToolError, UsageError

# A sample takes this many rows' worth of a document before it turns to the next document.
_ROWS_PER_SPAN = 4


@dataclass(frozen=True, slots=True)
class Piece:
    """Tokens `start` to `stop` of a record, which take up `size` places when packed."""

    entry: Entry
    start: int
    stop: int
    size: int


class Packer:
    def __init__(self, tokenizer: ModelTokenizer, options: Options, seq_len: int) -> None:
        opening, closing = tokenizer.single.specials
        per_row, per_document = options.bos == "row", options.bos == "document"
        separator = _separator(tokenizer, options.separator)
        self._row_frame = _arrays(opening, closing) if per_row else _arrays([], [])
        if per_document:
            after = closing if closing == separator else closing + separator
            self._before, self._after = _arrays(opening, after)
        else:
            self._before, self._after = _arrays([], separator)
        self._closing = np.array(closing if per_document else [], np.int32)
        if per_document and not opening + closing:
            raise UsageError(
                "--bos document does nothing, as this tokenizer adds no special tokens; "
                "--separator eos marks the documents"
            )
        self.capacity = seq_len - sum(map(len, self._row_frame))
        self.span = _ROWS_PER_SPAN * self.capacity

    def worth(self, entry: Entry) -> int:
        return len(self._before) + len(entry.tokens.ids) + len(self._ending(entry))

    def _ending(self, entry: Entry) -> IdArray:
        return self._closing if entry.tokens.ended else self._after

    def whole(self, entry: Entry) -> Piece:
        return Piece(entry, 0, len(entry.tokens.ids), self.worth(entry))

    def pieces(self, entries: list[Entry], amount: int) -> list[Piece]:
        """Exactly `amount` tokens: short records whole, and a seeded stretch of long ones."""
        worths = np.array([self.worth(entry) for entry in entries], np.int64)
        sizes = np.zeros_like(worths)
        for turn in itertools.count(1):
            wanted = np.minimum(worths, turn * self.span) - sizes
            left = amount - sizes.sum()
            if not left or not wanted.any():
                break
            sizes += np.clip(left - (wanted.cumsum() - wanted), 0, wanted)
        return [self._piece(e, int(size)) for e, size in zip(entries, sizes, strict=True) if size]

    def _piece(self, entry: Entry, size: int) -> Piece:
        total = len(entry.tokens.ids)
        overhead = self.worth(entry) - total
        length = min(total, size - overhead if size > overhead else size)
        start = 0
        if total > self.span:
            chance = int.from_bytes(hashlib.sha256(entry.key).digest()[:8])
            start = chance % (total - length + 1)
        return Piece(entry, start, start + length, size)

    def pack(self, pieces: list[Piece], *, keep_tail: bool) -> tuple[list[IdArray], int]:
        """The rows, and the number of tokens left over after the last."""
        parts: list[IdArray] = []
        for piece in pieces:
            body = piece.entry.tokens.ids[piece.start : piece.stop]
            if piece.size == len(body):
                parts.append(body)
            else:
                whole = np.concatenate([self._before, body, self._ending(piece.entry)])
                parts.append(whole[: piece.size])
        stream = np.concatenate(parts) if parts else np.zeros(0, np.int32)
        count, tail = divmod(len(stream), self.capacity)
        opening, closing = self._row_frame
        bodies = stream[: count * self.capacity].reshape(count, self.capacity)
        rows = list(np.hstack([np.tile(opening, (count, 1)), bodies, np.tile(closing, (count, 1))]))
        if tail and keep_tail:
            return [*rows, np.concatenate([opening, stream[-tail:], closing])], 0
        return rows, tail

    def answers(self, pieces: list[Piece]) -> dict[int, list[tuple[int, int]]]:
        """By the number of a row of `pack`, the answers in it."""
        found: dict[int, list[tuple[int, int]]] = {}
        opening, end = len(self._row_frame[0]), 0
        for piece in pieces:
            begin, end = end, end + piece.size
            framed = piece.size > piece.stop - piece.start
            shift = begin + (len(self._before) if framed else 0) - piece.start
            # The first row that the chat has to itself. If that is all prompt, it must say so.
            unmarked = -(-begin // self.capacity)
            for given_start, given_stop in piece.entry.tokens.answers:
                start = max(given_start, piece.start) + shift
                stop = min(min(given_stop, piece.stop) + shift, end)
                if start >= stop:
                    continue
                last = (stop - 1) // self.capacity
                for row in range(min(unmarked, start // self.capacity), last + 1):
                    first = row * self.capacity
                    span = (max(start - first, 0) + opening, stop - first + opening)
                    found.setdefault(row, []).append(span)
                unmarked = last + 1
        return found


def _arrays(first: list[int], second: list[int]) -> tuple[IdArray, IdArray]:
    return np.array(first, np.int32), np.array(second, np.int32)


def _separator(tokenizer: ModelTokenizer, text: str | None) -> list[int]:
    if not text:
        return []
    if text == "eos":
        end = tokenizer.token_id("eos")
        found = tokenizer.single.specials[-1][:1] if end is None else [end]
    else:
        found = tokenizer.encode(text)
    if not found:
        raise ToolError(
            f"this tokenizer has no token for --separator {text!r}; choose another or leave it out"
        )
    return found
