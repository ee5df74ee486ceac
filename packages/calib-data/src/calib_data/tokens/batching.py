"""Tokenize many texts, each distinct word once where that gives the same ids.

GPT-2's pre-tokenizer never lets a token run from a visible character into the space after it, and
looks neither back nor past that point. So a text cut there gives the same ids piece by piece, and
a megabyte of prose has about a tenth as many distinct pieces as it has words.
"""

import itertools
import json
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models

from calib_data.records.token_ids import IdArray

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
        self._forget()

    def _forget(self) -> None:
        # Words are numbered as they are met. Word n has `_ids[_bounds[n] : _bounds[n + 1]]`.
        self._numbers: dict[str | tuple[str], int] = defaultdict(itertools.count().__next__)
        self._ids, self._bounds = np.zeros(0, np.int32), np.zeros(1, np.int32)
        self._word_bytes = 0

    def encode(self, texts: Sequence[str]) -> list[IdArray]:
        """The ids of each text, with no special tokens added."""
        if not self._by_word or sum(map(len, texts)) < _LEAST_CHARS:
            return [np.array(ids, np.int32) for ids in self._plain(list(texts))]
        if self._word_bytes + self._ids.nbytes > CACHE_BYTES:
            self._forget()
        numbers: list[int] = []
        last_words = []
        for text in texts:
            words: list[Any] = _words(text)
            words[0] = (words[0],)  # no space stands before it, so it needs a number of its own
            numbers += map(self._numbers.__getitem__, words)
            last_words.append(len(numbers) - 1)
        self._learn()

        order = np.fromiter(numbers, np.intp, len(numbers))
        starts, lengths = self._bounds[order], np.diff(self._bounds)[order]
        ends = lengths.cumsum()
        ids = self._ids[np.arange(ends[-1]) + np.repeat(starts - (ends - lengths), lengths)]
        # Copied, so that one record kept in a sample does not keep its whole batch alive.
        return [ids[a:b].copy() for a, b in itertools.pairwise([0, *ends[last_words].tolist()])]

    def _learn(self) -> None:
        new = itertools.islice(self._numbers, len(self._bounds) - 1, None)
        texts = [" " + word if isinstance(word, str) else word[0] for word in new]
        found = self._plain(texts)
        ends = len(self._ids) + np.fromiter(map(len, found), np.int32).cumsum(dtype=np.int32)
        self._bounds = np.append(self._bounds, ends)
        self._ids = np.append(self._ids, np.fromiter(itertools.chain(*found), np.int32))
        self._word_bytes += sum(map(sys.getsizeof, texts))

    def _plain(self, texts: list[str]) -> list[list[int]]:
        return [e.ids for e in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def _words(text: str) -> list[str]:
    """`str.split` is much faster, and is right when no space follows other whitespace."""
    if "  " in text or "\n " in text or not text.replace("\n", "").isprintable():
        return _WORD_BREAK.split(text)
    return text.split(" ")
