"""A tokenizer's pieces: the text of each, how likely it is, and the pieces that it is made from."""

import json
import math
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenizers import decoders, pre_tokenizers

from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.spelling import ids_of, is_byte_level
from manifest_common.disk.files import member
from manifest_common.errors import ToolError

KINDS = ("WordPiece", "Unigram", "BPE")
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_PLACEHOLDER = re.compile(r"[<\[]unused\d+[>\]]")


class Pieces:
    """`data` is the tokenizer as its file has it, and `tokens` has every token by id."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._backend = backend = tokenizer.backend
        self.kind = type(backend.model).__name__
        if self.kind not in KINDS:
            raise ToolError(
                f"{tokenizer.source.name} has a {self.kind} tokenizer, and only "
                f"{', '.join(KINDS)} vocabularies can be cut"
            )
        file = member(tokenizer.source.folder, "tokenizer.json")
        self.data: Any = json.loads(file.read_bytes() if file.is_file() else backend.to_str())
        self._model = model = self.data["model"]
        self._prefix = getattr(backend.model, "continuing_subword_prefix", None) or ""
        self._suffix = getattr(backend.model, "end_of_word_suffix", None) or ""
        self._byte_level = is_byte_level(backend)
        self._added = backend.get_added_tokens_decoder()
        found = ((index, backend.id_to_token(index)) for index in range(tokenizer.vocab_size))
        self.tokens = {index: token for index, token in found if token is not None}
        self._unknown = model.get("unk_id", backend.token_to_id(model.get("unk_token") or ""))

    def reserved(self) -> Iterator[int]:
        """The unknown token and the added ones, but for placeholders that nothing uses."""
        if self._unknown is not None:
            yield self._unknown
        for index, token in self._added.items():
            if token.special or not _PLACEHOLDER.fullmatch(token.content):
                yield index

    @cached_property
    def bytes(self) -> list[int]:
        """The tokens that spell any text at all, if there are such."""
        if self._byte_level:
            alphabet = set(pre_tokenizers.ByteLevel.alphabet())
            return [i for i, token in self.tokens.items() if self._bare(token) in alphabet]
        if not self._model.get("byte_fallback"):
            return []
        found = {int(t[3:5], 16): index for index, t in self.tokens.items() if _BYTE.fullmatch(t)}
        if not found:
            return []
        # Gemma has no <0x09>, so only the tab's own piece spells a tab.
        stand_ins = [
            index
            for index, text in self.texts.items()
            if len(text) == 1 and any(byte not in found for byte in text.encode())
        ]
        # Decoders turn the mark for a space back before they join bytes.
        return [*found.values(), *stand_ins, *ids_of("▁", self._backend)]

    @property
    def has_unknown(self) -> bool:
        return self._unknown is not None

    @cached_property
    def texts(self) -> dict[int, str]:
        """What each ordinary piece spells. A piece that is part of a character spells nothing."""
        decoder, texts = decoders.ByteLevel(), {}
        for index, token in self.tokens.items():
            if index in self._added or _BYTE.fullmatch(token) or _PLACEHOLDER.fullmatch(token):
                continue
            text = decoder.decode([self._bare(token)]) if self._byte_level else self._bare(token)
            if not (self._byte_level and "\N{REPLACEMENT CHARACTER}" in text):
                texts[index] = text
        return texts

    def starts_word(self, index: int) -> bool:
        token = self.tokens[index]
        if self._prefix:
            return not token.startswith(self._prefix)
        return token.startswith(("▁", "Ġ"))  # a space, to SentencePiece and at the byte level

    def log_chance(self, index: int) -> float:
        """Unigram stores it. The others number their pieces from the most frequent: Zipf's law."""
        if self.kind == "Unigram" and index < len(self._model["vocab"]):  # added tokens have none
            return float(self._model["vocab"][index][1])
        return -math.log(index + 1)

    def with_parts(self, index: int) -> set[int]:
        """A token, with all that BPE passes through on its way there."""
        if self.kind != "BPE" or index in self._added or _BYTE.fullmatch(self.tokens[index]):
            return {index}
        # Several merges may give one token, so the way is found by taking it.
        symbols = self._symbols(self.tokens[index])
        seen = set(symbols)
        while ranked := [
            (self._ranks[pair], at)
            for at, pair in enumerate(pairwise(symbols))
            if pair in self._ranks
        ]:
            at = min(ranked)[1]
            symbols[at : at + 2] = [merged(self._model, symbols[at], symbols[at + 1])]
            seen.add(symbols[at])
        return {index, *ids_of(seen, self._backend)}

    @cached_property
    def _ranks(self) -> dict[tuple[str, ...], int]:
        return {halves(merge): rank for rank, merge in enumerate(self._model["merges"])}

    def _bare(self, token: str) -> str:
        return token.removeprefix(self._prefix).removesuffix(self._suffix) or token

    def _symbols(self, token: str) -> list[str]:
        symbols = [self._prefix + character for character in self._bare(token)]
        if not token.startswith(self._prefix):
            symbols[0] = symbols[0].removeprefix(self._prefix)
        if token.endswith(self._suffix):
            symbols[-1] += self._suffix
        return symbols


def halves(merge: str | list[str]) -> tuple[str, ...]:
    """Older files write a merge as one string."""
    return tuple(merge.split(" ") if isinstance(merge, str) else merge)


def merged(model: Any, left: str, right: str) -> str:
    return left + right.removeprefix(model.get("continuing_subword_prefix") or "")
