"""Error feedback between a matrix's rows, beside that between its columns.

An encoder's head reads few directions of each layer's output. So rows are rounded in groups, and
each group takes back what the earlier ones lost in those directions.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from ckpt_run.rounding.feedback import Feedback
from torchao_ckpt.solver.grids import Parts, Rounded

# Of each row's own cost: other text will have other directions.
_DAMPING = 0.1
# Each group takes a pass over the columns. Nothing makes up for the last, so that is small.
_CUTS = (0, 1 / 4, 1 / 2, 11 / 16, 13 / 16, 29 / 32, 31 / 32, 1)


class RowFeedback:
    """For rows with these `costs` and these `correlations` between their gradients."""

    def __init__(self, costs: Tensor, correlations: Tensor) -> None:
        sizes = (costs / costs.mean() / (1 + _DAMPING)).sqrt()
        products = correlations * sizes * sizes[:, None]
        products.diagonal().mul_(1 + _DAMPING)
        self._feedback = found = Feedback.of(products, 1e-5)
        cuts = sorted({round(cut * len(costs)) for cut in _CUTS})
        self._groups = [slice(start, stop) for start, stop in pairwise(cuts)]
        # What an error in each row still costs, once the later groups have made up for it.
        self.costs = torch.empty_like(costs)
        for group in self._groups:
            rows = found.order[group]
            left = found.spread[group, group].square() @ found.importance[rows]
            self.costs[rows] = left * costs.mean()

    def round(self, values: Tensor, round_group: Callable[[Tensor, Tensor], Rounded]) -> Parts:
        """`round_group` is given some rows' numbers, and the values that they should aim at."""
        order, spread = self._feedback.order, self._feedback.spread
        errors, pieces = values[order], []  # each group's own values, until it is rounded
        for group in self._groups:
            lost = spread[: group.start, group].T @ errors[: group.start]
            own = spread[group, group].T.cpu()  # MPS has no dependable solver
            shift = torch.linalg.solve_triangular(own, lost.cpu(), upper=False).to(values)
            parts, rounded = round_group(order[group], errors[group] + shift)
            errors[group] = errors[group] - rounded
            pieces.append(parts)
        places = order.argsort().cpu()
        return {kind: torch.cat([each[kind] for each in pieces])[places] for kind in pieces[0]}
