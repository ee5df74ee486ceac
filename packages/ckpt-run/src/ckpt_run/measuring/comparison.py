"""Measure one checkpoint against another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckpt_run.measuring.answering import Answerer, has_answers
from ckpt_run.measuring.choices import Choices, Watcher
from ckpt_run.measuring.fidelity import Candidate, Fidelity, compare_outputs, require_limits_apply
from ckpt_run.measuring.grading import (
    Vectors,
    answer_metric,
    grade_readings,
    grader_for,
    readings_for,
    remembering,
)
from ckpt_run.measuring.heads import head_from_config
from ckpt_run.measuring.judging import judge
from ckpt_run.measuring.labelled_rows import Labelled, has_labels, own_rows
from ckpt_run.measuring.task_files import TaskFile, open_task_file
from ckpt_run.measuring.task_metrics import Grader
from ckpt_run.measuring.texts import overall, standing_rows
from ckpt_run.measuring.vocabulary import VocabularyCut, cut_between
from ckpt_run.model import facts
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from ckpt_run.model.opening import open_model
from ckpt_run.model.pooling import Pooling, read_pooling
from ckpt_run.model.searching import Prompts, SearchSettings
from ckpt_run.model.text_settings import default_length
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.texts import TextEncoder
from manifest_common import Checkpoint, Row, ToolError, read_rows
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.files import StrPath
from manifest_common.errors import InputError, UsageError, require_extra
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
    samples: int | None = None,
    query_prompt: str | None = None,
    passage_prompt: str | None = None,
) -> Fidelity:
    """Run both in float32 on the rows in `data`, or on built-in text. `revision` is `model`'s.

    Labelled rows, chats with answers, and a file of queries or of tagged words give a task metric
    too. With `max_drop`, data that cannot give one is refused.
    """
    one_stdin(model, quantized, data)
    require_samples(samples, data)
    require_extra("ckpt-run", "run", "running a checkpoint", "torch", "transformers")
    given = None if data is None else open_task_file(data) or read_rows(data, "evaluation")
    theirs, ours, cut = _sides(open_model(model, revision), open_model(quantized), device)
    prompts = Prompts(query_prompt, passage_prompt)
    answered = isinstance(given, Rows) and theirs.task == "causal" and has_answers(given)
    grader = _grader(
        theirs, ours, None if answered else given, samples, None if answered else max_drop, prompts
    )
    if grader and grader.read:
        return _on_texts(theirs, ours, cut, grader)
    assert not isinstance(given, TaskFile)
    if given is None:
        return _on_built_in_text(theirs, ours, cut)
    if given.labelled and cut is None:
        fingerprint = tokenizer_fingerprint(theirs.checkpoint.source.folder)
        given = own_rows(given, fingerprint, lambda: _encoder(theirs), _length(theirs))
    rows = _fitted(theirs, ours, cut, given)
    rows = rows[:samples] if samples else rows
    if answered:
        seen = Watcher(rows)
        found = judge(theirs, "data", rows, ours.outputs, seen)
        metric = answer_metric(lambda: _answerers(theirs, ours, cut, rows, seen), max_drop)
        return replace(found, task_metric=metric)
    if grader is None:
        return _figures(theirs, ours, rows, theirs.outputs, ours.outputs)
    models = remembering(theirs.outputs), remembering(ours.outputs)
    metric = grader.grade(*(Vectors(model(rows)).array() for model in models))
    return replace(_figures(theirs, ours, rows, *models), task_metric=metric)


def require_samples(samples: int | None, data: object) -> None:
    if samples is not None and (data is None or samples < 1):
        raise UsageError("--samples needs --data, and must be at least 1")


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
    theirs, ours, cut = _sides(reference, candidate, device)
    if rows is None:
        return _on_built_in_text(theirs, ours, cut)
    return _figures(theirs, ours, _fitted(theirs, ours, cut, rows), theirs.outputs, ours.outputs)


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
    own = [cut.for_original(row, own_tokenizer=True) for row in rows] if cut else rows
    tokenizer = ModelTokenizer(reference.checkpoint.source)
    # Through a cut, what was seen is its choice among the kept tokens alone.
    return Answerer(reference.session(), tokenizer, own, None if cut else known)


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
    theirs: Reference,
    ours: Reference,
    rows: Labelled | None,
    samples: int | None,
    max_drop: float | None,
    prompts: Prompts,
) -> Grader | None:
    sides = theirs, ours
    heads = [head_from_config(side.model.config, side.task) for side in sides if has_labels(rows)]
    try:
        return grader_for(
            rows,
            samples,
            heads,
            max_drop,
            prompts,
            lambda: [SearchSettings.of(side.checkpoint.source) for side in sides],
        )
    except InputError as error:
        if max_drop is not None or isinstance(rows, TaskFile):
            raise
        console.warn(f"no task metric: {error}")
        return None


def _fitted(
    theirs: Reference, ours: Reference, cut: VocabularyCut | None, rows: Rows
) -> Sequence[Row]:
    from ckpt_run.running.batches import require_rows_fit

    if cut:
        return cut.rows(rows, None)
    for side in (theirs, ours):
        require_rows_fit(rows, side.checkpoint, side.model)
    return rows


def _on_built_in_text(theirs: Reference, ours: Reference, cut: VocabularyCut | None) -> Fidelity:
    kinds = standing_rows(theirs, cut, None, lenient=True)
    return overall(
        kinds, lambda kind: _figures(theirs, ours, kinds[kind], theirs.outputs, ours.outputs, kind)
    )


def _on_texts(
    theirs: Reference, ours: Reference, cut: VocabularyCut | None, grader: Grader
) -> Fidelity:
    """On the rows that the grader makes."""
    encoders = encoders_for(_encoder(theirs), cut)
    readings = readings_for(grader, encoders, _length(theirs))
    rows = _fitted(theirs, ours, cut, readings[0].rows)
    expected, actual = remembering(theirs.through(None).outputs), remembering(ours.outputs)
    metric = grade_readings(grader, readings, (expected, actual))
    found = _figures(theirs, ours, rows, theirs.outputs if cut else expected, actual)
    return replace(found, task_metric=metric)


def encoders_for(original: TextEncoder, cut: VocabularyCut | None) -> list[TextEncoder]:
    """The reference's and the candidate's."""
    return [original, TextEncoder(cut.tokenizer, original.settings) if cut else original]


def _figures(
    theirs: Reference,
    ours: Reference,
    rows: Sequence[Row],
    expected: Candidate,
    actual: Candidate,
    kind: str = "data",
) -> Fidelity:
    """An encoder with a head also gets the cosine of the mean token below it."""
    from ckpt_run.measuring.reference import Reference, compare_for

    if theirs.task == "causal":
        return judge(theirs, kind, rows, actual)
    if theirs.task == "embed" or _is_regression(theirs.model):
        return compare_for(theirs.model, theirs.task, rows, expected(rows), actual(rows))
    if theirs.labels_respelled_words:
        found = judge(theirs, kind, rows, actual)
    elif theirs.gives_scores:  # a lone logit, as a reranker's
        found = compare_outputs(rows, "classify", expected(rows), actual(rows))
    else:
        found = compare_for(theirs.model, theirs.task, rows, expected(rows), actual(rows))
    under = Reference(theirs.checkpoint, theirs.streamed.device, "embed", Pooling())
    under = under.through(theirs.cut)
    below = under.measure(rows, under.counterpart(ours.checkpoint).outputs)
    return replace(found, cosine=below.cosine)


def _encoder(side: Reference) -> TextEncoder:
    return TextEncoder(ModelTokenizer(side.checkpoint.source))


def _length(side: Reference) -> int:
    return default_length(side.checkpoint.source)
