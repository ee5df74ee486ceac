"""Measuring a package against the checkpoint that it was made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpt_run.limits import Limit, TotalLimits
from ckpt_run.measuring.answering import Answerer, has_answers
from ckpt_run.measuring.choices import Watcher
from ckpt_run.measuring.comparison import encoders_for, reference_answerer, require_samples
from ckpt_run.measuring.fidelity import Task, require_limits_apply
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
from ckpt_run.measuring.searches import is_search
from ckpt_run.measuring.task_files import open_task_file
from ckpt_run.measuring.task_metrics import TaskMetric, drop_checks
from ckpt_run.measuring.texts import given_rows, standing_rows
from ckpt_run.measuring.total import Total
from ckpt_run.measuring.vocabulary import VocabularyCut, cut_between
from ckpt_run.model import facts
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from ckpt_run.model.opening import open_model
from ckpt_run.model.searching import Prompts, SearchSettings
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.texts import TextEncoder
from coreml_run.engine.backends import check_backend, load
from coreml_run.engine.runner import Runner
from coreml_run.feeding.outputs import DECODE_STEPS, classes, is_per_token, package_outputs
from coreml_run.feeding.samples import labelled_npz
from coreml_run.feeding.session import Session
from coreml_run.feeding.tokens import TokenLayout, token_layout
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.graph import Function
from coreml_run.mlpackage.package import Package, PackageLike, open_package
from coreml_run.tasks.heads import read_head, search_settings
from manifest_common import Check, Checkpoint, read_rows
from manifest_common.artifacts.rows import Row, Rows
from manifest_common.disk.files import StrPath
from manifest_common.errors import InputError, require_extra

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference


@dataclass(frozen=True)
class CheckpointComparison:
    reference: str
    candidate: str
    output: str
    """The package's output that was measured."""
    task: Task
    """What that output was taken for."""
    total: dict[str, Any]
    checks: tuple[Check, ...]
    task_metric: TaskMetric | None = None
    """On labelled rows, or chats with answers."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def compare_with_checkpoint(
    model: StrPath,
    package: PackageLike,
    *,
    data: StrPath | None = None,
    revision: str | None = None,
    function: str | None = None,
    backend: str = "torch",
    device: str = "cpu",
    compute_units: str = "auto",
    samples: int | None = None,
    max_kl: Limit = None,
    min_cosine: Limit = None,
    max_drop: float | None = None,
    query_prompt: str | None = None,
    passage_prompt: str | None = None,
) -> CheckpointComparison:
    """The package's loss against a checkpoint in float32, on token rows or the built-in text.

    Labelled rows, and chats with answers, give a task metric too, which may fall by `max_drop`
    points.
    """
    check_backend(backend, device, compute_units)
    require_samples(samples, data)
    limits = TotalLimits.parse(*("none" if x is None else x for x in (max_kl, min_cosine)))
    require_extra("coreml-run", "total", "comparing with a checkpoint", "transformers")
    package = open_package(package)
    layout = token_layout(package, function)
    given = None if data is None else _read(data)
    rows = given if isinstance(given, Rows) and not is_search(given) else None
    checkpoint = open_model(model, revision)
    fingerprint = tokenizer_fingerprint(checkpoint.source.folder)
    cut = _cut(checkpoint, package, fingerprint, layout)
    encoder = cache(lambda: TextEncoder(ModelTokenizer(checkpoint.source)))
    if rows is not None:
        rows = own_rows(rows, fingerprint, encoder, layout.context)
        if cut is None:
            rows.require_model(layout.vocab_size, fingerprint or layout.fingerprint)

    reference, output = _matched(checkpoint, package, function, layout, device, cut)
    named = (None if str(limit).lower() == "none" else limit for limit in (max_kl, min_cosine))
    require_limits_apply(reference.gives_kl, not reference.gives_kl, *named)
    heads = []
    if has_labels(given):
        heads.append(head_from_config(reference.model.config, reference.task))
        heads.append(read_head(package, function, reference.task, output))
    answered = reference.task == "causal" and has_answers(rows)
    grader = grader_for(
        None if answered else rows or given,
        samples,
        heads,
        None if answered else max_drop,
        Prompts(query_prompt, passage_prompt),
        lambda: [SearchSettings.of(checkpoint.source), search_settings(package)],
    )
    readings = None
    if grader and grader.read:
        readings = readings_for(grader, encoders_for(encoder(), cut), layout.context)
        rows, samples = readings[0].rows, None
    runner = load(
        package,
        function,
        backend=backend,
        device=device,
        compute_units=compute_units,
        stream=True,
        every_token=True,
    )
    if rows is None:
        kinds = standing_rows(reference, cut, layout.context, lenient=True)
    else:
        fitted = given_rows(rows, reference, cut, layout.context)
        kinds = {"data": fitted[:samples] if samples else fitted}
    total = Total(checkpoint.describe(), reference, cut, kinds, limits)
    candidate = package_outputs(runner, output=output, steps=DECODE_STEPS)
    metric, known = None, {}
    if grader and readings:
        candidate = remembering(candidate)
        metric = grade_readings(grader, readings, (reference.outputs, candidate))
    elif grader:
        candidate = remembering(candidate)
        sides = total.reference.outputs, candidate
        metric = grader.grade(*(Vectors(side(kinds["data"])).array() for side in sides))
    elif rows and answered:
        seen = Watcher(kinds["data"])
        known["data"] = judge(total.reference, "data", kinds["data"], candidate, seen)
        own = (cut.rows(rows, None) if cut else rows)[:samples]
        metric = answer_metric(lambda: _answerers(reference, cut, runner, own, seen), max_drop)
    found = total.measure(candidate, known)
    figures, checks = total.figures(found), [*total.checks(found), *drop_checks(metric, max_drop)]
    names = checkpoint.source.name, package.name
    return CheckpointComparison(*names, output, reference.task, figures, tuple(checks), metric)


def _read(data: StrPath) -> Labelled:
    return (
        open_task_file(data)
        or labelled_npz(Path(data), "evaluation")
        or read_rows(data, "evaluation")
    )


def _cut(
    checkpoint: Checkpoint, package: Package, fingerprint: str | None, layout: TokenLayout
) -> VocabularyCut | None:
    """None for the same tokenizer. Another one must have been cut from the checkpoint's."""
    if not fingerprint or layout.fingerprint in (None, fingerprint):
        return None
    cut = cut_between(checkpoint, package.path) if package.path else None
    if cut is None or cut.tokenizer.fingerprint != layout.fingerprint:
        raise InputError(
            f"{checkpoint.source.name} and {package.name} use different tokenizers, "
            "so their outputs cannot be compared"
        )
    return cut


