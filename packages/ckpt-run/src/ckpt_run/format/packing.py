"""Values of 1, 2, 3, 4 or 6 bits in bytes, as checkpoints and Core ML both store them.

Values run along the last axis, the first in the lowest bits, and each run fills whole bytes.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def pack(values: Array, bits: int) -> Array:
    """The low `bits` of each value."""
    per_word, word_bytes, holder = _word(bits)
    fields = _in_runs(values.astype(np.uint8) & (2**bits - 1), per_word)
    words = fields[..., 0].astype(holder)
    for place in range(1, per_word):
        words |= fields[..., place].astype(holder) << place * bits
    packed = words[..., None].view(np.uint8)[..., :word_bytes]
    return np.ascontiguousarray(_joined(packed)[..., : math.ceil(values.shape[-1] * bits / 8)])


def unpack(packed: Array, bits: int, width: int) -> Array:
    """`width` uint8 values of each run."""
    per_word, word_bytes, holder = _word(bits)
    octets = _in_runs(packed, word_bytes)
    words = octets[..., 0].astype(holder)
    for place in range(1, word_bytes):
        words |= octets[..., place].astype(holder) << place * 8
    values = np.empty((*words.shape, per_word), np.uint8)
    for place in range(per_word):
        values[..., place] = (words >> place * bits) & (2**bits - 1)
    return _joined(values)[..., :width]


def _word(bits: int) -> tuple[int, int, str]:
    """The fewest values that fill whole bytes, how many bytes, and a type that holds them."""
    word_bits = math.lcm(bits, 8)
    return word_bits // bits, word_bits // 8, "u1" if word_bits == 8 else "<u4"


def _in_runs(values: Array, size: int) -> Array:
    """The last axis, padded with zeros and split."""
    *others, width = values.shape
    if missing := -width % size:
        values = np.concatenate([values, np.zeros((*others, missing), values.dtype)], axis=-1)
    return values.reshape(*others, (width + missing) // size, size)


def _joined(values: Array) -> Array:
    *others, runs, size = values.shape
    return values.reshape(*others, runs * size)
