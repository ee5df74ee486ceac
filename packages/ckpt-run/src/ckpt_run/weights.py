"""Stored weights, read a few rows at a time so that memory does not grow with the model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from ckpt_run.format.packing import unpack
from ckpt_run.format.records import QuantizedWeight
from ckpt_run.format.tiered_values import TieredValues
from manifest_common import Checkpoint, ToolError
from manifest_common.model.headers import DTYPE_BITS, TensorInfo

Floats = NDArray[np.float32]
Stored = Literal["float", "float8", "int8", "int4", "palette", "blockwise"]

FLOAT_TYPES = ("BF16", "F16", "F32")
_STORED: dict[str, Stored] = {"I8": "int8", "U8": "int4", "F8_E4M3": "float8"}
_HOLDERS = {"F16": "<f2", "F32": "<f4", "I8": "i1"}
_CHUNK = 2**18  # elements: small enough for the steps of a conversion to stay in cache


def read_raw(info: TensorInfo, rows: slice = slice(None)) -> NDArray[Any]:
    """Rows as stored, in unsigned integers unless `_HOLDERS` has their type.

    A read, unlike a memory map, leaves nothing resident.
    """
    holder = np.dtype(_HOLDERS.get(info.dtype) or f"<u{DTYPE_BITS[info.dtype] // 8}")
    start, stop, _ = rows.indices(info.shape[0] if info.shape else 1)
    width = math.prod(info.shape[1:])
    count = (stop - start) * width
    values = np.fromfile(
        info.file, holder, count, offset=info.offset + start * width * holder.itemsize
    )
    if values.size != count:
        raise ToolError(f"{info.file} ends inside {info.name}; it changed while being read")
    return values.reshape((stop - start, *info.shape[1:]) if info.shape else ())


def read_floats(info: TensorInfo, rows: slice = slice(None)) -> Floats:
    raw = read_raw(info, rows)
    values: Floats
    if info.dtype == "BF16":  # the upper half of a float32
        values = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
    elif info.dtype == "F8_E4M3":
        values = _float8_values()[raw]
    else:
        values = raw.astype(np.float32, copy=False)
    return values


@cache
def _float8_values() -> Floats:
    codes = np.arange(128)
    exponent, fraction = codes >> 3, (codes & 7) / 8
    size = np.where(exponent > 0, (1 + fraction) * 2.0 ** (exponent - 7), fraction / 64)
    size[127] = np.nan
    return np.concatenate([size, -size]).astype(np.float32)


@dataclass(frozen=True)
class Matrix:
    """A weight [out, in]. If quantized, its value is ``scale * (data - zero)`` by group."""

    name: str
    shape: tuple[int, int]
    data: TensorInfo
    stored: Stored = "float"
    scale: TensorInfo | None = None
    zero: TensorInfo | None = None
    transposed: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint, weight: QuantizedWeight) -> Self:
        if weight.scheme.tile_packed:
            raise ToolError(
                f"{weight.name} is tile-packed int4, which only a CUDA GPU of compute capability "
                "8.0 or later can read; quantize the source with --int4-layout portable"
            )
        parts = {part: checkpoint.tensors[name] for part, name in weight.parts.items()}
        data, (rows, columns) = parts["qdata"], weight.shape
        stored = _STORED[data.dtype]
        return cls(
            weight.name, (rows, columns), data, stored, parts["scale"], parts.get("zero_point")
        )

    @property
    def group(self) -> int:
        """How many columns share a scale."""
        return self.shape[1] // (self.scale.shape[1] if self.scale else 1)

    def spans(self) -> Iterator[slice]:
        step = self.shape[0] if self.transposed else max(1, _CHUNK // self.shape[1])
        return (slice(start, start + step) for start in range(0, self.shape[0], step))

    def integers(self, rows: slice) -> NDArray[Any]:
        raw = read_raw(self.data, rows)
        return raw if self.stored == "int8" else unpack(raw, 4, self.shape[1])

    def scales(self, rows: slice = slice(None)) -> Floats:
        assert self.scale is not None
        return read_floats(self.scale, rows if self.scale.shape[0] > 1 else slice(None))

    def zeros(self, rows: slice = slice(None)) -> NDArray[Any] | None:
        if self.zero is None:
            return None
        values = read_raw(self.zero, rows)
        if self.stored == "int4" and values.max() > 15:
            raise ToolError(f"tensor {self.zero.name} has a zero point above 15")
        return values

    def floats(self, rows: slice) -> Floats:
        if self.transposed:
            return np.ascontiguousarray(read_floats(self.data).T[rows])
        if self.stored == "float":
            return read_floats(self.data, rows)
        values = read_floats(self.data, rows) if self.stored == "float8" else self.integers(rows)
        groups = values.astype(np.float32, copy=False).reshape(len(values), -1, self.group)
        if (zeros := self.zeros(rows)) is not None:
            groups -= zeros[..., None]
        groups *= self.scales(rows)[..., None]
        return groups.reshape(values.shape)


def tiered_values(checkpoint: Checkpoint, weight: QuantizedWeight) -> TieredValues:
    assert weight.tiered is not None
    parts = {part: checkpoint.tensors[name] for part, name in weight.parts.items()}
    return TieredValues(weight.name, weight.tiered, lambda part, rows: read_raw(parts[part], rows))
