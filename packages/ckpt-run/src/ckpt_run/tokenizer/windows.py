"""Tokenize a long text a window at a time.

The tokenizer needs over a hundred bytes a character. Each window overlaps the last, and gives the
tokens that start past the middle of the overlap, so that every token is made with its context.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

WINDOW_CHARS = 1 << 18
_CONTEXT_CHARS = 1 << 12


def encode_windows(
    tokenizer: Tokenizer, text: str
) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int64]]]:
    """Each window's ids, and their [tokens, 2] starts and ends in the text."""
    start, done = 0, 0
    while done < len(text):
        stop = start + WINDOW_CHARS
        (encoding,) = tokenizer.encode_batch([text[start:stop]], add_special_tokens=False)
        offsets = start + np.array(encoding.offsets, np.int64).reshape(-1, 2)
        starts = offsets[:, 0]
        seam = stop - _CONTEXT_CHARS if stop < len(text) else len(text) + 1
        new = (starts >= done) & (starts < seam)
        yield np.array(encoding.ids, np.int32)[new], offsets[new]
        # Starting where a token does keeps a long run of one character in step.
        near = starts[(starts > seam - 2 * _CONTEXT_CHARS) & (starts <= seam - _CONTEXT_CHARS)]
        start = int(near[-1]) if len(near) else seam - _CONTEXT_CHARS
        done = seam


def encode_long(tokenizer: Tokenizer, text: str) -> NDArray[np.int32]:
    return np.concatenate([ids for ids, _ in encode_windows(tokenizer, text)])
