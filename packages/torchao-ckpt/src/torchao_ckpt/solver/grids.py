"""The grids that a tier can have: what each is predicted to lose, and the rounding to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from ckpt_run.format.packing import pack
from ckpt_run.format.tiers import INT4_BITS
from ckpt_run.rounding.feedback import Feedback, Run
from torchao_ckpt.selection.shapes import INT8, Precision
from torchao_ckpt.solver.palettes import Histogram, midpoints

Parts = dict[str, Tensor]
Rounded = tuple[Parts, Tensor]  # what is stored, and the values that it stands for

_FLOAT16_SMALLEST, _FLOAT16_LARGEST = 2.0**-24, 65504.0
_SCALE_RANGE = 64.0
# The steps from zero to a block's largest value that are tried. Past 8, that value is clipped.
_PEAK_STEPS = (6.8, 7.2, 7.6, 8.0, 8.35, 8.7, 9.1, 9.6)
# An int4 value's squared error, over the square of its block's largest value.
_INT4_ERROR = {32: 0.00108, 64: 0.00115, 128: 0.00120}
# A step of twice its row's RMS would round most of the row to zero.
_COARSEST_STEP = 1.5
# A palette's row that costs so many times what was predicted gets other scales.
_OVERLOAD, _GROWTH, _RETRIES = 3.0, 1.5, 4


@dataclass(frozen=True)
class Slab:
    """A run of rows, with the cost of a squared error in each row and in each column."""

    values: Tensor
    row_costs: Tensor
    column_costs: Tensor


class Grid(Protocol):
    def errors(self, slab: Slab) -> Tensor:
        """Each row's squared error as predicted, weighted with the columns' costs."""

    def shared_parts(self) -> Parts:
        """What the tier stores once."""

    def round(self, slab: Slab, feedback: Feedback) -> Rounded:
        """What the tier stores of these rows, a row of each part for each."""


def grid_for(precision: Precision, sample: "Sample") -> Grid:
    if precision == INT8:
        return Int8()
    return Int4(precision.block) if precision.block else Palette(precision.bits, sample)


def _as_scale(steps: Tensor) -> Tensor:
    """Exact in float16, and not zero."""
    steps = steps.half().float()
    return torch.where(steps == 0, _FLOAT16_SMALLEST, steps)


@dataclass(frozen=True)
class RowScales:
    """All that decides the int8 steps of some rows."""

    peak: Tensor
    rms: Tensor
    cost: Tensor  # of a squared error in one of the row's values

    @classmethod
    def of(cls, slab: Slab) -> "RowScales":
        rms = torch.linalg.vector_norm(slab.values, dim=1) / slab.values.shape[1] ** 0.5
        cost = (slab.row_costs * slab.column_costs.mean()).clamp(min=1e-35)
        return cls(slab.values.abs().amax(1), rms, cost)

    def steps(self, price: float | Tensor) -> Tensor:
        """At one price for the whole model, every weight's error costs the same."""
        coarse = torch.minimum((price / self.cost).sqrt(), _COARSEST_STEP * self.rms)
        return _as_scale(torch.maximum(coarse, self.peak / 127))


@dataclass(frozen=True)
class Int8:
    """With a `price`, steps are coarser than they need be, so that the values compress."""

    price: float = 0.0

    def errors(self, slab: Slab) -> Tensor:
        return RowScales.of(slab).steps(self.price).square() * slab.column_costs.sum() / 12

    def shared_parts(self) -> Parts:
        return {}

    def round(self, slab: Slab, feedback: Feedback) -> Rounded:
        scale = RowScales.of(slab).steps(self.price)
        values = slab.values / scale[:, None]
        values = feedback.round(values, lambda _, x: x.round_().clamp_(-127, 127))
        return {"qdata": values.to(torch.int8), "scale": scale.half()}, values.mul_(scale[:, None])


