"""Check an encoder at each of its lengths: against transformers, or against its float16 source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ckpt_run.measuring.differences import OutputLosses
from ckpt_run.measuring.fidelity import Stream, positions
from coreml_run import inspect_package, open_package
from coreml_run.mlpackage.package import Package
from coreml_w8a8.measuring.calibration import Part, token_sample
from coreml_w8a8.measuring.execution import Runner
from coreml_w8a8.measuring.lengths import layouts_by_length, shortened
from coreml_w8a8.measuring.targets import Target, find_outputs, require_limits_apply, with_spreads
from coreml_w8a8.planning.run_plan import QuantizationPlan
from coreml_w8a8.planning.source import Source
from manifest_common import Check, Row, ToolError
from manifest_common.terminal import console

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference

DEFAULT_MAX_KL = 0.001
DEFAULT_MIN_COSINE = 0.9995
_AT_EVERY_LENGTH = 8  # rows


def check_conversion(
    path: Path,
    reference: Reference,
    rows: Sequence[Row],
    max_kl: float | None,
    min_cosine: float | None,
) -> tuple[dict[str, Any], list[Check]]:
    """Each row runs at the shortest length that holds it, and the first few at all the others,
    cut or padded. The worst length is the one that is judged."""
    source = Source.of(open_package(path))
    targets = find_outputs(source, "auto")
    require_limits_apply(targets, max_kl, min_cosine)
    assert source.layout is not None  # We wrote its inputs.
    layouts, cases = layouts_by_length(source.layout), []
    for index, row in enumerate(map(source.layout.fit, rows)):
        own = next(length for length in layouts if length >= len(row.input_ids))
        for length in layouts if index < _AT_EVERY_LENGTH else [own]:
            cases.append((length, f"row {index + 1}", shortened(row, layouts[length])))

    outputs, expected = Stream(reference.outputs([row for *_, row in cases])), []
    for *_, row in cases:
        values = torch.from_numpy(outputs.take(positions(row, reference.task)))
        if not values.isfinite().all():
            raise ToolError(f"{reference.checkpoint.source.name} itself computes NaN or infinity")
        expected.append(list(values.T.split(1)) if reference.task == "answer" else [values])
    # A few rows may score almost alike, and float16 cannot resolve a tiny spread.
    targets = [
        replace(target, spread=max(target.spread, 1.0)) if target.spread else target
        for target in with_spreads(targets, expected)
    ]
    runner = Runner(source.package, targets)
    limits = (
        DEFAULT_MAX_KL if max_kl is None else max_kl,
        DEFAULT_MIN_COSINE if min_cosine is None else min_cosine,
    )
    found = {length: OutputLosses(targets, *limits) for length in layouts}
    for (length, name, row), wanted in zip(
        console.track(cases, "Verifying"), expected, strict=True
    ):
        found[length].add(wanted, runner.outputs(token_sample(layouts[length], row, name)))
    worst = max(found.values(), key=OutputLosses.strain)
    return worst.results() | _by_length(found), worst.checks()


def check_rules(path: Path) -> Check:
    """Outputs are float32, so their casts are not counted. Nor is a size that `quantize` halves."""
    outputs = open_package(path).function().outputs
    broken = inspect_package(path, target="neural-engine").violations or ()
    for file in (each for each in broken if each.type == "file"):
        console.warn(file.message)
    counted = [each for each in broken if each.type != "file" and each.op not in outputs]
    return Check.at_most("rule_violations", len(counted), 0)


def check_lengths(
    plan: QuantizationPlan,
    targets: Sequence[Target],
    original: Package,
    path: Path,
    samples: Part,
    device: str,
) -> tuple[dict[str, Any], list[Check]]:
    """For `quantize`, whose own check meets only the lengths that its rows fall in.

    The same few rows run at every length. So few may miss the limit by chance, so a length fails
    only if it also loses twice as much on them as the best one.
    """
    layout, function = plan.source.layout, plan.source.flow.function.name
    if layout is None or layout.is_language_model or len(layouts := layouts_by_length(layout)) < 2:
        return {}, []
    shortest = layouts[min(layouts)]
    rows = [shortened(s.row, shortest) for s in islice(samples, _AT_EVERY_LENGTH) if s.row]
    if not rows:
        console.note("the data has no token rows, so only its own lengths are checked")
        return {}, []
    run = partial(Runner, targets=targets, function=function, device=device)
    reference, candidate = run(original), run(open_package(path))
    found = {
        n: OutputLosses(targets, plan.policy.kl_limit, plan.policy.cosine_limit) for n in layouts
    }
    for length, each in console.track(layouts.items(), "Verifying each length", len(layouts)):
        for sample in (token_sample(each, row, f"a row at length {length}") for row in rows):
            found[length].add(reference.finite_outputs(sample), candidate.outputs(sample))
    strains = [fidelity.strain() for fidelity in found.values()]
    limit = max(1.0, 2 * min(strains))
    return _by_length(found), [Check.at_most("strain_at_any_length", max(strains), limit)]


def _by_length(found: dict[int, OutputLosses]) -> dict[str, Any]:
    each = {str(length): fidelity.results() for length, fidelity in found.items()}
    return {"lengths": each} if len(each) > 1 else {}
