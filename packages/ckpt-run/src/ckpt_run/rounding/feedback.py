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

# A grid: given a column's number and its values, it returns the nearest that can be stored.
Nearest = Callable[[int, Tensor], Tensor]

# The most matrices of the Hessian's size that `Feedback.of` holds, with the Hessian itself.
SQUARES_HELD = 4

_BATCH_COLUMNS = 64
_STRIP_ROWS = 192


def add_products(total: Tensor, tokens: Tensor) -> None:
    """Add XᵀX of [tokens, K] inputs. It is symmetric, so strips along its upper half do."""
    for start in range(0, len(total), _STRIP_ROWS):
        rows = slice(start, start + _STRIP_ROWS)
        total[rows, start:] = torch.addmm(total[rows, start:], tokens[:, rows].T, tokens[:, start:])


def mirror(total: Tensor) -> Tensor:
    """Complete a sum that `add_products` made."""
    return total.triu_().add_(total.triu(1).T)


@dataclass(frozen=True)
class Feedback:
    """For the weights that read the same inputs."""

    order: Tensor  # of the columns
    spread: Tensor  # in that order, the share of each column's error that each later one takes
    importance: Tensor  # what a unit of error in a column still costs after that

    @classmethod
    def of(cls, hessian: Tensor, damping: float = 0.01) -> Self:
        """Given XᵀX of the inputs X. `damping` is a share of its mean diagonal."""
        mean = hessian.diagonal().mean()
        if not mean > 0:  # inputs that were always zero say nothing, so this is plain rounding
            return cls.of(torch.eye(len(hessian), device=hessian.device), 0.0)
        diagonal = hessian.diagonal() / mean + damping
        order = diagonal.argsort(descending=True, stable=True)
        factor = _inverse_factor(hessian, mean, diagonal, order).float()
        pivots = factor.diagonal().clone()
        importance = torch.empty_like(pivots)
        importance[order] = pivots**-2
        return cls(order, factor.div_(pivots[:, None]), importance)

    def round(self, weight: Tensor, nearest: Nearest) -> Tensor:
        """The values on the grid that stand for a float32 [N, K] weight."""
        waiting, numbers = weight.T[self.order], self.order.tolist()
        rounded = torch.empty_like(waiting)
        for start in range(0, len(numbers), _BATCH_COLUMNS):
            end = start + _BATCH_COLUMNS
            within, beyond = self.spread[start:end, start:end], self.spread[start:end, end:]
            errors = torch.empty_like(waiting[:_BATCH_COLUMNS])
            for index, number in enumerate(numbers[start:end]):
                shares = within[:index, index]
                column = torch.addmv(waiting[index], errors[:index].T, shares, alpha=-1)
                rounded[number] = values = nearest(number, column)
                errors[index] = column - values
            waiting = torch.addmm(waiting[_BATCH_COLUMNS:], beyond.T, errors, alpha=-1)
        return rounded.T.contiguous()


def _inverse_factor(hessian: Tensor, mean: Tensor, diagonal: Tensor, order: Tensor) -> Tensor:
    """Upper-triangular U with UᵀU = H⁻¹, from one Cholesky factorization of H reversed.

    H is `hessian / mean` with this `diagonal`, in this `order`.
    """
    # MPS has no dependable factorization.
    device = torch.device("cpu") if hessian.device.type == "mps" else hessian.device
    backwards = order.flip(0)
    reverse = hessian[backwards[:, None], backwards].div_(mean).to(device)
    lower = _cholesky(reverse, diagonal[backwards].to(device))
    del reverse
    identity = torch.eye(len(lower), dtype=lower.dtype, device=device)
    inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
    del lower, identity
    return inverse.flip(0, 1).contiguous().to(hessian.device)


def _cholesky(matrix: Tensor, diagonal: Tensor) -> Tensor:
    # Rounding can leave a very uneven matrix indefinite, which more damping repairs.
    for damping in (0.0, 0.1, 1.0):
        matrix.diagonal().copy_(diagonal + damping)
        factor = torch.linalg.cholesky_ex(matrix)
        if not factor.info:
            return torch.as_tensor(factor.L)
    return torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
