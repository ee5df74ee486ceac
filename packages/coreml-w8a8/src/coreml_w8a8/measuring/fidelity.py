"""How far a candidate's outputs are from the reference's, against the limits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ckpt_run.metrics import CosineMetrics, LogitMetrics, ScoreMetrics
from coreml_w8a8.measuring.outputs import Target
from manifest_common import Check


def _meter(target: Target) -> LogitMetrics | CosineMetrics:
    if target.kind == "scores":
        return ScoreMetrics(target.spread)
    return (
        LogitMetrics(independent=target.independent) if target.metric == "kl" else CosineMetrics()
    )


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
        checks = [Check.at_most("kl", max(kl), self.max_kl)] if kl else []
        return checks + ([Check.at_least("cosine", min(cosine), self.min_cosine)] if cosine else [])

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
        each = {t.name: m.as_dict() for t, m in zip(self.targets, self.meters, strict=True)}
        if len(each) == 1:
            return each[self.targets[0].name]
        return {**{check.name: check.value for check in self.checks()}, "outputs": each}
