"""Which task metric suits labelled rows and a model, and two models' results by it."""

import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, islice

import numpy as np

from ckpt_run.measuring.answering import Answerer, grade_answers
from ckpt_run.measuring.fidelity import Candidate, rows_digest
from ckpt_run.measuring.heads import Head, class_names, is_nameless
from ckpt_run.measuring.labelled_rows import Labelled, built_length, has_labels, tokenized
from ckpt_run.measuring.labels import HOW_TO_LABEL, Labels, label_name, right_classes
from ckpt_run.measuring.searches import Searches, is_search
from ckpt_run.measuring.tagging import Sentences
from ckpt_run.measuring.task_files import TaskFile
from ckpt_run.measuring.task_metrics import (
    Grader,
    Reading,
    TaskMetric,
    nearest_others,
    rank_correlation,
    share_right,
)
from ckpt_run.metrics import Array, cosine
from ckpt_run.model.searching import Prompts, SearchSettings
from ckpt_run.records.labels import NO_LABEL
from ckpt_run.tokenizer.loading import NoTokenizer
from ckpt_run.tokenizer.texts import TextEncoder
from manifest_common.artifacts.rows import Row, Rows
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


def remembering(model: Candidate) -> Candidate:
    """So that the metric and the total share one run, wherever they have the same rows."""
    known: dict[str, Array] = {}

    def outputs(rows: Sequence[Row]) -> list[Array]:
        if (key := rows_digest(rows)) not in known:
            known[key] = Vectors(model(rows)).array()
        return [known[key]]

    return outputs


def grade_readings(
    grader: Grader, readings: Sequence[Reading], models: Sequence[Candidate]
) -> TaskMetric:
    """Each of the two models reads its own rows."""
    sides = zip(readings, models, strict=True)
    return grader.grade(*(own.graded(Vectors(model(own.rows)).array()) for own, model in sides))


def readings_for(grader: Grader, encoders: Sequence[TextEncoder], length: int) -> list[Reading]:
    assert grader.read
    made = {encoder: grader.read(encoder, length) for encoder in dict.fromkeys(encoders)}
    return [made[encoder] for encoder in encoders]


def answer_metric(
    sides: Callable[[], tuple[Answerer, Answerer]], max_drop: float | None
) -> TaskMetric | None:
    """What stands in its way is an error under `max_drop`, and otherwise a warning."""
    _require_points(max_drop)
    try:
        metric = grade_answers(*sides())
    except (InputError, NoTokenizer) as error:
        if max_drop is not None:
            raise
        warn(f"no task metric: {error}")
        return None
    if not metric.reference:
        problem = (
            "the reference gives none of the expected answers, so none can be lost; the task "
            "metric is for answers with one right form, such as calls and labels"
        )
        if max_drop is not None:
            raise InputError(f"--max-drop could not fail: {problem}. Limit free text with --max-kl")
        warn(problem)
    return metric


def _require_points(max_drop: float | None) -> None:
    if max_drop is not None and not max_drop >= 0:
        raise UsageError("--max-drop is in points, from 0")


def grader_for(
    rows: Labelled | None,
    count: int | None,
    heads: Sequence[Head],
    max_drop: float | None,
    prompts: Prompts,
    settings: Callable[[], list[SearchSettings]],
) -> Grader | None:
    """For the first `count` rows or queries, with all labels checked; None if there are no labels.

    `prompts` are those that the user gave, and `settings` gives both models' own.
    """
    _require_points(max_drop)
    searches = rows is not None and is_search(rows)
    if prompts != Prompts() and not (searches and heads[0].task == "embed"):
        raise UsageError("--query-prompt and --passage-prompt are for an embedder's search metrics")
    if rows is None or not has_labels(rows):
        if max_drop is not None:
            raise UsageError(
                "--max-drop needs --data rows with labels, or of chats with answers; "
                f"{HOW_TO_LABEL} or --search, or from the chats"
            )
        return None
    task = heads[0].task
    if task != "embed" and len({len(head.names) for head in heads}) > 1:
        raise InputError("the two models have different numbers of classes")
    if searches and task == "embed":
        return Searches(rows, count).for_embedder(settings(), prompts)
    if searches and task == "classify" and len(heads[0].names) == 1:
        return Searches(rows, count).for_reranker()
    if searches:
        raise InputError(
            f"the queries of {rows.name} judge only an embedder, or a reranker with one score"
        )
    if isinstance(rows, TaskFile) and task != "classify-tokens":
        raise InputError(f"the tags of {rows.name} judge only a token classifier")
    if isinstance(rows, TaskFile) or (
        task == "classify-tokens" and isinstance(rows[0].label, list)
    ):
        return Sentences(rows, count, heads).grader()
    if task not in ("classify", "embed"):
        reason = f"the labels of {rows.name} judge only a text classifier, an embedder or a ranker"
        if max_drop is not None:
            raise UsageError(f"--max-drop does not apply: {reason}")
        warn(f"no task metric: {reason}")
        return None
    labels = Labels(rows, count)
    if task == "embed":
        return _similarity(rows, labels) if any(labels.pairs) else _neighbours(labels)
    regression = any(head.regression for head in heads)
    if len(heads[0].names) == 1:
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


def _similarity(rows: Rows, labels: Labels) -> Grader:
    if not all(labels.spelled):
        raise labels.error(
            labels.spelled.index(False),
            f"an embedder needs both texts of each pair; {HOW_TO_LABEL}, as .jsonl",
        )
    scores = labels.ranking()

    def cosines(vectors: Array) -> Array:
        found = np.array([cosine(a, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)])
        return found if np.isfinite(vectors.sum(1)).all() else np.full_like(found, math.nan)

    def apart(encoder: TextEncoder, length: int) -> Reading:
        length = built_length(rows, length)
        texts = (text for row in islice(rows, len(scores)) for text in row.texts)
        return Reading(tokenized((encoder.row([text], length) for text in texts), rows, encoder))

    return Grader(lambda a, b: rank_correlation(scores, cosines(a), cosines(b)), apart)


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
    names = class_names(heads)
    multi = any(head.multi_label for head in heads)
    truths = [right_classes(labels, each, multi, is_nameless(each)) for each in names]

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
