"""Measure a model once, predict what each width loses, and round it to the widths chosen."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ckpt_run.format.palettes import part_of
from ckpt_run.running.loading import StreamedModel
from manifest_common import Checkpoint, Row
from manifest_common.terminal import console
from torchao_ckpt.palettes import sensitivity
from torchao_ckpt.palettes.matrices import Matrix
from torchao_ckpt.selection.palette_shapes import Part, Shape


class Solver:
    """Each matrix's sensitivity waits in the folder `scratch` until it is needed."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        shapes: Sequence[Shape],
        scratch: Path,
        device: object,
        seed: int,
    ) -> None:
        self._streamed = StreamedModel(checkpoint, device, keep=False)
        self._shapes, self._scratch, self._seed = shapes, scratch, seed
        self._files = {shape.name: scratch / f"matrix-{i}" for i, shape in enumerate(shapes)}

    def measure(self, rows: Sequence[Row]) -> set[str]:
        """Returns the weights that the rows reached."""
        reached = set()
        keys = list(self._files)
        for key, found in sensitivity.measure(
            self._streamed, rows, keys, self._scratch, self._seed
        ):
            torch.save(vars(found), self._files[key])
            reached.add(key)
        return reached

    def _open(self, shape: Shape) -> tuple[Matrix, list[Tensor]]:
        """The matrix, and the numbers of the rows in each of its parts."""
        layout, file, device = shape.widest, self._files[shape.name], self._streamed.device
        if file.exists():
            found = sensitivity.Sensitivity(**torch.load(file, weights_only=True))
        else:  # nothing is known of it, so it is rounded plainly and kept wide
            identity, ones = torch.eye(layout.width), torch.ones(layout.rows)
            found = sensitivity.Sensitivity(identity.to(device), ones.to(device))
        matrix = Matrix(
            self._streamed.stored, shape.name, layout, found, shape.is_table, self._seed
        )
        ranked = torch.arange(layout.rows)
        if layout.ordered:
            ranked = matrix.costs.argsort(descending=True, stable=True).cpu()
        return matrix, list(ranked.split([tier.rows for tier in layout.tiers]))

    def losses(self) -> dict[Part, dict[int, float]]:
        losses: dict[Part, dict[int, float]] = {}
        for shape in console.track(self._shapes, "Choosing widths"):
            matrix, parts = self._open(shape)
            for number, ids in enumerate(parts):
                sums = losses[shape.name, number] = dict.fromkeys(shape.widths(number), 0.0)
                for rows in matrix.rows(ids.sort().values, shape.widest.tiers[number].group):
                    sums |= {bits: loss + rows.loss(bits) for bits, loss in sums.items()}
        return losses

    def round(self, widths: Mapping[Part, int]) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Each weight's stored parts, a slab of rows at a time and in order."""
        for shape in console.track(self._shapes, "Rounding"):
            (matrix, parts), layout = self._open(shape), shape.layout(widths)
            tiers = [torch.cat([parts[n] for n in run]).sort().values for run in shape.runs(widths)]
            yield shape.name, {layout.transform: matrix.transform}
            if layout.ordered:
                yield shape.name, {"order": torch.cat(tiers).argsort().int()}
            for number, (ids, tier) in enumerate(zip(tiers, layout.tiers, strict=True)):
                for slab in matrix.round(ids, tier):
                    yield shape.name, {part_of(kind, number): part for kind, part in slab.items()}
