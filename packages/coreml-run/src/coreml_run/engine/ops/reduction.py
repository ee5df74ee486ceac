"""Reductions, running sums and sorting along axes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from coreml_run.engine.opdef import OpDef


def _reduction(kernel: Callable[[Tensor, list[int], bool], Tensor]) -> Callable[..., Tensor]:
    """Make an op of `kernel(x, axes, keep_dims)`. No `axes` means all of them."""

    def op(x: Tensor, axes: list[int] | None = None, keep_dims: bool = False) -> Tensor:
        if axes is None:
            axes = list(range(x.dim()))
        # PyTorch would read an empty list as every axis.
        return kernel(x, axes, keep_dims) if axes else kernel(x.unsqueeze(0), [0], False)

    return op


def _mean(x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    return x.float().mean(axes, keep_dims)


def _prod(x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keep_dims else x.squeeze(axes)


def _l1_norm(x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    return x.abs().sum(axes, keep_dims)


def _l2_norm(x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    return _sum_square(x.float(), axes, keep_dims).sqrt()


def _log_sum(x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    return x.sum(axes, keep_dims).log()


def _sum_square(x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    return x.square().sum(axes, keep_dims)


def reduce_argmax(
    x: Tensor, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
) -> Tensor:
    return x.argmax(axis, keep_dims)


def reduce_argmin(
    x: Tensor, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
) -> Tensor:
    return x.argmin(axis, keep_dims)


def cumsum(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    if reverse:
        return cumsum(x.flip(axis), axis, exclusive).flip(axis)
    if exclusive:
        # Shifting is exact, where subtracting x from the sums is not.
        zero = torch.zeros_like(x.narrow(axis, 0, 1))
        x = torch.cat([zero, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return x.cumsum(axis)


def argsort(x: Tensor, axis: int = -1, ascending: bool = False) -> Tensor:
    return x.argsort(dim=axis, descending=not ascending, stable=True)


def topk(
    x: Tensor,
    k: int = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> tuple[Tensor, ...]:
    # A stable sort breaks ties the same way on every device; torch.topk does not.
    indices = argsort(x, axis, ascending).narrow(axis, 0, x.shape[axis] if k == -1 else k)
    values = x.gather(axis, indices)
    return (values, indices) if return_indices else (values,)


TABLE = {
    "reduce_argmax": OpDef(reduce_argmax),
    "reduce_argmin": OpDef(reduce_argmin),
    "reduce_l1_norm": OpDef(_reduction(_l1_norm)),
    "reduce_l2_norm": OpDef(_reduction(_l2_norm)),
    "reduce_log_sum": OpDef(_reduction(_log_sum)),
    "reduce_log_sum_exp": OpDef(_reduction(torch.logsumexp)),
    "reduce_max": OpDef(_reduction(torch.amax), exact=True),
    "reduce_mean": OpDef(_reduction(_mean)),
    "reduce_min": OpDef(_reduction(torch.amin), exact=True),
    "reduce_prod": OpDef(_reduction(_prod)),
    "reduce_sum": OpDef(_reduction(torch.sum)),
    "reduce_sum_square": OpDef(_reduction(_sum_square)),
    "argsort": OpDef(argsort),
    "cumsum": OpDef(cumsum),
    "topk": OpDef(topk),
}
