"""Gather and scatter.

Before iOS 17 a negative index counts from the end; from iOS 17 it is out of bounds. Core ML
leaves an index out of bounds undefined unless `validate_indices` is set. Here a gather refuses it
either way, since any value would be made up, and an unvalidated scatter drops that update.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from coreml_run.engine.opdef import Context, OpDef
from coreml_run.engine.ops.arguments import choose, one_of


class IndexOutOfBounds(ValueError):
    """A gather or scatter was given an index outside its tensor."""


def checked_indices(ctx: Context, indices: Tensor, size: int) -> Tensor:
    """Indices within [0, size), as int64."""
    indices = indices.long()
    if indices.numel() == 0:
        return indices
    low, high = (int(bound) for bound in torch.aminmax(indices))
    if high >= size or low < (0 if ctx.opset >= 17 else -size):
        worst = high if high >= size else low
        raise IndexOutOfBounds(f"index {worst} is out of bounds for a dimension of size {size}")
    return indices % size if low < 0 else indices


def gather(
    ctx: Context,
    x: Tensor,
    indices: Tensor,
    axis: int = 0,
    batch_dims: int = 0,
    validate_indices: bool = False,
) -> Tensor:
    axis %= x.dim()
    indices = checked_indices(ctx, indices, x.shape[axis])
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = before + indices.shape[batch_dims:] + after
    if batch_dims == 0:
        if before and not after:  # PyTorch picks columns ten times as fast from a matrix
            x, axis = x.flatten(0, -2), 1
        return x.index_select(axis, indices.reshape(-1)).reshape(shape)
    batch = math.prod(before[:batch_dims])
    x = x.reshape(batch, math.prod(before[batch_dims:]), x.shape[axis], math.prod(after))
    return x.take_along_dim(indices.reshape(batch, 1, -1, 1), 2).reshape(shape)


def gather_along_axis(
    ctx: Context, x: Tensor, indices: Tensor, axis: int = 0, validate_indices: bool = False
) -> Tensor:
    return x.gather(axis, checked_indices(ctx, indices, x.shape[axis]))


def gather_nd(
    ctx: Context, x: Tensor, indices: Tensor, batch_dims: int = 0, validate_indices: bool = False
) -> Tensor:
    batch = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.dim() - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    coordinates = [
        checked_indices(ctx, column, x.shape[axis])
        for axis, column in enumerate(indices.unbind(-1), batch_dims)
    ]
    return x[(*batch, *coordinates)]


def _targets(ctx: Context, indices: Tensor, size: int, validate: bool) -> Tensor:
    """Where a scatter writes; `size` stands for an update to drop."""
    if validate or ctx.opset < 17:
        return checked_indices(ctx, indices, size)
    return indices.long().where((indices >= 0) & (indices < size), size)


def _scatter(data: Tensor, axis: int, targets: Tensor, updates: Tensor, mode: str) -> Tensor:
    """Combine `updates` into `data`. Updates with the same target all take effect."""
    mode = one_of("mode", mode, "update", "add", "sub", "mul", "div", "max", "min")
    size = data.shape[axis]
    # One spare position at the end takes the dropped updates.
    result = torch.cat([data, data.narrow(axis, 0, 1)], axis)
    targets = targets.expand_as(updates)
    if mode == "update":
        # A GPU writes in any order, so all but a target's last update are dropped.
        turns = torch.ones_like(updates, dtype=torch.int32).cumsum(axis, dtype=torch.int32) - 1
        last = turns.new_zeros(result.shape).scatter_reduce(axis, targets, turns, "amax")
        stays = last.gather(axis, targets) == turns
        result = result.scatter(axis, targets.where(stays, size), updates)
    elif mode in ("add", "sub"):
        result = result.scatter_add(axis, targets, updates if mode == "add" else -updates)
    elif mode == "div":
        result = result / torch.ones_like(result).scatter_reduce(axis, targets, updates, "prod")
    else:
        reduction = choose("mode", mode, {"mul": "prod", "max": "amax", "min": "amin"})
        result = result.scatter_reduce(axis, targets, updates, reduction)
    return result.narrow(axis, 0, size)


def scatter(
    ctx: Context,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Tensor:
    axis %= data.dim()
    targets = _targets(ctx, indices, data.shape[axis], validate_indices)
    updates = updates.reshape(*data.shape[:axis], targets.numel(), *data.shape[axis + 1 :])
    targets = targets.reshape(-1, *[1] * (data.dim() - axis - 1))
    return _scatter(data, axis, targets, updates, mode)


def scatter_along_axis(
    ctx: Context,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Tensor:
    targets = _targets(ctx, indices, data.shape[axis], validate_indices)
    return _scatter(data, axis, targets, updates, mode)


def scatter_nd(
    ctx: Context,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    mode: str = "add",
    validate_indices: bool = False,
) -> Tensor:
    depth = indices.shape[-1]
    height, width = math.prod(data.shape[:depth]), math.prod(data.shape[depth:])
    rows = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    dropped = torch.zeros_like(rows, dtype=torch.bool)
    for column, size in zip(indices.unbind(-1), data.shape[:depth], strict=True):
        targets = _targets(ctx, column, size, validate_indices)
        rows = rows * size + targets
        dropped |= targets == size
    rows = rows.masked_fill(dropped, height).reshape(-1, 1)
    result = _scatter(data.reshape(height, width), 0, rows, updates.reshape(-1, width), mode)
    return result.reshape(data.shape)


def non_zero(x: Tensor) -> Tensor:
    return x.nonzero()


TABLE = {
    "gather": OpDef(gather, exact=True),
    "gather_along_axis": OpDef(gather_along_axis, exact=True),
    "gather_nd": OpDef(gather_nd, exact=True),
    "non_zero": OpDef(non_zero),
    "scatter": OpDef(scatter),
    "scatter_along_axis": OpDef(scatter_along_axis),
    "scatter_nd": OpDef(scatter_nd),
}
