"""MIL's element types, and how each is stored."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class DType(NamedTuple):
    proto: str
    """Its name in MIL.proto."""
    bits: int
    numpy: str
    """The NumPy type that holds one unpacked element."""
    code: int | None = None
    """Its number in a weight file, if one can hold it."""


DTYPES = {
    "bool": DType("BOOL", 8, "bool"),
    "string": DType("STRING", 0, "str"),
    "fp16": DType("FLOAT16", 16, "float16", 1),
    "fp32": DType("FLOAT32", 32, "float32", 2),
    "fp64": DType("FLOAT64", 64, "float64"),
    "int4": DType("INT4", 4, "int8", 8),
    "int8": DType("INT8", 8, "int8", 4),
    "int16": DType("INT16", 16, "int16", 6),
    "int32": DType("INT32", 32, "int32", 14),
    "int64": DType("INT64", 64, "int64"),
    "uint1": DType("UINT1", 1, "uint8", 9),
    "uint2": DType("UINT2", 2, "uint8", 10),
    "uint3": DType("UINT3", 3, "uint8", 12),
    "uint4": DType("UINT4", 4, "uint8", 11),
    "uint6": DType("UINT6", 6, "uint8", 13),
    "uint8": DType("UINT8", 8, "uint8", 3),
    "uint16": DType("UINT16", 16, "uint16", 7),
    "uint32": DType("UINT32", 32, "uint32", 15),
}


def decode(data: NDArray[np.uint8], dtype: str, count: int) -> NDArray[Any]:
    """The `count` elements that `data` holds. Whole-byte types come as a view of it."""
    _, bits, numpy, _ = DTYPES[dtype]
    if bits >= 8:
        return data.view(numpy)
    # Sub-byte elements form one bit stream, lowest bits first.
    if bits == 4:  # the common case, several times faster
        pairs = data.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        values = pairs.view(np.uint8)
    elif 8 % bits == 0:
        values = np.empty((len(data), 8 // bits), np.uint8)
        for index in range(8 // bits):
            values[:, index] = (data >> (index * bits)) & (2**bits - 1)
    else:
        values = _spread_triples(data, bits)
    flat = values.reshape(-1)[:count]
    if numpy == "int8":
        return (flat << (8 - bits)).view(np.int8) >> (8 - bits)
    return flat


def _spread_triples(data: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Three bytes hold 8 fields of 3 bits, or 4 of 6. Halves move apart until each has a byte."""
    count, lanes = (len(data) + 2) // 3, 24 // bits
    padded = np.zeros(3 * count + 8, np.uint8)
    padded[: len(data)] = data
    words = np.ndarray(count, f"<u{lanes}", padded, strides=3) & 0xFFFFFF
    half = lanes // 2
    while half:
        lower = sum((2 ** (half * bits) - 1) << 8 * lane for lane in range(0, lanes, 2 * half))
        upper = words & (lower << half * bits)
        upper <<= half * (8 - bits)
        words &= lower
        words |= upper
        half //= 2
    return np.asarray(words.view(np.uint8))
