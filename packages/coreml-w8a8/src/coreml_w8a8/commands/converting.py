"""`convert`: a Hugging Face encoder becomes a checked float16 package."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coreml_run.mlpackage.layout import is_package_folder
from coreml_w8a8.encoders.conversion_plan import Task, plan_encoder
from coreml_w8a8.writing.artifacts import require_suffix
from manifest_common import Check, Manifest, Output, Row, open_checkpoint, read_rows
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.disk.files import StrPath
from manifest_common.errors import UsageError, require_extra
from manifest_common.model.fingerprint import tokenizer_fingerprint
from manifest_common.model.source import locate_model
from manifest_common.terminal import console

if TYPE_CHECKING:
    from torch import Tensor

    from coreml_w8a8.encoders.reference import Reference
    from coreml_w8a8.measuring.calibration import Sample

DEFAULT_MAX_KL = 0.001
DEFAULT_MIN_COSINE = 0.9995


def convert(
    model: StrPath,
    output: StrPath,
    *,
    task: Task | None = None,
    seq_len: int | None = None,
    revision: str | None = None,
    data: StrPath | None = None,
    max_kl: float | None = None,
    min_cosine: float | None = None,
    verify: bool = True,
    force: bool = False,
) -> Manifest:
    """Write `model` as a fixed-length float16 ML Program, and compare it with transformers.

    Raises `ToolError` for bad input, and `CheckFailed` if the package misses its limit.
    """
    one_stdin(model, data)
    require_suffix(output, bundle=False)
    if data is not None and not verify:
        raise UsageError("--data gives the rows to verify on, so it cannot go with --no-verify")
    require_extra("coreml-w8a8", "convert", "convert", "transformers", "safetensors")
    rows = None if data is None else read_rows(data, "evaluation")
    source = locate_model(model, revision)
    plan = plan_encoder(source, task, seq_len)
    checkpoint = open_checkpoint(source)
    fingerprint = tokenizer_fingerprint(source.folder)
    if rows is not None:
        rows.require_model(checkpoint.require_config().get("vocab_size"), fingerprint)

    protected = [*checkpoint.files, rows.path if rows else None]
    with Output(
        output, "mlpackage", force=force, inputs=protected, folder=is_package_folder
    ) as out:
        from coreml_run import import_coremltools
        from coreml_run.mlpackage.saving import save_program

        import_coremltools()
        from coreml_w8a8.encoders.program import build_program
        from coreml_w8a8.encoders.reference import Reference

        reference = Reference(checkpoint, plan)
        out.require_space(2 * sum(p.numel() for p in reference.model.parameters()))
        described = checkpoint.describe()
        metadata = _metadata(reference, fingerprint, described.origin().hub_id)
        save_program(build_program(plan, reference.model, reference.dense), out.staging, metadata)

        results: dict[str, Any] = {
            "model_type": reference.model.config.model_type,
            "inputs": plan.input_names,
            "output": plan.output_name,
        }
        if plan.task == "embed":
            results |= {"pooling": plan.pooling.modes, "normalize": plan.pooling.normalize}
        else:
            results["labels"] = _labels(reference)
        checks: list[Check] = []
        if verify:
            judged = rows or reference.built_in_rows()
            results["fidelity"], checks = _verify(
                out.staging, reference, judged, max_kl, min_cosine
            )
        checkpoint.require_unchanged()
        return out.publish(
            "coreml-w8a8",
            inputs=[described, *([rows.source] if rows else [])],
            options={"task": plan.task, "seq_len": plan.seq_len, "verify": verify},
            libraries=["coreml-run", "coremltools", "torch", "transformers"],
            results=results,
            checks=checks,
        )


def _labels(reference: Reference) -> list[str]:
    names = reference.model.config.id2label
    return [names[index] for index in sorted(names)]


def _metadata(reference: Reference, fingerprint: str | None, hub_id: str | None) -> dict[str, str]:
    from coreml_run.mlpackage import metadata as keys

    config, plan = reference.model.config, reference.plan
    entries = {
        keys.INTERFACE: "encoder",
        keys.TASK: plan.task,
        keys.TOKENIZER: fingerprint,
        keys.VOCAB_SIZE: config.vocab_size,
        keys.PAD_ID: config.pad_token_id,
        keys.LABELS: None if plan.task == "embed" else json.dumps(_labels(reference)),
        "co.huggingface.exporters.name": hub_id,
    }
    return {name: str(value) for name, value in entries.items() if value is not None}


def _verify(
    path: Path,
    reference: Reference,
    rows: Sequence[Row],
    max_kl: float | None,
    min_cosine: float | None,
) -> tuple[dict[str, Any], list[Check]]:
    from coreml_w8a8.measuring.calibration import token_sample
    from coreml_w8a8.measuring.execution import Runner
    from coreml_w8a8.measuring.fidelity import Fidelity
    from coreml_w8a8.measuring.outputs import find_outputs, require_limits_apply, with_spreads
    from coreml_w8a8.planning.source import open_source

    source = open_source(path)
    (target,) = find_outputs(source, "auto")
    require_limits_apply([target], max_kl, min_cosine)
    layout = source.layout
    assert layout is not None  # We wrote its inputs.

    def expected(sample: Sample) -> list[Tensor]:
        (step,) = sample.steps
        return [target.vectors(reference(step.inputs), step.real)]

    if target.kind == "scores":
        # A few rows may score almost alike, and float16 cannot resolve a tiny spread.
        first = [expected(token_sample(layout, row, "")) for row in rows[:16]]
        target = replace(target, spread=max(with_spreads([target], first)[0].spread or 0, 1.0))
    runner = Runner(source.package, [target])
    fidelity = Fidelity(
        [target],
        DEFAULT_MAX_KL if max_kl is None else max_kl,
        DEFAULT_MIN_COSINE if min_cosine is None else min_cosine,
    )
    for number, row in enumerate(console.track(rows, "Verifying"), 1):
        sample = token_sample(layout, row, f"row {number}")
        fidelity.add(expected(sample), runner.outputs(sample))
    return fidelity.results(), fidelity.checks()
