"""GPTQ's error feedback (Frantar et al., 2022), on any grid.

Columns are rounded one at a time, the busiest first, and those still to come absorb the error as
far as the layer's inputs are correlated.

Every product here makes a fresh tensor: before macOS 26, MPS writes one into a view wrongly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ckpt_run.running import products

# A grid: given a column's number and its values, it returns the nearest that can be stored.
Nearest = Callable[[int, Tensor], Tensor]

# The most matrices of the Hessian's size that `Feedback.of` holds, with the Hessian itself.
SQUARES_HELD = 4

_BATCH_COLUMNS = 64
_STRIP_ROWS = 384


def add_products(total: Tensor, tokens: Tensor, weighted: Tensor | None = None) -> None:
    """Add XᵀX of [tokens, K] inputs, or XᵀAX given AX as `weighted`.

    It is symmetric, so strips along its upper half do.
    """
    columns = tokens.T.contiguous()
    others = columns if weighted is None else weighted.T.contiguous()
    for start in range(0, len(total), _STRIP_ROWS):
        rows = slice(start, start + _STRIP_ROWS)
        strip = products.linear(columns[rows], others[start:])
        total[rows, start:] = total[rows, start:] + strip


def mirror(total: Tensor) -> Tensor:
    """Complete a sum that `add_products` made."""
    return total.triu_().add_(total.triu(1).T)


@dataclass(frozen=True)
class Run:
    """Some columns that are next to be rounded. Their values are [columns, N]."""

    columns: Tensor  # their numbers
    own: Tensor
    aims: Tensor  # with the errors of earlier runs
    spread: Tensor  # among themselves
    importance: Tensor


@dataclass(frozen=True)
class Feedback:
    """For the weights that read the same inputs.

    With H = U D Uᵀ and U unit upper-triangular, an error `e` costs the sum of D (e U)². So each
    column aims at its own value plus the earlier errors times U, and no inverse is needed.
    """

    order: Tensor  # of the columns
    spread: Tensor  # U, in that order
    importance: Tensor  # D, in the columns' own order: what an error still costs after feedback

    @classmethod
    def of(cls, hessian: Tensor, damping: float = 0.01, block: int = 1) -> Self:
        """Given XᵀX of the inputs X. `damping` is a share of its mean diagonal.

        Each `block` of neighbouring columns stays together in the order.
        """
        mean = hessian.diagonal().mean()
        if not mean > 0:  # inputs that were always zero say nothing, so this is plain rounding
            return cls.of(torch.eye(len(hessian), device=hessian.device), 0.0, block)
        diagonal = hessian.diagonal() / mean + damping
        order = _busiest_first(diagonal, block)
        factor = _upper_factor(hessian, mean, diagonal, order)
        pivots = factor.diagonal().clone()
        importance = torch.empty_like(pivots)
        importance[order] = pivots**2
        return cls(order, factor.div_(pivots), importance)

    def round(self, weight: Tensor, nearest: Nearest) -> Tensor:
        """The values on the grid that stand for a float32 [N, K] weight."""

        def one_by_one(run: Run) -> Tensor:
            rounded = torch.empty_like(run.own)
            errors = torch.empty_like(run.own)
            for index, number in enumerate(run.columns.tolist()):
                shares = run.spread[:index, index]
                column = torch.addmv(run.aims[index], errors[:index].T, shares)
                rounded[index] = values = nearest(number, column)
                errors[index] = run.own[index] - values
            return rounded

        return self.round_runs(weight, _BATCH_COLUMNS, one_by_one)

    def round_runs(self, weight: Tensor, size: int, choose: Callable[[Run], Tensor]) -> Tensor:
        """The same, for a grid that chooses the values of `size` columns together."""
        errors = weight.T[self.order]  # each run's own values, until it is rounded
        rounded = torch.empty_like(errors)
        for start in range(0, len(errors), size):
            span = slice(start, start + size)
            own, columns = errors[span], self.order[span]
            aims = torch.addmm(own, self.spread[:start, span].T, errors[:start])
            run = Run(columns, own, aims, self.spread[span, span], self.importance[columns])
            rounded[columns] = values = choose(run)
            errors[span] = own - values
        return rounded.T.contiguous()


def _busiest_first(diagonal: Tensor, block: int) -> Tensor:
    blocks = diagonal.view(-1, block)
    inside = blocks.argsort(dim=1, descending=True, stable=True)
    first = blocks.sum(1).argsort(descending=True, stable=True)
    return (inside[first] + block * first[:, None]).flatten()


def _upper_factor(hessian: Tensor, mean: Tensor, diagonal: Tensor, order: Tensor) -> Tensor:
    """Upper-triangular R with R Rᵀ = H, from a Cholesky factorization of H reversed.

    H is `hessian / mean` with this `diagonal`, in this `order`.
    """
    # MPS has no dependable factorization.
    device = torch.device("cpu") if hessian.device.type == "mps" else hessian.device
    backwards = order.flip(0)
    reverse = hessian.index_select(0, backwards).index_select(1, backwards).div_(mean).to(device)
    lower = _cholesky(reverse, diagonal[backwards].to(device))
    del reverse
    return lower.flip(0, 1).float().to(hessian.device)


def _cholesky(matrix: Tensor, diagonal: Tensor) -> Tensor:
    # Rounding can leave a very uneven matrix indefinite, which more damping repairs.
    for damping in (0.0, 0.1, 1.0):
        matrix.diagonal().copy_(diagonal + damping)
        factor = torch.linalg.cholesky_ex(matrix)
        if not factor.info:
            return torch.as_tensor(factor.L)
    return torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
