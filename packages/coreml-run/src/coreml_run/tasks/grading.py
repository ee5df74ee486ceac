"""Labelled rows as an exam: which metric suits them, and two models' results on it."""

from __future__ import annotations

import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any

import numpy as np

from ckpt_run.metrics import cosine
from ckpt_run.records.labels import NO_LABEL
from coreml_run.mlpackage.graph import Array
from coreml_run.tasks.heads import Purpose
from coreml_run.tasks.statistics import TaskMetric, nearest_others, rank_correlation, share_right
from manifest_common.artifacts.rows import Rows
from manifest_common.errors import InputError, UsageError
from manifest_common.manifest import Check
from manifest_common.terminal.console import note, warn

_HOW_TO_LABEL = "build them with `calib-data build --label-column COL`"
_TRUTHS = {"false": "0", "true": "1"}  # a table spells them in any case

Reading = dict[str, set[int]]
"""The model's classes that each label stands for."""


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
        self.values: list[Any] = []
        self.numbers: list[Any] = []
        self.pairs: list[bool] = []
        self.spelled: list[bool] = []  # whether a pair has both of its texts
        for row in islice(rows, count):
            self.values.append(row.label)
            self.numbers.append(row.label_number)
            self.spelled.append(len(row.texts) == 2)
            self.pairs.append(len(row.texts) == 2 or any(row.token_type_ids or ()))
        if None in self.values:
            raise self.error(
                self.values.index(None), f"it has no label, as others do; {_HOW_TO_LABEL}"
            )

    def error(self, index: int, problem: str) -> InputError:
        return InputError(f"{self.name}, row {index + 1}: {problem}")

    def note_left_out(self, judged: Array) -> None:
        if not judged.any():
            raise InputError(f"every label in {self.name} is {NO_LABEL}, which stands for no label")
        if not judged.all():
            left_out = f"{np.count_nonzero(~judged):,} of {len(judged):,} rows"
            note(f"the task metric leaves out {left_out}, whose label is {NO_LABEL}")

    def scores(self) -> Array:
        given = self.values if None in self.numbers else self.numbers
        scores = np.array([_number(value) for value in given])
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


def _shares(name: str, right: Callable[[Array, int], Array], judged: Any = slice(None)) -> Exam:
    def grade(*outputs: Array) -> TaskMetric:
        sides = (right(side, at) & np.isfinite(side.sum(1)) for at, side in enumerate(outputs))
        return share_right(name, *(side[judged] for side in sides))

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
    sets = [frozenset(map(_name, v if isinstance(v, list) else [v])) for v in labels.values]
    others = frozenset().union(*sets) - {str(NO_LABEL)}
    # Beside just 0 and 1, or beside names or other negative numbers, -1 is a class.
    numbered = all(map(str.isdecimal, others)) and not others <= {"0", "1"}
    judged = np.array([not numbered or each != {str(NO_LABEL)} for each in sets])
    labels.note_left_out(judged)
    numbers: dict[frozenset[str], int] = {}
    truth = np.array([numbers.setdefault(each, len(numbers)) for each in compress(sets, judged)])
    if len(numbers) in (1, len(truth)):
        raise InputError(
            f"{labels.name} has {len(numbers):,} different labels on {len(truth):,} rows; "
            "an embedder is judged on several classes with several rows each, or on scored pairs"
        )
    of_neighbour = np.append(truth, -1)  # the last is for a row that has no neighbour

    def right(vectors: Array) -> Array:
        kept = vectors if judged.all() else vectors[judged]
        return np.asarray(of_neighbour[nearest_others(kept)] == truth)

    return Exam(lambda a, b: share_right("nearest_neighbour_accuracy", right(a), right(b)))


def _classes(labels: _Labels, purposes: Sequence[Purpose]) -> Exam:
    """A model whose classes have no names of their own goes by the other's."""
    numbers = list(map(str, range(len(purposes[0].names))))
    nameless = [numbers, [f"LABEL_{number}" for number in numbers]]
    best = max((p.names for p in purposes), key=lambda own: [*nameless, own].index(own))
    names = [best if p.names in nameless else p.names for p in purposes]
    multi = any(purpose.multi_label for purpose in purposes)
    truths = [_right_classes(labels, each, multi, each in nameless) for each in names]

    def right(logits: Array, side: int) -> Array:
        rows = zip(logits, truths[side], strict=True)
        if multi:
            return np.array(
                [frozenset(np.flatnonzero(row > 0).tolist()) == truth for row, truth in rows]
            )
        return np.array([row.argmax() in (truth or ()) for row, truth in rows])

    judged = np.array([None not in sides for sides in zip(*truths, strict=True)])
    labels.note_left_out(judged)
    return _shares("exact_match" if multi else "accuracy", right, judged)


