"""`convert`: a Hugging Face encoder becomes a checked float16 package."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpt_run.limits import Limit, TotalLimits
from coreml_run.mlpackage import metadata as keys
from coreml_run.mlpackage.layout import is_package_folder
from coreml_w8a8.commands.options import refuse_idle, total_flags
from coreml_w8a8.commands.totals import own_loss
from coreml_w8a8.encoders.conversion_plan import EncoderPlan, Task, plan_encoder, require_all_used
from coreml_w8a8.policy import Policy
from coreml_w8a8.writing.artifacts import require_suffix
from manifest_common import Check, Manifest, Output, Row, read_rows
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.disk.files import StrPath
from manifest_common.errors import ToolError, require_extra
from manifest_common.model import facts
from manifest_common.model.fingerprint import tokenizer_fingerprint
from manifest_common.model.source import ModelSource, locate_model
from manifest_common.terminal import console

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference
    from ckpt_run.tokenizer.loading import ModelTokenizer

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
    max_total_kl: Limit = None,
    min_total_cosine: Limit = None,
    verify: bool = True,
    force: bool = False,
) -> Manifest:
    """Write `model` as a fixed-length float16 ML Program, and compare it with transformers.

    Raises `ToolError` for bad input, and `CheckFailed` if the package misses its limit.
    """
    one_stdin(model, data)
    require_suffix(output, bundle=False)
    limits = TotalLimits.parse(max_total_kl, min_total_cosine)
    Policy(max_kl=max_kl, min_cosine=min_cosine)  # refuses a limit out of range
    if not verify:
        given = {"--data": data, "--max-kl": max_kl, "--min-cosine": min_cosine}
        refuse_idle(given | total_flags(limits), "--no-verify")
    require_extra("coreml-w8a8", "convert", "convert", "transformers", "safetensors")
    rows = None if data is None else read_rows(data, "evaluation")
    source = locate_model(model, revision)
    plan = plan_encoder(source, task, seq_len)
    checkpoint = plan.checkpoint
    fingerprint = tokenizer_fingerprint(source.folder)
    if rows is not None:
        rows.require_model(facts.vocabulary(checkpoint.require_config()), fingerprint)

    protected = [*checkpoint.files, rows.path if rows else None]
    with Output(
        output, "mlpackage", force=force, inputs=protected, folder=is_package_folder
    ) as out:
        from coreml_run import import_coremltools
        from coreml_run.mlpackage.saving import save_program

        import_coremltools()
        from ckpt_run.measuring.reference import Reference
        from ckpt_run.measuring.total import Total
        from coreml_run import package_outputs
        from coreml_w8a8.encoders.probe_rows import probe_rows
        from coreml_w8a8.encoders.program import build_program

        reference = Reference(checkpoint, task=plan.task, pooling=plan.pooling)
        config = reference.model.config
        require_all_used(plan, reference.streamed.skeleton.target)
        out.require_space(2 * sum(p.numel() for p in reference.model.parameters()))
        described, tokenizer = checkpoint.describe(), _tokenizer(source)
        total = None
        if verify:
            total = Total(
                described,
                limits,
                data=rows,
                reference=reference,
                task=plan.task,
                pooling=plan.pooling,
                length=plan.seq_len,
            )
        metadata = _metadata(config, plan, tokenizer, fingerprint, described.origin().hub_id)
        save_program(build_program(plan, reference.streamed), out.staging, metadata)

        results: dict[str, Any] = {
            "model_type": config.model_type,
            "inputs": plan.input_names,
            "output": plan.output_name,
            "prompt": plan.text.prompt,
            "lower_case": plan.text.lower_case,
            "total": Total.unmeasured("--no-verify was given"),
        }
        if plan.task == "embed":
            results |= plan.pooling.describe()
        else:
            results["labels"] = _labels(config)
        checks: list[Check] = []
        if total:
            judged = rows or probe_rows(tokenizer, plan, config.vocab_size, config.pad_token_id)
            results["fidelity"], checks = _verify(
                out.staging, reference, judged, max_kl, min_cosine
            )
            outputs, own = package_outputs(out.staging), own_loss(checks)
            results["total"], more = total.measure(outputs, "coreml-w8a8 convert", own)
            checks += more
        checkpoint.require_unchanged()
        return out.publish(
            "coreml-w8a8",
            inputs=[described, *([rows.source] if rows else [])],
            options={"task": plan.task, "seq_len": plan.seq_len, "verify": verify},
            libraries=["coreml-run", "coremltools", "torch", "transformers"],
            results=results,
            checks=checks,
        )


def _tokenizer(source: ModelSource) -> ModelTokenizer | None:
    from ckpt_run.tokenizer.loading import ModelTokenizer, NoTokenizer

    try:
        return ModelTokenizer(source)
    except NoTokenizer:
        return None


def _labels(config: Any) -> list[str]:
    if sorted(config.id2label) != list(range(config.num_labels)):
        raise ToolError("id2label in config.json must number the labels from 0, without a gap")
    return [str(name) for _, name in sorted(config.id2label.items())]


def _metadata(
    config: Any,
    plan: EncoderPlan,
    tokenizer: ModelTokenizer | None,
    fingerprint: str | None,
    hub_id: str | None,
) -> dict[str, str]:
    cuts_left = tokenizer and tokenizer.truncation_side == "left"
    specials = tokenizer and {
        "single": tokenizer.single.specials,
        "pair": tokenizer.pair.specials,
        "types": tokenizer.pair.text_types,
    }
    entries = {
        keys.INTERFACE: "encoder",
        keys.TASK: plan.task,
        keys.TOKENIZER: fingerprint,
        keys.VOCAB_SIZE: config.vocab_size,
        keys.PAD_ID: config.pad_token_id and max(config.pad_token_id, 0),
        keys.LABELS: None if plan.task == "embed" else json.dumps(_labels(config)),
        keys.PROBLEM_TYPE: config.problem_type if plan.task == "classify" else None,
        keys.SPECIAL_TOKENS: json.dumps(specials) if specials else None,
        keys.TRUNCATION_SIDE: "left" if cuts_left else None,
        "corefit.prompt": plan.text.prompt or None,
        "corefit.lower_case": "true" if plan.text.lower_case else None,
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
    import torch

    from ckpt_run.measuring.fidelity import Stream, positions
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

    rows = [layout.fit(row) for row in rows]
    outputs = Stream(reference.outputs(rows))
    expected = [[torch.from_numpy(outputs.take(positions(row, reference.task)))] for row in rows]
    if target.kind == "scores":
        # A few rows may score almost alike, and float16 cannot resolve a tiny spread.
        target = replace(target, spread=max(with_spreads([target], expected)[0].spread or 0, 1.0))
    if not all(output.isfinite().all() for (output,) in expected):
        raise ToolError(f"{reference.checkpoint.source.name} itself computes NaN or infinity")
    runner = Runner(source.package, [target])
    fidelity = Fidelity(
        [target],
        DEFAULT_MAX_KL if max_kl is None else max_kl,
        DEFAULT_MIN_COSINE if min_cosine is None else min_cosine,
    )
    for index, row in enumerate(console.track(rows, "Verifying")):
        fidelity.add(expected[index], runner.outputs(token_sample(layout, row, f"row {index + 1}")))
    return fidelity.results(), fidelity.checks()
