"""From a model and its rows to matrices that are ready to round, and the room that takes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from ckpt_run.measuring.cache import cached, code_in, key_of
from ckpt_run.measuring.fidelity import rows_digest
from ckpt_run.resources import Needs
from ckpt_run.rounding.feedback import SQUARES_HELD
from ckpt_run.running.footprint import FLOAT, Footprint, RowSizes
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.products import HAS_BFLOAT16
from ckpt_run.running.stored import StoredWeights
from manifest_common import Checkpoint, Row
from torchao_ckpt.selection.shapes import Shape
from torchao_ckpt.solver import sensitivity
from torchao_ckpt.solver.ends import head_positions
from torchao_ckpt.solver.matrices import SLAB_VALUES, Matrix, Weight, column_sizes, whitening
from torchao_ckpt.solver.saved import Saved, save, saved_bytes
from torchao_ckpt.solver.sums import Sensitivity

# Whitening a table takes an eigendecomposition in float64.
_MIXING_SQUARES = 14
# Of a slab: its values as read, transformed and rounded, their errors, and the scales tried.
_SLAB_COPIES = 14


@contextmanager
def measured(
    checkpoint: Checkpoint,
    sha256: str | None,
    rows: Sequence[Row],
    names: Sequence[str],
    seed: int,
    device: torch.device,
    scratch: Path | None,
) -> Iterator[Saved]:
    """The sensitivities of these weights. Given the checkpoint's hash, they are measured once."""

    def write(file: IO[bytes]) -> None:
        task = "embed" if checkpoint.is_pooled_decoder else None
        streamed = StreamedModel(checkpoint, device, task=task, keep=False)
        save(sensitivity.measure(streamed, rows, names, scratch, seed), file)
        streamed.close()
        checkpoint.require_unchanged()

    how = seed, device.type, HAS_BFLOAT16, code_in(Path(__file__).parent)
    key = sha256 and key_of("sensitivities", sha256, rows_digest(rows), sorted(names), how)
    with cached(key, write, scratch, "the sensitivities") as file:
        yield Saved(file)


def prepare_matrices(
    checkpoint: Checkpoint, shapes: Sequence[Shape], saved: Saved, seed: int, device: torch.device
) -> dict[str, Matrix]:
    stored, by_input = StoredWeights(checkpoint, device), defaultdict(list)
    for shape in shapes:
        reader = saved.first_readers.get(shape.name, shape.name)
        by_input[reader].append(Weight(stored, shape, device))
    matrices = {}
    for weights in by_input.values():
        transform = _transform(weights, seed)
        for weight in weights:
            find = partial(_sensitivity, saved, weight.shape)
            matrices[weight.shape.name] = Matrix(weight, transform, find)
    return {shape.name: matrices[shape.name] for shape in shapes}


def _transform(weights: Sequence[Weight], seed: int) -> Tensor | None:
    kind = weights[0].shape.widest.transform
    if kind == "mixing":
        return whitening(weights[0], seed)
    return column_sizes(weights) if kind == "columns" else None


def _sensitivity(saved: Saved, shape: Shape) -> Sensitivity:
    if shape.name in saved.first_readers:
        return saved.read(shape.name)
    # Nothing is known of it: it is rounded plainly, and wide.
    return Sensitivity(torch.eye(shape.widest.width), torch.ones(shape.widest.rows))


def solving_needs(
    model: Footprint, shapes: Sequence[Shape], rows: RowSizes, output_bytes: int, is_encoder: bool
) -> Needs:
    """Each block's inputs are gone before the output is written, and the sensitivities stay."""
    layouts = [shape.widest for shape in shapes]
    related = [shape.widest for shape in shapes if is_encoder and not shape.is_table]
    disk = saved_bytes(layouts, (layout.rows for layout in related))
    disk += max(model.depth * model.states(rows.tokens), output_bytes)

    squares = [FLOAT * layout.width**2 for layout in layouts]
    between = [FLOAT * layout.rows**2 for layout in related]
    mixed = [FLOAT * layout.width**2 for layout in layouts if layout.transform == "mixing"]
    gradients = model.states(rows.tokens)
    head = 3 * FLOAT * model.vocabulary * min(head_positions(model.vocabulary), rows.tokens)
    backwards = 3 * model.one_batch(rows) + model.block_squares + 2 * max(squares + between)
    backwards += 3 * max(between, default=0)  # a block's, of which at most two are wide
    measuring = model.recorded(rows) + gradients + head + backwards

    slab = min(SLAB_VALUES, max(layout.rows * layout.width for layout in layouts))
    slab = max([slab, *(layout.rows * layout.width for layout in related)])  # these are held whole
    preparing = max(SQUARES_HELD * max(squares), _MIXING_SQUARES * max(mixed, default=0))
    preparing += (SQUARES_HELD + 2) * max(between, default=0)
    rounding = preparing + 2 * sum(mixed) + _SLAB_COPIES * FLOAT * slab
    return Needs(disk, 0, model.loaded(keep=False) + max(measuring, rounding))
