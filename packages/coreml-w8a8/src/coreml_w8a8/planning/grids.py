"""The arithmetic of 8-bit grids. Scales are rounded to float16 before they are used."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coreml_w8a8.planning.dataflow import Array

LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = 2.0**-24


@dataclass(frozen=True)
class Grid:
    """value = scale * (integer - zero_point)"""

    scale: float
    zero_point: int
    dtype: str

    @classmethod
    def covering(cls, low: float, high: float, dtype: str) -> Grid:
        """Asymmetric for uint8 and symmetric for int8. Zero is always on the grid."""
        low, high = max(min(low, 0.0), -LARGEST), min(max(high, 0.0), LARGEST)
        span = max(-low, high) / 127 if dtype == "int8" else (high - low) / 255
        scale = float(_float16_above(np.asarray(span, np.float32)))
        zero_point = 0 if dtype == "int8" else min(round(-low / scale), 255)
        reach = 128 if dtype == "int8" else max(zero_point, 255 - zero_point)
        return cls(min(scale, _finite_scale(reach)), zero_point, dtype)

    @property
    def steps(self) -> tuple[int, int]:
        """The lowest and highest multiple of the scale."""
        return (-128, 127) if self.dtype == "int8" else (-self.zero_point, 255 - self.zero_point)

    def snap(self, x: Tensor) -> Tensor:
        """What `quantize` and then `dequantize` make of `x`."""
        return (x / self.scale).round_().clamp_(*self.steps).mul_(self.scale)


@dataclass(frozen=True)
class Packed:
    """A quantized constant. The scale and zero point have its rank, and broadcast over it."""

    data: Array
    scale: Array
    zero_point: Array | None
    axis: int | None


def _float16_above(scale: Array) -> Array:
    """Round up: a scale rounded down would clip the largest value, badly so if it is subnormal."""
    scale = np.maximum(scale, _SMALLEST)
    rounded = scale.astype(np.float16)
    return np.where(rounded < scale, np.nextafter(rounded, np.float16(np.inf)), rounded)


def _finite_scale(steps: int) -> float:
    """The largest scale of which so many steps are still finite in float16."""
    scale = np.float16(LARGEST / steps)
    return float(scale if float(scale) * steps <= LARGEST else np.nextafter(scale, np.float16(0)))


def to_tensor(array: Array) -> Tensor:
    """A float32 copy. PyTorch converts float16 many times faster than NumPy."""
    return torch.from_numpy(np.array(array)).float()


def pack(values: Tensor, axis: int | None) -> Packed:
    """Symmetric int8 along `axis`, or asymmetric uint8 for the whole tensor. Consumes `values`."""
    if axis is None:
        grid = Grid.covering(float(values.min()), float(values.max()), "uint8")
        data = values.div_(grid.scale).round_().add_(grid.zero_point).clamp_(0, 255)
        ones = (1,) * values.ndim
        return Packed(
            data.to(torch.uint8).numpy(),
            np.full(ones, grid.scale, np.float16),
            np.full(ones, grid.zero_point, np.uint8),
            None,
        )
    others = [dim for dim in range(values.ndim) if dim != axis]
    largest = torch.maximum(values.amax(others, keepdim=True), -values.amin(others, keepdim=True))
    scale = _float16_above(np.minimum(largest.numpy() / 127, _finite_scale(127)))
    data = values.div_(to_tensor(scale)).round_().clamp_(-127, 127)
    return Packed(data.to(torch.int8).numpy(), scale, None, axis)
