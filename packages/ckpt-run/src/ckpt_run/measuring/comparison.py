"""Measure one checkpoint against another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckpt_run.measuring.answering import Answerer, has_answers
from ckpt_run.measuring.choices import Choices, Watcher
from ckpt_run.measuring.fidelity import Fidelity, Observer, compare_outputs, require_limits_apply
from ckpt_run.measuring.grading import Grader, Vectors, answer_metric, grader_for
from ckpt_run.measuring.heads import head_from_config
from ckpt_run.measuring.judging import judge
from ckpt_run.measuring.labelled_rows import from_texts, own_rows
from ckpt_run.measuring.task_metrics import TaskMetric
from ckpt_run.measuring.texts import overall, standing_rows
from ckpt_run.measuring.vocabulary import VocabularyCut, cut_between
from ckpt_run.metrics import Array
from ckpt_run.model import facts
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from ckpt_run.model.opening import open_model
from ckpt_run.model.pooling import Pooling, read_pooling
from ckpt_run.model.text_settings import default_length
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.texts import TextEncoder
from manifest_common import Checkpoint, Row, ToolError, read_rows
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.files import StrPath
from manifest_common.errors import InputError, require_extra
from manifest_common.terminal import console

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference


def compare_checkpoints(
    model: StrPath,
    quantized: StrPath,
    data: StrPath | None = None,
    *,
    device: str = "cpu",
    revision: str | None = None,
    max_drop: float | None = None,
) -> Fidelity:
    """Run both in float32 on the rows in `data`, or on built-in text. `revision` is `model`'s.

    Labelled rows, and chats with answers, give a task metric too. With `max_drop`, data that
    cannot give one is refused.
    """
    one_stdin(model, quantized, data)
    require_extra("ckpt-run", "run", "running a checkpoint", "torch", "transformers")
    rows = None if data is None else read_rows(data, "evaluation")
    theirs, ours, cut = _sides(open_model(model, revision), open_model(quantized), device)
    if rows is not None and rows.labelled and cut is None:
        source = theirs.checkpoint.source
        rows = own_rows(
            rows, tokenizer_fingerprint(source.folder), lambda: _encoder(theirs), _length(theirs)
        )
    if rows is not None and theirs.task == "causal" and has_answers(rows):
        own = cut.rows(rows, None) if cut else rows
        seen = Watcher(own)
        found = _measure(theirs, ours, cut, rows, None, seen)
        metric = answer_metric(lambda: _answerers(theirs, ours, cut, own, seen), max_drop)
        return replace(found, task_metric=metric)
    grader = _grader(theirs, ours, rows, max_drop)
    return _measure(theirs, ours, cut, rows, grader)


def require_figures(
    checkpoint: Checkpoint, model: Any, max_kl: float | None, min_cosine: float | None
) -> None:
    """Refuse, before the slow work, a limit on a figure that `measure` will not give."""
    from ckpt_run.measuring.reference import task_of

    task = "embed" if checkpoint.is_pooled_decoder else task_of(model)
    gives_kl = task != "embed" and not _is_regression(model)
    require_limits_apply(gives_kl, task != "causal", max_kl, min_cosine)


def _is_regression(model: Any) -> bool:
    from ckpt_run.measuring.reference import task_of

    return task_of(model) == "classify" and model.config.problem_type == "regression"


def measure(
    reference: Checkpoint, candidate: Checkpoint, rows: Rows | None, device: object
) -> Fidelity:
    """Without regard to any labels."""
    return _measure(*_sides(reference, candidate, device), rows, None)


def _sides(
    reference: Checkpoint, candidate: Checkpoint, device: object
) -> tuple[Reference, Reference, VocabularyCut | None]:
    from ckpt_run.measuring.reference import Reference

    try:
        pooling, refusal = read_pooling(reference.source), None
    except ToolError as error:
        pooling, refusal = Pooling(), error
    shared = pooling if refusal or not candidate.source.modules else None
    sides = (reference, candidate)
    differ = len({tokenizer_fingerprint(side.source.folder) for side in sides} - {None}) > 1
    sizes = {facts.vocabulary(side.require_config()) for side in sides}
    cut = cut_between(reference, candidate.source.folder) if len(sizes) > 1 else None
    theirs = Reference(reference, device, pooling=shared).through(cut)
    if refusal and theirs.task == "embed":
        console.note(f"the cosine is that of the mean token, without the modules: {refusal}")
    elif shared and theirs.task == "embed":
        console.note(f"{candidate.source.name} has no modules.json, so it is pooled as MODEL is")
    ours = theirs.counterpart(candidate)
    if differ and not cut:
        raise ToolError(
            f"{reference.source.name} and {candidate.source.name} have different tokenizers, "
            "so their outputs cannot be compared"
        )
    return theirs, ours, cut


def reference_answerer(
    reference: Reference,
    cut: VocabularyCut | None,
    rows: Sequence[Row],
    known: Choices | None = None,
) -> Answerer:
    """`rows` are in the candidate's ids. Each model answers with its own tokenizer."""
    from ckpt_run.running.session import CheckpointSession

    own = [cut.for_original(row, own_tokenizer=True) for row in rows] if cut else rows
    tokenizer = ModelTokenizer(reference.checkpoint.source)
    # Through a cut, what was seen is its choice among the kept tokens alone.
    return Answerer(CheckpointSession(reference.streamed), tokenizer, own, None if cut else known)


