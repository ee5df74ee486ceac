"""The `quantize` command: check the request, plan, write, read back, publish."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ckpt_run.asking.flags import takes
from ckpt_run.background import in_background
from ckpt_run.model.shards import require_folder_name
from ckpt_run.step import Step
from manifest_common import (
    Check,
    Manifest,
    open_checkpoint,
)
from manifest_common.disk.hashing import Digest, hash_file
from torchao_ckpt.commands.options import Quantize
from torchao_ckpt.commands.preparing import (
    open_rows,
    open_source,
    prepare,
)

if TYPE_CHECKING:
    from torchao_ckpt.streaming.file_plan import Plan

_LESS_MEMORY = "use fewer or shorter rows, or a type that needs none"


@takes(Quantize)
def quantize_checkpoint(asked: Quantize) -> Manifest:
    """Quantize a checkpoint tensor by tensor into the folder `output`.

    With `calib` or `samples`, int4 uses GPTQ. With `eval_data`, the result is also compared with
    its source.
    With any of them, with a budget or with a limit on it, the total is measured too.
    Raises `CheckFailed`, keeping the result under a `.rejected` name, if it misses a limit.
    """
    require_folder_name(asked.destination)
    calib, data = open_rows(asked)
    checkpoint = open_source(asked.model, asked.revision)
    with Step(asked, checkpoint, calibration=[calib], data=data) as step:
        step.read_checkpoint()  # hashing it takes about as long as the imports below
        from ckpt_run.measuring import comparison
        from torchao_ckpt.commands import verification

        job = prepare(asked, checkpoint, calib, data)
        if job.skeleton:
            model = job.skeleton.model
            comparison.require_figures(checkpoint, model, asked.max_kl, asked.min_cosine)
        job.needs(asked.limits).require(step.path, _LESS_MEMORY)
        if job.own:
            job.own.announce(step)
        if job.measures_total(asked.limits):
            step.expect_total(job.device)

        done = job.write(step)
        digests = in_background(lambda: _hash_shards(step.staging, done.plan))

        step.results |= done.plan.summary() | done.results
        written = open_checkpoint(step.staging)
        if asked.verify:
            step.results["errors"], checks = verification.check_tensors(
                checkpoint, written, done.plan, job.device, asked.max_error
            )
            step.checks += checks
        verification.check_outputs(step, asked, written, job.device)
        if asked.byte_limit is not None:
            size = sum(file.stat().st_size for file in written.files)
            step.checks.append(Check.at_most("bytes", size, asked.byte_limit))
        step.libraries |= {"torch", "torchao", "transformers"}
        settled: dict[str, object] = {"dtype": asked.dtype, "device": job.device.type}
        settled["max_shard_size"] = asked.shard_bytes
        settled |= {"context": asked.context} if asked.context else {}
        return step.finish(asdict(asked.recipe) | settled, digests.result())


def _hash_shards(folder: Path, plan: "Plan") -> Mapping[str, Digest]:
    return {name: hash_file(folder / name) for name in plan.shards}
