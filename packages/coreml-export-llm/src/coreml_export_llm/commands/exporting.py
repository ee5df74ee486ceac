"""Export: list the tensors, measure, round, build, save, check, publish."""

from __future__ import annotations

import shlex
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import coreml_run
from ckpt_run.asking.flags import takes
from ckpt_run.measuring.vocabulary import cut_step
from ckpt_run.running.quiet import quiet_libraries
from ckpt_run.step import Step
from coreml_export_llm.bundle import compiling, contents
from coreml_export_llm.bundle.archive import ZIP_CHECK, ZIP_KIND, ZIP_LIMIT, write_zip, zip_path
from coreml_export_llm.bundle.usage import usage
from coreml_export_llm.network.measuring import measure_peaks
from coreml_export_llm.network.rescaling import WIDE_SCORES, Scales, choose_scales, unscaled
from coreml_export_llm.options import Export, ExportOptions
from coreml_export_llm.program.assembly import Program
from coreml_export_llm.program.building import build_program
from coreml_export_llm.program.calibrating import plan_calibration
from coreml_export_llm.program.compression import weight_error
from coreml_export_llm.program.export_plan import (
    ExportPlan,
    make_plan,
    read_model,
    require_usable,
)
from coreml_export_llm.source import samples
from coreml_run.mlpackage.layout import is_bundle_folder
from coreml_run.publishing import names
from coreml_run.publishing.bundles import write_bundle
from coreml_run.publishing.card import write_card
from manifest_common import Check, Manifest, Row, UsageError, read_rows
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.hashing import folder_bytes
from manifest_common.model.source import locate_model
from manifest_common.terminal import console

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference

_UNCHECKED = "exported with --no-verify; `coreml-run compare MODEL BUNDLE` measures it"


@takes(Export)
def export(asked: Export) -> Manifest:
    """Write ``model`` as a Core ML bundle in the folder ``output``, and check it.

    ``data`` holds rows to check on, and ``calib`` rows to calibrate int4 on, beside ``samples``
    of the model's own. Activations are measured on both files. Raises ``CheckFailed`` if the
    package is too far from its source or from the original model, and ``ToolError`` for bad input.
    """
    options, output = asked.options, Path(asked.destination)
    require_usable(options, asked.data)
    if output.suffix in (".zip", ".mlpackage", ".mlmodelc"):
        raise UsageError(f"-o names the bundle's folder; drop the {output.suffix}")
    source = locate_model(asked.model, asked.revision)
    read_model(source, options)
    data = None if asked.data is None else read_rows(asked.data, "evaluation")
    calib = None if asked.calib is None else read_rows(asked.calib)
    step = Step(
        asked, source, calibration=[calib], data=data, kind=contents.KIND, folder=is_bundle_folder
    )
    with ExitStack() as stack:
        stack.enter_context(step)
        archive = None
        if options.zip:
            archive = stack.enter_context(step.companion(zip_path(step.path), ZIP_KIND))
        plan = make_plan(source, options)
        if (limit := _download_limit(plan, options)) is not None:
            step.results[ZIP_LIMIT] = limit
        settled = _build(step, plan, options, calib, asked.samples)
        if options.byte_limit is not None:
            size = folder_bytes(step.staging)
            step.checks.append(Check.at_most("bytes", size, options.byte_limit))
        compiles = options.compile and compiling.can_compile(plan.opset)
        step.results["compiled"] = compiles and step.passed
        if step.results["compiled"]:
            compiling.compile_packages(step.staging)
        if archive and step.passed:
            _zip(step, plan, archive.staging)
        manifest = step.finish(vars(settled))
        if archive:
            compiling.publish_zip(archive, manifest)
    if options.compile and not compiles:
        where = step.path if str(output).startswith("-") else output
        console.note(f"To finish, on a Mac: {compiling.TOOL} compile {shlex.quote(str(where))}")
    return manifest


