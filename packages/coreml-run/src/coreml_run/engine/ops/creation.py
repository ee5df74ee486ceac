"""Ops that make a tensor from sizes and scalars."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from coreml_run.engine.opdef import Context, OpDef


def fill(ctx: Context, shape: list[int], value: float = 0.0) -> Tensor:
    return torch.full(shape, value, device=ctx.device)


def fill_like(ref_tensor: Tensor, value: float = 0.0) -> Tensor:
    return torch.full(ref_tensor.shape, value, device=ref_tensor.device)


def range_1d(ctx: Context, start: float, end: float, step: float) -> Tensor:
    if step == 0:
        raise ValueError("step is 0")
    count = max(0, math.ceil((end - start) / step))
    return start + step * torch.arange(count, device=ctx.device)


def one_hot(
    indices: Tensor,
    one_hot_vector_size: int,
    axis: int = -1,
    on_value: float = 1,
    off_value: float = 0,
) -> Tensor:
    hot = indices.unsqueeze(-1) == torch.arange(one_hot_vector_size, device=indices.device)
    return torch.where(hot, on_value, off_value).movedim(-1, axis)


def shape(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int32, device=x.device)


TABLE = {
    "fill": OpDef(fill),
    "fill_like": OpDef(fill_like),
    "one_hot": OpDef(one_hot),
    "range_1d": OpDef(range_1d),
    "shape": OpDef(shape, exact=True),
}
