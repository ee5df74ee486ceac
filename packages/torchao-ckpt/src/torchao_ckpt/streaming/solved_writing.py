"""Write a checkpoint that fills a budget: sensitivities, a grid for each part, and rounding."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from ckpt_run.running.footprint import RowSizes
from ckpt_run.step import Step
from manifest_common import Check, Row
from manifest_common.terminal import console
from torchao_ckpt.solver.grids import Parts
from torchao_ckpt.solver.matrices import Losses, Matrix
from torchao_ckpt.solver.pricing import Pricing
from torchao_ckpt.solver.solving import measured, prepare_matrices
from torchao_ckpt.streaming.budget import Budget
from torchao_ckpt.streaming.file_plan import Plan
from torchao_ckpt.streaming.writing import Written, write_checkpoint


def write_solved(
    budget: Budget, rows: Sequence[Row], seed: int, step: Step, device: torch.device
) -> Written:
    checkpoint, names = budget.checkpoint, [shape.name for shape in budget.shapes]
    sha256, scratch = step.source.sha256, step.path.parent
    with measured(checkpoint, sha256, rows, names, seed, device, scratch) as saved:
        matrices = prepare_matrices(checkpoint, budget.shapes, saved, seed, device)
        plan = budget.choose({} if budget.limit is None else _losses(matrices))
        results: dict[str, object] = {}
        if budget.download is None:
            results["widths"] = {
                name: [[tier.rows, tier.bits] for tier in layout.tiers]
                for name, layout in plan.layouts.items()
            }
            write_checkpoint(plan, step.staging, device, _rounded(matrices, plan))
        else:
            beside = budget.bundle.zipped_beside_values(plan)
            pricing = Pricing(matrices, budget.bundle.copies, budget.download - beside)
            write_checkpoint(plan, step.staging, device, pricing.round())
            results["download_bytes"] = size = beside + pricing.used
            step.checks.append(Check.at_most("download_bytes", size, budget.download))
    results["calibration_tokens"] = RowSizes.of(rows).tokens
    results["uncalibrated"] = [name for name in names if name not in saved.first_readers]
    return Written(plan, results | budget.bundle.on_device(plan))


def _losses(matrices: Mapping[str, Matrix]) -> Losses:
    losses: Losses = {}
    for matrix in console.track(matrices.values(), "Choosing widths", len(matrices)):
        losses |= matrix.losses()
    return losses


def _rounded(matrices: Mapping[str, Matrix], plan: Plan) -> Iterator[tuple[str, Parts]]:
    for name in console.track(list(matrices), "Rounding"):
        for parts in matrices[name].round(plan.layouts[name]):
            yield name, parts
