"""How far a candidate's named outputs are from the reference's, over many samples."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ckpt_run.measuring.fidelity import limit_checks
from ckpt_run.measuring.heads import Scoring
from ckpt_run.measuring.scoring import scored, targets
from ckpt_run.metrics import Array, CosineMetrics, LogitMetrics, ScoreMetrics, as_logits
from manifest_common import Check, Row
from manifest_common.errors import InputError


@dataclass(frozen=True)
class JudgedOutput:
    """An output whose kind is known, and with it the one figure that judges it."""

    name: str
    kind: Literal["logits", "probabilities", "vectors", "scores"]
    """Probabilities come as their logs. Scores are single numbers, with no KL or cosine each."""
    _: KW_ONLY
    spread: float | None = None
    """The standard deviation of scores, for judging a sample on its own."""
    independent: bool = False
    """Each logit is the odds of its own label, as in a multi-label head."""

    @property
    def metric(self) -> str:
        return "kl" if self.kind in ("logits", "probabilities") else "cosine"

    def meter(self) -> LogitMetrics | CosineMetrics:
        if self.metric == "kl":
            return LogitMetrics(independent=self.independent)
        return ScoreMetrics(self.spread) if self.kind == "scores" else CosineMetrics()


class OutputLosses:
    """The figure that judges each output, against the limits, in constant memory."""

    def __init__(self, outputs: Sequence[JudgedOutput], max_kl: float, min_cosine: float) -> None:
        self._meters = {output.name: output.meter() for output in outputs}
        self._limits = {"kl": max_kl, "cosine": min_cosine}

    def add(
        self,
        expected: Sequence[ArrayLike],
        actual: Sequence[ArrayLike],
        ids: list[int] | None = None,
    ) -> None:
        """`ids` are a language model's input tokens, which give perplexity too."""
        for meter, theirs, ours in zip(self._meters.values(), expected, actual, strict=True):
            a, b = np.asarray(theirs), np.asarray(ours)
            if isinstance(meter, LogitMetrics) and ids and len(ids) == len(a):
                meter.add(a, b, ids)
            else:
                meter.add(a, b)

    def checks(self) -> list[Check]:
        return limit_checks([meter.as_dict() for meter in self._meters.values()], self._limits)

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
        each = {name: meter.as_dict() for name, meter in self._meters.items()}
        if len(each) == 1:
            return next(iter(each.values()))
        return {**{check.name: check.value for check in self.checks()}, "outputs": each}


class OutputDifference:
    """Every figure that suits an output of any kind: labels, probabilities, logits or values."""

    def __init__(self, name: str, scoring: Scoring = "softmax") -> None:
        self._name, self._scoring = name, scoring
        self._labels: list[bool] = []
        self._logits = LogitMetrics(independent=scoring in ("independent", "sigmoid"))
        self._cosine = CosineMetrics()
        self._largest = 0.0
        self._squared_error = 0.0
        self._squared_norm = 0.0

    def add(self, reference: Any, candidate: Any, row: Row | None = None) -> float:
        """Add one sample, and return its relative error. `row` is a language model's input, whose
        logits are those of its `scored` positions.
        """
        if isinstance(reference, str | int):
            self._labels.append(bool(reference == candidate))
            return 0.0
        a, b = self._arrays(reference, candidate)
        if not a.size:
            return 0.0
        if isinstance(reference, dict):
            self._logits.add(*self._class_logits(a, b))
        elif row is not None and a.shape[:-1] == (scored(row).sum(),):
            self._logits.add(a, b, targets=targets(row))
        elif row or ("logits" in self._name.lower() and self._scoring != "regression"):
            self._logits.add(a, b)

        with np.errstate(all="ignore"):
            same = (a == b) & np.isinf(a)  # as in a mask
            if same.any():
                a, b = np.where(same, 0, a), np.where(same, 0, b)
            difference = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
            error = float(np.square(difference, dtype=np.float64).sum())
            norm = float(np.square(np.nan_to_num(a), dtype=np.float64).sum())
        if a.size > 1:  # the cosine of two numbers is only their sign
            self._cosine.add(a.ravel(), b.ravel())
        self._largest = max(self._largest, float(difference.max()))
        self._squared_error += error
        self._squared_norm += norm
        return _relative(error, norm)

    def as_dict(self) -> dict[str, float]:
        if self._labels:
            return {"top1": sum(self._labels) / len(self._labels)}
        return {
            "max_error": self._largest,
            "relative_error": _relative(self._squared_error, self._squared_norm),
            **(self._cosine.as_dict() if self._cosine.count else {}),
            **(self._logits.as_dict() if self._logits.count else {}),
        }

    def _class_logits(self, a: Array, b: Array) -> tuple[Array, Array]:
        if self._scoring == "sigmoid":
            return as_logits(a, "sigmoid"), as_logits(b, "sigmoid")
        add_up = min(a.min(), b.min()) >= 0 and math.isclose(a.sum(), 1, abs_tol=0.01)
        if add_up and self._scoring != "independent":
            return as_logits(a, "softmax"), as_logits(b, "softmax")
        return a, b  # a classifier converted without its softmax

    def _arrays(self, reference: Any, candidate: Any) -> tuple[Array, Array]:
        if isinstance(reference, dict) or isinstance(candidate, dict):
            if type(reference) is not type(candidate) or reference.keys() != candidate.keys():
                raise InputError(f"output {self._name!r} has other classes in the two packages")
            reference, candidate = list(reference.values()), [candidate[k] for k in reference]
        a, b = (np.atleast_1d(np.asarray(value, np.float32)) for value in (reference, candidate))
        if a.shape != b.shape:
            raise InputError(
                f"output {self._name!r} has the shape {list(a.shape)} in the reference "
                f"and {list(b.shape)} in the candidate"
            )
        return a, b


def _relative(squared_error: float, squared_norm: float) -> float:
    if not squared_error:
        return 0.0
    return math.sqrt(squared_error / squared_norm) if squared_norm else math.inf
