"""The weight formats that the Neural Engine is reported to run."""

from __future__ import annotations

from collections.abc import Mapping

from ckpt_run.format.tiers import INT8_BITS
from coreml_export_llm.program.compression import Format
from coreml_export_llm.source.tensors import ModuleWeight, Palette
from coreml_run.mlpackage.limits import PALETTE_GROUP
from manifest_common import ToolError

_REMAKE = "torchao-ckpt quantize MODEL --type palette --target neural-engine --bits 6"


def require_engine_formats(formats: Mapping[ModuleWeight, Format]) -> None:
    for matrix, target in formats.items():
        if target.kind == "int4" or (target.kind == "int8" and target.group != matrix.shape[1]):
            problem = f"{target.kind} in groups is a format for the GPU"
        elif target.kind == "palette" and isinstance(matrix, Palette) and not _fits(matrix):
            problem = "its palettes were made for the GPU"
        else:
            continue
        raise ToolError(
            f"--interface anemll cannot hold {matrix.name}: {problem}; start from the float model, "
            f"with --weights int8 or with `{_REMAKE}`"
        )


def _fits(weight: Palette) -> bool:
    layout = weight.layout
    palettes = {(tier.bits, tier.group) for tier in layout.tiers if tier.bits != INT8_BITS}
    usable = {(4, PALETTE_GROUP), (6, PALETTE_GROUP)}
    return palettes <= usable and not layout.ordered and not (palettes and layout.row_scales)
