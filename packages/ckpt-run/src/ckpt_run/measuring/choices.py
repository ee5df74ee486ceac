"""The top choices that a comparison sees anyway, so that grading answers costs no second pass."""

import hashlib
from collections.abc import Sequence

import numpy as np

from ckpt_run.measuring.scoring import scored
from ckpt_run.metrics import Array
from ckpt_run.running.following import top_choices
from manifest_common import Row


class Choices:
    """A model's top choices along expected answers."""

    def __init__(self) -> None:
        self._by_answer: dict[bytes, list[int]] = {}

    def add(self, row: Row, choices: Sequence[int]) -> None:
        """`choices` are those at the row's `scored` positions."""
        row = row.unpadded()
        before = np.concatenate([[0], scored(row).cumsum()])
        for start, stop in row.answers:
            if start > 0 and stop <= len(row.input_ids):
                own = choices[before[start - 1] : before[stop - 1]]
                self._by_answer[_key(row, start, stop)] = list(own)

    def get(self, row: Row, start: int, stop: int) -> list[int] | None:
        return self._by_answer.get(_key(row, start, stop))


def _key(row: Row, start: int, stop: int) -> bytes:
    return hashlib.sha256(np.array([start, *row.input_ids[:stop]]).tobytes()).digest()


class Watcher:
    """Keeps both models' `Choices` as the `observe` of `judge`, on the same `rows`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.reference, self.candidate = Choices(), Choices()
        self._rows = (row for row in rows if scored(row).any())
        self._row: Row | None = None
        self._so_far: tuple[list[int], list[int]] = [], []

    def __call__(self, number: int, start: int, reference: Array, candidate: Array) -> None:
        if start == 0:
            self._row, self._so_far = next(self._rows), ([], [])
        assert self._row is not None
        theirs, ours = self._so_far
        theirs += top_choices(reference)
        ours += top_choices(candidate)
        if len(ours) == scored(self._row).sum():
            self.reference.add(self._row, theirs)
            self.candidate.add(self._row, ours)
