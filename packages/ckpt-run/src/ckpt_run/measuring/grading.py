"""Which task metric suits labelled rows and a model, and two models' results by it."""

import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from ckpt_run.measuring.answering import Answerer, grade_answers
from ckpt_run.measuring.heads import Head
from ckpt_run.measuring.labels import HOW_TO_LABEL, Labels, label_name, right_classes
from ckpt_run.measuring.task_metrics import (
    TaskMetric,
    nearest_others,
    rank_correlation,
    share_right,
)
from ckpt_run.metrics import Array, cosine
from ckpt_run.records.labels import NO_LABEL
from ckpt_run.tokenizer.loading import NoTokenizer
from manifest_common.artifacts.rows import Rows
from manifest_common.errors import InputError, UsageError
from manifest_common.terminal.console import warn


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
class Grader:
    grade: Callable[[Array, Array], TaskMetric]
    """From the reference's and the candidate's [rows, width] outputs."""
    apart: bool = False
    """Whether each text of a pair is a row of its own."""


def answer_metric(
    sides: Callable[[], tuple[Answerer, Answerer]], max_drop: float | None
) -> TaskMetric | None:
    """What stands in its way is an error under `max_drop`, and otherwise a warning."""
    _require_points(max_drop)
    try:
        return grade_answers(*sides())
    except (InputError, NoTokenizer) as error:
        if max_drop is not None:
            raise
        warn(f"no task metric: {error}")
        return None


def _require_points(max_drop: float | None) -> None:
    if max_drop is not None and not max_drop >= 0:
        raise UsageError("--max-drop is in points, from 0")


def grader_for(
    rows: Rows | None, count: int | None, heads: Sequence[Head], max_drop: float | None
) -> Grader | None:
    """For the first `count` rows, with all labels checked; None if there are no labels."""
    _require_points(max_drop)
    if rows is None or not rows.labelled:
        if max_drop is not None:
            raise UsageError(
                "--max-drop needs --data rows with labels, or of chats with answers; "
                f"{HOW_TO_LABEL}, or from the chats"
            )
        return None
    if (task := heads[0].task) not in ("classify", "embed"):
        reason = f"the labels of {rows.name} judge only a text classifier, an embedder or a ranker"
        if max_drop is not None:
            raise UsageError(f"--max-drop does not apply: {reason}")
        warn(f"no task metric: {reason}")
        return None
    labels = Labels(rows, count)
    if task == "embed":
        return _similarity(labels) if any(labels.pairs) else _neighbours(labels)
    widths = {len(head.names) for head in heads}
    if len(widths) > 1:
        raise InputError("the two models have different numbers of classes")
    regression = any(head.regression for head in heads)
    if widths == {1}:
        if not (regression or any(labels.pairs)) and set(labels.scores().tolist()) <= {0, 1}:
            truth = labels.scores() == 1
            return _shares("accuracy", lambda logits, _: (logits[:, 0] > 0) == truth, slice(None))
        scores = labels.ranking()
        return Grader(lambda a, b: rank_correlation(scores, a[:, 0], b[:, 0]))
    if regression:
        raise InputError("a regression head with several outputs has no task metric")
    return _classes(labels, heads)


def _shares(name: str, right: Callable[[Array, int], Array], judged: Array | slice) -> Grader:
    """`right` tells which rows a side's outputs get right; the reference is side 0."""

    def grade(reference: Array, candidate: Array) -> TaskMetric:
        theirs = right(reference, 0) & np.isfinite(reference.sum(1))
        ours = right(candidate, 1) & np.isfinite(candidate.sum(1))
        return share_right(name, theirs[judged], ours[judged])

    return Grader(grade)


def _similarity(labels: Labels) -> Grader:
    if not all(labels.spelled):
        raise labels.error(
            labels.spelled.index(False),
            f"an embedder needs both texts of each pair; {HOW_TO_LABEL}, as .jsonl",
        )
    scores = labels.ranking()

    def cosines(vectors: Array) -> Array:
        found = np.array([cosine(a, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)])
        return found if np.isfinite(vectors.sum(1)).all() else np.full_like(found, math.nan)

    return Grader(lambda a, b: rank_correlation(scores, cosines(a), cosines(b)), apart=True)


def _neighbours(labels: Labels) -> Grader:
    sets = [frozenset(map(label_name, v if isinstance(v, list) else [v])) for v in labels.values]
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

    return Grader(lambda a, b: share_right("nearest_neighbour_accuracy", right(a), right(b)))


def _classes(labels: Labels, heads: Sequence[Head]) -> Grader:
    """A model whose classes have no names of their own goes by the other's."""
    numbers = list(map(str, range(len(heads[0].names))))
    nameless = [numbers, [f"LABEL_{number}" for number in numbers]]
    named = [head.names for head in heads if head.names not in nameless]
    # Failing real names, a file may still spell its labels as LABEL_0 and so on.
    fallback = named[0] if named else max(head.names for head in heads)
    names = [fallback if head.names in nameless else head.names for head in heads]
    multi = any(head.multi_label for head in heads)
    truths = [right_classes(labels, each, multi, each in nameless) for each in names]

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
