"""Resizing an image's last dimensions, one dimension at a time."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from coreml_run.engine.opdef import OpDef
from coreml_run.engine.ops.arguments import along, one_of

_MODES = ("DEFAULT", "STRICT_ALIGN_CORNERS", "ALIGN_CORNERS", "OFFSET_CORNERS", "UNALIGN_CORNERS")


def sample_points(length: Tensor, count: int, sampling_mode: str) -> Tensor:
    """Where `count` outputs sample a run of `length` pixels, whose first is at 0."""
    mode = one_of("sampling_mode", sampling_mode, *_MODES)
    steps = torch.arange(count, dtype=length.dtype, device=length.device)
    last = length - 1
    if mode == "DEFAULT":
        points = steps * length / count
    elif mode == "UNALIGN_CORNERS":
        points = (steps + 0.5) * length / count - 0.5
    elif mode == "OFFSET_CORNERS":
        points = (steps + 0.5) * last.clamp(min=1) / count
    elif mode == "ALIGN_CORNERS" and count == 1:
        points = steps + last / 2
    else:
        points = steps * last / max(count - 1, 1)
    return torch.minimum(points.clamp(min=0), last)


def _points(length: int, count: int, sampling_mode: str) -> Tensor:
    # In float64, so that a large image's weights stay exact; MPS has none, hence the CPU.
    return sample_points(torch.tensor(length, dtype=torch.float64), count, sampling_mode)


def _linear(x: Tensor, sizes: list[int], sampling_mode: str) -> Tensor:
    for axis, size in enumerate(sizes, x.dim() - len(sizes)):
        points = _points(x.shape[axis], size, sampling_mode)
        below, above = (
            x.index_select(axis, index.long().to(x.device))
            for index in (points.floor(), points.ceil())
        )
        weight = points.frac().float().to(x.device)
        x = torch.lerp(below.float(), above.float(), along(weight, axis, x.dim()))
    return x


def _nearest(x: Tensor, sizes: list[int], sampling_mode: str, offset: float = 0.5) -> Tensor:
    for axis, size in enumerate(sizes, x.dim() - len(sizes)):
        points = _points(x.shape[axis], size, sampling_mode)
        x = x.index_select(axis, (points + offset).long().to(x.device))
    return x


def _scaled(x: Tensor, height: float, width: float) -> list[int]:
    # The product is rounded to float32 first, as in the shape that the package declares.
    return [
        math.floor(np.float32(size * factor))
        for size, factor in zip(x.shape[-2:], (height, width), strict=True)
    ]


def upsample_nearest_neighbor(
    x: Tensor, scale_factor_height: float = 1, scale_factor_width: float = 1
) -> Tensor:
    return _nearest(x, _scaled(x, scale_factor_height, scale_factor_width), "DEFAULT", offset=0)


def upsample_bilinear(
    x: Tensor,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool = True,
) -> Tensor:
    unaligned = "UNALIGN_CORNERS" if half_pixel_centers else "DEFAULT"
    mode = "STRICT_ALIGN_CORNERS" if align_corners else unaligned
    return _linear(x, _scaled(x, scale_factor_height, scale_factor_width), mode)


def resize_nearest_neighbor(x: Tensor, target_size_height: int, target_size_width: int) -> Tensor:
    return _nearest(x, [target_size_height, target_size_width], "UNALIGN_CORNERS")


def resize_bilinear(
    x: Tensor,
    target_size_height: int = 1,
    target_size_width: int = 1,
    sampling_mode: str = "DEFAULT",
) -> Tensor:
    return _linear(x, [target_size_height, target_size_width], sampling_mode)


def resize(
    x: Tensor,
    shape: list[int],
    resized_dims: int,
    interpolation_mode: str = "LINEAR",
    sampling_mode: str = "DEFAULT",
) -> Tensor:
    sizes = [shape[axis] or x.shape[axis] for axis in range(-resized_dims, 0)]
    if one_of("interpolation_mode", interpolation_mode, "LINEAR", "NEAREST_NEIGHBOR") == "LINEAR":
        return _linear(x, sizes, sampling_mode)
    # For nearest neighbours the default is pixel centres, as in resize_nearest_neighbor.
    is_default = sampling_mode.upper() == "DEFAULT"
    return _nearest(x, sizes, "UNALIGN_CORNERS" if is_default else sampling_mode)


TABLE = {
    "resize": OpDef(resize),
    "resize_bilinear": OpDef(resize_bilinear),
    "resize_nearest_neighbor": OpDef(resize_nearest_neighbor, exact=True),
    "upsample_bilinear": OpDef(upsample_bilinear),
    "upsample_nearest_neighbor": OpDef(upsample_nearest_neighbor, exact=True),
}
