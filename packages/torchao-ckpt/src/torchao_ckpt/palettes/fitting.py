"""The palettes of some rows, by weighted k-means on histograms, and the rounding to them."""

from functools import cached_property

import torch
from torch import Tensor

from ckpt_run.format.packing import pack
from ckpt_run.format.tiers import INT8_BITS
from ckpt_run.rounding.feedback import Feedback

_BINS = 1024
_STEPS = 24
_SCALE_RANGE = 64.0
_FLOAT16_SMALLEST = 2.0**-24


class Slab:
    """A run of rows, with the cost of a squared error in each row and in each column."""

    def __init__(
        self, values: Tensor, row_costs: Tensor, column_costs: Tensor, group: int, row_scales: bool
    ) -> None:
        self._values, self._row_costs, self._column_costs = values, row_costs, column_costs
        self._groups, self._row_scales = len(values) // group, row_scales

    @cached_property
    def _scale(self) -> Tensor:
        """At least 1, so that a product is no larger before it is scaled than after."""
        if not self._row_scales:
            return self._values.new_ones(len(self._values), 1)
        sizes = torch.linalg.vector_norm(self._values, dim=1).view(self._groups, -1)
        least = torch.maximum(sizes.amin(1), sizes.amax(1) / _SCALE_RANGE).clamp(min=1e-30)
        return torch.div(sizes, least[:, None]).clamp(min=1).half().float().view(-1, 1)

    @cached_property
    def _int8_scale(self) -> Tensor:
        steps = self._values.abs().amax(1, keepdim=True) / 127
        return steps.half().float().clamp(min=_FLOAT16_SMALLEST)

    @cached_property
    def _histogram(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each group and bin: the cost in it, its mean value and its width.

        Bins widen away from zero, so that one far value does not coarsen them for the rest.
        """
        x = (self._values / self._scale).view(self._groups, -1).cpu()
        costs = (self._row_costs[:, None] * self._scale.square() * self._column_costs).cpu()
        unit = x.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
        places = (x / unit).asinh_()
        reach = places.abs().amax(1, keepdim=True).clamp(min=1e-3) * 1.001
        bins = places.mul_(_BINS / 2 / reach).add_(_BINS / 2).long()
        mass, moment = (
            x.new_zeros(self._groups, _BINS).scatter_add_(1, bins, weights).double()
            for weights in (costs.view_as(x), costs.view_as(x) * x)
        )
        edges = (torch.linspace(-1, 1, _BINS + 1) * reach).double().sinh() * unit
        means = torch.where(mass > 0, moment / mass, (edges[:, 1:] + edges[:, :-1]) / 2)
        return mass, means.clamp(edges[:, :-1], edges[:, 1:]), edges.diff()

    def _palettes(self, bits: int) -> Tensor:
        mass, means, widths = self._histogram
        # With many levels, the best lie as densely as the cube root of the density.
        spread = (mass * widths.square()).pow(1 / 3).cumsum(1)
        quantiles = (torch.arange(2**bits) + 0.5) / 2**bits * spread[:, -1:]
        levels = means.gather(1, torch.searchsorted(spread, quantiles).clamp(max=_BINS - 1))
        sums = [torch.nn.functional.pad(each.cumsum(1), (1, 0)) for each in (mass, mass * means)]
        first = torch.zeros(len(levels), 1, dtype=torch.long)
        for _ in range(_STEPS):
            cuts = torch.searchsorted(means, _midpoints(levels))
            cuts = torch.cat([first, cuts, first + _BINS], dim=1)
            weight, moment = (each.gather(1, cuts).diff() for each in sums)
            levels = torch.where(weight > 1e-9 * sums[0][:, -1:], moment / weight, levels)
        return levels.sort().values.half()

    def loss(self, bits: int) -> float:
        """The KL that this width is predicted to add. It ranks well, and is too low."""
        if bits == INT8_BITS:
            squares = self._row_costs @ self._int8_scale.square() * self._column_costs.sum() / 12
            return float(squares) / 2
        mass, means, widths = self._histogram
        levels = self._palettes(bits).double()
        nearest = levels.gather(1, torch.searchsorted(_midpoints(levels), means))
        return float((mass * ((means - nearest).square() + widths.square() / 12)).sum()) / 2

    def round(self, bits: int, feedback: Feedback) -> dict[str, Tensor]:
        """The stored parts."""
        if bits == INT8_BITS:
            scale = self._int8_scale
            values = feedback.round(self._values / scale, lambda _, x: x.round().clamp_(-127, 127))
            return {"qdata": values.to(torch.int8), "scale": scale.half().flatten()}

        palette = self._palettes(bits)
        levels = palette.float().to(self._values.device)
        bounds = _midpoints(levels)

        def nearest(_: int, column: Tensor) -> Tensor:
            places = torch.searchsorted(bounds, column.view(self._groups, -1))
            return levels.gather(1, places).view(-1)

        values = feedback.round(self._values / self._scale, nearest)
        indices = torch.searchsorted(bounds, values.view(self._groups, -1), out_int32=True)
        qdata = torch.from_numpy(pack(indices.view_as(values).cpu().numpy(), bits))
        scales = {"scale": self._scale.half().flatten()} if self._row_scales else {}
        return {"qdata": qdata, "palette": palette, **scales}


def _midpoints(levels: Tensor) -> Tensor:
    return (levels[:, 1:] + levels[:, :-1]) / 2
