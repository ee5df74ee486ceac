"""Choose a cut, repair it, and measure it: before it is written, and again afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ckpt_prune.cuts.candidates import Drop, propose
from ckpt_prune.cuts.selection import Search
from ckpt_prune.scoring.calibration import Split, Tokens, count_tokens
from ckpt_prune.scoring.influence import boundary_distances
from ckpt_prune.scoring.judge import Judge, compare
from ckpt_prune.scoring.loading import load_stack
from ckpt_prune.scoring.quality import Quality
from ckpt_prune.scoring.repair import Stored, Weights, fit_repair, substituted
from ckpt_prune.scoring.stack import Stack
from ckpt_prune.structure.anatomy import Anatomy
from manifest_common.terminal import console

# The best cut before repair is not always the best after it.
FINALISTS = 2

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass
class _Trial:
    drop: Drop
    method: str
    unrepaired: Quality
    repaired: Quality | None = None
    weights: Weights | None = None  # set only if they help

    @property
    def quality(self) -> Quality:
        return self.repaired if self.repaired and self.weights else self.unrepaired


@dataclass(frozen=True)
class Outcome:
    """The chosen cut. `replaced` holds the repaired tensors' bytes, under their source names."""

    dropped: Drop
    replaced: dict[str, bytes]
    quality: Quality
    reference: Quality
    report: dict[str, Any]
    held_out: Sequence[Tokens]
    reference_states: Sequence[torch.Tensor]


@torch.no_grad()
def find_cut(
    anatomy: Anatomy, wanted: Drop | Search, rows: Split, repair: bool, device: str, dtype: str
) -> Outcome:
    """Settle which layers go, and what to fold into the ones before them."""
    stack = load_stack(anatomy, device, dtype)
    if isinstance(wanted, Search):
        distances = boundary_distances(stack, stack.batches(rows.ranking))
        proposals = propose(distances, wanted.count, wanted.allowed)
    else:
        proposals = {wanted: "position"}
    shared = max(0, min(drop[0] for drop in proposals) - 1)
    judge = Judge(stack, stack.batches(rows.held_out), shared)
    trials = [
        _Trial(drop, method, judge.quality(drop))
        for drop, method in console.track(proposals.items(), "Judging cuts", len(proposals))
    ]
    trials.sort(key=lambda trial: trial.unrepaired.harm)
    if repair:
        _repair(stack, judge, trials[:FINALISTS], rows.fit, _stored_types(anatomy))
    best = min(trials, key=lambda trial: trial.quality.harm)
    replaced = {
        f"{anatomy.prefix}.{index}.{name}": value.view(torch.uint8).numpy().tobytes()
        for (index, name), value in (best.weights or {}).items()
    }
    report = {
        "method": best.method,
        "fit_tokens": count_tokens(rows.fit),
        "held_out_tokens": count_tokens(rows.held_out),
        "unrepaired": best.unrepaired.to_dict(),
        "repair": _verdict(best, repair),
        "repaired_tensors": sorted(replaced),
        "candidates": [_describe(trial) for trial in trials],
    }
    whole = judge.quality(())
    return Outcome(best.drop, replaced, best.quality, whole, report, rows.held_out, judge.reference)


@torch.no_grad()
def measure_written(written: Anatomy, outcome: Outcome, device: str, dtype: str) -> Quality:
    """Load the output as its users will, and measure it on the held-out rows."""
    stack = load_stack(written, device, dtype)
    batches = stack.batches(outcome.held_out)
    states = [stack.run(batch, batch.embedded, range(written.depth)) for batch in batches]
    # The final norm and head are the input's own, so they serve for both sets of states.
    return compare(stack, batches, outcome.reference_states, states)


def _repair(
    stack: Stack, judge: Judge, trials: Sequence[_Trial], rows: Sequence[Tokens], stored: Stored
) -> None:
    batches = stack.batches(rows)
    shared = max(0, min(trial.drop[0] for trial in trials) - 1)
    starts = [
        stack.run(batch, batch.embedded, range(shared))
        for batch in console.track(batches, "Reading rows", len(batches))
    ]
    for trial in console.track(trials, "Repairing", len(trials)):
        if weights := fit_repair(stack, batches, starts, shared, trial.drop, stored):
            with substituted(stack, weights):
                trial.repaired = judge.quality(trial.drop)
            if trial.repaired.improves_on(trial.unrepaired):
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
        "unrepaired": trial.unrepaired.to_dict(),
        "repaired": trial.repaired and trial.repaired.to_dict(),
    }
