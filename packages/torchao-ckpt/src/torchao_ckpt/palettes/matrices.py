"""One matrix in the coordinates in which it is rounded, a slab of rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ckpt_run.format.palette_values import hadamard
from ckpt_run.format.palettes import PaletteLayout, Tier
from ckpt_run.rounding.feedback import Feedback
from ckpt_run.running.stored import StoredWeights
from manifest_common import ToolError
from torchao_ckpt.palettes.fitting import Rows
from torchao_ckpt.palettes.sensitivity import Sensitivity

# More than GPTQ's usual 0.01: the rows are few, and other text will come.
_DAMPING, _TABLE_DAMPING = 0.05, 0.15
_COLUMN_RANGE = 32.0
# The model's own text uses fewer rare tokens than real text does.
_FLATTENING = 0.6
_SLAB_VALUES = 2**22


class Matrix:
    """`transform` is the stored `columns` or `mixing`. `layout` says which, and gives the shape."""

    def __init__(
        self,
        stored: StoredWeights,
        key: str,
        layout: PaletteLayout,
        sensitivity: Sensitivity,
        is_table: bool,
        seed: int,
    ) -> None:
        self._stored, self._key, self._layout = stored, key, layout
        self._device, hessian = sensitivity.hessian.device, sensitivity.hessian
        self.costs = sensitivity.rows
        if is_table:
            flat = self.costs.pow(_FLATTENING)
            self.costs = (self.costs + flat / flat.sum()) / 2
        identity = torch.eye(layout.width, device=self._device)
        # Damped first: after a table's mixing, one direction would set the mean.
        damping = _TABLE_DAMPING if is_table else _DAMPING
        hessian = hessian + damping * hessian.diagonal().mean() * identity
        self._unmix: Tensor | None = None
        if layout.transform == "mixing":
            self.transform = self._whitening(seed)
            self._unmix = torch.linalg.inv(self.transform.double()).float().to(self._device)
            mixing = self.transform.float().to(self._device)
            hessian = mixing @ hessian @ mixing.T
        else:
            # Columns of one size, rotated together, are nearly normal: no outlier wastes a level.
            sizes = (
                torch.stack([_unit_rows(rows).square().sum(0) for rows in self._slabs()])
                .sum(0)
                .sqrt()
            )
            self.transform = (sizes / sizes.max()).nan_to_num(1).clamp(min=1 / _COLUMN_RANGE).half()
            columns = self.transform.float()
            hessian = self._rotated(self._rotated(hessian * columns).T * columns)
        self._feedback = Feedback(hessian, 1e-5)
        self._column_costs = self._feedback.importance * hessian.diagonal().mean()

    def _rotated(self, values: Tensor) -> Tensor:
        block = torch.from_numpy(hadamard(self._layout.rotation)).to(self._device)
        return (values.reshape(-1, len(block)) @ block).view(values.shape)

    def _slabs(self) -> Iterator[Tensor]:
        """The [out, in] matrix."""
        step = max(1, _SLAB_VALUES // self._layout.width)
        for start in range(0, self._layout.rows, step):
            rows = slice(start, start + step)
            if self._layout.transposed:
                values = self._stored.read(self._key).T[rows].contiguous()
            else:
                values = self._stored.read(self._key, [rows])
            if not values.isfinite().all():
                raise ToolError(f"{self._key} holds NaN or infinity; repair the checkpoint")
            yield values.to(self._device, torch.float32)

    def _whitening(self, seed: int) -> Tensor:
        """A table's rows share a few strong directions, which would use up every palette's range.

        The table is stored with those taken out and the rest rotated. This matrix puts them back.
        """
        moments = torch.as_tensor(sum((x := _unit_rows(rows)).T @ x for rows in self._slabs()))
        energy, axes = torch.linalg.eigh(moments.cpu().double())
        root = axes * energy.clamp(min=1e-4 * float(energy[-1]) + 1e-30).sqrt() @ axes.T
        noise = torch.randn(root.shape, generator=torch.Generator().manual_seed(seed))
        mixing = torch.linalg.qr(noise).Q @ root.float()
        # It enlarges no vector, so the head's input still fits float16.
        return torch.as_tensor(mixing / torch.linalg.matrix_norm(mixing, 2)).half()

    def rows(self, ids: Tensor, group: int) -> Iterator[Rows]:
        """The rows `ids`, which ascend, in slabs of whole groups."""
        size = max(1, _SLAB_VALUES // self._layout.width // group) * group
        held, start, given = torch.empty(0, self._layout.width, device=self._device), 0, 0
        for slab in self._slabs():
            wanted = ids[(start <= ids) & (ids < start + len(slab))] - start
            held, start = torch.cat([held, slab[wanted.to(self._device)]]), start + len(slab)
            while len(held) >= size or (len(held) and given + len(held) == len(ids)):
                values, held = held[:size], held[size:]
                values = (
                    self._rotated(values / self.transform)
                    if self._unmix is None
                    else values @ self._unmix
                )
                costs = self.costs[ids[given : given + len(values)].to(self._device)]
                given += len(values)
                # A row that the text never uses still shapes its palette a little.
                costs = costs + 1e-3 * costs.mean() + 1e-30
                yield Rows(values, costs, self._column_costs, group, self._layout.row_scales)

    def round(self, ids: Tensor, tier: Tier) -> Iterator[dict[str, Tensor]]:
        for rows in self.rows(ids, tier.group):
            yield rows.round(tier.bits, self._feedback)


def _unit_rows(values: Tensor) -> Tensor:
    return torch.nn.functional.normalize(values, dim=1)