def _download_limit(plan: ExportPlan, options: ExportOptions) -> int | None:
    if options.download_limit is not None:
        return options.download_limit
    restored = any(m.stored != "float" and not f.exact for m, f in plan.formats.items())
    if plan.fitted_download and restored:
        console.note("The checkpoint's --max-download does not hold for weights in another format.")
        return None
    return plan.fitted_download


def _zip(step: Step, plan: ExportPlan, path: Path) -> None:
    write_zip(step.staging, path)
    step.results["zip_bytes"] = size = path.stat().st_size
    if (limit := step.results.get(ZIP_LIMIT)) is None:
        return
    step.checks.append(Check.at_most(ZIP_CHECK, size, limit))
    if size > limit:
        target = "neural-engine" if plan.is_split else "gpu"
        flags = f"--target {target} --context {plan.signature.context} --max-download {limit}"
        console.note(
            f"The zip takes {size:,} bytes. Pass a larger --max-download, or fit the model with "
            f"`torchao-ckpt quantize --type int8-coarse {flags}`."
        )


def _build(
    step: Step, plan: ExportPlan, options: ExportOptions, calib: Rows | None, own_rows: int | None
) -> ExportOptions:
    """Fill the staging folder, and check it. Returns the options with their defaults settled."""
    _refuse_if_too_large(plan, options.byte_limit)
    if calib:
        calib.require_model(plan.arch.vocab, plan.tokenizer.fingerprint)
    calibration = plan_calibration(plan, calib, own_rows)
    check_rows = _rows_to_check(plan, options, step.data)
    needs = plan.needs(plan.least_bytes, options, [row.input_ids for row in check_rows], step.data)
    if calibration:
        needs = needs.then(calibration.needs())
    needs.require(step.path, "pass --no-verify, or use shorter rows")

    step.read_checkpoint(plan.checkpoint)
    reference = _reference(plan) if check_rows else None
    if reference:
        step.find_original()
    scales, activations = _measure(plan, [rows for rows in (calib, step.data) if rows])
    if calibration and calibration.own:
        calibration.own.announce(step)
    if reference:
        step.expect_total(task="causal", length=plan.signature.context, reference=reference)
    model_id = options.model_id or names.model_id(step.source)
    name = options.name or names.bundle_name(model_id)
    # swift-transformers fetches a tokenizer by this id, or by the file's name if there is none.
    tokenizer_id = model_id
    if cut_step(step.source) and not options.model_id:
        tokenizer_id = f"{name}-with-a-cut-vocabulary"
    with tempfile.NamedTemporaryFile(dir=step.staging) as spool:
        calibrated = calibration.run(step, spool) if calibration else {}
        program = build_program(plan, scales, calibrated)
        plan.require_within(program, options.byte_limit)
        metadata = contents.bundle_metadata(plan, name, model_id, options.runtime)
        _write(plan, program, step.staging, metadata, tokenizer_id)
    step.results |= {"total": {"skipped": _UNCHECKED}, **_results(plan, program)}
    step.results["activations"] = activations
    step.libraries |= {"coremltools", "numpy"}
    if reference or calibration:
        step.libraries |= {"torch", "transformers"}

    max_kl = plan.default_max_kl if options.max_kl is None else options.max_kl
    if reference:
        from coreml_export_llm.checking.verification import verify_package

        loaded = coreml_run.load(
            step.staging,
            backend=options.backend,
            compute_units=options.compute_units,
            stream=True,
            every_token=True,
        )
        verify_package(step, loaded, plan, check_rows, reference, max_kl)
    elif error := step.results["weight_error"]:
        console.note(f"Rounding moved weights by {error:.2%}; --no-verify left KL unmeasured.")
    write_card(
        step.staging,
        step.draft(),
        source=plan.checkpoint.source,
        title=name,
        pipeline="text-generation",
        usage=usage(metadata),
        model_id=options.model_id,
    )
    return replace(
        options,
        context=plan.signature.context,
        chunks=program.chunks,
        weights=plan.policy.weights,
        embedding_weights=plan.policy.format(plan.tensors.table).kind,
        name=name,
        model_id=model_id,
        max_kl=max_kl if reference else None,
    )


