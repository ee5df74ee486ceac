"""How far one output of a candidate is from the reference's, over many samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ckpt_run.metrics import CosineMetrics, LogitMetrics
from coreml_run.errors import PackageError
from coreml_run.feeding.outputs import as_logits
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.graph import Array
from coreml_run.mlpackage.package import Package
from manifest_common.errors import InputError

Head = Literal["softmax", "independent", "sigmoid", "regression"]
"""How scores are read: rival classes, each label's own logit or probability, or plain numbers."""

_PROBLEM_TYPES: dict[str, Head] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "independent",
    "regression": "regression",
}


def head_of(package: Package, function: str | None, output: str) -> Head | None:
    """What the package says of an output, by its graph or its metadata."""
    graph = package.function(function)
    if graph.outputs[output].kind == "dictionary" and graph.activation(output) == "sigmoid":
        return "sigmoid"
    declared = package.metadata.get(metadata.PROBLEM_TYPE)
    if declared and declared not in _PROBLEM_TYPES:
        raise PackageError(
            f"{package.name}: the metadata {metadata.PROBLEM_TYPE} is {declared!r}, "
            f"not one of {', '.join(_PROBLEM_TYPES)}"
        )
    return _PROBLEM_TYPES.get(declared or "")


class OutputDifference:
    """Accumulates the measures that suit an output: labels, probabilities, logits or values."""

    def __init__(self, name: str, head: Head = "softmax") -> None:
        self._name, self._head = name, head
        self._labels: list[bool] = []
        self._logits = LogitMetrics(independent=head in ("independent", "sigmoid"))
        self._cosine = CosineMetrics()
        self._largest = 0.0
        self._squared_error = 0.0
        self._squared_norm = 0.0

    def add(self, reference: Any, candidate: Any, ids: Sequence[int] | None = None) -> float:
        """Add one sample, and return its relative error. `ids` are a language model's inputs."""
        if isinstance(reference, str | int):
            self._labels.append(bool(reference == candidate))
            return 0.0
        a, b = self._arrays(reference, candidate)
        if not a.size:
            return 0.0
        if isinstance(reference, dict):
            if self._head == "sigmoid":
                self._logits.add(as_logits(a, "sigmoid"), as_logits(b, "sigmoid"))
            elif (
                self._head != "independent"
                and min(a.min(), b.min()) >= 0
                and math.isclose(a.sum(), 1, abs_tol=0.01)
            ):
                self._logits.add(as_logits(a, "softmax"), as_logits(b, "softmax"))
            else:  # a classifier converted without its softmax
                self._logits.add(a, b)
        elif ids is not None or ("logits" in self._name.lower() and self._head != "regression"):
            self._logits.add(a, b, ids if a.shape[:-1] == (len(ids or ()),) else None)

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
