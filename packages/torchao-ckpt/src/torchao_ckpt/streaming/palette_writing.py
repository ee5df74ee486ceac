"""Write a palette checkpoint: sample rows, measure on them, choose widths, and round."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from ckpt_run.model import facts
from ckpt_run.sampling.rows import SAMPLES, SEQ_LEN, sample_rows
from manifest_common import Checkpoint, Output
from manifest_common.artifacts.rows import Rows
from torchao_ckpt.palettes.solving import Solver
from torchao_ckpt.selection.recipe import Recipe
from torchao_ckpt.streaming.budget import Budget
from torchao_ckpt.streaming.file_plan import Plan
from torchao_ckpt.streaming.writing import write_checkpoint


def write_palettes(
    checkpoint: Checkpoint,
    budget: Budget,
    recipe: Recipe,
    calib: Rows | None,
    out: Output,
    device: torch.device,
) -> tuple[Plan, Rows | None, dict[str, Any]]:
    """Returns the plan as written, the rows that the model wrote, and what the manifest adds."""
    count, seed = SAMPLES if recipe.samples is None else recipe.samples, recipe.seed or 0
    tokens = count * SEQ_LEN + sum(sum(row.attention_mask) for row in calib or ())
    widths = [shape.widest.width for shape in budget.shapes]
    states = tokens * min(widths) * (facts.depth(checkpoint.require_config()) or 1)
    out.require_space(4 * max(states, sum(width**2 for width in widths)) + (budget.limit or 0))

    own = sample_rows(checkpoint, count, None, seed, device) if count else None
    rows = [*(own or ()), *(calib or ())]
    # Beside the output, since the system's temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=out.staging.parent) as scratch:
        solver = Solver(checkpoint, budget.shapes, Path(scratch), device, seed)
        reached = solver.measure(rows)
        chosen = budget.choose(None if recipe.bits else solver.losses())
        plan = budget.plan(chosen)
        write_checkpoint(checkpoint, plan, out.staging, device, solver.round(chosen))
    results = {
        "widths": {
            name: [[tier.rows, tier.bits] for tier in layout.tiers]
            for name, layout in plan.palettes.items()
        },
        "calibration_tokens": sum(sum(row.attention_mask) for row in rows),
        "uncalibrated": [name for name in plan.palettes if name not in reached],
    }
    return plan, own, results