def _refuse_if_too_large(plan: ExportPlan, limit: int | None) -> None:
    """Before the slow work, if the matrices alone pass the limit. It names the whole size."""
    if limit is not None and plan.least_bytes > limit:
        plan.require_within(build_program(plan, unscaled(plan.arch), {}), limit)


def _rows_to_check(plan: ExportPlan, options: ExportOptions, data: Rows | None) -> list[Row]:
    if not options.verify:
        return []
    rows = plan.rows_to_check(options.verify_tokens, data)
    longest = max(map(len, rows))
    if missed := [n for n in samples.thresholds(plan.arch, plan.signature.context) if n >= longest]:
        console.note(
            f"The check stops at {longest} tokens, and attention changes past {missed[-1]}; "
            "--verify-tokens or longer --data rows would reach that."
        )
    return [Row(ids, [1] * len(ids)) for ids in rows]


def _reference(plan: ExportPlan) -> Reference:
    with quiet_libraries():
        from ckpt_run.measuring.reference import Reference

    return Reference(plan.checkpoint, task="causal")


def _measure(plan: ExportPlan, given: list[Rows]) -> tuple[list[Scales], dict[str, Any]]:
    arch = plan.arch
    rows = samples.probe_rows(plan.tokenizer.backend, arch.vocab, plan.signature.context, given)
    peaks = measure_peaks(arch, plan.tensors, rows, plan.signature.context)
    scales = choose_scales(arch, peaks, engine=plan.is_split)
    wide = [branch // 2 for branch, scale in enumerate(scales) if scale.wide_scores]
    if wide:
        console.note(f"Attention scores take float32, for their size, in layers {wide}.")

    def peak(*sites: str) -> float:
        largest = max((v for (_, site), v in peaks.items() if site in sites), default=0)
        return float(f"{largest:.3g}")  # further digits depend on how threads split the sums

    if plan.is_split and peak("scores") > WIDE_SCORES:
        console.note(
            f"Attention scores reach {peak('scores'):g}, where float16 is coarse, and the Neural "
            "Engine has no float32; the check shows what that costs."
        )
    return scales, {
        "peak": peak("inner", "stream"),
        "residual_scale": scales[-1].stream,
        "score_peak": peak("scores"),
        "float32_score_layers": wide,
    }


def _write(
    plan: ExportPlan, program: Program, folder: Path, metadata: dict[str, Any], tokenizer_id: str
) -> None:
    plan.tokenizer.source.refuse_pickles()
    contents.write_packages(plan, program, folder, metadata["bundle_name"], tokenizer_id)
    if rounded := program.count(lambda conversion: conversion.rounded_scales):
        console.note(f"The scales of {rounded} matrices do not fit float16, and are rounded to it.")
    write_bundle(folder, metadata, plan.side_files, with_swift=not plan.is_split)


def _results(plan: ExportPlan, program: Program) -> dict[str, Any]:
    return {
        "architecture": plan.arch.model_type,
        "parameters": plan.parameters,
        "minimum_os": f"iOS{plan.opset}",
        "package_bytes": program.size,
        "state_bytes": plan.signature.state_bytes(*plan.signature.states),
        **plan.on_device(program).to_dict(),
        "matrices": plan.matrix_formats,
        "weight_error": weight_error(program.conversions),
        "matrices_calibrated": program.count(lambda c: c.calibrated),
        "matrices_carried_over": program.count(lambda c: c.target.exact),
        "matrices_with_rounded_scales": program.count(lambda c: c.rounded_scales),
        "tokenizer": {"fingerprint": plan.tokenizer.fingerprint},
    }
