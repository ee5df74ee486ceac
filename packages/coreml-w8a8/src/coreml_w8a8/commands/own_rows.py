"""A language model's own calibration rows, which the checkpoint behind its package writes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckpt_run.sampling.own_rows import NoAuthor, OwnRows, plan_for_step
from manifest_common import Checkpoint, ToolError
from manifest_common.errors import require_extra

if TYPE_CHECKING:
    from ckpt_run.step import Step
    from coreml_w8a8.commands.options import Quantize
    from coreml_w8a8.planning.source import Source

_ADVICE = "give --calib, or use --recipe weights-only, which needs no data"


def plan_own_rows(asked: Quantize, step: Step, source: Source) -> OwnRows | None:
    if asked.policy.recipe == "weights-only":
        return None
    layout = source.layout

    def find_author() -> Checkpoint:
        from ckpt_run.measuring.lineage import nearest_checkpoint

        if not (layout and layout.is_language_model):
            raise NoAuthor("only a causal language model can write its own rows")
        try:
            require_extra("coreml-w8a8", "convert", "that", "transformers")
            return nearest_checkpoint(step.source)
        except ToolError as error:  # the total reports this too
            raise NoAuthor(str(error)) from None

    context = layout.context if layout else None
    has_calib = asked.calib is not None
    return plan_for_step(find_author, asked.samples, has_calib, context=context, advice=_ADVICE)
