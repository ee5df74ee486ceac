"""One matrix in the coordinates in which it is rounded, a slab of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ckpt_run.format.tiered_values import hadamard
from ckpt_run.format.tiers import TieredLayout, part_of
from ckpt_run.rounding.feedback import Feedback
from ckpt_run.running import products
from ckpt_run.running.stored import StoredWeights
from manifest_common import ToolError
from torchao_ckpt.selection.shapes import Choice, Part, Precision, Shape
from torchao_ckpt.solver.grids import Parts, Rounded, Sample, Slab, grid_for
from torchao_ckpt.solver.row_feedback import RowFeedback
from torchao_ckpt.solver.sums import Sensitivity

SLAB_VALUES = 2**22
_SAMPLE_VALUES = 2**18  # to fit a palette on
# More than GPTQ's usual 0.01: the rows are few, and other text will come.
_DAMPING, _TABLE_DAMPING = 0.05, 0.1
_COLUMN_RANGE = 32.0
# The model's own text uses fewer rare tokens than real text does.
_FLATTENING = 0.6

# The KL that each choice is predicted to add, for each part. It ranks well, and is too low.
Losses = dict[Part, dict[Choice, float]]


@dataclass(frozen=True)
class _Costs:
    """Of a squared error in each row, and in each column after this feedback."""

    rows: Tensor
    columns: Tensor
    feedback: Feedback
    between_rows: RowFeedback | None = None


class Weight:
    """A stored matrix as [out, in], on a device."""

    def __init__(self, stored: StoredWeights, shape: Shape, device: torch.device) -> None:
        self.shape, self.device, self._stored = shape, device, stored
        self.slab_rows = max(1, SLAB_VALUES // shape.widest.width)
        self.all_rows = torch.arange(shape.widest.rows)

    def read(self, ids: Tensor) -> Tensor:
        """Ascending rows. One slab's span is mapped at a time."""
        key, pieces = self.shape.name, []
        _, counts = (ids // self.slab_rows).unique_consecutive(return_counts=True)
        for near in ids.split(counts.tolist()):
            weight = self._stored.read(key)
            pieces.append(
                (weight.T if self.shape.widest.transposed else weight).index_select(0, near)
            )
        values = torch.cat(pieces).to(self.device, torch.float32)
        if not values.sum().isfinite():
            raise ToolError(f"{key} holds NaN or infinity; repair the checkpoint")
        return values

    def unit_rows(self) -> Iterator[Tensor]:
        for ids in self.all_rows.split(self.slab_rows):
            yield torch.nn.functional.normalize(self.read(ids), dim=1)


def column_sizes(weights: Sequence[Weight]) -> Tensor:
    """Columns of one size, rotated together, are nearly normal: no outlier wastes a level.

    Weights that read one input get the same, so that a package transforms that input once.
    """
    squares = [rows.square().sum(0) for weight in weights for rows in weight.unit_rows()]
    sizes = torch.stack(squares).sum(0).sqrt()
    return (sizes / sizes.max()).nan_to_num(1).clamp(min=1 / _COLUMN_RANGE).half()


def whitening(table: Weight, seed: int) -> Tensor:
    """A table's rows share a few strong directions, which would use up every grid's range.

    The table is stored with those taken out and the rest rotated. This matrix puts them back.
    """
    moments = sum(products.matmul(rows.T, rows) for rows in table.unit_rows())
    energy, axes = torch.linalg.eigh(torch.as_tensor(moments).cpu().double())
    root = axes * energy.clamp(min=1e-4 * float(energy[-1]) + 1e-30).sqrt() @ axes.T
    noise = torch.randn(root.shape, generator=torch.Generator().manual_seed(seed))
    mixing = torch.linalg.qr(noise).Q @ root.float()
    # It enlarges no vector, so the head's input still fits float16.
    return torch.as_tensor(mixing / torch.linalg.matrix_norm(mixing, 2)).half()


class Matrix:
    """`transform` is the stored `mixing` or `columns`. `find` reads the sensitivity anew, since
    those of a whole model would not fit in memory."""

    def __init__(
        self, weight: Weight, transform: Tensor | None, find: Callable[[], Sensitivity]
    ) -> None:
        self.shape, self._weight = weight.shape, weight
        self._transform, self._find = transform, find
        self._layout, self._device = weight.shape.widest, weight.device
        self._ranked = weight.all_rows

    def losses(self) -> Losses:
        """This also ranks the rows, if they may be reordered: the costliest get the first tier."""
        precisions, costs = self.shape.precisions, self._costs(self._weight.all_rows)
        sample = self._sample(self._weight.all_rows, costs)
        grids = [grid_for(precision, sample) for precision in precisions]
        pieces = [
            torch.stack([grid.errors(slab) * slab.row_costs / 2 for grid in grids]).cpu()
            for slab in self._slabs(self._weight.all_rows, costs)
        ]
        by_row = torch.cat(pieces, dim=1).double()
        if self._layout.ordered:
            self._ranked = by_row[0].argsort(descending=True, stable=True)
        sums = torch.nn.functional.pad(by_row[:, self._ranked].cumsum(1), (1, 0)).numpy()
        up_to = dict(zip(precisions, sums, strict=True))

        def loss(start: int, choice: Choice) -> float:
            total = 0.0
            for tier in choice:
                running = up_to[Precision.of(tier)]
                total += running[start + tier.rows] - running[start]
                start += tier.rows
            return total

        losses, start = {}, 0
        for number, part in enumerate(self._layout.tiers):
            choices = self.shape.choices(number)
            losses[self.shape.name, number] = {choice: loss(start, choice) for choice in choices}
            start += part.rows
        return losses

    def whole_parts(self) -> Parts:
        return {} if self._transform is None else {str(self._layout.transform): self._transform}

    def round(self, layout: TieredLayout) -> Iterator[Parts]:
        """The stored parts, a slab of rows at a time and in order."""
        tier_rows = [
            ids.sort().values for ids in self._ranked.split([t.rows for t in layout.tiers])
        ]
        yield self.whole_parts()
        if layout.ordered:
            yield {"order": torch.cat(tier_rows).argsort().int()}
        for number, (ids, tier) in enumerate(zip(tier_rows, layout.tiers, strict=True)):
            for parts in self._round_tier(ids, Precision.of(tier)):
                yield {part_of(kind, number): part for kind, part in parts.items()}

    def _round_tier(self, ids: Tensor, precision: Precision) -> Iterator[Parts]:
        costs = self._costs(ids, precision.block or 1)
        grid = grid_for(precision, self._sample(ids, costs))
        yield grid.shared_parts()
        if costs.between_rows is None:
            yield from (grid.round(slab, costs.feedback)[0] for slab in self._slabs(ids, costs))
            return
        whole = self._slab(ids, costs)

        def round_group(rows: Tensor, aims: Tensor) -> Rounded:
            return grid.round(Slab(aims, whole.row_costs[rows], costs.columns), costs.feedback)

        yield costs.between_rows.round(whole.values, round_group)

    def slabs(self) -> Iterator[tuple[Slab, Feedback]]:
        """All rows in their own order, for a caller that chooses the grid slab by slab."""
        costs = self._costs(self._weight.all_rows)
        return ((slab, costs.feedback) for slab in self._slabs(self._weight.all_rows, costs))

    def _costs(self, ids: Tensor, block: int = 1) -> _Costs:
        """For the rows `ids`, which are rounded together."""
        found = self._find()
        hessian, rows = found.hessian.to(self._device), found.rows.to(self._device)
        if self.shape.is_table:
            flat = rows.pow(_FLATTENING)
            rows = (rows + flat / flat.sum()) / 2
        # Damped first: after a table's mixing, one direction would set the mean.
        diagonal = hessian.diagonal()
        damping = _TABLE_DAMPING if self.shape.is_table else _DAMPING
        diagonal.copy_(diagonal + damping * diagonal.mean())
        if self._transform is not None or self._layout.rotation > 1:
            hessian.copy_(self._input_transformed(hessian).T)
            hessian.copy_(self._input_transformed(hessian))
        feedback = Feedback.of(hessian, 1e-5, block)
        # A row that the text never uses still counts a little.
        rows = rows + 1e-3 * rows.mean() + 1e-30
        columns = feedback.importance * hessian.diagonal().mean()
        if found.between_rows is None:
            return _Costs(rows, columns, feedback)
        between = RowFeedback(rows[ids], found.between_rows[ids][:, ids].to(self._device))
        rows[ids] = between.costs
        return _Costs(rows, columns, feedback, between)

    def _input_transformed(self, x: Tensor) -> Tensor:
        if self._layout.transform == "mixing":
            return products.linear(x, self._factors)
        return self._rotated(x * self._factors)

    @property
    def _factors(self) -> Tensor:
        transform = torch.ones(()) if self._transform is None else self._transform
        return transform.to(self._device, torch.float32)

    def _sample(self, ids: Tensor, costs: _Costs) -> Sample:
        stride = -(-len(ids) * self._layout.width // _SAMPLE_VALUES)
        return Sample(lambda: self._slab(ids[::stride], costs))

    def _slabs(self, ids: Tensor, costs: _Costs) -> Iterator[Slab]:
        return (self._slab(some, costs) for some in ids.split(self._weight.slab_rows))

    def _slab(self, ids: Tensor, costs: _Costs) -> Slab:
        values = self._weight.read(ids)
        if self._layout.transform == "mixing":
            values = products.matmul(values, self._unmix)
        elif self._layout.rotation > 1 or self._transform is not None:
            values = self._rotated(values / self._factors)
        return Slab(values, costs.rows[ids.to(self._device)], costs.columns)

    @cached_property
    def _unmix(self) -> Tensor:
        assert self._transform is not None
        return torch.as_tensor(torch.linalg.inv(self._transform.double())).float().to(self._device)

    def _rotated(self, values: Tensor) -> Tensor:
        block = torch.from_numpy(hadamard(self._layout.rotation)).to(self._device)
        return (values.reshape(-1, len(block)) @ block).view(values.shape)
