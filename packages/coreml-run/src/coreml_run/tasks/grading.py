"""Labelled rows as an exam: which metric suits them, and two models' results on it."""

from __future__ import annotations

import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ckpt_run.metrics import cosine
from coreml_run.mlpackage.graph import Array
from coreml_run.tasks.heads import Purpose
from coreml_run.tasks.statistics import TaskMetric, nearest_others, rank_correlation, share_right
from manifest_common.artifacts.rows import Rows
from manifest_common.errors import InputError, UsageError
from manifest_common.manifest import Check
from manifest_common.terminal.console import warn

_HOW_TO_LABEL = "build them with `calib-data build --label-column COL`"
_TRUTHS = {"false": "0", "true": "1"}  # a table spells them in any case


class Vectors:
    """A model's output for each row, kept in a file."""

    def __init__(self, slabs: Iterable[Array] = ()) -> None:
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for slab in slabs:
            self.add(slab)

    def add(self, vectors: Array) -> None:
        self._file.write(np.asarray(vectors, np.float32).tobytes())
        self._count += len(vectors)

    def array(self) -> Array:
        self._file.flush()
        return np.memmap(self._file, np.float32, "r").reshape(self._count, -1)


@dataclass(frozen=True)
class Exam:
    grade: Callable[[Array, Array], TaskMetric]
    """From the reference's and the candidate's [rows, width] outputs."""
    apart: bool = False
    """Whether each text of a pair is a row of its own."""


def drop_checks(metric: TaskMetric | None, max_drop: float | None) -> tuple[Check, ...]:
    if metric is None or max_drop is None:
        return ()
    return (Check.at_most("drop_points", round(100 * metric.drop, 9), max_drop),)


def set_exam(
    rows: Rows | None, count: int | None, purposes: Sequence[Purpose], max_drop: float | None
) -> Exam | None:
    """The exam on the first `count` rows, with all labels checked; None if there are no labels."""
    if not (max_drop or 0) >= 0:
        raise UsageError("--max-drop is in points, from 0")
    if rows is None or not rows.labelled:
        if max_drop is not None:
            raise UsageError(f"--max-drop needs --data rows with labels; {_HOW_TO_LABEL}")
        return None
    if (task := purposes[0].task) not in ("classify", "embed"):
        reason = f"the labels of {rows.name} judge only a text classifier, an embedder or a ranker"
        if max_drop is not None:
            raise UsageError(f"--max-drop does not apply: {reason}")
        warn(f"no task metric: {reason}")
        return None
    labels = _Labels(rows, count)
    if task == "embed":
        return _similarity(labels) if any(labels.pairs) else _neighbours(labels)
    widths = {len(purpose.names) for purpose in purposes}
    if len(widths) > 1:
        raise InputError("the two models have different numbers of classes")
    regression = any(purpose.regression for purpose in purposes)
    if widths == {1}:
        if not (regression or any(labels.pairs)) and set(labels.scores().tolist()) <= {0, 1}:
            truth = labels.scores() == 1
            return _shares("accuracy", lambda logits, _: (logits[:, 0] > 0) == truth)
        scores = labels.ranking()
        return Exam(lambda a, b: rank_correlation(scores, a[:, 0], b[:, 0]))
    if regression:
        raise InputError("a regression head with several outputs has no task metric")
    return _classes(labels, purposes)


class _Labels:
    def __init__(self, rows: Rows, count: int | None) -> None:
        self.name = rows.name
        found = [
            (row.label, len(row.texts) == 2 or any(row.token_type_ids or ()))
            for row in islice(rows, count)
        ]
        self.values, self.pairs = [label for label, _ in found], [pair for _, pair in found]
        self.spelled = [len(row.texts) == 2 for row in islice(rows, count)]
        if None in self.values:
            raise self.error(
                self.values.index(None), f"it has no label, as others do; {_HOW_TO_LABEL}"
            )

    def error(self, index: int, problem: str) -> InputError:
        return InputError(f"{self.name}, row {index + 1}: {problem}")

    def scores(self) -> Array:
        scores = np.array([_number(value) for value in self.values])
        for index in np.flatnonzero(~np.isfinite(scores))[:1].tolist():
            shown = f"{self.values[index]!r:.40}"
            raise self.error(index, f"this model is judged by scores, and {shown} is no number")
        return scores

    def ranking(self) -> Array:
        if np.ptp(scores := self.scores()) == 0:
            raise InputError(f"the scores in {self.name} are all alike, so they rank nothing")
        return scores


