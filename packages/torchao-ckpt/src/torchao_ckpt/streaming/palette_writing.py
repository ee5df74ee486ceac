"""Write a palette checkpoint: rows, saved sensitivities, widths, the plan, and rounding."""

import torch

from ckpt_run.resources import Needs
from ckpt_run.running.footprint import Footprint, RowSizes
from ckpt_run.running.loading import StreamedModel
from ckpt_run.sampling.decoding import sampling_needs
from ckpt_run.sampling.rows import row_length, sample_rows
from manifest_common import Output
from manifest_common.artifacts.rows import Rows
from manifest_common.terminal import console
from torchao_ckpt.palettes import sensitivity
from torchao_ckpt.palettes.solving import SavedSensitivities, prepare_matrices, solving_needs
from torchao_ckpt.selection.recipe import Recipe
from torchao_ckpt.streaming.budget import Budget, Losses
from torchao_ckpt.streaming.writing import Written, write_checkpoint


def palette_needs(
    model: Footprint, budget: Budget, recipe: Recipe, calib: Rows | None, device: torch.device
) -> Needs:
    rows, sampling = RowSizes.of(calib), Needs()
    if count := recipe.own_rows:
        length = row_length(budget.checkpoint, count, None, recipe.seed or 0)
        rows += RowSizes(count * length, length)
        sampling = sampling_needs(model, count, length, device).beside_output()
    return sampling.then(solving_needs(model, budget.shapes, rows, budget.largest_folder()))


def write_palettes(
    budget: Budget, recipe: Recipe, calib: Rows | None, out: Output, device: torch.device
) -> Written:
    checkpoint, seed, scratch = budget.checkpoint, recipe.seed or 0, out.path.parent
    own = None
    if recipe.own_rows:
        own = sample_rows(checkpoint, recipe.own_rows, None, seed, device, out.path)
    rows = [*(own or ()), *(calib or ())]

    streamed = StreamedModel(checkpoint, device, keep=False)
    names = [shape.name for shape in budget.shapes]
    saved = SavedSensitivities(sensitivity.measure(streamed, rows, names, scratch, seed), scratch)
    matrices = prepare_matrices(streamed, budget.shapes, saved, scratch, seed)

    losses: Losses = {}
    if budget.limit is not None:
        for matrix in console.track(matrices.values(), "Choosing widths", len(matrices)):
            losses |= matrix.losses()
    widths, plan = budget.choose(losses)

    rounded = (
        (name, parts)
        for name in console.track(names, "Rounding")
        for parts in matrices[name].round(widths)
    )
    write_checkpoint(plan, out.staging, device, rounded)
    results = {
        "widths": {
            name: [[tier.rows, tier.bits] for tier in layout.tiers]
            for name, layout in plan.palettes.items()
        },
        "calibration_tokens": RowSizes.of(rows).tokens,
        "uncalibrated": [name for name in names if name not in saved.names],
    }
    return Written(plan, results, own)
