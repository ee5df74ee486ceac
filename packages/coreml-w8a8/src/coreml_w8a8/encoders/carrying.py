"""Which matrices of a quantized checkpoint go into the package as they are stored."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from ckpt_run.format.records import quantized_weights
from coreml_export_llm.program.compression import AS_STORED
from coreml_export_llm.program.engine_formats import engine_obstacle
from coreml_export_llm.source.tensors import ModuleWeight, quantized_matrix
from manifest_common import Checkpoint, ToolError
from manifest_common.terminal import console


@dataclass(frozen=True)
class Carried:
    matrices: dict[str, ModuleWeight]
    """By stored name."""
    kind: str
    """The format of most of them, or fp16."""
    needs_ios18: bool


def find_carried(checkpoint: Checkpoint, for_engine: bool, table: str) -> Carried:
    """`table` ends the name of the token table. That is only looked up, so any palette will do."""
    name, weights = checkpoint.source.name, quantized_weights(checkpoint)
    if any(weight.scheme.type.dynamic for weight in weights.values()):
        raise ToolError(
            f"{name} also quantizes activations, which a package cannot do as it runs; convert "
            "the float model, and give that to `coreml-w8a8 quantize`"
        )
    matrices, sizes = {}, Counter[str]()
    for key, weight in weights.items():
        matrix = replace(quantized_matrix(checkpoint, weight), name=key.removesuffix(".weight"))
        stored = AS_STORED.format(matrix)
        free = stored.kind == "palette" and matrix.name.endswith(table)
        if for_engine and not free and (problem := engine_obstacle(matrix, stored)):
            raise ToolError(
                f"--target neural-engine cannot hold {matrix.name}: {problem}; use --target gpu, "
                "or `torchao-ckpt quantize MODEL --type palette --target neural-engine`"
            )
        if stored.exact:
            matrices[key] = matrix
            sizes[stored.kind] += matrix.shape[0] * matrix.shape[1]
    if decoded := len(weights) - len(matrices):
        console.note(f"Core ML has no format for {decoded} of the matrices, so they become float16")
    grouped = any(matrix.group != matrix.shape[1] for matrix in matrices.values())
    # Beside any other format, int8 is what the tables and the touchiest matrices keep.
    others = [kind for kind, _ in sizes.most_common() if kind != "int8"]
    return Carried(matrices, next(iter(others or sizes), "fp16"), bool(others) or grouped)
