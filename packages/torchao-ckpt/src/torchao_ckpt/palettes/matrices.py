"""One matrix in the coordinates in which it is rounded, a slab of rows at a time."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ckpt_run.format.tiered_values import hadamard
from ckpt_run.format.tiers import part_of
from ckpt_run.rounding.feedback import Feedback
from ckpt_run.running.spool import Spool
from ckpt_run.running.stored import StoredWeights
from manifest_common import ToolError
from torchao_ckpt.palettes.fitting import Slab
from torchao_ckpt.palettes.sensitivity import Sensitivity
from torchao_ckpt.selection.palette_shapes import Part, Shape

SLAB_VALUES = 2**22
# More than GPTQ's usual 0.01: the rows are few, and other text will come.
_DAMPING, _TABLE_DAMPING = 0.05, 0.15
_COLUMN_RANGE = 32.0
# The model's own text uses fewer rare tokens than real text does.
_FLATTENING = 0.6


class PreparedMatrix:
    """Made once from a sensitivity, which it uses up. Its error feedback waits in `spool`."""

    def __init__(
        self, stored: StoredWeights, shape: Shape, found: Sensitivity, spool: Spool, seed: int
    ) -> None:
        self._stored, self._shape, self._spool = stored, shape, spool
        self._layout, self._device = shape.widest, found.hessian.device
        self._slab_rows = max(1, SLAB_VALUES // self._layout.width)

        self._row_costs = found.rows
        if shape.is_table:
            flat = found.rows.pow(_FLATTENING)
            self._row_costs = (found.rows + flat / flat.sum()) / 2
        ranked = torch.arange(self._layout.rows)
        if self._layout.ordered:
            ranked = self._row_costs.argsort(descending=True, stable=True).cpu()
        self._part_rows = ranked.split([tier.rows for tier in self._layout.tiers])

        # Damped first: after a table's mixing, one direction would set the mean.
        hessian, diagonal = found.hessian, found.hessian.diagonal()
        damping = _TABLE_DAMPING if shape.is_table else _DAMPING
        diagonal.copy_(diagonal + damping * diagonal.mean())
        # `_transform` is the stored `mixing` or `columns`.
        self._unmix: Tensor | None = None
        if self._layout.transform == "mixing":
            self._transform = self._whitening(seed)
            self._unmix = torch.linalg.inv(self._transform.double()).float().to(self._device)
            mixing = self._transform.float().to(self._device)
            hessian.copy_(mixing @ hessian @ mixing.T)
        else:
            self._transform = self._column_sizes()
            columns = self._transform.float()
            hessian.copy_(self._rotated(hessian.mul_(columns)).T)
            hessian.copy_(self._rotated(hessian.mul_(columns)))

        feedback = Feedback.of(hessian, 1e-5)
        self._column_costs = feedback.importance * hessian.diagonal().mean()
        waiting = feedback.order, feedback.spread, feedback.importance
        self._feedback = [spool.append(tensor) for tensor in waiting]

    def losses(self) -> dict[Part, dict[int, float]]:
        """The KL that each width is predicted to add, for each part."""
        losses = {}
        for number, ids in enumerate(self._part_rows):
            sums = dict.fromkeys(self._shape.widths(number), 0.0)
            for slab in self._slabs(ids.sort().values, self._layout.tiers[number].group):
                for bits in sums:
                    sums[bits] += slab.loss(bits)
            losses[self._shape.name, number] = sums
        return losses

    def round(self, widths: Mapping[Part, int]) -> Iterator[dict[str, Tensor]]:
        """The stored parts, a slab of rows at a time and in order."""
        layout = self._shape.layout(widths)
        tier_rows = [
            torch.cat([self._part_rows[number] for number in run]).sort().values
            for run in self._shape.runs(widths)
        ]
        yield {str(layout.transform): self._transform}
        if layout.ordered:
            yield {"order": torch.cat(tier_rows).argsort().int()}
        feedback = Feedback(*map(self._spool.read, self._feedback))
        for number, (ids, tier) in enumerate(zip(tier_rows, layout.tiers, strict=True)):
            for slab in self._slabs(ids, tier.group):
                parts = slab.round(tier.bits, feedback)
                yield {part_of(kind, number): part for kind, part in parts.items()}

    def _slabs(self, ids: Tensor, group: int) -> Iterator[Slab]:
        """The rows `ids`, which ascend, in slabs of whole groups."""
        for some in ids.split(max(1, self._slab_rows // group) * group):
            if self._unmix is None:
                values = self._rotated(self._read(some) / self._transform)
            else:
                values = self._read(some) @ self._unmix
            costs = self._row_costs[some.to(self._device)]
            # A row that the text never uses still shapes its palette a little.
            costs = costs + 1e-3 * costs.mean() + 1e-30
            yield Slab(values, costs, self._column_costs, group, self._layout.row_scales)

    def _read(self, ids: Tensor) -> Tensor:
        """Ascending rows of the [out, in] matrix. One slab's span is mapped at a time."""
        key, pieces = self._shape.name, []
        _, counts = (ids // self._slab_rows).unique_consecutive(return_counts=True)
        for near in ids.split(counts.tolist()):
            weight = self._stored.read(key)
            pieces.append((weight.T if self._layout.transposed else weight)[near].contiguous())
        values = torch.cat(pieces)
        if not values.isfinite().all():
            raise ToolError(f"{key} holds NaN or infinity; repair the checkpoint")
        return values.to(self._device, torch.float32)

    def _unit_rows(self) -> Iterator[Tensor]:
        for ids in torch.arange(self._layout.rows).split(self._slab_rows):
            yield torch.nn.functional.normalize(self._read(ids), dim=1)

    def _rotated(self, values: Tensor) -> Tensor:
        block = torch.from_numpy(hadamard(self._layout.rotation)).to(self._device)
        return (values.reshape(-1, len(block)) @ block).view(values.shape)

    def _column_sizes(self) -> Tensor:
        """Columns of one size, rotated together, are nearly normal: no outlier wastes a level."""
        sizes = torch.stack([rows.square().sum(0) for rows in self._unit_rows()]).sum(0).sqrt()
        return (sizes / sizes.max()).nan_to_num(1).clamp(min=1 / _COLUMN_RANGE).half()

    def _whitening(self, seed: int) -> Tensor:
        """A table's rows share a few strong directions, which would use up every palette's range.

        The table is stored with those taken out and the rest rotated. This matrix puts them back.
        """
        moments = torch.zeros(self._layout.width, self._layout.width, device=self._device)
        for rows in self._unit_rows():
            moments += rows.T @ rows
        energy, axes = torch.linalg.eigh(moments.cpu().double())
        root = axes * energy.clamp(min=1e-4 * float(energy[-1]) + 1e-30).sqrt() @ axes.T
        noise = torch.randn(root.shape, generator=torch.Generator().manual_seed(seed))
        mixing = torch.linalg.qr(noise).Q @ root.float()
        # It enlarges no vector, so the head's input still fits float16.
        return torch.as_tensor(mixing / torch.linalg.matrix_norm(mixing, 2)).half()
