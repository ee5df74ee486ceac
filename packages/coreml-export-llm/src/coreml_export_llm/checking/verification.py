"""Run the saved package the way an app would, and compare it with transformers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import coreml_run
from ckpt_run.measuring.fidelity import Stream
from ckpt_run.measuring.reference import Reference
from ckpt_run.metrics import LogitMetrics
from ckpt_run.weights import Floats
from coreml_export_llm.options import ExportOptions
from coreml_export_llm.program.export_plan import Plan
from coreml_export_llm.program.interfaces import OUTPUT
from manifest_common import Check, Row
from manifest_common.terminal import console

_STEPS = 8
# A fault in a few decoding steps hides in the mean of a long prefill, so each phase has a limit
# of its own. It is wider because a mean over so few tokens is noisy.
_PHASE_ALLOWANCE = 4


@dataclass(frozen=True)
class Fidelity:
    overall: LogitMetrics
    phases: dict[str, LogitMetrics]

    def results(self) -> dict[str, Any]:
        phases = {
            name: {"kl": m.kl, "top1": m.top1, "tokens": m.count} for name, m in self.phases.items()
        }
        return {**self.overall.as_dict(), "phases": phases}

    def checks(self, max_kl: float) -> list[Check]:
        return [Check.at_most("kl", self.overall.kl, max_kl)] + [
            Check.at_most(f"kl_{name}", metrics.kl, _PHASE_ALLOWANCE * max_kl)
            for name, metrics in self.phases.items()
        ]


def verify_package(
    package: Path, plan: Plan, rows: list[list[int]], options: ExportOptions
) -> Fidelity:
    given = [Row(row, [1] * len(row)) for row in rows]
    references = Stream(Reference(plan.checkpoint, task="causal").outputs(given))
    model = coreml_run.load(package, backend=options.backend, compute_units=options.compute_units)
    overall = LogitMetrics()
    phases: dict[str, LogitMetrics] = defaultdict(LogitMetrics)
    for index in console.track(range(len(rows)), "Running the package"):
        row, reference = rows[index], references.take(len(rows[index]))
        calls = (
            _cached(model, plan, row) if plan.signature.states else _padded(model, plan, row, index)
        )
        for phase, span, logits in calls:
            phases[phase].add(reference[span], logits)
            if phase != "left_padding":  # those tokens are already counted
                overall.add(reference[span], logits, targets=row[span.start + 1 : span.stop + 1])
    return Fidelity(overall, dict(phases))


def _cached(model: Any, plan: Plan, row: list[int]) -> Iterator[tuple[str, slice, Floats]]:
    """A prefill, a second chunk, then single tokens, all on one state."""
    steps_from = len(row) - min(_STEPS, len(row) // 3)
    prefill = (steps_from + 1) // 2
    switch = plan.arch.rope_switch(plan.signature.context)
    if switch and len(row) > switch:
        # The reference turns the whole row with LongRoPE's long frequencies, so every call must.
        prefill = max(prefill, switch + 1)
        steps_from = max(steps_from, prefill)
    session = coreml_run.Session(model)
    for start, stop in pairwise(sorted({0, prefill, *range(steps_from, len(row) + 1)})):
        phase = "prefill" if start == 0 else "second_chunk" if start < steps_from else "steps"
        yield phase, slice(start, stop), session.feed(row[start:stop])


def _padded(
    model: Any, plan: Plan, row: list[int], index: int
) -> Iterator[tuple[str, slice, Floats]]:
    """Each row padded on the right, and the start of the first one padded on the left too."""
    context = plan.signature.context

    def run(ids: list[int], start: int) -> Floats:
        real = slice(start, start + len(ids))
        tokens = np.full((1, context), plan.special.pad or 0, np.int32)
        mask = np.zeros((1, context), np.int32)
        tokens[0, real], mask[0, real] = ids, 1
        logits: Floats = model.predict({"input_ids": tokens, "attention_mask": mask})[OUTPUT]
        return logits[0, real]

    yield "right_padding", slice(0, len(row)), run(row, 0)
    if index == 0:
        length = min(len(row), context * 3 // 4)
        switch = plan.arch.rope_switch(context)
        if switch and len(row) > switch:
            length = max(length, switch + 1)
        yield "left_padding", slice(0, length), run(row[:length], context - length)
