"""The arithmetic of task metrics: two models on the same rows, with standard errors.

The drop's error is that of the difference on each row. For a correlation, ties get their mean rank
and the errors come from seeded resamples. Rows count as independent, which neighbours are not
quite.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ckpt_run.metrics import Array
from manifest_common import Check
from manifest_common.artifacts.rows import Rows

if TYPE_CHECKING:
    from ckpt_run.tokenizer.texts import TextEncoder

_BLOCK = 2048  # rows of each side of a block of similarities
_RESAMPLES = 400


@dataclass(frozen=True)
class TaskMetric:
    """Shares from 0 to 1, or correlations. `drop` is the reference's figure less the candidate's.

    Its standard error is that of the paired difference, so far smaller than either figure's.
    """

    name: str
    """accuracy, exact_match, nearest_neighbour_accuracy, spearman, right_answers, ndcg@10 or
    entity_f1."""
    rows: int
    reference: float
    candidate: float
    drop: float
    reference_stderr: float
    candidate_stderr: float
    drop_stderr: float

    unit: ClassVar[str] = "row"

    def table_rows(self) -> list[tuple[str, object]]:
        name = self.name.replace("_", " ")
        return [(name, f"{self.both()} ({self.counted()})"), ("drop", self.points())]

    def both(self) -> str:
        style = ".4f" if self.name == "spearman" else ".2%"
        ours = f"{self.candidate:{style}} ± {self.candidate_stderr:{style}}"
        theirs = f"{self.reference:{style}} ± {self.reference_stderr:{style}}"
        return f"{ours} against the reference's {theirs}"

    def points(self) -> str:
        return f"{100 * self.drop:.2f} ± {100 * self.drop_stderr:.2f} points"

    def counted(self) -> str:
        return f"{self.rows:,} {self.unit}s"


@dataclass(frozen=True)
class LeadingMetric(TaskMetric):
    """The one that --max-drop limits, with others that are only shown."""

    others: dict[str, TaskMetric]

    def table_rows(self) -> list[tuple[str, object]]:
        rest = [(name, f"{m.both()}, a drop of {m.points()}") for name, m in self.others.items()]
        return [*super().table_rows(), *rest]


@dataclass(frozen=True)
class Reading:
    """The rows that one model reads of a task's texts."""

    rows: Rows
    picked: Array | None = None
    """Which of all its output positions are graded, if not each. -1 stands for none."""

    def graded(self, outputs: Array) -> Array:
        if self.picked is None:
            return outputs
        return np.where(self.picked[:, None] < 0, np.nan, outputs[self.picked])


@dataclass(frozen=True)
class Grader:
    grade: Callable[[Array, Array], TaskMetric]
    """From the reference's and the candidate's [rows, width] outputs."""
    read: "Callable[[TextEncoder, int], Reading] | None" = None
    """Makes rows of at most that length from the text, where the given rows do not serve."""


def drop_checks(metric: TaskMetric | None, max_drop: float | None) -> tuple[Check, ...]:
    if metric is None or max_drop is None:
        return ()
    return (Check.at_most("drop_points", round(100 * metric.drop, 9), max_drop),)


def share_right(name: str, reference: Array, candidate: Array) -> TaskMetric:
    """From whether each model got each row right, or how nearly."""
    sides = np.array([reference, candidate], np.float64)
    each = np.array([*sides, sides[0] - sides[1]])  # the reference, the candidate and the drop
    count = len(reference)
    errors = each.std(1, ddof=1) / math.sqrt(count) if count > 1 else np.full(3, math.nan)
    return TaskMetric(name, count, *each.mean(1).tolist(), *errors.tolist())


def nearest_others(vectors: Array) -> Array:
    """For each vector, the index of the nearest other by cosine; the first of equals.

    It is -1 for a vector that is zero or not finite, which is nobody's neighbour either.
    """
    nearest = np.full(len(vectors), -1)
    for start in range(0, len(vectors), _BLOCK):
        asking = unit_vectors(vectors[start : start + _BLOCK])
        best, found = np.full(len(asking), -np.inf), nearest[start : start + _BLOCK]
        for other in range(0, len(vectors), _BLOCK):
            similar = asking @ unit_vectors(vectors[other : other + _BLOCK]).T
            similar[np.isnan(similar)] = -np.inf
            if other == start:
                np.fill_diagonal(similar, -np.inf)
            highest = similar.max(1)
            closer = highest > best
            best[closer] = highest[closer]
            found[closer] = other + similar.argmax(1)[closer]
    return nearest


def unit_vectors(vectors: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def rank_correlation(truth: Array, reference: Array, candidate: Array) -> TaskMetric:
    """Spearman's, with tied values at their mean rank. The errors are a seeded bootstrap's."""
    sides = (truth, reference, candidate)
    levels = [np.unique(values, return_inverse=True)[1] for values in sides]
    broken = [not np.isfinite(values).all() for values in sides[1:]]

    def figures(rows: Array) -> list[float]:
        wanted, *given = (_centred_ranks(level[rows]) for level in levels)
        # Scores that are all alike rank nothing.
        a, b = (
            ranks @ wanted / (np.linalg.norm(ranks) * np.linalg.norm(wanted) or 1)
            for ranks in given
        )
        a, b = np.where(broken, math.nan, (a, b)).tolist()
        return [a, b, a - b]

    count, random = len(truth), np.random.default_rng(0)
    resampled = [figures(random.integers(count, size=count)) for _ in range(_RESAMPLES)]
    errors = np.std(resampled, axis=0, ddof=1).tolist()
    return TaskMetric("spearman", count, *figures(np.arange(count)), *errors)


def _centred_ranks(levels: Array) -> Array:
    counts = np.bincount(levels)
    return np.asarray((counts.cumsum() - counts / 2)[levels] - len(levels) / 2)
