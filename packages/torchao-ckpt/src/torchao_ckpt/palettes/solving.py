"""From a model's sensitivities to matrices that are ready to round, and the room that takes."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from ckpt_run.resources import Needs
from ckpt_run.rounding.feedback import SQUARES_HELD
from ckpt_run.running.footprint import FLOAT, Footprint, RowSizes
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.spool import Spool
from manifest_common.terminal import console
from torchao_ckpt.palettes.matrices import SLAB_VALUES, PreparedMatrix
from torchao_ckpt.palettes.sensitivity import Sensitivity, head_positions
from torchao_ckpt.selection.palette_shapes import Shape

# Whitening a table takes an eigendecomposition in float64.
_MIXING_SQUARES = 14
# Of a slab: its values, and its histogram's places, bins and costs.
_SLAB_COPIES = 14


class SavedSensitivities:
    """They take `4 * width²` bytes each, so they wait on disk."""

    def __init__(self, measured: Iterable[tuple[str, Sensitivity]], scratch: Path | None) -> None:
        self._spool = Spool(scratch)
        self.names: list[str] = []
        for name, found in measured:
            self._spool.append(found.hessian)
            self._spool.append(found.rows)
            self.names.append(name)

    def take_all(self) -> Iterator[tuple[str, Sensitivity]]:
        """The last one first, so that the file shrinks as it is read."""
        for name in reversed(self.names):
            rows = self._spool.pop()
            yield name, Sensitivity(self._spool.pop(), rows)


def prepare_matrices(
    streamed: StreamedModel,
    shapes: Sequence[Shape],
    saved: SavedSensitivities,
    scratch: Path | None,
    seed: int,
) -> dict[str, PreparedMatrix]:
    by_name, spool, prepared = {shape.name: shape for shape in shapes}, Spool(scratch), {}
    for name, found in console.track(saved.take_all(), "Preparing matrices", len(saved.names)):
        prepared[name] = PreparedMatrix(streamed.stored, by_name[name], found, spool, seed)
    for shape in shapes:
        if shape.name not in prepared:  # nothing is known of it: it is rounded plainly, and wide
            identity = torch.eye(shape.widest.width, device=streamed.device)
            unknown = Sensitivity(identity, identity.new_ones(shape.widest.rows))
            prepared[shape.name] = PreparedMatrix(streamed.stored, shape, unknown, spool, seed)
    return {name: prepared[name] for name in by_name}


def solving_needs(
    model: Footprint, shapes: Sequence[Shape], rows: RowSizes, output_bytes: int
) -> Needs:
    """Each block's inputs are gone before the output is written, and the matrices' files stay."""
    layouts = [shape.widest for shape in shapes]
    saved = sum(FLOAT * (layout.width * (layout.width + 3) + layout.rows) for layout in layouts)
    disk = saved + max(model.depth * model.states(rows.tokens), output_bytes)

    squares = [FLOAT * layout.width**2 for layout in layouts]
    mixed = [FLOAT * layout.width**2 for layout in layouts if layout.transform == "mixing"]
    gradients = model.states(rows.tokens)
    head = 3 * FLOAT * model.vocabulary * min(head_positions(model.vocabulary), rows.tokens)
    backwards = 3 * model.one_batch(rows) + model.block_squares + 2 * max(squares)
    measuring = model.recorded(rows) + gradients + head + backwards

    slab = min(SLAB_VALUES, max(layout.rows * layout.width for layout in layouts))
    preparing = max(SQUARES_HELD * max(squares), _MIXING_SQUARES * max(mixed, default=0))
    rounding = preparing + 2 * sum(mixed) + _SLAB_COPIES * FLOAT * slab
    return Needs(disk, 0, model.loaded(keep=False) + max(measuring, rounding))
