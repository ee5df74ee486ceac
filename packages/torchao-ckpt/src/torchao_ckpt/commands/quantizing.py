"""The `quantize` command: check the request, plan, write, read back, publish."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpt_run.format.metadata import has_info
from ckpt_run.format.records import some
from ckpt_run.format.schemes import INT4
from ckpt_run.limits import Limit, TotalLimits
from manifest_common import (
    Check,
    Checkpoint,
    Manifest,
    Output,
    ToolError,
    UsageError,
    open_checkpoint,
    read_rows,
)
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.background import in_background
from manifest_common.disk.files import StrPath
from manifest_common.disk.hashing import Digest, hash_file
from manifest_common.disk.sizes import parse_size
from manifest_common.model.layout import is_checkpoint_folder
from manifest_common.model.shards import DEFAULT_MAX_SHARD_SIZE
from manifest_common.terminal import console
from torchao_ckpt.selection.recipe import Recipe

if TYPE_CHECKING:
    import torch

    from ckpt_run.measuring.total import Total
    from ckpt_run.running.skeleton import Skeleton
    from torchao_ckpt.streaming.file_plan import Plan

TOOL = "torchao-ckpt"
LIBRARIES = ("torch", "torchao", "transformers")


def plan_quantization(
    model: StrPath,
    recipe: Recipe | None = None,
    *,
    calib: StrPath | None = None,
    eval_data: StrPath | None = None,
    dtype: str | None = None,
    device: str = "cpu",
    max_shard_size: str = DEFAULT_MAX_SHARD_SIZE,
    revision: str | None = None,
) -> "Plan":
    """What `quantize_checkpoint` would write, without writing it. It refuses the same inputs."""
    recipe = recipe or Recipe()
    one_stdin(model, calib, eval_data)
    require_consistent(recipe, calib, eval_data, (None, None), None, verify=True)
    shard_bytes = parse_size(max_shard_size)
    rows = _read_rows(calib, eval_data)
    return _plan(_open_source(model, revision), recipe, rows, dtype, device, shard_bytes)[0]


def _read_rows(calib: StrPath | None, eval_data: StrPath | None) -> tuple[Rows | None, Rows | None]:
    return (
        None if calib is None else read_rows(calib),
        None if eval_data is None else read_rows(eval_data, "evaluation"),
    )


def _plan(
    checkpoint: Checkpoint,
    recipe: Recipe,
    rows: tuple[Rows | None, Rows | None],
    dtype: str | None,
    device: str,
    shard_bytes: int,
) -> tuple["Plan", "Skeleton | None", "torch.device"]:
    """Make the plan, and refuse a device or calibration and evaluation `rows` that do not suit."""
    from ckpt_run.running import batches
    from torchao_ckpt.numerics import backend, devices
    from torchao_ckpt.streaming import file_plan

    target = devices.find_device(device)
    skeleton = file_plan.find_skeleton(checkpoint)
    plan = file_plan.make_plan(checkpoint, skeleton, recipe, dtype, shard_bytes, bool(rows[0]))
    backend.require_device(plan.selection.scheme, target, plan.dtype)
    for given in filter(None, rows):
        if skeleton is None:
            raise ToolError(
                f"{given.name} can be run only through a model that transformers can build, "
                f"and {checkpoint.source.name} is not one"
            )
        batches.require_rows_fit(given, checkpoint, skeleton.model)
    return plan, skeleton, target


def quantize_checkpoint(
    model: StrPath,
    output: StrPath,
    recipe: Recipe | None = None,
    *,
    calib: StrPath | None = None,
    eval_data: StrPath | None = None,
    max_kl: float | None = None,
    min_cosine: float | None = None,
    max_total_kl: Limit = None,
    min_total_cosine: Limit = None,
    max_error: float | None = None,
    max_bytes: str | None = None,
    verify: bool = True,
    dtype: str | None = None,
    device: str = "cpu",
    max_shard_size: str = DEFAULT_MAX_SHARD_SIZE,
    revision: str | None = None,
    force: bool = False,
) -> Manifest:
    """Quantize a checkpoint tensor by tensor into the folder `output`.

    With `calib`, int4 uses GPTQ. With `eval_data`, the result is also compared with its source.
    With either, or with a limit on the total, it is measured against the original model.
    Raises `CheckFailed`, keeping the result under a `.rejected` name, if it misses a limit.
    """
    recipe = recipe or Recipe()
    one_stdin(model, calib, eval_data)
    require_folder_name(output)
    limits = TotalLimits.parse(max_total_kl, min_total_cosine)
    own_limits = max_kl, min_cosine
    require_consistent(recipe, calib, eval_data, own_limits, max_error, verify)
    shard_bytes = parse_size(max_shard_size)
    budget = None if max_bytes is None else parse_size(max_bytes)
    calib_rows, eval_rows = _read_rows(calib, eval_data)
    all_rows = [rows for rows in (calib_rows, eval_rows) if rows]
    checkpoint = _open_source(model, revision)

    inputs = [*checkpoint.files, *(rows.path for rows in all_rows)]
    with Output(
        output, "checkpoint", force=force, inputs=inputs, folder=is_checkpoint_folder
    ) as out:
        # Hashing the source takes about as long as the imports below.
        source = in_background(checkpoint.describe)
        from ckpt_run.measuring import fidelity, reference
        from ckpt_run.measuring.total import Total
        from torchao_ckpt.streaming import writing

        both = (calib_rows, eval_rows)
        plan, skeleton, target = _plan(checkpoint, recipe, both, dtype, device, shard_bytes)
        if skeleton:
            task = reference.task_of(skeleton.model)
            fidelity.require_limits_apply(task != "embed", task != "causal", max_kl, min_cosine)
        out.require_space(plan.bytes)
        total = None
        if all_rows or limits.named:
            total = Total(
                source.result(),
                limits,
                data=eval_rows,
                calibration=filter(None, [calib_rows]),
                checkpoint=checkpoint,
                device=target,
            )

        calibrated = writing.write_checkpoint(checkpoint, plan, out.staging, target, calib_rows)
        digests = in_background(lambda: _hash_shards(out.staging, plan))

        results = plan.summary()
        checks: list[Check] = []
        if calib_rows:
            results["uncalibrated"] = _report_uncalibrated(plan, calibrated)
        written = open_checkpoint(out.staging)
        if verify:
            results["errors"], checks = _verify(checkpoint, written, plan, target, max_error)
        if total:
            checks += _measure(total, checkpoint, written, eval_rows, target, results, own_limits)
        if budget is not None:
            checks.append(
                Check.at_most("bytes", sum(f.stat().st_size for f in written.files), budget)
            )
        described = source.result()
        checkpoint.require_unchanged()
        return out.publish(
            TOOL,
            inputs=[described, *(rows.source for rows in all_rows)],
            options=asdict(recipe)
            | {"dtype": dtype, "device": target.type, "max_shard_size": shard_bytes},
            libraries=LIBRARIES,
            results=results,
            checks=checks,
            digests=digests.result(),
        )


def require_consistent(
    recipe: Recipe,
    calib: StrPath | None,
    eval_data: StrPath | None,
    fidelity_limits: tuple[float | None, float | None],
    max_error: float | None,
    verify: bool,
) -> None:
    """Refuse options that contradict each other."""
    if calib is not None and recipe.type != INT4.name:
        raise UsageError(f"--calib applies only to --type {INT4.name}; 8-bit types need none")
    if eval_data is None and fidelity_limits != (None, None):
        raise UsageError("--max-kl and --min-cosine need rows to measure on; add --eval FILE")
    if max_error is not None and not verify:
        raise UsageError("--max-error needs the check that --no-verify turns off")


def require_folder_name(output: StrPath) -> None:
    if Path(output).suffix == ".safetensors":
        raise UsageError(
            f"the output is a folder, which will hold model.safetensors; "
            f"name it {Path(output).with_suffix('')}"
        )


def _open_source(model: StrPath, revision: str | None) -> Checkpoint:
    checkpoint = open_checkpoint(model, revision)
    name = checkpoint.source.name
    if has_info(checkpoint.metadata):
        raise ToolError(f"{name} is already quantized; use its source, or `{TOOL} dequantize` it")
    if (checkpoint.config or {}).get("quantization_config") or any(
        tensor.endswith("_qdata") for tensor in checkpoint.tensors
    ):
        raise ToolError(f"{name} is already quantized by another tool; use its unquantized source")
    return checkpoint


def _hash_shards(folder: Path, plan: "Plan") -> Mapping[str, Digest]:
    return {name: hash_file(folder / name) for name in plan.shards}


def _report_uncalibrated(plan: "Plan", calibrated: set[str]) -> list[str]:
    names = [
        n for n, scheme in plan.quantized.items() if scheme.type is INT4 and n not in calibrated
    ]
    if names:
        console.note(f"rounded without calibration, being outside the text blocks: {some(names)}")
    return names


def _measure(
    total: "Total",
    source: Checkpoint,
    written: Checkpoint,
    rows: Rows | None,
    device: "torch.device",
    results: dict[str, Any],
    limits: tuple[float | None, float | None],
) -> list[Check]:
    """Add the total to `results`, and the loss against `source` if there are rows for that."""
    from ckpt_run.measuring.comparison import measure

    is_own = total.is_source and not total.skipped and total.task in ("causal", "embed")
    own = measure(source, written, rows, device) if rows and not is_own else None
    results["total"], checks = total.measure(written, TOOL, own.loss if own else None)
    if rows is None:
        return checks
    own = own or (total.found.kinds or {})["data"]
    results["fidelity"] = own.to_dict()
    return own.checks(*limits) + checks


def _verify(
    source: Checkpoint,
    written: Checkpoint,
    plan: "Plan",
    device: "torch.device",
    max_error: float | None,
) -> tuple[dict[str, Any], list[Check]]:
    from torchao_ckpt.commands.verification import read_back

    readback = read_back(source, written, device)
    errors = readback.errors
    checks = [Check.at_most("non_finite_tensors", len(readback.non_finite), 0)]
    if readback.non_finite:
        console.warn(f"NaN or infinity in {some(readback.non_finite)}")
    if not errors:
        return {}, checks

    def check(name: str) -> Check:
        limit = plan.quantized[name].type.max_error if max_error is None else max_error
        return Check.at_most("tensor_error", errors[name], limit)

    failed = [name for name in errors if not check(name).passed]
    if failed:
        console.warn(f"too far from the source: {some(failed)}; --exclude leaves a layer as it is")
    worst = max(failed or errors, key=errors.__getitem__)
    mean = round(sum(errors.values()) / len(errors), 5)
    return {"mean": mean, "worst": errors[worst], "worst_tensor": worst}, [*checks, check(worst)]
