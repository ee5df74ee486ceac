"""The special tokens around a text or a pair, and how a row is cut without losing them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from manifest_common import UsageError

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


def find_texts(ids: list[int], types: list[int] | None, single: Frame, pair: Frame) -> list[range]:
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
    return [range(len(opening) * (first == opening), len(ids) - len(closing) * (last == closing))]


def _ends(ids: list[int], opening: list[int], closing: list[int]) -> tuple[list[int], list[int]]:
    return ids[: len(opening)], ids[len(ids) - len(closing) :]
