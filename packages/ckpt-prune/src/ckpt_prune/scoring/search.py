"""Choose a cut and repair it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ckpt_prune.cuts.candidates import Drop, propose
from ckpt_prune.cuts.selection import Search
from ckpt_prune.scoring.calibration import Split, count_tokens, judged_task
from ckpt_prune.scoring.influence import boundary_distances
from ckpt_prune.scoring.judge import Judge
from ckpt_prune.scoring.opening import open_stack
from ckpt_prune.scoring.repair import Stored, Weights, fit_repair, substituted
from ckpt_prune.structure.anatomy import Anatomy
from ckpt_run.measuring.fidelity import Fidelity, Task
from ckpt_run.running.stack import Stack
from ckpt_run.running.states import States
from manifest_common import Row, ToolError
from manifest_common.terminal import console

# The best cut before repair is not always the best after it.
FINALISTS = 2

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass
class _Trial:
    drop: Drop
    method: str
    unrepaired: Fidelity
    repaired: Fidelity | None = None
    weights: Weights | None = None  # set only if they help

    @property
    def quality(self) -> Fidelity:
        return self.repaired if self.repaired and self.weights else self.unrepaired


@dataclass(frozen=True)
class Outcome:
    """The chosen cut. `replaced` holds the repaired tensors' bytes, under their source names."""

    dropped: Drop
    replaced: dict[str, bytes]
    quality: Fidelity
    task: Task
    report: dict[str, Any]


@torch.no_grad()
def find_cut(
    anatomy: Anatomy, wanted: Drop | Search, rows: Split, repair: bool, device: str, dtype: str
) -> Outcome:
    """Settle which layers go, and what to fold into the ones before them."""
    stack = open_stack(anatomy, device, dtype)
    task = judged_task(anatomy)
    if isinstance(wanted, Search):
        distances = boundary_distances(stack, rows.ranking, anatomy.is_generative)
        proposals = propose(distances, wanted.count, wanted.allowed)
    else:
        proposals = {wanted: "position"}
    shared = max(0, min(min(drop, default=0) for drop in proposals) - 1)
    judge = Judge(stack, rows.held_out, task, shared)
    trials = [
        _Trial(drop, method, judge.quality(drop))
        for drop, method in console.track(proposals.items(), "Judging cuts", len(proposals))
    ]
    trials.sort(key=lambda trial: trial.unrepaired.loss)
    repair = repair and bool(wanted)
    if repair:
        _repair(stack, judge, trials[:FINALISTS], rows.fit, _stored_types(anatomy))
    best = min(trials, key=lambda trial: trial.quality.loss)
    if not math.isfinite(best.quality.loss):
        raise ToolError("the cut model computes NaN or infinity; drop other layers, or fewer")
    replaced = {
        f"{anatomy.prefix}.{index}.{name}": value.view(torch.uint8).numpy().tobytes()
        for (index, name), value in (best.weights or {}).items()
    }
    report = {
        "method": best.method,
        "fit_tokens": count_tokens(rows.fit),
        "held_out_tokens": count_tokens(rows.held_out),
        "unrepaired": figures(best.unrepaired),
        "repair": _verdict(best, repair),
        "repaired_tensors": sorted(replaced),
        "candidates": [_describe(trial) for trial in trials],
    }
    return Outcome(best.drop, replaced, best.quality, task, report)


def figures(found: Fidelity, *more: str) -> dict[str, float]:
    names = ("perplexity", "kl", "top1", "cosine", *more)
    return {name: value for name, value in found.to_dict().items() if name in names}


def _repair(
    stack: Stack, judge: Judge, trials: Sequence[_Trial], rows: Sequence[Row], stored: Stored
) -> None:
    shared = max(0, min(trial.drop[0] for trial in trials) - 1)
    start = States.embed(stack, rows).through(range(shared), "Reading rows")
    for trial in console.track(trials, "Repairing", len(trials)):
        if weights := fit_repair(start, shared, trial.drop, stored):
            with substituted(stack, weights):
                trial.repaired = new = judge.quality(trial.drop)
            old = trial.unrepaired
            if new.loss < old.loss and (new.perplexity or 0) <= (old.perplexity or 0):
                trial.weights = weights


def _stored_types(anatomy: Anatomy) -> Stored:
    return {
        (placed.layer, placed.inner_name(anatomy.prefix)): _FLOATS[placed.tensor.dtype]
        for placed in anatomy.tensors
        if placed.layer is not None and placed.tensor.dtype in _FLOATS
    }


def _verdict(trial: _Trial, asked: bool) -> str:
    if not asked:
        return "skipped"
    if trial.repaired is None:
        return "impossible"
    return "kept" if trial.weights else "discarded"


def _describe(trial: _Trial) -> dict[str, Any]:
    return {
        "layers": list(trial.drop),
        "method": trial.method,
        "unrepaired": figures(trial.unrepaired),
        "repaired": trial.repaired and figures(trial.repaired),
    }
