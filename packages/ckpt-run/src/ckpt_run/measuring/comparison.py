"""Measure one checkpoint against another."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ckpt_run.measuring.fidelity import Fidelity, compare_outputs, require_limits_apply, worst_of
from ckpt_run.measuring.texts import built_in_rows, only_reported, rows_after_cut
from ckpt_run.measuring.vocabulary import cut_between
from ckpt_run.model import facts
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from ckpt_run.model.pooling import Pooling, read_pooling
from ckpt_run.tokenizer.loading import NoTokenizer
from manifest_common import Checkpoint, Row, ToolError, open_checkpoint, read_rows
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.files import StrPath
from manifest_common.errors import require_extra
from manifest_common.terminal import console


def compare_checkpoints(
    model: StrPath,
    quantized: StrPath,
    data: StrPath | None = None,
    *,
    device: str = "cpu",
    revision: str | None = None,
) -> Fidelity:
    """Run both in float32 on the rows in `data`, or on built-in text. `revision` is `model`'s."""
    one_stdin(model, quantized, data)
    require_extra("ckpt-run", "run", "running a checkpoint", "torch", "transformers")
    rows = None if data is None else read_rows(data, "evaluation")
    return measure(open_checkpoint(model, revision), open_checkpoint(quantized), rows, device)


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
    from ckpt_run.measuring.reference import Reference
    from ckpt_run.running.batches import require_rows_fit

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

    def on(rows: Sequence[Row]) -> Fidelity:
        if theirs.task in ("causal", "embed") or _is_regression(theirs.model):
            return theirs.measure(rows, ours.outputs)
        if theirs.gives_scores:  # a lone logit, as a reranker's
            found = compare_outputs(rows, "classify", theirs.outputs(rows), ours.outputs(rows))
        else:
            found = theirs.measure(rows, ours.outputs)
        under = Reference(reference, device, "embed", Pooling()).through(cut)
        return replace(
            found, cosine=under.measure(rows, under.counterpart(candidate).outputs).cosine
        )

    if cut and rows is not None:
        return on(cut.rows(rows, None))
    if cut:
        found = rows_after_cut(reference, cut, theirs.task == "causal", None, lenient=True)
        return worst_of({kind: on(some) for kind, some in found.items()}, only_reported(found))
    if rows is not None:
        for side in (theirs, ours):
            require_rows_fit(rows, side.checkpoint, side.model)
        return on(rows)
    try:
        kinds = built_in_rows(reference, theirs.task == "causal", None)
    except NoTokenizer:
        raise ToolError(
            f"{reference.source.name} has no tokenizer; give rows with --data"
        ) from None
    return worst_of({kind: on(some) for kind, some in kinds.items()})