def _right_classes(
    labels: _Labels, names: list[str], multi: bool, nameless: bool
) -> list[frozenset[int] | None]:
    """The model's classes that are right for each row; None for a row that has no label."""

    def listed(values: list[Any]) -> list[list[Any]]:
        return [value if multi and isinstance(value, list) else [value] for value in values]

    rows = listed(labels.values)
    given = [tuple(map(_name, row)) for row in rows]
    in_file = {
        (name, _name(number))
        for row, numbers in zip(given, listed(labels.numbers), strict=True)
        for name, number in zip(row, numbers, strict=False)
        if number is not None
    }
    distinct = {name for row in given for name in row}
    if distinct and {name for name, _ in in_file} == distinct:
        reading = _by_file_classes(in_file, names, nameless, labels.name)
    elif multi and all(len(row) == len(names) and all(v in (0, 1) for v in row) for row in rows):
        return [frozenset(np.flatnonzero(row).tolist()) for row in rows]
    else:
        reading = _by_name_or_number(distinct, names)
    unlabelled = (str(NO_LABEL),)
    # Sentiment is often coded as -1, 0 and 1, and then -1 is a class.
    coded = distinct <= {"-1", "0", "1"} and 1 < len(distinct) <= len(names)
    found: list[frozenset[int] | None] = []
    for index, row in enumerate(given):
        if not (unknown := [name for name in row if not reading[name]]):
            found.append(frozenset().union(*(reading[name] for name in row)))
        elif row == unlabelled and not coded:
            found.append(None)
        else:
            shown = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
            raise labels.error(
                index,
                f"the label {unknown[0]!r:.60} is none of the model's classes ({shown}); "
                f"use their names throughout, or their numbers from 0 to {len(names) - 1}",
            )
    return found


def _by_name_or_number(given: set[str], names: list[str]) -> Reading:
    """Labels are all names, exactly or in another case, or else all class numbers."""
    numbers = list(map(str, range(len(names))))
    readings = [
        _matching(given, names, str),
        _matching(given, names, str.casefold),
        _matching(given, numbers, _numeral),
    ]
    return max(readings, key=lambda classes: sum(map(bool, classes.values())))


def _matching(given: Iterable[str], names: list[str], key: Callable[[str], str]) -> Reading:
    places: Reading = {}
    for at, name in enumerate(names):
        places.setdefault(key(name), set()).add(at)
    return {name: places.get(key(name), set()) for name in given}


def _by_file_classes(
    in_file: set[tuple[str, str]], names: list[str], nameless: bool, source: str
) -> Reading:
    """`in_file` holds the name and the number of each class, as the labels' source had them.

    The names decide. The numbers serve only where no name speaks against them.
    """
    numbers = dict(in_file)
    exact = _matching(numbers, names, str)
    by_name = {name: set() if nameless else exact[name] or _alike(name, names) for name in numbers}
    if all(by_name.values()):
        return by_name
    places = _matching(numbers.values(), list(map(str, range(len(names)))), str)
    by_number = {name: places[number] for name, number in numbers.items()}
    one_order = len(in_file) == len(numbers) == len(set(numbers.values()))
    if not one_order or any(found and not by_number[n] <= found for n, found in by_name.items()):
        return by_name
    if not nameless and all(by_number.values()):
        example = min(name for name, found in by_name.items() if not found)
        note(
            f"{source} names its classes otherwise than the model, so they go by their order: "
            f"{example!r} is {names[int(numbers[example])]!r}"
        )
    return by_number


def _alike(given: str, names: list[str]) -> set[int]:
    """The classes of that name in any spelling, or the one that it is short or long for."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.casefold()))

    wanted, own = letters(given), list(map(letters, names))
    if wanted and wanted in own:
        return {at for at, name in enumerate(own) if name == wanted}
    pairs = (sorted((wanted, name), key=len) for name in own)
    near = {
        at for at, (short, long) in enumerate(pairs) if len(short) > 2 and long.startswith(short)
    }
    return near if len(near) == 1 else set()
