"""How much memory an export needs."""

from __future__ import annotations

from ckpt_run.measuring.fidelity import SLAB_POSITIONS
from coreml_export_llm.program.interfaces import Signature
from coreml_export_llm.source.architecture import Architecture

_MIB = 2**20
_HELD_WHOLE = 768 * _MIB


def to_export(arch: Architecture, signature: Signature) -> int:
    """Libraries, the graph, the tokenizer and the position tables. Weights are streamed."""
    tables = 100 * signature.context * arch.head_dim
    transposed = 12 * arch.hidden * arch.mlp if arch.family.transposed else 0
    return 130 * _MIB + 2 * _MIB * len(arch.layers) + 1000 * arch.vocab + tables + transposed


def to_verify(arch: Architecture, signature: Signature, parameters: int, longest: int) -> int:
    """A small model is held whole, and a large one a layer at a time. Logits come in slabs."""
    layer = 4 * arch.hidden * (3 * arch.shared_mlp + 4 * arch.heads * arch.head_dim)
    whole = 4 * parameters
    weights = 2 * whole if whole <= _HELD_WHOLE else 3 * layer // 2
    positions = signature.context if signature.interface == "logits" else longest
    one_call = 12 * positions * (2 * arch.shared_mlp + arch.heads * positions)
    # Only the part of a state that a row reaches takes memory.
    states = 2 * signature.state_bytes(*signature.states) * longest // signature.context
    slabs = 2 * 4 * SLAB_POSITIONS * arch.vocab
    return to_export(arch, signature) + 250 * _MIB + weights + one_call + states + slabs
