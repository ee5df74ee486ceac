"""The readable form of each report, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from manifest_common.disk.sizes import format_size
from manifest_common.terminal.console import (
    format_check,
    format_table,
    format_value,
    printable,
    total_rows,
)

if TYPE_CHECKING:
    from ckpt_run.measuring.task_metrics import TaskMetric
    from coreml_run.analysis.neural_engine import Violation
    from coreml_run.commands.comparison import Comparison
    from coreml_run.commands.inspection import Inspection
    from coreml_run.commands.prediction import Prediction
    from coreml_run.commands.total import CheckpointComparison
    from manifest_common import Check

_SHOWN = 8


def format_inspection(report: Inspection) -> str:
    summary: list[tuple[str, object]] = [("package", report.package)]
    if len(report.functions) > 1:
        summary.append(("function", f"{report.function} (of {', '.join(report.functions)})"))
    summary.append(("minimum OS", report.minimum_os))
    if report.interface:
        summary.append(("interface", report.interface))
    summary.append(("weights", format_size(sum(report.weight_bytes.values()))))
    if report.states:
        summary.append(("states", format_size(report.state_bytes)))
    summary.append(("int8 share", f"{report.int8_share:.1%}"))
    groups = {"input": report.inputs, "state": report.states, "output": report.outputs}
    ports = [
        (f"{role} (optional)" if port.optional else role, port.name, port.type, port.shape)
        for role, group in groups.items()
        for port in group
    ]
    weights = [(name, format_size(size)) for name, size in report.weight_bytes.items()]
    parts = [(name, format_size(size)) for name, size in report.parts.items()]
    sections = [
        format_table(summary),
        format_table(ports, ("role", "name", "type", "shape")),
        format_table(parts, ("part", "weights")) if parts else "",
        format_table(weights, ("weight format", "size")) if weights else "",
        format_table(report.ops.items(), ("op", "count")),
        *(
            f"warning: {printable(_some(hazard.subjects))}: {hazard.message}\n  {hazard.source}"
            for hazard in report.warnings
        ),
        *(() if report.violations is None else _violations(report.violations)),
    ]
    return "\n\n".join(filter(None, sections))


def _violations(violations: Sequence[Violation]) -> Iterator[str]:
    """Each rule with its ops, and then the counts, which stay on the screen."""
    rules: dict[str, list[Violation]] = {}
    for violation in violations:
        rules.setdefault(violation.rule, []).append(violation)
    for rule, found in rules.items():
        rows = [(v.op, v.type, v.function, v.package) for v in found]
        table = format_table(rows, ("op", "type", "function", "package"))
        yield f"rule {rule}: {found[0].message}\n  {found[0].source}\n{table}"
    counts = ", ".join(f"{rule} ({len(found):,})" for rule, found in rules.items())
    yield (
        f"Neural Engine: {f'broken rules: {counts}' if rules else 'no op breaks a rule'}. "
        "This is read from the graph; only a device shows where an op runs."
    )


def format_comparison(report: Comparison) -> str:
    summary: list[tuple[str, object]] = [
        ("reference", report.reference),
        ("candidate", report.candidate),
        ("samples", report.samples),
    ]
    summary += _metric_rows(report.task_metric) + _check_rows(report.checks)
    measures = dict.fromkeys(key for output in report.outputs.values() for key in output)
    rows = [(key, *(output.get(key) for output in report.outputs.values())) for key in measures]
    findings = [_divergence(report)]
    for side, overflows in report.overflows.items():
        findings += [f"In the {side}, {overflow.describe()}." for overflow in overflows[:_SHOWN]]
        if len(overflows) > _SHOWN:
            findings.append(f"The {side} has {len(overflows) - _SHOWN} more; --json lists them.")
    tables = format_table(summary), format_table(rows, ("measure", *map(printable, report.outputs)))
    return "\n\n".join([*tables, "\n".join(map(printable, findings))])


def format_checkpoint_comparison(report: CheckpointComparison) -> str:
    summary = [("candidate", report.candidate), ("output", f"{report.output} ({report.task})")]
    metric, checks = _metric_rows(report.task_metric), _check_rows(report.checks)
    return format_table([*total_rows(report.total), *metric, *summary, *checks])


def _metric_rows(metric: TaskMetric | None) -> list[tuple[str, object]]:
    return metric.table_rows() if metric else []


def _check_rows(checks: Sequence[Check]) -> list[tuple[str, object]]:
    return [
        (f"check {check.name}", f"{'passed' if check.passed else 'failed'}: {format_check(check)}")
        for check in checks
    ]


def format_prediction(prediction: Prediction) -> str:
    shown = (
        item for item in prediction.outputs.items() if item[1] is not False and item[0] != "line"
    )
    rows = [(f"  {name}", _summary(value)) for name, value in shown]
    return f"{printable(prediction.sample)}\n{format_table(rows)}"


def _divergence(report: Comparison) -> str:
    if not report.matched_values:
        return "No op-by-op trace: it needs the torch backend, like inputs and shared value names."
    traced = f"On the worst sample ({report.worst_sample})"
    if (first := report.divergence) is None:
        return f"{traced}, all {report.matched_values:,} matched values are within the tolerance."
    return (
        f"{traced}, they first part ways at {first.type} {first.op!r}"
        f"{f' in call {first.call + 1}' if first.call else ''}, "
        f"with a relative error of {first.error:.3g}."
    )


def _summary(value: Any) -> str:
    if isinstance(value, Image.Image):
        return f"{value.mode} image, {value.width} x {value.height}"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return _some(value)
    if (
        isinstance(value, list)
        and isinstance(value[0], dict)
        and "text" in value[0]
        and isinstance(value[0]["text"], str)
    ):
        return _some([f"{span['text']} ({span['label']})" for span in value])
    if isinstance(value, list):  # the top scores at each position
        return ("last: " if len(value) > 1 else "") + _summary(value[-1])
    if isinstance(value, dict):
        best = sorted(value.items(), key=lambda item: -item[1])
        return _some([f"{label}: {format_value(score)}" for label, score in best])
    if not isinstance(value, np.ndarray):
        return format_value(value)
    shown = [format_value(number) for number in value.ravel()[:_SHOWN].tolist()]
    text = f"{list(value.shape)} {' '.join(shown)}"
    if value.size > _SHOWN:
        text += (
            f" ... from {format_value(value.min().item())} to {format_value(value.max().item())}"
        )
    return text


def _some(items: Sequence[str]) -> str:
    rest = f" and {len(items) - _SHOWN:,} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + rest
