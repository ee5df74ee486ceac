"""All that `quantize` decides or refuses before it reads a weight, which is also `--dry-run`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ckpt_run.format.metadata import has_info
from ckpt_run.limits import TotalLimits
from ckpt_run.model import facts
from ckpt_run.model.foreign import require_layout
from ckpt_run.model.opening import open_model
from ckpt_run.resources import Needs
from ckpt_run.sampling.own_rows import OwnRows, plan_for_step
from ckpt_run.step import Step
from manifest_common import Checkpoint, Row, ToolError, UsageError, read_rows
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.files import StrPath
from torchao_ckpt.commands.options import TOOL, Quantize
from torchao_ckpt.selection.recipe import Recipe
from torchao_ckpt.selection.shapes import ENGINE

if TYPE_CHECKING:
    import torch

    from ckpt_run.running.skeleton import Skeleton
    from torchao_ckpt.streaming.budget import Budget
    from torchao_ckpt.streaming.file_plan import Plan
    from torchao_ckpt.streaming.writing import Written


@dataclass(frozen=True)
class Job:
    """With a `budget`, the layouts of `plan` are still to be chosen.

    A language model writes its `own` rows, and an encoder gets `written` ones.
    """

    plan: "Plan"
    recipe: Recipe
    skeleton: "Skeleton | None"
    device: "torch.device"
    budget: "Budget | None"
    calib: Rows | None
    own: OwnRows | None
    written: Sequence[Row]
    data: Rows | None

    def measures_total(self, limits: TotalLimits) -> bool:
        return bool(self.budget or self.calib or self.own or self.data or limits.named)

    def needs(self, limits: TotalLimits) -> Needs:
        """The most that any stage takes."""
        from ckpt_run.rounding.calibration import calibration_needs
        from ckpt_run.running.footprint import Footprint, RowSizes
        from torchao_ckpt.solver.solving import solving_needs
        from torchao_ckpt.streaming.writing import streaming_needs

        output = Needs(self.budget.largest_folder() if self.budget else self.plan.folder_bytes)
        needs = output + streaming_needs(self.plan, self.device)
        if self.skeleton is None or not self.measures_total(limits):
            return needs
        model, rows = Footprint(self.skeleton), RowSizes.of(self.calib) + RowSizes.of(self.written)
        if self.own:
            needs = needs.then(self.own.needs(self.device))
            rows += self.own.sizes
        if self.budget:
            shapes, is_encoder = self.budget.shapes, not self.budget.bundle.generates
            needs = needs.then(solving_needs(model, shapes, rows, output.disk_bytes, is_encoder))
        elif rows.tokens:
            needs = needs.then(output + calibration_needs(model, rows).beside_output())
        return needs.then(output + model.comparing(RowSizes.of(self.data)))

    def write(self, step: Step) -> "Written":
        """Round every weight, and fill the step's staging folder."""
        from torchao_ckpt.streaming.solved_writing import write_solved
        from torchao_ckpt.streaming.writing import write_uniform

        own = self.own.write_for(step, self.device) if self.own else ()
        rows = [*own, *self.written, *(self.calib or ())]
        if self.budget:
            return write_solved(self.budget, rows, self.recipe.seed or 0, step, self.device)
        return write_uniform(self.plan, rows, step, self.device)


def plan_quantization(model: StrPath, recipe: Recipe | None = None, **flags: Any) -> "Plan":
    """What `quantize_checkpoint` would write, given its keywords. It refuses the same inputs."""
    asked = Quantize(model, None, recipe or Recipe(), **flags)
    calib, data = open_rows(asked)
    job = prepare(asked, open_source(model, asked.revision), calib, data)
    plan = job.plan
    if budget := job.budget:
        plan = budget.choose({})
        smallest = None if asked.recipe.bits else budget.smallest
        plan = replace(plan, smallest_bytes=smallest, on_device=budget.bundle.on_device(plan))
    return replace(plan, needs=job.needs(asked.limits))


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
    from torchao_ckpt.streaming.package_size import BundleSize

    recipe, device = asked.recipe, asked.device
    automatic = device is None and recipe.is_solved
    target = devices.best_device() if automatic else devices.find_device(device or "cpu")
    skeleton, budget = file_plan.find_skeleton(checkpoint), None
    if recipe.is_solved:
        _require_solvable(recipe, checkpoint, skeleton)
    _check_bundle_flags(asked, checkpoint, skeleton)
    plan = file_plan.make_plan(
        checkpoint, skeleton, recipe, asked.dtype, asked.shard_bytes, asked.calibrates
    )
    info = replace(plan.info, context=asked.context, max_download=asked.download_limit)
    plan = replace(plan, info=info)
    if skeleton and (recipe.is_solved or asked.context):
        bundle = BundleSize(skeleton, plan, recipe.target == ENGINE, asked.context)
        if asked.download_limit is not None:  # --max-bytes is then only checked
            budget = Budget(plan, recipe, bundle, download=asked.download_limit)
        elif recipe.is_solved:
            budget = Budget(plan, recipe, bundle, asked.byte_limit)
        else:
            plan = replace(plan, on_device=bundle.on_device(plan))
    backend.require_device(plan.selection.scheme, target, plan.dtype)
    for given in filter(None, (calib, data)):
        if skeleton is None:
            raise ToolError(
                f"{given.name} can be run only through a model that transformers can build, "
                f"and {checkpoint.source.name} is not one"
            )
        batches.require_rows_fit(given, checkpoint, skeleton.model)
    own, written = None, []
    if budget and skeleton and not file_plan.generates(skeleton, checkpoint):
        written = _rows_for_encoder(asked, checkpoint, skeleton)
    elif asked.calibrates:
        own = plan_for_step(lambda: checkpoint, recipe.samples, bool(calib), seed=recipe.seed or 0)
    return Job(plan, recipe, skeleton, target, budget, calib, own, written, data)


def _require_solvable(recipe: Recipe, checkpoint: Checkpoint, skeleton: "Skeleton | None") -> None:
    from ckpt_run.running.batches import require_token_input

    if skeleton is None:
        raise ToolError(
            f"--type {recipe.type} needs a language model or an encoder that transformers "
            f"can build, and {checkpoint.source.name} is not one"
        )
    require_token_input(skeleton.model)


def _check_bundle_flags(
    asked: Quantize, checkpoint: Checkpoint, skeleton: "Skeleton | None"
) -> None:
    from torchao_ckpt.streaming.file_plan import generates

    if skeleton is None or not generates(skeleton, checkpoint):
        why = f"is for a language model, and {checkpoint.source.name} is not one"
        asked.refuse("max_download", because=why)
        if not asked.recipe.is_solved:
            asked.refuse("context", because="is for a language model, or an encoder's budget")
    most = skeleton and facts.positions(skeleton.model.config.to_dict())
    if asked.context and most and asked.context > most:
        raise UsageError(f"--context {asked.context:,} is more than the model's {most:,} positions")


def _rows_for_encoder(asked: Quantize, checkpoint: Checkpoint, skeleton: "Skeleton") -> list[Row]:
    from ckpt_run.measuring.reference import task_of
    from ckpt_run.sampling.written_rows import written_rows
    from ckpt_run.tokenizer.loading import NoTokenizer

    if asked.recipe.samples:
        raise UsageError(f"leave out --samples: {checkpoint.source.name} writes no text")
    try:  # beside --calib too: rounding that is fitted to one kind of text spoils the others
        return written_rows(checkpoint, pairs=task_of(skeleton.model) == "classify")
    except NoTokenizer:
        if asked.calib is None:
            raise
        return []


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
