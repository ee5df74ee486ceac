"""GPTQ (Frantar et al., 2022) for one weight. torchao's implementation runs only on CUDA.

Columns are rounded one at a time, and those still to come absorb the error as far as the layer's
inputs are correlated. The busiest columns go first, but each group's grid is fixed beforehand, so
groups stay contiguous and the file needs no permutation.
"""

import torch
from torch import Tensor

from torchao_ckpt.numerics.int4 import LEVELS, Grid, fit_grid, pack

_BATCH_COLUMNS = 64
# Added to the Hessian's diagonal, as a share of its mean.
_DAMPING = 0.01


def gptq(weight: Tensor, hessian: Tensor, group_size: int) -> dict[str, Tensor]:
    """Portable int4 tensors for a float32 [N, K] weight, given XᵀX of its inputs X."""
    hessian = damped(hessian)
    order = hessian.diagonal().argsort(descending=True, stable=True)
    factor = _inverse_factor(hessian[order][:, order])

    # What a unit of error in a column still costs after the later columns have absorbed it.
    importance = torch.empty_like(factor[0])
    importance[order] = factor.diagonal() ** -2
    grid = fit_grid(weight, group_size, importance)

    codes = torch.empty_like(weight)
    codes[:, order] = _round_columns(weight.T[order], order // group_size, grid, factor).T
    return pack(codes, grid)


def damped(hessian: Tensor) -> Tensor:
    """The Hessian scaled to a unit mean diagonal, and made safely invertible."""
    identity = torch.eye(len(hessian), device=hessian.device)
    mean = hessian.diagonal().mean()
    # Inputs that were always zero say nothing: with the identity, GPTQ is plain rounding.
    return hessian / mean + _DAMPING * identity if mean > 0 else identity


def _inverse_factor(hessian: Tensor) -> Tensor:
    """Upper-triangular U with UᵀU = H⁻¹, from one Cholesky factorization of H reversed."""
    device = hessian.device
    # MPS has no dependable factorization.
    reverse = hessian.flip(0, 1).to("cpu" if device.type == "mps" else device)
    identity = torch.eye(len(reverse), device=reverse.device)
    # Rounding can leave a very uneven matrix indefinite, which more damping repairs.
    for damping in (0.0, 0.1, 1.0):
        lower, failed = torch.linalg.cholesky_ex(reverse + damping * identity)
        if not failed:
            break
    else:
        lower = identity
    inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse.flip(0, 1).contiguous().to(device)


def _round_columns(columns: Tensor, groups: Tensor, grid: Grid, factor: Tensor) -> Tensor:
    """Codes for [K, N] `columns`, which are used up. `groups` names each one's group."""
    scales = grid.scale.T.contiguous().unbind()
    zero_points = grid.zero_point.T.contiguous()
    lowest, highest = (-zero_points).unbind(), (LEVELS - zero_points).unbind()
    spread = factor / factor.diagonal()[:, None]
    steps = torch.empty_like(columns)
    group_of = groups.tolist()
    for start in range(0, len(columns), _BATCH_COLUMNS):
        end = min(start + _BATCH_COLUMNS, len(columns))
        for index in range(start, end):
            group, column, step = group_of[index], columns[index], steps[index]
            # Rows before this one in the batch now hold their rounding errors.
            column.addmv_(columns[start:index].T, spread[start:index, index], alpha=-1)
            torch.div(column, scales[group], out=step).round_()
            step.clamp_(lowest[group], highest[group])
            column.addcmul_(step, scales[group], value=-1)
        columns[end:].addmm_(spread[start:end, end:].T, columns[start:end], alpha=-1)
    return steps.add_(zero_points[groups])
