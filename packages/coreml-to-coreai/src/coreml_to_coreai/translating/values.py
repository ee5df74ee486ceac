"""What the rules of all ops are written with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import coreai.authoring as ai
import numpy as np
from coreai.authoring import Value

from ckpt_run.format.packing import pack
from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.graph import Array, ValueType
from coreml_to_coreai.translating import apple
from coreml_to_coreai.translating.apple import Program

Index: TypeAlias = int | Value
"""A size or a bound: known now, or an int32 [1] that is computed."""

OPEN = 2**31 - 1  # a slice clamps its end
_MOST_INLINE = 16


class Unsupported(Exception):
    """A form of an op that has no translation. The message completes "It has ..."."""


@dataclass(frozen=True)
class Site:
    """An op's declared types, and the program that it goes into."""

    inputs: Mapping[str, ValueType]
    outputs: Sequence[ValueType]
    program: Program


def literal(values: Any, dtype: str | None = None) -> Value:
    """`dtype` is MIL's name, where numpy has none for it."""
    array = np.asarray(values)
    dtype = dtype or array.dtype.name.replace("float", "fp")
    data = np.ascontiguousarray(array).reshape(-1)
    bits = DTYPES[dtype].bits
    # Zeros are stored as one. Other values of under 8 bits come out wrong if they are inline.
    if (array.size <= _MOST_INLINE and bits >= 8) or not data.view(np.uint8).any():
        return apple.inline(array, dtype)
    if dtype == "bool":
        return ai.cast(literal(array.astype(np.uint8)), np.bool_)
    if bits < 8:
        data = pack(data, bits)
    return apple.stored(dtype, array.shape, data.view(np.uint8))


def unsigned(values: Any) -> Array:
    return np.array(values, np.uint32)


def numpy_type(x: Value) -> Any:
    return x.type.dtype.numpy.type


def like(x: Value, number: float) -> Value:
    return literal(np.array(number, numpy_type(x)))


def sizes(x: Value) -> list[int | None]:
    return [size if size >= 0 else None for size in x.type.shape]


def shape_of(x: Value) -> Value:
    return ai.cast(ai.get_shape(x), np.int32)


def element(x: Value, place: int) -> Value:
    return ai.slice_(x, [place], [place + 1], [1])


def size_of(x: Value, axis: int) -> Index:
    known = sizes(x)[axis]
    return element(shape_of(x), axis % x.type.rank) if known is None else known


def vector(indices: Sequence[Index]) -> Value:
    """What is known of it stays constant, so that a compiler can still infer sizes."""
    if all(isinstance(index, int) for index in indices):
        return literal(np.array(indices, np.int32))
    parts = [vector([index]) if isinstance(index, int) else index for index in indices]
    return ai.concat(0, parts) if len(parts) > 1 else parts[0]


def transpose(x: Value, perm: list[int]) -> Value:
    return ai.transpose(x, unsigned([axis % len(perm) for axis in perm]))


def flipped(x: Value) -> Value:
    return transpose(x, [*range(x.type.rank - 2), -1, -2])