@dataclass(frozen=True)
class Int4:
    """Symmetric. A block's scale is signed, so that its largest value is on the side of -8."""

    block: int

    def errors(self, slab: Slab) -> Tensor:
        peaks = slab.values.view(len(slab.values), -1, self.block).abs().amax(2)
        costs = slab.column_costs.view(-1, self.block).sum(1)
        return _INT4_ERROR[self.block] * peaks.square() @ costs

    def shared_parts(self) -> Parts:
        return {}

    def round(self, slab: Slab, feedback: Feedback) -> Rounded:
        """`feedback` keeps each block's columns together."""
        rows, width = slab.values.shape
        scales = slab.values.new_empty(width // self.block, rows)
        values = feedback.round_runs(slab.values, self.block, partial(self._best_block, scales))
        codes = (values.view(rows, -1, self.block) / scales.T[..., None]).round_().to(torch.int8)
        qdata = pack(codes.view(rows, width).cpu().numpy(), INT4_BITS)
        return {"qdata": torch.from_numpy(qdata), "scale": scales.T.half()}, values

    def _best_block(self, scales: Tensor, run: Run) -> Tensor:
        """Round with several scales, each with its own feedback, and keep each row's best.

        A scale that is fixed before the feedback fits values that then move.
        """
        low, high = run.aims.aminmax(dim=0)
        peak = torch.where(high > -low, high, low)
        tried = _as_scale(peak / -peak.new_tensor(_PEAK_STEPS)[:, None])  # [scales, N]
        # The block's cost is that of `wanted - spread.T @ values`, a column at a time.
        wanted = run.aims + run.spread.triu(1).T @ run.own
        aims = (wanted[:, None] / tried).flatten(1)
        codes = torch.empty_like(aims)
        for index in range(self.block):
            column = torch.addmv(aims[index], codes[:index].T, run.spread[:index, index], alpha=-1)
            codes[index] = column.round_().clamp_(-8, 7)

        # Given its codes, each scale is then fitted by least squares.
        reached = run.spread.T @ codes
        missed = aims.sub_(reached)
        lean = run.importance @ (missed * reached)
        growth = lean / (run.importance @ reached.square_()).clamp_(min=1e-30)
        cost = (run.importance @ missed.square_() - growth * lean).view_as(tried) * tried.square()
        best = cost.min(0, keepdim=True).indices
        scale = _as_scale((tried * (1 + growth.view_as(tried))).gather(0, best)[0])
        scales[int(run.columns[0]) // self.block] = scale
        chosen = codes.view(self.block, *tried.shape).gather(1, best.expand(self.block, 1, -1))
        return chosen[:, 0] * scale


class Sample:
    """Rows from all over a tier, which shape its one palette."""

    def __init__(self, read: Callable[[], Slab]) -> None:
        self._read = read

    @cached_property
    def fitted(self) -> tuple[Tensor, Histogram]:
        """The size of a row whose scale is 1, and the values of the rows at that size."""
        slab = self._read()
        sizes = torch.linalg.vector_norm(slab.values, dim=1)
        unit = torch.maximum(sizes.min(), sizes.max() / _SCALE_RANGE).clamp(min=1e-30)
        scale = _row_scales(slab, unit)
        costs = slab.row_costs[:, None] * scale.square() * slab.column_costs
        return unit, Histogram(slab.values / scale, costs)


def _row_scales(slab: Slab, unit: Tensor) -> Tensor:
    """At least 1, so that a product is no larger before it is scaled than after."""
    sizes = torch.linalg.vector_norm(slab.values, dim=1, keepdim=True)
    return torch.div(sizes, unit).clamp(1, _FLOAT16_LARGEST).half().float()


class Palette:
    """One for the tier, and a scale for each row."""

    def __init__(self, bits: int, sample: Sample) -> None:
        self._bits, (self._unit, self._histogram) = bits, sample.fitted
        self._levels = self._histogram.levels(2**bits)

    def errors(self, slab: Slab) -> Tensor:
        error = self._histogram.mean_error(self._levels) * slab.column_costs.sum()
        return _row_scales(slab, self._unit)[:, 0].square() * error

    def shared_parts(self) -> Parts:
        return {"palette": self._levels[None]}

    def round(self, slab: Slab, feedback: Feedback) -> Rounded:
        """A huge weight can lie past the palette's end, and feedback then makes its row's error
        grow without bound. Such a row is rounded again, at larger scales."""
        scale, levels = _row_scales(slab, self._unit), self._levels.to(slab.values)
        most = _OVERLOAD * self._histogram.mean_error(self._levels) * slab.column_costs.sum()

        def at(rows: Tensor | slice, scales: Tensor) -> tuple[Tensor, Tensor]:
            return _to_levels(slab.values[rows] / scales, levels, feedback, slab.column_costs)

        values, costs = at(slice(None), scale)
        rows, tried = (costs > most).nonzero()[:, 0], scale.clone()
        costs *= scale[:, 0].square()
        for _ in range(_RETRIES):
            if not len(rows):
                break
            tried = (tried * _GROWTH).clamp(max=_FLOAT16_LARGEST).half().float()
            again, missed = at(rows, tried[rows])
            new_costs = missed * tried[rows, 0].square()
            better = new_costs < costs[rows]
            won = rows[better]
            values[won], costs[won], scale[won] = again[better], new_costs[better], tried[won]
            rows = rows[missed > most]
        indices = torch.bucketize(values, midpoints(levels), out_int32=True).cpu().numpy()
        qdata = torch.from_numpy(pack(indices, self._bits))
        return {"qdata": qdata, "scale": scale.half()[:, 0]}, values.mul_(scale)


def _to_levels(
    values: Tensor, levels: Tensor, feedback: Feedback, column_costs: Tensor
) -> tuple[Tensor, Tensor]:
    """The rounded values, and what each row's error costs."""
    bounds, aims = midpoints(levels), values.new_empty(values.shape[::-1])

    def nearest(column: int, aim: Tensor) -> Tensor:
        aims[column] = aim
        return levels[torch.bucketize(aim, bounds)]

    rounded = feedback.round(values, nearest)
    return rounded, column_costs @ aims.sub_(rounded.T).square_()
