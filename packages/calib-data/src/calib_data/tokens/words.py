"""Tokenize each distinct word once, where that cannot change a text's ids.

A byte-level tokenizer spends most of its time on splitting text by a regular expression. The usual
expressions never match across a space that follows something other than whitespace, so the words
between such places are independent, and a large corpus repeats nearly all of them.
"""

import json
import re
from array import array
from collections.abc import Iterator
from itertools import chain, filterfalse
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ckpt_run.records.token_ids import IdArray

_WORD = re.compile(r"\s*+\S++(?:[^\S ]\s*+\S*+)*+|\s++")
# Llama 3's and Granite's, then Qwen's, which takes one digit at a time.
_EXPRESSIONS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in ("{1,3}", "")
]
MOST_CORES = 4  # on more, the tokenizer's own threads overtake the interpreter
_MOST_WORDS = 1 << 19
_LONGEST_KEPT = 64  # characters; a longer one, such as a line of Chinese, will hardly come again


def words_are_independent(tokenizer: Tokenizer) -> bool:
    normalizer, first = _settings(tokenizer.normalizer), _settings(tokenizer.pre_tokenizer)
    steps = first.get("pretokenizers", [first])
    added = tokenizer.get_added_tokens_decoder().values()
    return (
        normalizer.get("type") in (None, "NFC")
        and any(map(_splits_words, steps))
        and all(_splits_words(s) or s.get("type") in ("ByteLevel", "Digits") for s in steps)
        and not any(step.get("add_prefix_space") for step in steps)
        # After this step, a space is spelled as another character.
        and not any(step.get("type") == "ByteLevel" for step in steps[:-1])
        and not any(token.rstrip or " " in token.content for token in added)
    )


def _settings(component: Any) -> Any:
    return json.loads(component.__getstate__()) if component else {}


def _splits_words(step: dict[str, Any]) -> bool:
    if step.get("type") != "Split":
        return step.get("type") == "ByteLevel" and step["use_regex"]
    keeps_matches = (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True))
    return keeps_matches and step["pattern"].get("Regex") in _EXPRESSIONS


class WordCache:
    """For a tokenizer whose `words_are_independent`. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}

    def ids(self, texts: list[str]) -> Iterator[IdArray]:
        split, known = list(map(_WORD.findall, texts)), self._known
        new = list(set(filterfalse(known.__contains__, chain.from_iterable(split))))
        encodings = self._tokenizer.encode_batch_fast(new, add_special_tokens=False)
        found = {w: array("i", each.ids).tobytes() for w, each in zip(new, encodings, strict=True)}
        if len(known) < _MOST_WORDS:
            known.update(item for item in found.items() if len(item[0]) <= _LONGEST_KEPT)
        for words in split:
            ids = bytearray().join([known[w] if w in known else found[w] for w in words])
            yield np.frombuffer(ids, np.int32)
