"""The arithmetic of task metrics: two models on the same rows, with standard errors."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ckpt_run.metrics import Array
from manifest_common import Check

_BLOCK = 2048  # rows of each side of a block of similarities
_RESAMPLES = 400


@dataclass(frozen=True)
class TaskMetric:
    """Shares from 0 to 1, or correlations. `drop` is the reference's figure less the candidate's.

    Its standard error is that of the paired difference, so far smaller than either figure's.
    """

    name: str
    """accuracy, exact_match, nearest_neighbour_accuracy, spearman or right_answers."""
    rows: int
    reference: float
    candidate: float
    drop: float
    reference_stderr: float
    candidate_stderr: float
    drop_stderr: float

    unit: ClassVar[str] = "row"

    def table_rows(self) -> list[tuple[str, object]]:
        style = ".4f" if self.name == "spearman" else ".2%"
        ours = f"{self.candidate:{style}} ± {self.candidate_stderr:{style}}"
        theirs = f"{self.reference:{style}} ± {self.reference_stderr:{style}}"
        both = f"{ours} against the reference's {theirs} ({self.rows:,} {self.unit}s)"
        drop = f"{100 * self.drop:.2f} ± {100 * self.drop_stderr:.2f} points"
        return [(self.name.replace("_", " "), both), ("drop", drop)]


def drop_checks(metric: TaskMetric | None, max_drop: float | None) -> tuple[Check, ...]:
    if metric is None or max_drop is None:
        return ()
    return (Check.at_most("drop_points", round(100 * metric.drop, 9), max_drop),)


def share_right(name: str, reference: Array, candidate: Array) -> TaskMetric:
    """From whether each model got each row right."""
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
        asking = _unit(vectors[start : start + _BLOCK])
        best, found = np.full(len(asking), -np.inf), nearest[start : start + _BLOCK]
        for other in range(0, len(vectors), _BLOCK):
            similar = asking @ _unit(vectors[other : other + _BLOCK]).T
            similar[np.isnan(similar)] = -np.inf
            if other == start:
                np.fill_diagonal(similar, -np.inf)
            highest = similar.max(1)
            closer = highest > best
            best[closer] = highest[closer]
            found[closer] = other + similar.argmax(1)[closer]
    return nearest


def _unit(vectors: Array) -> Array:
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
