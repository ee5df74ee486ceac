"""The special tokens around a text or a pair, and how a row is cut without losing them."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from manifest_common import Row, UsageError
from manifest_common.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around one text, or around and between two."""

    specials: tuple[list[int], ...]
    special_types: tuple[list[int], ...]
    text_types: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.specials))


Frames = tuple[Frame, Frame]
"""A tokenizer's special tokens for one text, and for a pair."""


def learn_frame(backend: "Tokenizer", texts: int, unused_id: int) -> Frame:
    bare = [backend.encode("", add_special_tokens=False) for _ in range(texts)]
    for segment, encoding in enumerate(bare):
        encoding.pad(1, pad_id=unused_id, pad_type_id=segment)  # one token stands for each text
    framed = backend.post_process(bare[0], bare[1] if texts == 2 else None)
    cuts = [at for at, token in enumerate(framed.ids) if token == unused_id]
    spans = [slice(a + 1, b) for a, b in zip([-1, *cuts], [*cuts, len(framed)], strict=True)]
    return Frame(
        tuple(framed.ids[span] for span in spans),
        tuple(framed.type_ids[span] for span in spans),
        tuple(framed.type_ids[at] for at in cuts),
    )


def first_tokens(row: Row, length: int) -> Row:
    """The start of a row's real tokens, for a causal model, which never looks ahead to its end."""
    row = row.unpadded()
    return _only(row, range(min(length, len(row.input_ids))))


def cut_row(row: Row, length: int, frames: Frames | None, side: str = "right") -> Row:
    """A row's real tokens, as its tokenizer would have cut its text or its pair to `length`.

    The special tokens stay. Without `frames` they are read off the row.
    """
    row = row.unpadded()
    places = range(len(row.input_ids))
    if len(places) <= length:
        return _only(row, places)
    texts = _find_texts(row.input_ids, row.token_type_ids, *frames) if frames else _guess_texts(row)
    if not texts:
        raise InputError(
            f"a row of {len(places):,} tokens cannot be cut to {length:,} without its tokenizer; "
            f"rebuild the rows with `calib-data build --seq-len {length}`"
        )
    sizes = [len(text) for text in texts]
    kept = set(places).difference(*texts)
    for text, span in zip(texts, kept_spans(sizes, len(kept), length, side), strict=True):
        kept.update(text[span])
    return _only(row, sorted(kept))


def _only(row: Row, places: Sequence[int]) -> Row:
    ids = [row.input_ids[at] for at in places]
    types = row.token_type_ids and [row.token_type_ids[at] for at in places]
    return Row(ids, [1] * len(ids), types, answers=_moved_answers(row, places))


def _moved_answers(row: Row, places: Sequence[int]) -> tuple[tuple[int, int], ...]:
    answers, lost, beyond = [], [], len(places)
    for start, stop in row.answers:
        first = bisect_left(places, start)
        if first < len(places) and places[first] == start:
            answers.append((first, first + stop - start))
            beyond = max(beyond, first + stop - start)
        else:
            lost.append(stop - start)
    if lost:  # it stays, past the end, or a row that is all prompt would pass for plain text
        answers.append((beyond, beyond + lost[0]))
    return tuple(answers)


def kept_spans(lengths: Sequence[int], specials: int, length: int, side: str) -> list[slice]:
    """What stays of each text in a row of `length`, as under tokenizers' `longest_first`."""
    room = length - specials
    if room < len(lengths):
        raise UsageError(
            f"a length of {length} leaves no room for text beside {specials} special tokens"
        )
    shorter = min(*lengths, room // len(lengths))
    kept = [shorter]
    if len(lengths) == 2:
        longer = min(max(lengths), room - shorter)
        kept = [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
    return [
        slice(whole - size, whole) if side == "left" else slice(0, size)
        for whole, size in zip(lengths, kept, strict=True)
    ]


def _find_texts(ids: list[int], types: list[int] | None, single: Frame, pair: Frame) -> list[range]:
    """Where the one or two texts of a framed row are."""
    opening, between, closing = pair.specials
    typed = types is not None and len(set(pair.text_types)) > 1
    # Without types or a closing token, a separator is as likely the start of a packed document.
    if (typed or (between and closing)) and _ends(ids, opening, closing) == (opening, closing):
        start, stop = len(opening), len(ids) - len(closing)
        for at in range(start, stop - len(between)):
            after = at + len(between)
            if ids[at:after] == between and not (typed and types and types[after] == types[start]):
                return [range(start, at), range(after, stop)]
    opening, closing = single.specials
    first, last = _ends(ids, opening, closing)
    start = len(opening) if first == opening else 0
    stop = len(ids) - len(closing) if last == closing else len(ids)
    return [range(start, stop)]


def _ends(ids: list[int], opening: list[int], closing: list[int]) -> tuple[list[int], list[int]]:
    return ids[: len(opening)], ids[len(ids) - len(closing) :]


def _guess_texts(row: Row) -> list[range]:
    """Where each text lies; nowhere if the types show a pair whose frame is not understood.

    One token opens the row and one closes it. The closing one also parts a pair, once as in BERT
    or twice as in RoBERTa.
    """
    ids, types = row.input_ids, row.token_type_ids
    inner = range(1, len(ids) - 1)
    separators = [at for at in inner if ids[at] == ids[-1]]
    segments = [len(list(run)) for _, run in groupby((types or [])[1:-1])]
    if len(segments) > 1:
        if len(segments) > 2 or segments[0] not in separators:
            return []
        # A text may spell the separator too, so the types say which one counts.
        separators = [segments[0]]
    elif not separators or separators != list(range(separators[0], separators[-1] + 1))[:2]:
        return [inner]
    return [range(1, separators[0]), range(separators[-1] + 1, inner.stop)]