def _answerers(
    theirs: Reference,
    ours: Reference,
    cut: VocabularyCut | None,
    rows: Sequence[Row],
    seen: Watcher,
) -> tuple[Answerer, Answerer]:
    return (
        reference_answerer(theirs, cut, rows, seen.reference),
        reference_answerer(ours, None, rows, seen.candidate),
    )


def _grader(
    theirs: Reference, ours: Reference, rows: Rows | None, max_drop: float | None
) -> Grader | None:
    heads = []
    if rows is not None and rows.labelled:
        heads = [head_from_config(side.model.config, side.task) for side in (theirs, ours)]
    try:
        return grader_for(rows, None, heads, max_drop)
    except InputError as error:
        if max_drop is not None:
            raise
        console.warn(f"no task metric: {error}")
        return None


def _measure(
    theirs: Reference,
    ours: Reference,
    cut: VocabularyCut | None,
    rows: Rows | None,
    grader: Grader | None,
    observe: Observer | None = None,
) -> Fidelity:
    from ckpt_run.running.batches import require_rows_fit

    def on(rows: Sequence[Row], kind: str = "data") -> Fidelity:
        if theirs.task == "causal":
            return judge(theirs, kind, rows, ours.outputs, observe)
        return _figures(theirs, ours, cut, rows, theirs.outputs(rows), ours.outputs(rows))

    if rows is not None:
        if cut is None:
            for side in (theirs, ours):
                require_rows_fit(rows, side.checkpoint, side.model)
        own = cut.rows(rows, None) if cut else rows
        if grader is None:
            return on(own)
        if grader.apart:
            return replace(on(own), task_metric=_grade_apart(theirs, ours, cut, rows, grader))
        a, b = (Vectors(side.outputs(own)).array() for side in (theirs, ours))
        return replace(_figures(theirs, ours, cut, own, [a], [b]), task_metric=grader.grade(a, b))
    kinds = standing_rows(theirs, cut, None, lenient=True)
    return overall(kinds, lambda kind: on(kinds[kind], kind))


def _figures(
    theirs: Reference,
    ours: Reference,
    cut: VocabularyCut | None,
    rows: Sequence[Row],
    expected: Iterable[Array],
    actual: Iterable[Array],
) -> Fidelity:
    """A model with a head also gets the cosine of the mean token below it."""
    from ckpt_run.measuring.reference import Reference, compare_for

    if theirs.task == "embed" or _is_regression(theirs.model):
        return compare_for(theirs.model, theirs.task, rows, expected, actual)
    if theirs.gives_scores:  # a lone logit, as a reranker's
        found = compare_outputs(rows, "classify", expected, actual)
    else:
        found = compare_for(theirs.model, theirs.task, rows, expected, actual)
    under = Reference(theirs.checkpoint, theirs.streamed.device, "embed", Pooling()).through(cut)
    below = under.measure(rows, under.counterpart(ours.checkpoint).outputs)
    return replace(found, cosine=below.cosine)


def _grade_apart(
    theirs: Reference, ours: Reference, cut: VocabularyCut | None, rows: Rows, grader: Grader
) -> TaskMetric:
    """An embedder reads each text of a pair by itself."""
    texts = from_texts(rows, _encoder(theirs), _length(theirs), apart=True)
    own = cut.rows(texts, None) if cut else texts
    return grader.grade(*(Vectors(side.outputs(own)).array() for side in (theirs, ours)))


def _encoder(side: Reference) -> TextEncoder:
    return TextEncoder(ModelTokenizer(side.checkpoint.source))


def _length(side: Reference) -> int:
    return default_length(side.checkpoint.source)
