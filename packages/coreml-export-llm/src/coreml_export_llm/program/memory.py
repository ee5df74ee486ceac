"""How much memory an export needs, and how much there is."""

from __future__ import annotations

from pathlib import Path

import psutil

from coreml_export_llm.program.interfaces import Signature
from coreml_export_llm.source.architecture import Architecture
from manifest_common import ToolError
from manifest_common.disk.sizes import format_size

_MIB = 2**20
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def to_export(arch: Architecture, signature: Signature) -> int:
    """Libraries, the graph, the tokenizer and the position tables. Weights are streamed."""
    tables = 100 * signature.context * arch.head_dim
    transposed = 12 * arch.hidden * arch.mlp if arch.family.transposed else 0
    return 130 * _MIB + 2 * _MIB * len(arch.layers) + 1000 * arch.vocab + tables + transposed


def to_verify(
    arch: Architecture, signature: Signature, parameters: int, longest: int, total: int
) -> int:
    """The reference and the package each take 4 bytes a parameter, one after the other."""
    positions = signature.context if signature.interface == "logits" else longest
    one_call = 12 * positions * (arch.vocab + arch.heads * positions)
    states = 2 * signature.state_bytes(*signature.states)
    # While a float32 copy is made, the 16-bit weights that it comes from are mapped as well.
    weights = 6 * parameters
    return (
        to_export(arch, signature)
        + 450 * _MIB
        + weights
        + states
        + one_call
        + 4 * total * arch.vocab
    )


def available() -> int:
    """Free memory, or a container's limit if that is lower."""
    free = int(psutil.virtual_memory().available)
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.is_file() else ""
    return min(free, int(limit)) if limit.isdigit() else free


def require(needed: int) -> None:
    if needed > (free := available()):
        raise ToolError(
            f"checking the package against transformers in float32 needs about "
            f"{format_size(needed)} of memory, and {format_size(free)} is available; "
            "pass --no-verify, or check fewer tokens with --verify-tokens"
        )
