"""Which of a language model's positions count, and what neighbouring rows need run only once.

A row that marks its answers gets logits only where the next token is an answer's, from a
checkpoint and from a package alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from manifest_common import Row, ToolError
from manifest_common.terminal import console

_WORTH_SHARING = 48  # tokens; fewer cost less than a call of their own


def scored(row: Row) -> NDArray[np.bool_]:
    """For each real token, whether the logits that follow it count."""
    size = sum(row.attention_mask)
    mask = np.full(size, not row.answers)
    for start, stop in row.answers:
        if start < size:
            mask[max(start - 1, 0) : stop - 1] = True
    return mask


def targets(row: Row) -> list[int]:
    """The token after each scored position. The row's last position has none."""
    following = np.array(row.unpadded().input_ids[1:], np.int64)
    return list(following[scored(row)[:-1]].tolist())


def with_answers(rows: Sequence[Row]) -> Sequence[Row]:
    """Without the chats that were cut before their first answer."""
    unanswered = sum(not scored(row).any() for row in rows)
    if unanswered == 0:
        return rows
    if unanswered == len(rows):
        raise ToolError("at the length that the model takes, every row ends before its answer")
    console.warn(
        f"{unanswered:,} of {len(rows):,} rows are left out: at the length that the model takes, "
        "they end before their answer begins"
    )
    return [row for row in rows if scored(row).any()]


@dataclass(frozen=True)
class Siblings:
    """Consecutive rows, by their numbers, whose first `shared` tokens are one unscored prompt."""

    numbers: range
    shared: int


def siblings(rows: Sequence[Row]) -> Iterator[Siblings]:
    """Every row, in order. One that shares too little is alone, with nothing `shared`."""
    first = 0
    while first < len(rows):
        prefix, stop = _prompt(rows[first]), first + 1
        while prefix and stop < len(rows):
            common = _common(prefix, _prompt(rows[stop]))
            if len(common) < _WORTH_SHARING:
                break
            prefix, stop = common, stop + 1
        yield Siblings(range(first, stop), len(prefix) if stop > first + 1 else 0)
        first = stop


def _prompt(row: Row) -> list[int]:
    return row.unpadded().input_ids[: scored(row).argmax()]


def _common(one: list[int], other: list[int]) -> list[int]:
    for at, (a, b) in enumerate(zip(one, other, strict=False)):
        if a != b:
            return one[:at]
    return one[: len(other)]
