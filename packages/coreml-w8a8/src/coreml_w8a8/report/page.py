"""One self-contained HTML page, drawn from a manifest. It has no scripts and loads nothing."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2

from manifest_common import Manifest
from manifest_common.disk.sizes import format_size
from manifest_common.terminal.console import format_total, format_value

_MAX_DECADES = 6


@dataclass(frozen=True)
class Axis:
    """A logarithmic axis between two powers of ten."""

    first: int
    last: int

    @classmethod
    def over(cls, values: Iterable[float | None]) -> Axis | None:
        logs = [math.log10(value) for value in values if value and 0 < value < math.inf]
        if not logs:
            return None
        last = math.floor(max(logs)) + 1
        return cls(max(math.floor(min(logs)), last - _MAX_DECADES), last)

    def percent(self, value: float | None) -> float:
        position = math.log10(value) - self.first if value and value > 0 else 0
        return round(100 * min(max(position / (self.last - self.first), 0), 1), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [
            (self.percent(10.0**power), f"{10.0**power:g}" if abs(power) < 3 else f"1e{power}")
            for power in range(self.first, self.last + 1)
        ]


def render_report(manifest: Manifest) -> str:
    results = manifest.results
    inputs = [{**e, "largest": max(-e["min"], e["max"])} for e in results["inputs"]]
    kept: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in results["float16"]:
        kept[entry["what"], entry["reason"]].append(entry["name"])

    def column(*names: str) -> list[Any]:
        return [entry.get(name) for entry in inputs for name in names]

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"size": format_size, "number": format_value}
    template = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        manifest=manifest,
        results=results,
        total=format_total(results["total"]),
        name=manifest.output.path.name,
        failed=[check for check in manifest.checks if not check.passed],
        limits={check.name: check for check in manifest.checks},
        inputs=inputs,
        kept=kept,
        harm=Axis.over(column("harm", "minmax_harm")),
        span=Axis.over(column("median_channel", "largest", "smoothed_max")),
    )
