"""The `quantize` command: check the request, plan, write, read back, publish."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ckpt_run.limits import Limit, TotalLimits
from ckpt_run.model.shards import DEFAULT_MAX_SHARD_SIZE, require_folder_name
from manifest_common import (
    Check,
    Manifest,
    Output,
    open_checkpoint,
)
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.artifacts.rows import OWN_ROWS, Rows
from manifest_common.disk.background import in_background
from manifest_common.disk.files import StrPath
from manifest_common.disk.hashing import Digest, hash_file
from manifest_common.disk.sizes import parse_size
from manifest_common.manifest import Input
from manifest_common.model.layout import is_checkpoint_folder
from torchao_ckpt.commands.preparing import (
    TOOL,
    open_rows,
    open_source,
    prepare,
    require_consistent,
)
from torchao_ckpt.selection.recipe import Recipe

if TYPE_CHECKING:
    from torchao_ckpt.streaming.file_plan import Plan

LIBRARIES = ("torch", "torchao", "transformers")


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
    device: str | None = None,
    max_shard_size: str = DEFAULT_MAX_SHARD_SIZE,
    revision: str | None = None,
    force: bool = False,
) -> Manifest:
    """Quantize a checkpoint tensor by tensor into the folder `output`.

    With `calib`, int4 uses GPTQ. With `eval_data`, the result is also compared with its source.
    With either, with palettes or with a limit on it, the total is measured too.
    Raises `CheckFailed`, keeping the result under a `.rejected` name, if it misses a limit.
    """
    recipe = recipe or Recipe()
    one_stdin(model, calib, eval_data)
    require_folder_name(output)
    limits = TotalLimits.parse(max_total_kl, min_total_cosine)
    own_limits = max_kl, min_cosine
    require_consistent(recipe, calib, eval_data, own_limits, max_error, verify, max_bytes)
    shard_bytes = parse_size(max_shard_size)
    budget = None if max_bytes is None else parse_size(max_bytes)
    calib_rows, eval_rows = open_rows(calib, eval_data)
    all_rows = [rows for rows in (calib_rows, eval_rows) if rows]
    checkpoint = open_source(model, revision)

    inputs = [*checkpoint.files, *(rows.path for rows in all_rows)]
    with Output(
        output, "checkpoint", force=force, inputs=inputs, folder=is_checkpoint_folder
    ) as out:
        # Hashing the source takes about as long as the imports below.
        source = in_background(checkpoint.describe)
        from ckpt_run.measuring import comparison
        from ckpt_run.measuring.total import Total
        from torchao_ckpt.commands import verification

        both = (calib_rows, eval_rows)
        job = prepare(checkpoint, recipe, both, dtype, device, shard_bytes, budget)
        target = job.device
        if job.skeleton:
            comparison.require_figures(checkpoint, job.skeleton.model, max_kl, min_cosine)
        job.needs(limits).require(out.path, "use fewer or shorter rows, or a type that needs none")
        total = None
        if job.measures_total(limits):
            used: list[Rows | Input] = [calib_rows] if calib_rows else []
            if recipe.is_palette:
                used.append(Input(OWN_ROWS))
            total = Total(
                source.result(),
                limits,
                data=eval_rows,
                calibration=used,
                checkpoint=checkpoint,
                device=target,
            )

        done = job.write(out)
        plan = done.plan
        if done.own_rows:
            all_rows.append(done.own_rows)
        digests = in_background(lambda: _hash_shards(out.staging, plan))

        results = plan.summary() | done.results
        checks: list[Check] = []
        written = open_checkpoint(out.staging)
        if verify:
            results["errors"], checks = verification.check_tensors(
                checkpoint, written, plan, target, max_error
            )
        if total:
            checks += verification.check_outputs(
                total, checkpoint, written, eval_rows, target, results, own_limits
            )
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


def _hash_shards(folder: Path, plan: "Plan") -> Mapping[str, Digest]:
    return {name: hash_file(folder / name) for name in plan.shards}
