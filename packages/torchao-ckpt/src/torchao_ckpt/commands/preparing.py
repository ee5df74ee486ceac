"""All that `quantize` decides or refuses before it reads a weight, which is also `--dry-run`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ckpt_run.format.metadata import has_info
from ckpt_run.limits import TotalLimits
from ckpt_run.model.foreign import require_layout
from ckpt_run.model.opening import open_model
from ckpt_run.options import SAMPLES
from ckpt_run.resources import Needs
from ckpt_run.sampling.rows import row_length
from manifest_common import Checkpoint, Output, ToolError, read_rows
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.files import StrPath
from torchao_ckpt.commands.options import TOOL, Quantize
from torchao_ckpt.selection.recipe import Recipe

if TYPE_CHECKING:
    import torch

    from ckpt_run.running.skeleton import Skeleton
    from torchao_ckpt.streaming.budget import Budget
    from torchao_ckpt.streaming.file_plan import Plan
    from torchao_ckpt.streaming.writing import Written


@dataclass(frozen=True)
class Job:
    """With a `budget`, the widths of `plan` are still to be chosen."""

    plan: "Plan"
    recipe: Recipe
    skeleton: "Skeleton | None"
    device: "torch.device"
    budget: "Budget | None"
    calib: Rows | None
    data: Rows | None

    def measures_total(self, limits: TotalLimits) -> bool:
        return bool(self.calib or self.data or limits.named or self.budget)

    def needs(self, limits: TotalLimits) -> Needs:
        """The most that any stage takes."""
        from ckpt_run.rounding.calibration import calibration_needs
        from ckpt_run.running.footprint import Footprint, RowSizes
        from torchao_ckpt.streaming.palette_writing import palette_needs
        from torchao_ckpt.streaming.writing import streaming_needs

        output = Needs(self.budget.largest_folder() if self.budget else self.plan.folder_bytes)
        needs = output + streaming_needs(self.plan, self.device)
        if self.skeleton is None or not self.measures_total(limits):
            return needs
        model = Footprint(self.skeleton)
        if self.budget:
            work = palette_needs(model, self.budget, self.recipe, self.calib, self.device)
            needs = needs.then(work)
        elif self.calib:
            work = calibration_needs(model, RowSizes.of(self.calib)).beside_output()
            needs = needs.then(output + work)
        return needs.then(output + model.comparing(RowSizes.of(self.data)))

    def write(self, out: Output) -> "Written":
        """Round every weight, and fill the output's staging folder."""
        from torchao_ckpt.streaming.palette_writing import write_palettes
        from torchao_ckpt.streaming.writing import write_uniform

        if self.budget:
            return write_palettes(self.budget, self.recipe, self.calib, out, self.device)
        return write_uniform(self.plan, self.calib, out, self.device)


def plan_quantization(model: StrPath, recipe: Recipe | None = None, **flags: Any) -> "Plan":
    """What `quantize_checkpoint` would write, given its keywords. It refuses the same inputs."""
    asked = Quantize(model, None, recipe or Recipe(), **flags)
    calib, data = open_rows(asked)
    job = prepare(asked, open_source(model, asked.revision), calib, data)
    plan, smallest = job.plan, None
    if job.budget:
        _, plan = job.budget.choose({})
        smallest = None if asked.byte_limit is None else job.budget.smallest
    return replace(plan, smallest_bytes=smallest, needs=job.needs(asked.limits))


def open_rows(asked: Quantize) -> tuple[Rows | None, Rows | None]:
    return (
        None if asked.calib is None else read_rows(asked.calib),
        None if asked.eval_data is None else read_rows(asked.eval_data, "evaluation"),
    )


def prepare(asked: Quantize, checkpoint: Checkpoint, calib: Rows | None, data: Rows | None) -> Job:
    """Make the plan, and refuse a device or rows that do not suit."""
    from ckpt_run.running import batches
    from torchao_ckpt.numerics import backend, devices
    from torchao_ckpt.streaming import file_plan
    from torchao_ckpt.streaming.budget import Budget

    recipe, device = asked.recipe, asked.device
    automatic = device is None and recipe.is_palette
    target = devices.best_device() if automatic else devices.find_device(device or "cpu")
    skeleton, budget = file_plan.find_skeleton(checkpoint), None
    if recipe.is_palette and not (skeleton and _is_causal(skeleton)):
        raise ToolError(
            "--type palette needs a causal language model that transformers can build, "
            f"and {checkpoint.source.name} is not one"
        )
    plan = file_plan.make_plan(
        checkpoint, skeleton, recipe, asked.dtype, asked.shard_bytes, bool(calib)
    )
    if recipe.is_palette and skeleton:
        budget = Budget(skeleton, plan, recipe, asked.byte_limit)
        row_length(checkpoint, recipe.samples or SAMPLES, None, recipe.seed or 0)
    backend.require_device(plan.selection.scheme, target, plan.dtype)
    for given in filter(None, (calib, data)):
        if skeleton is None:
            raise ToolError(
                f"{given.name} can be run only through a model that transformers can build, "
                f"and {checkpoint.source.name} is not one"
            )
        batches.require_rows_fit(given, checkpoint, skeleton.model)
    return Job(plan, recipe, skeleton, target, budget, calib, data)


def _is_causal(skeleton: "Skeleton") -> bool:
    return bool(skeleton.model.can_generate() and not skeleton.model.config.is_encoder_decoder)


def open_source(model: StrPath, revision: str | None) -> Checkpoint:
    checkpoint = open_model(model, revision)
    require_layout(checkpoint, towers=True)
    name = checkpoint.source.name
    if has_info(checkpoint.metadata):
        raise ToolError(f"{name} is already quantized; use its source, or `{TOOL} dequantize` it")
    if (checkpoint.config or {}).get("quantization_config") or any(
        tensor.endswith("_qdata") for tensor in checkpoint.tensors
    ):
        raise ToolError(f"{name} is already quantized by another tool; use its unquantized source")
    return checkpoint
