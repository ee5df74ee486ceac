"""Spell a row of one tokenizer with another that has the same rules, and more or fewer pieces.

It works on the pieces, which hold the text as it was after normalizing. Decoding a row and encoding
it again would add or lose spaces around its special tokens.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

from tokenizers import Tokenizer, decoders

from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row

_BROKEN = "\N{REPLACEMENT CHARACTER}"


def is_byte_level(backend: Tokenizer) -> bool:
    return "ByteLevel(" in repr((backend.normalizer, backend.pre_tokenizer))


def ids_of(pieces: Iterable[str], backend: Tokenizer) -> list[int]:
    """The ids of those pieces that the tokenizer has."""
    return [index for index in map(backend.token_to_id, pieces) if index is not None]


class Speller:
    """Reads rows in the ids of `tokenizer`."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._backend = backend = tokenizer.backend
        self._frame = tokenizer.single.specials
        self._marks = {*backend.get_added_tokens_decoder(), tokenizer.unknown_id}
        self._marks.update(*tokenizer.single.specials, *tokenizer.pair.specials)
        self._prefix = getattr(backend.model, "continuing_subword_prefix", None)
        self._suffix = getattr(backend.model, "end_of_word_suffix", None)
        self._byte_level = is_byte_level(backend)

    def respell(self, row: Row, other: Tokenizer, *, smaller: bool) -> Row:
        """The row in the ids of `other`. A `smaller` one leaves alone the text that it can."""
        ids: list[int] = []
        types: list[int] = []
        row = row.unpadded()
        size = len(row.input_ids)
        edges = {min(edge, size) for span in row.answers for edge in span}
        moved = {0: 0}
        for start, stop in pairwise(sorted({0, *edges, size})):
            for is_text, segment, pieces in self._runs(row, slice(start, stop)):
                spelled = ids_of(pieces, other)
                if is_text and not (smaller and len(spelled) == len(pieces)):
                    words = self._words(pieces) or pieces
                    spelled = [token.id for word in words for token in other.model.tokenize(word)]
                ids += spelled
                types += [segment] * len(spelled)
            moved[stop] = len(ids)
        past_end = len(ids) - size
        answers = tuple(
            (moved.get(start, start + past_end), moved.get(stop, stop + past_end))
            for start, stop in row.answers
        )
        typed = row.token_type_ids is not None
        return Row(ids, [1] * len(ids), types if typed else None, answers=answers)

    def could_write(self, row: Row) -> bool:
        """Whether this tokenizer frames a text as the row is framed, and splits it so too."""
        ids, opening = row.unpadded().input_ids, self._frame[0]
        if ids[: len(opening)] != opening or None in map(self._backend.id_to_token, ids):
            return False
        if _BROKEN in self._backend.decode(ids).strip(_BROKEN):  # a window may split a character
            return False
        return all(self._words(pieces) for is_text, _, pieces in self._runs(row) if is_text)

    def _runs(self, row: Row, part: slice = slice(None)) -> Iterator[tuple[bool, int, list[str]]]:
        row = row.unpadded()
        types = row.token_type_ids or [0] * len(row.input_ids)
        pairs = zip(row.input_ids[part], types[part], strict=True)
        for key, run in groupby(pairs, lambda pair: (pair[0] not in self._marks, pair[1])):
            pieces = (self._backend.id_to_token(index) for index, _ in run)
            yield *key, [piece for piece in pieces if piece is not None]

    def _words(self, pieces: Sequence[str]) -> list[str] | None:
        """What the tokenizer's model was given, or None if no text is split into these pieces."""
        for words in self._readings(pieces):
            spelled = [token.id for word in words for token in self._backend.model.tokenize(word)]
            if list(map(self._backend.id_to_token, spelled)) == pieces:
                return words
        return None

    def _readings(self, pieces: Sequence[str]) -> Iterator[list[str]]:
        joined = "".join(pieces)
        if self._prefix:
            yield " ".join(pieces).replace(f" {self._prefix}", "").split(" ")
        elif self._suffix:
            yield joined.removesuffix(self._suffix).split(self._suffix)
        else:
            decoder = decoders.ByteLevel() if self._byte_level else decoders.ByteFallback()
            text = decoder.decode(list(pieces))
            if splitter := self._backend.pre_tokenizer:
                yield [word for word, _ in splitter.pre_tokenize_str(text)]
            yield [joined if self._byte_level else text]
