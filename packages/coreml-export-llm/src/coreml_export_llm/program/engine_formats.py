"""The weight formats that the Neural Engine is reported to run."""

from __future__ import annotations

from collections.abc import Mapping

from ckpt_run.format.tiers import TieredLayout
from coreml_export_llm.program.compression import Format
from coreml_export_llm.source.tensors import ModuleWeight, Tiered
from coreml_run.mlpackage.limits import PALETTE_GROUP
from manifest_common import ToolError

_BITS = (4, 6)
_REMAKE = "torchao-ckpt quantize MODEL --type palette --target neural-engine --bits 6"


def require_engine_formats(formats: Mapping[ModuleWeight, Format]) -> None:
    for matrix, target in formats.items():
        if problem := engine_obstacle(matrix, target):
            raise ToolError(
                f"--interface anemll cannot hold {matrix.name}: {problem}; start from the float "
                f"model, with --weights int8 or with `{_REMAKE}`"
            )


def engine_obstacle(matrix: ModuleWeight, target: Format) -> str | None:
    if target.kind == "blockwise":
        return "blockwise is a format for the GPU"
    if target.kind == "int4" or (target.kind == "int8" and target.group != matrix.shape[1]):
        return f"{target.kind} in groups is a format for the GPU"
    if target.exact and isinstance(matrix, Tiered) and not _fits(matrix.layout):
        return "its palettes were made for the GPU"
    return None


def _fits(layout: TieredLayout) -> bool:
    """A head is cut at multiples of `PALETTE_GROUP`, and each piece takes whole groups, or one."""
    palettes = [tier for tier in layout.tiers if tier.grid != "int8"]
    if layout.ordered or any(t.grid != "palette" or t.bits not in _BITS for t in palettes):
        return False
    if all(tier.group == tier.rows for tier in palettes):
        return True
    aligned = all(tier.rows % PALETTE_GROUP == 0 for tier in layout.tiers[:-1])
    return aligned and all(tier.group == PALETTE_GROUP for tier in palettes)
