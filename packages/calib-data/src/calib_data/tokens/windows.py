"""Tokenize a long text a window at a time.

The tokenizer needs over a hundred bytes a character. Each window overlaps the last, and gives the
tokens that start past the middle of the overlap, so that every token is made with its context.
"""

import numpy as np
from tokenizers import Tokenizer

from ckpt_run.records.token_ids import IdArray

WINDOW_CHARS = 1 << 18
_CONTEXT_CHARS = 1 << 12


def encode_long(tokenizer: Tokenizer, text: str) -> IdArray:
    parts, start, done = [], 0, 0
    while done < len(text):
        stop = start + WINDOW_CHARS
        (encoding,) = tokenizer.encode_batch([text[start:stop]], add_special_tokens=False)
        starts = start + np.array(encoding.offsets, np.int64).reshape(-1, 2)[:, 0]
        seam = stop - _CONTEXT_CHARS if stop < len(text) else len(text) + 1
        parts.append(np.array(encoding.ids, np.int32)[(starts >= done) & (starts < seam)])
        # Starting where a token does keeps a long run of one character in step.
        near = starts[(starts > seam - 2 * _CONTEXT_CHARS) & (starts <= seam - _CONTEXT_CHARS)]
        start, done = int(near[-1]) if len(near) else seam - _CONTEXT_CHARS, seam
    return np.concatenate(parts)
