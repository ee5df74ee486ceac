"""How far a candidate's outputs are from the reference's, against the limits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from ckpt_run.metrics import Array, CosineMetrics, LogitMetrics
from coreml_w8a8.measuring.outputs import Target
from manifest_common import Check


class ScoreMetrics(CosineMetrics):
    """1 - mean squared error / (2 * variance of the reference), over all single scores.

    For small errors that is the cosine of the centred scores, but it also sees offset and scale.
    """

    def __init__(self, spread: float | None) -> None:
        super().__init__()
        self._spread = spread
        self._sums = np.zeros(3)  # of the reference, its square and the squared error

    def add(self, reference: ArrayLike, candidate: ArrayLike) -> Array:
        a, b = np.asarray(reference, np.float64), np.asarray(candidate, np.float64)
        self.count += a.size
        self._sums += (a.sum(), (a * a).sum(), ((a - b) ** 2).sum())
        return np.square(a - b)

    @property
    def mean(self) -> float:
        centre, square, error = (float(total) / self.count for total in self._sums)
        variance = self._spread**2 if self._spread else square - centre**2
        if variance <= 1e-12 * square:  # One score, or all alike: their size must do.
            variance = square or 1.0
        return 1 - error / (2 * variance)


def _meter(target: Target) -> LogitMetrics | CosineMetrics:
    if target.kind == "scores":
        return ScoreMetrics(target.spread)
    return LogitMetrics() if target.metric == "kl" else CosineMetrics()


class Fidelity:
    """Running totals, in constant memory."""

    def __init__(self, targets: Sequence[Target], max_kl: float, min_cosine: float) -> None:
        self.targets, self.max_kl, self.min_cosine = targets, max_kl, min_cosine
        self.meters = [_meter(target) for target in targets]

    def add(
        self, expected: Sequence[Tensor], actual: Sequence[Tensor], ids: list[int] | None = None
    ) -> None:
        """`ids` are a language model's input tokens, which give perplexity too."""
        for meter, reference, candidate in zip(self.meters, expected, actual, strict=True):
            if isinstance(meter, LogitMetrics) and ids and len(ids) == len(reference):
                meter.add(reference.numpy(), candidate.numpy(), ids)
            else:
                meter.add(reference.numpy(), candidate.numpy())

    def checks(self) -> list[Check]:
        """One for each metric in use, on the worst output."""
        kl = [m.kl for m in self.meters if isinstance(m, LogitMetrics)]
        cosine = [m.mean for m in self.meters if isinstance(m, CosineMetrics)]
        checks = []
        if kl:
            worst = math.inf if any(map(math.isnan, kl)) else max(kl)
            checks.append(Check.at_most("kl", worst, self.max_kl))
        if cosine:
            worst = -1.0 if any(map(math.isnan, cosine)) else min(cosine)
            checks.append(Check.at_least("cosine", worst, self.min_cosine))
        return checks

    def strain(self) -> float:
        """The worst loss as a multiple of what its limit allows."""
        ratios = []
        for check in self.checks():
            loss, allowed = float(check.value or 0), float(check.limit or 0)
            if check.name == "cosine":
                loss, allowed = 1 - loss, 1 - allowed
            ratios.append(loss / max(allowed, 1e-12))
        return max(ratios)

    def results(self) -> dict[str, Any]:
        """The figures of the one output; for several, the worst and then each under `outputs`."""
        each = {t.name: _figures(m) for t, m in zip(self.targets, self.meters, strict=True)}
        if len(each) == 1:
            return each[self.targets[0].name]
        return {**{check.name: check.value for check in self.checks()}, "outputs": each}


def _figures(meter: LogitMetrics | CosineMetrics) -> dict[str, Any]:
    if isinstance(meter, ScoreMetrics):
        return {"cosine": meter.mean}
    if isinstance(meter, CosineMetrics):
        return {"cosine": meter.mean, "min_cosine": meter.minimum}
    names = ("kl", "top1", "perplexity", "reference_perplexity")
    return {name: getattr(meter, name) for name in names if getattr(meter, name) is not None}
