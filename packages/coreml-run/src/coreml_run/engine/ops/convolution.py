"""Convolution and pooling over one to three spatial dimensions, which share their padding rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpt_run.running import products
from coreml_run.engine.opdef import OpDef
from coreml_run.engine.ops.arguments import along, one_of

Padding = list[tuple[int, int]]  # (before, after) for each spatial dimension
Kernels = dict[int, Callable[..., Tensor]]  # by the number of spatial dimensions

_CONV: Kernels = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_CONV_TRANSPOSE: Kernels = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
_AVG_POOL: Kernels = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}
_MAX_POOL: Kernels = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}


def _padding(
    pad_type: str,
    pad: list[int] | None,
    sizes: Sequence[int],
    spans: Sequence[int],
    strides: Sequence[int],
) -> Padding:
    """The padding of an input of `sizes`, for windows that cover `spans` elements."""
    pad_type = one_of("pad_type", pad_type, "valid", "custom", "same", "same_lower")
    if pad_type == "custom" and pad is not None:
        return list(zip(pad[::2], pad[1::2], strict=True))
    if pad_type in ("valid", "custom"):
        return [(0, 0)] * len(sizes)
    padding = []
    for size, span, stride in zip(sizes, spans, strides, strict=True):
        total = max(0, (math.ceil(size / stride) - 1) * stride + span - size)
        before = total // 2 if pad_type == "same" else total - total // 2
        padding.append((before, total - before))
    return padding


def _pad(x: Tensor, padding: Padding, value: float = 0.0) -> Tensor:
    amounts = [amount for pair in reversed(padding) for amount in pair]
    return F.pad(x, amounts, value=value) if any(amounts) else x


def _spans(weight: Tensor, dilations: list[int]) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilations, strict=True)]


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: list[int] | None = None,
    pad_type: str = "valid",
    pad: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
) -> Tensor:
    rank = x.dim() - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    padding = _padding(pad_type, pad, x.shape[2:], _spans(weight, dilations), strides)
    pointwise = groups == 1 and {*weight.shape[2:], *strides} == {1} and x.dtype == weight.dtype
    if pointwise and not any(map(any, padding)):  # several times faster as a matrix product
        y = products.linear(x.movedim(1, -1), weight.flatten(1), bias)
        return y.movedim(-1, 1)
    with products.exact_convolutions(x.device):
        if all(before == after for before, after in padding):
            even = [before for before, _ in padding]
            return _CONV[rank](x, weight, bias, strides, even, dilations, groups)
        return _CONV[rank](_pad(x, padding), weight, bias, strides, 0, dilations, groups)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    pad: list[int] | None = None,
    output_shape: list[int] | None = None,
    pad_type: str = "valid",
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
) -> Tensor:
    """The gradient of a convolution whose input had `output_shape` and this padding."""
    rank = x.dim() - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    with products.exact_convolutions(x.device):
        full = _CONV_TRANSPOSE[rank](x, weight, None, strides, 0, 0, groups, dilations)
    strided = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    sizes = output_shape[2:] if output_shape else strided
    padding = _padding(pad_type, pad, sizes, _spans(weight, dilations), strides)
    if output_shape or pad_type.lower().startswith("same"):
        # The end is cut, or extended with zeros, to whatever gives the wanted size.
        padding = [
            (before, length - before - size)
            for (before, _), length, size in zip(padding, full.shape[2:], sizes, strict=True)
        ]
    result = _pad(full, [(-before, -after) for before, after in padding])
    return result if bias is None else result + along(bias, 1, x.dim())


@dataclass(frozen=True)
class _Windows:
    """Where the windows of a pooling op lie."""

    sizes: list[int]
    strides: list[int]
    padding: Padding
    overhang: Padding
    """How far the last windows reach past the padding, in ceil mode."""

    def reduce(self, kernels: Kernels, padded: Tensor, fill: float = 0.0) -> Tensor:
        return kernels[len(self.sizes)](_pad(padded, self.overhang, fill), self.sizes, self.strides)


def _windows(
    x: Tensor,
    kernel_sizes: list[int],
    strides: list[int] | None,
    pad_type: str,
    pad: list[int] | None,
    ceil_mode: bool,
) -> _Windows:
    strides = strides or [1] * len(kernel_sizes)
    padding = _padding(pad_type, pad, x.shape[2:], kernel_sizes, strides)
    overhang = []
    for size, kernel, stride, (before, after) in zip(
        x.shape[2:], kernel_sizes, strides, padding, strict=True
    ):
        slack = size + before + after - kernel
        extra = -slack % stride if ceil_mode else 0
        starts_in_padding = before + after > 0 and slack + extra >= size + before
        overhang.append((0, extra - stride if ceil_mode and starts_in_padding else extra))
    return _Windows(kernel_sizes, strides, padding, overhang)


def avg_pool(
    x: Tensor,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    exclude_padding_from_average: bool = False,
    ceil_mode: bool = False,
) -> Tensor:
    windows = _windows(x, kernel_sizes, strides, pad_type, pad, ceil_mode)
    counted = _pad(torch.ones_like(x[:1, :1]), windows.padding, not exclude_padding_from_average)
    return windows.reduce(_AVG_POOL, _pad(x, windows.padding)) / windows.reduce(_AVG_POOL, counted)


def l2_pool(
    x: Tensor,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    windows = _windows(x, kernel_sizes, strides, pad_type, pad, ceil_mode)
    mean = windows.reduce(_AVG_POOL, _pad(x.square(), windows.padding))
    return torch.sqrt(mean * math.prod(kernel_sizes))


def max_pool(
    x: Tensor,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    windows = _windows(x, kernel_sizes, strides, pad_type, pad, ceil_mode)
    return windows.reduce(_MAX_POOL, _pad(x, windows.padding, -math.inf), -math.inf)


TABLE = {
    "conv": OpDef(conv),
    "conv_transpose": OpDef(conv_transpose),
    "avg_pool": OpDef(avg_pool),
    "l2_pool": OpDef(l2_pool),
    "max_pool": OpDef(max_pool, exact=True),
}
