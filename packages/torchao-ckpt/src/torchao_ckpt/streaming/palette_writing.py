"""Write a palette checkpoint: saved sensitivities, widths, the plan, and rounding."""

from collections.abc import Sequence

import torch

from ckpt_run.running.footprint import RowSizes
from ckpt_run.running.loading import StreamedModel
from manifest_common import Output, Row
from manifest_common.terminal import console
from torchao_ckpt.palettes import sensitivity
from torchao_ckpt.palettes.solving import SavedSensitivities, prepare_matrices
from torchao_ckpt.streaming.budget import Budget, Losses
from torchao_ckpt.streaming.writing import Written, write_checkpoint


def write_palettes(
    budget: Budget, rows: Sequence[Row], seed: int, out: Output, device: torch.device
) -> Written:
    checkpoint, scratch = budget.checkpoint, out.path.parent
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
    return Written(plan, results)
