"""GPTQ's error feedback (Frantar et al., 2022), on any grid.

Columns are rounded one at a time, the busiest first, and those still to come absorb the error as
far as the layer's inputs are correlated.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# A grid: given a column's number and its values, it returns the nearest that can be stored.
Nearest = Callable[[int, Tensor], Tensor]

_BATCH_COLUMNS = 64
_STRIP_ROWS = 192


def add_products(total: Tensor, tokens: Tensor) -> None:
    """Add XᵀX of [tokens, K] inputs. It is symmetric, so strips along its upper half do."""
    for start in range(0, len(total), _STRIP_ROWS):
        strip = slice(start, start + _STRIP_ROWS)
        total[strip, start:].addmm_(tokens[:, strip].T, tokens[:, start:])


def mirror(total: Tensor) -> Tensor:
    """Complete a sum that `add_products` made."""
    return total.triu_().add_(total.triu(1).T)


class Feedback:
    """For the weights that read inputs X, given XᵀX. `damping` is a share of its mean diagonal."""

    def __init__(self, hessian: Tensor, damping: float = 0.01) -> None:
        identity = torch.eye(len(hessian), device=hessian.device)
        mean = hessian.diagonal().mean()
        # Inputs that were always zero say nothing: with the identity, this is plain rounding.
        hessian = hessian / mean + damping * identity if mean > 0 else identity
        self._order = hessian.diagonal().argsort(descending=True, stable=True)
        factor = _inverse_factor(hessian[self._order][:, self._order]).float()
        self._spread = factor / factor.diagonal()[:, None]
        # What a unit of error in a column still costs after the later columns have absorbed it.
        self.importance = torch.empty_like(factor[0])
        self.importance[self._order] = factor.diagonal() ** -2

    def round(self, weight: Tensor, nearest: Nearest) -> Tensor:
        """The values on the grid that stand for a float32 [N, K] weight."""
        columns, spread, numbers = weight.T[self._order], self._spread, self._order.tolist()
        rounded = torch.empty_like(columns)
        for start in range(0, len(columns), _BATCH_COLUMNS):
            end = min(start + _BATCH_COLUMNS, len(columns))
            for index in range(start, end):
                # Rows before this one in the batch now hold their rounding errors.
                column = columns[index]
                column.addmv_(columns[start:index].T, spread[start:index, index], alpha=-1)
                rounded[numbers[index]] = values = nearest(numbers[index], column)
                column.sub_(values)
            columns[end:].addmm_(spread[start:end, end:].T, columns[start:end], alpha=-1)
        return rounded.T.contiguous()


def _inverse_factor(hessian: Tensor) -> Tensor:
    """Upper-triangular U with UᵀU = H⁻¹, from one Cholesky factorization of H reversed."""
    device = hessian.device
    # MPS has no dependable factorization.
    reverse = hessian.flip(0, 1).to("cpu" if device.type == "mps" else device)
    identity = torch.eye(len(reverse), dtype=reverse.dtype, device=reverse.device)
    # Rounding can leave a very uneven matrix indefinite, which more damping repairs.
    for damping in (0.0, 0.1, 1.0):
        lower, failed = torch.linalg.cholesky_ex(reverse + damping * identity)
        if not failed:
            break
    else:
        lower = identity
    inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse.flip(0, 1).contiguous().to(device)
