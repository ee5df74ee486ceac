"""A palette for some values, by weighted k-means on their histogram."""

import torch
from torch import Tensor

_BINS = 1024
_STEPS = 24


class Histogram:
    """For each bin: the cost in it, its mean value and its width.

    Bins widen away from zero, so that one far value does not coarsen them for the rest.
    """

    def __init__(self, values: Tensor, costs: Tensor) -> None:
        x, costs = values.flatten().cpu(), costs.flatten().cpu()
        unit = x.square().mean().sqrt().clamp(min=1e-30)
        places = (x / unit).asinh_()
        reach = places.abs().max().clamp(min=1e-3) * 1.001
        bins = places.mul_(_BINS / 2 / reach).add_(_BINS / 2).long()
        costs = (costs / costs.mean()).nan_to_num(1)  # all are zero if the inputs always were
        self._mass, moment = (
            x.new_zeros(_BINS).scatter_add_(0, bins, weights).double()
            for weights in (costs, costs * x)
        )
        edges = (torch.linspace(-1, 1, _BINS + 1) * reach).double().sinh() * unit
        means = torch.where(self._mass > 0, moment / self._mass, midpoints(edges))
        self._means, self._widths = means.clamp(edges[:-1], edges[1:]), edges.diff()

    def levels(self, count: int) -> Tensor:
        """In float16, ascending."""
        mass, means = self._mass, self._means
        # With many levels, the best lie as densely as the cube root of the density.
        spread = (mass * self._widths.square()).pow(1 / 3).cumsum(0)
        quantiles = (torch.arange(count) + 0.5) / count * spread[-1]
        levels = means[torch.searchsorted(spread, quantiles).clamp(max=_BINS - 1)]
        sums = [torch.nn.functional.pad(each.cumsum(0), (1, 0)) for each in (mass, mass * means)]
        first = torch.zeros(1, dtype=torch.long)
        for _ in range(_STEPS):
            cuts = torch.cat([first, torch.searchsorted(means, midpoints(levels)), first + _BINS])
            weight, moment = (each[cuts].diff() for each in sums)
            levels = torch.where(weight > 1e-9 * sums[0][-1], moment / weight, levels)
        return levels.sort().values.half()

    def mean_error(self, levels: Tensor) -> float:
        """Squared, of a value that is rounded to these."""
        levels = levels.double()
        nearest = levels[torch.bucketize(self._means, midpoints(levels))]
        squares = (self._means - nearest).square() + self._widths.square() / 12
        return float(self._mass @ squares / self._mass.sum())


def midpoints(levels: Tensor) -> Tensor:
    return (levels[1:] + levels[:-1]) / 2
