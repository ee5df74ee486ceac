"""Measure one checkpoint against another."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpt_run.measuring.fidelity import Fidelity
from manifest_common import Checkpoint, Row, ToolError, open_checkpoint, read_rows
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.files import StrPath
from manifest_common.errors import require_extra
from manifest_common.model import facts
from manifest_common.model.fingerprint import tokenizer_fingerprint

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference


def compare_checkpoints(
    model: StrPath,
    quantized: StrPath,
    data: StrPath,
    *,
    device: str = "cpu",
    revision: str | None = None,
) -> Fidelity:
    """Run both checkpoints in float32 on the rows in `data`. `revision` is that of `model`."""
    one_stdin(model, quantized, data)
    require_extra("ckpt-run", "run", "running a checkpoint", "torch", "transformers")
    rows = read_rows(data, "evaluation")
    return measure(open_checkpoint(model, revision), open_checkpoint(quantized), rows, device)


def measure(reference: Checkpoint, candidate: Checkpoint, rows: Rows, device: object) -> Fidelity:
    from ckpt_run.running.batches import require_rows_fit

    theirs, ours = open_pair(reference, candidate, device)
    for side in (theirs, ours):
        require_rows_fit(rows, side.checkpoint, side.model)
    return _measure(theirs, ours, rows)


def open_pair(
    reference: Checkpoint, candidate: Checkpoint, device: object
) -> tuple["Reference", "Reference"]:
    """Refuse two models whose outputs do not mean the same."""
    from ckpt_run.measuring.reference import Reference

    pair = Reference(reference, device), Reference(candidate, device)
    names = f"{reference.source.name} and {candidate.source.name}"
    if len({(side.task, facts.vocabulary(side.model.config.to_dict())) for side in pair}) > 1:
        raise ToolError(f"{names} are different kinds of model, or differ in vocabulary size")
    if len({tokenizer_fingerprint(side.checkpoint.source.folder) for side in pair} - {None}) > 1:
        raise ToolError(f"{names} have different tokenizers, so their outputs cannot be compared")
    return pair


def _measure(theirs: "Reference", ours: "Reference", rows: Sequence[Row]) -> Fidelity:
    from ckpt_run.measuring.reference import Reference

    found = theirs.measure(rows, ours.outputs)
    if theirs.task in ("causal", "embed"):
        return found
    under = [Reference(side.checkpoint, side.streamed.device, "embed") for side in (theirs, ours)]
    return replace(found, cosine=under[0].measure(rows, under[1].outputs).cosine)
