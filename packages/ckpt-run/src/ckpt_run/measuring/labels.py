"""The labels of rows, as scores or as a model's classes."""

import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np

from ckpt_run.metrics import Array
from ckpt_run.records.labels import NO_LABEL
from manifest_common.artifacts.rows import Rows
from manifest_common.errors import InputError
from manifest_common.terminal.console import note

HOW_TO_LABEL = "build them with `calib-data build --label-column COL`"
_TRUTHS = {"false": "0", "true": "1"}  # a table spells them in any case

Reading = dict[str, set[int]]
"""The model's classes that each label stands for."""


class Labels:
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
                self.values.index(None), f"it has no label, as others do; {HOW_TO_LABEL}"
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
        if not np.isfinite(scores).all():
            index = int(np.isfinite(scores).argmin())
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


def label_name(value: Any) -> str:
    """pandas writes whole numbers as 1.0 in a column that has had a blank."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def right_classes(
    labels: Labels, names: list[str], multi: bool, nameless: bool
) -> list[frozenset[int] | None]:
    """The model's classes that are right for each row; None for a row that has no label."""

    def listed(values: list[Any]) -> list[list[Any]]:
        return [value if multi and isinstance(value, list) else [value] for value in values]

    rows = listed(labels.values)
    given = [tuple(map(label_name, row)) for row in rows]
    in_file = {
        (name, label_name(number))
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
    by_name = {name: set() if nameless else exact[name] or alike(name, names) for name in numbers}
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


def alike(given: str, names: list[str]) -> set[int]:
    """The classes of that name in any spelling, or the one that it is short or long for."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.casefold()))

    wanted, own = letters(given), list(map(letters, names))
    if wanted and wanted in own:
        return {at for at, name in enumerate(own) if name == wanted}
    near = set()
    for at, name in enumerate(own):
        short, long = sorted((wanted, name), key=len)
        if len(short) > 2 and long.startswith(short):
            near.add(at)
    return near if len(near) == 1 else set()
