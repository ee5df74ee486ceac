"""What a case yields: each is one row of a table in docs/benchmarks.md."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

_MOST_DECIMALS = 7


def figure(value: float, unit: str = "") -> str:
    """Three digits. Just under 1, as for a cosine, two digits of the distance from it."""
    value = 100 * value if unit == "%" else value
    if abs(value) >= 100:
        digits = f"{value:,.0f}"
    elif 0.9 < value < 1 and not unit:
        decimals = min(1 - math.floor(math.log10(1 - value)), _MOST_DECIMALS)
        digits = np.format_float_positional(value, decimals, trim="-")
    else:
        digits = np.format_float_positional(value, 3, fractional=False, trim="-")
    return digits + (unit if unit in ("", "%", "×") else f" {unit}")


@dataclass(frozen=True)
class Result:
    """One figure. Without a bound it is only reported. `detail` is printed, and not on the page."""

    name: str
    value: float
    unit: str = ""
    _: KW_ONLY
    at_most: float | None = None
    at_least: float | None = None
    baseline: str = ""
    detail: str = ""

    @property
    def met(self) -> bool:
        if self.at_most is not None:
            return self.value <= self.at_most
        return self.at_least is None or self.value >= self.at_least

    @property
    def shown(self) -> str:
        value = figure(self.value, self.unit)
        return value if self.met else f"**{value}, missed**"

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"≤ {figure(self.at_most, self.unit)}"
        return "" if self.at_least is None else f"≥ {figure(self.at_least, self.unit)}"

    def cells(self) -> list[str]:
        return [self.name, self.shown, self.baseline, self.target]


def ratio(name: str, ours: float, theirs: float, unit: str, at_most: float | None = None) -> Result:
    """`unit` is that of the two sides."""
    sides = {"baseline": figure(theirs, unit), "detail": figure(ours, unit)}
    return Result(name, ours / theirs, "×", at_most=at_most, **sides)


@dataclass(frozen=True)
class Point:
    """A small SmolLM2 in the chart. Its two KLs are on the LM protocol and on the Chat protocol."""

    series: str
    label: str
    bytes: int
    kl: tuple[float, float]
    _: KW_ONLY
    most_kl: tuple[float | None, float | None] = (None, None)
    most_megabytes: float | None = None
    detail: str = ""

    def _results(self) -> list[Result]:
        size = Result("MB", self.bytes / 1e6, at_most=self.most_megabytes)
        losses = zip(self.kl, self.most_kl, strict=True)
        return [size, *(Result("KL", kl, at_most=most) for kl, most in losses)]

    @property
    def met(self) -> bool:
        return all(result.met for result in self._results())

    def cells(self) -> list[str]:
        size, lm, chat = self._results()
        name = f"{self.series}: {self.label}"
        return [name, size.shown, lm.shown, lm.target, chat.shown, chat.target]
