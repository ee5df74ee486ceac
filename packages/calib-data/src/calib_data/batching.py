"""Tokenize many texts, each distinct word once where that gives the same ids.

GPT-2's pre-tokenizer never lets a token run from a visible character into the space after it, and
looks neither back nor past that point. So a text cut there gives the same ids piece by piece, and
a megabyte of prose has about a tenth as many distinct pieces as it has words.
"""

import json
import re
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer, models

from calib_data.token_ids import IdArray

# A space after a visible character. Written space first, which `re` can scan for quickly.
_WORD_BREAK = re.compile(r" (?<=[\w!-~] )")
# Smaller batches repeat too few words to gain.
_LEAST_CHARS = 1 << 16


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


def encode_texts(tokenizer: Tokenizer, texts: Sequence[str], *, by_word: bool) -> list[IdArray]:
    """The ids of each text, with no special tokens added."""
    if not by_word or sum(map(len, texts)) < _LEAST_CHARS:
        return _encode(tokenizer, texts)
    split = [_WORD_BREAK.split(text) for text in texts]
    # A text's first piece has no space before it, so it is tokenized apart from the rest.
    firsts = _encode(tokenizer, [words.pop(0) for words in split])
    distinct = list(set().union(*split))
    encoded = _encode(tokenizer, [" " + word for word in distinct])
    ids_of = {word: ids.tobytes() for word, ids in zip(distinct, encoded, strict=True)}.__getitem__
    return [
        np.frombuffer(first.tobytes() + b"".join(map(ids_of, words)), np.int32)
        for first, words in zip(firsts, split, strict=True)
    ]


def _encode(tokenizer: Tokenizer, texts: Sequence[str]) -> list[IdArray]:
    encodings = tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
    return [np.array(encoding.ids, np.int32) for encoding in encodings]