def _numeral(name: str) -> str:
    return _TRUTHS.get(name.casefold(), name)


def _number(value: Any) -> float:
    try:
        return float(_numeral(value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _name(value: Any) -> str:
    """pandas writes whole numbers as 1.0 in a column that has had a blank."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _shares(name: str, right: Callable[[Array, int], Array]) -> Exam:
    def grade(*outputs: Array) -> TaskMetric:
        sides = (right(side, at) & np.isfinite(side.sum(1)) for at, side in enumerate(outputs))
        return share_right(name, *sides)

    return Exam(grade)


def _similarity(labels: _Labels) -> Exam:
    if not all(labels.spelled):
        raise labels.error(
            labels.spelled.index(False),
            f"an embedder needs both texts of each pair; {_HOW_TO_LABEL}, as .jsonl",
        )
    scores = labels.ranking()

    def cosines(vectors: Array) -> Array:
        found = np.array([cosine(a, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)])
        return found if np.isfinite(vectors.sum(1)).all() else found * math.nan

    return Exam(lambda a, b: rank_correlation(scores, cosines(a), cosines(b)), apart=True)


def _neighbours(labels: _Labels) -> Exam:
    numbers: dict[frozenset[str], int] = {}
    sets = (frozenset(map(_name, v if isinstance(v, list) else [v])) for v in labels.values)
    truth = np.array([numbers.setdefault(each, len(numbers)) for each in sets])
    if len(numbers) in (1, len(truth)):
        raise InputError(
            f"{labels.name} has {len(numbers):,} different labels on {len(truth):,} rows; "
            "an embedder is judged on several classes with several rows each, or on scored pairs"
        )
    of_neighbour = np.append(truth, -1)
    name = "nearest_neighbour_accuracy"
    return _shares(name, lambda vectors, _: of_neighbour[nearest_others(vectors)] == truth)


def _classes(labels: _Labels, purposes: Sequence[Purpose]) -> Exam:
    """A model whose classes have no names of their own goes by the other's."""
    numbers = list(map(str, range(len(purposes[0].names))))
    nameless = [numbers, [f"LABEL_{number}" for number in numbers]]
    best = max((p.names for p in purposes), key=lambda own: [*nameless, own].index(own))
    names = [best if p.names in nameless else p.names for p in purposes]
    multi = any(purpose.multi_label for purpose in purposes)
    truths = [_right_classes(labels, each, multi) for each in names]

    def right(logits: Array, side: int) -> Array:
        rows = zip(logits, truths[side], strict=True)
        if multi:
            return np.array([set(np.flatnonzero(row > 0)) == truth for row, truth in rows])
        return np.array([row.argmax() in truth for row, truth in rows])

    return _shares("exact_match" if multi else "accuracy", right)


def _right_classes(labels: _Labels, names: list[str], multi: bool) -> list[frozenset[int]]:
    """Labels are all names, exactly or in another case, or else all class numbers."""
    rows = [value if multi and isinstance(value, list) else [value] for value in labels.values]
    if multi and all(len(row) == len(names) and all(v in (0, 1) for v in row) for row in rows):
        return [frozenset(np.flatnonzero(row).tolist()) for row in rows]
    given = [tuple(map(_name, row)) for row in rows]
    distinct = {name for row in given for name in row}
    numbered = {str(at): {at} for at in range(len(names))}
    readings = [
        {n: {at for at, own in enumerate(names) if own == n} for n in distinct},
        {
            n: {at for at, own in enumerate(names) if own.casefold() == n.casefold()}
            for n in distinct
        },
        {n: numbered.get(_numeral(n), set()) for n in distinct},
    ]
    reading = max(readings, key=lambda classes: sum(map(bool, classes.values())))
    for index, row in enumerate(given):
        if unknown := [name for name in row if not reading[name]]:
            listed = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
            raise labels.error(
                index,
                f"the label {unknown[0]!r:.60} is none of the model's classes ({listed}); "
                f"use their names throughout, or their numbers from 0 to {len(names) - 1}",
            )
    classes = {row: frozenset().union(*(reading[name] for name in row)) for row in set(given)}
    return [classes[row] for row in given]