def _answerers(
    reference: Reference,
    cut: VocabularyCut | None,
    runner: Runner,
    rows: Sequence[Row],
    seen: Watcher,
) -> tuple[Answerer, Answerer]:
    theirs = reference_answerer(reference, cut, rows, seen.reference)
    tokenizer = cut.tokenizer if cut else theirs.tokenizer
    return theirs, Answerer(Session(runner), tokenizer, rows, seen.candidate)


def _matched(
    checkpoint: Checkpoint,
    package: Package,
    function: str | None,
    layout: TokenLayout,
    device: str,
    cut: VocabularyCut | None,
) -> tuple[Reference, str]:
    """The checkpoint, set up to give what one of the package's outputs gives, and that output."""
    from ckpt_run.measuring.reference import Reference

    task: Task
    for task in ("classify", "classify-tokens", "answer", "embed"):
        if package.metadata.get(metadata.TASK) == task:
            return Reference(checkpoint, device, task), layout.output

    saved, graph = Reference(checkpoint, device), package.function(function)
    config = saved.model.config.get_text_config()
    words = saved.scores_vocabulary
    vocabulary = cut.size if cut else facts.vocabulary(config.to_dict())
    scores = vocabulary if words else saved.model.config.num_labels
    has_head = saved.task != "embed"
    # Dense modules may change the width of an embedding model's vectors.
    sizes: dict[Task, int | None] = {saved.task: scores} if has_head else {}
    if saved.task == "answer" and graph.outputs.keys() >= {*metadata.ANSWER_OUTPUTS}:
        return saved, metadata.ANSWER_OUTPUTS[0]
    sizes |= {"embed": config.hidden_size if has_head else None, "hidden": config.hidden_size}
    for task, size in sizes.items():
        # BERT's pooler is a leftover of its training, and not how its embeddings are made.
        others = ("logits", "pooler") if task in ("embed", "hidden") else ()
        fitting = [
            name
            for name, width in _widths(graph, layout, task not in ("classify", "embed")).items()
            if not name.startswith(others) and (width == size or None in (width, size))
        ]
        if fitting:
            reference = saved if task == saved.task else Reference(checkpoint, device, task)
            return reference, layout.output if layout.output in fitting else fitting[0]
    listed = ", ".join(f"{name} {list(graph.types[name].shape)}" for name in graph.outputs)
    each = "row" if saved.task == "classify" else "token"
    expected = f"{scores:,} logits for each {each}" if has_head else "an embedding"
    raise InputError(
        f"no output of {package.name} ({listed}) matches {checkpoint.source.name}, which gives "
        f"{expected}, or hidden states {config.hidden_size:,} wide"
    )


def _widths(graph: Function, layout: TokenLayout, per_token: bool) -> dict[str, int | None]:
    """The float outputs that have a vector for each token, or else one for the row."""
    widths: dict[str, int | None] = {}
    ids = graph.types[layout.features["ids"].name].shape
    for name, feature in graph.outputs.items():
        declared = graph.types[name]
        scalars = name in layout.scalar_outputs and declared.shape == ids
        if scalars or is_per_token(graph, layout, name) != per_token:
            continue
        if feature.kind == "dictionary":
            widths[name] = len(classes(graph, name))
        elif feature.kind == "array" and declared.dtype.startswith("fp"):
            widths[name] = (declared.shape or (1,))[-1]
    return widths
