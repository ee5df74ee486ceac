"""Tokenize many texts, each distinct word once where that gives the same ids.

GPT-2's pre-tokenizer never lets a token run from a visible character into the space after it, and
looks neither back nor past that point. So a text cut there gives the same ids piece by piece, and
a megabyte of prose has about a tenth as many distinct pieces as it has words.
"""

import json
import re
import sys
from array import array
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer, models

from calib_data.token_ids import IdArray

# A space after a visible character. Written space first, which `re` can scan for quickly.
_WORD_BREAK = re.compile(r" (?<=[\w!-~] )")
# Smaller batches repeat too few words to gain.
_LEAST_CHARS = 1 << 16
CACHE_BYTES = 8 << 20


def splits_at_words(tokenizer: Tokenizer) -> bool:
    """True only for the pipelines that the argument above covers."""
    model, splitter = tokenizer.model, tokenizer.pre_tokenizer
    if tokenizer.normalizer is not None or splitter is None:
        return False
    if not isinstance(model, models.BPE) or model.dropout:
        return False
    state = json.loads(splitter.__getstate__())
    *earlier, last = state.get("pretokenizers") or [state]
    return (
        all(step["type"] == "Digits" for step in earlier)
        and last["type"] == "ByteLevel"
        and last["use_regex"]
        and not last["add_prefix_space"]
        and not any(
            token.rstrip or token.single_word or " " in token.content
            for token in tokenizer.get_added_tokens_decoder().values()
        )
    )


class BatchTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._by_word = tokenizer, splits_at_words(tokenizer)
        self._known: dict[str, str] = {}
        self._known_bytes = 0

    def encode(self, texts: Sequence[str]) -> list[IdArray]:
        """The ids of each text, with no special tokens added."""
        if not self._by_word or sum(map(len, texts)) < _LEAST_CHARS:
            encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
            return [np.array(encoding.ids, np.int32) for encoding in encodings]
        split = [_WORD_BREAK.split(text) for text in texts]
        # A text's first piece has no space before it, so it is tokenized apart from the rest.
        firsts = [words.pop(0) for words in split]
        first_ids = self._table(set(firsts), "")
        self._learn(set().union(*split))
        joined = (
            first_ids[first] + "".join(map(self._known.__getitem__, words))
            for first, words in zip(firsts, split, strict=True)
        )
        return [np.frombuffer(ids.encode("latin-1"), np.int32) for ids in joined]

    def _learn(self, words: set[str]) -> None:
        if self._known_bytes > CACHE_BYTES:
            self._known, self._known_bytes = {}, 0
        new = self._table(words.difference(self._known), " ")
        self._known |= new
        self._known_bytes += sum(map(sys.getsizeof, (*new, *new.values())))

    def _table(self, words: set[str], before: str) -> dict[str, str]:
        """Each word's int32 ids as a Latin-1 string, since strings join much faster than bytes."""
        texts = [before + word for word in words]
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return {
            word: array("i", encoding.ids).tobytes().decode("latin-1")
            for word, encoding in zip(words, encodings, strict=True)
        }
