"""Bounds on the packages that coreml-export-llm makes of a palette checkpoint.

tests-integration/test_palette_budget.py holds it against real packages of every family.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ckpt_run.model import facts
from ckpt_run.running.skeleton import Skeleton
from ckpt_run.weights import read_floats
from manifest_common import Checkpoint
from manifest_common.model.headers import TensorSpec
from torchao_ckpt.streaming.file_plan import Plan

_CONTEXT = 2048  # export's default
# The graph's ops and the weight file's records, with every layer rescaled and its scores wide.
_GRAPH_BYTES, _LAYER_BYTES, _MATRIX_BYTES, _VECTOR_BYTES = 32_000, 18_000, 2_200, 600
_TIER_BYTES = 4_500  # for each but a weight's first
_DELTA_BYTES, _DELTA_LAYER_BYTES = 90_000, 16_000  # the delta rule's masks, and its longer graph
_LARGE_BIAS = 31.0  # from 32, export stores a key bias rotated for each position
# What an anemll bundle adds: each layer's second function, and the head's further parts.
_PARTS_BYTES, _PARTS_LAYER_BYTES, _PARTS_MATRIX_BYTES = 20_000, 28_000, 3_500
_HEAD_WIDTH, _HEAD_PART_BYTES = 2**14, 4_500


def package_bytes(checkpoint: Checkpoint, skeleton: Skeleton, plan: Plan) -> int:
    """Of the stateful package."""
    config = facts.text_config(skeleton.model.config.to_dict())
    context = min(_CONTEXT, facts.positions(config) or _CONTEXT)
    layouts = plan.palettes.values()
    delta = list(config.get("layer_types") or ()).count("linear_attention")
    size = _GRAPH_BYTES + _LAYER_BYTES * (facts.depth(config) or 0)
    size += _DELTA_BYTES * bool(delta) + _DELTA_LAYER_BYTES * delta
    size += sum(_MATRIX_BYTES + _TIER_BYTES * (len(layout.tiers) - 1) for layout in layouts)
    size += plan.bytes - sum(spec.nbytes for spec in plan.copied.values())

    # The rest is counted in float16 values.
    values = sum(side**2 for side in {layout.rotation for layout in layouts})
    outputs = {tier.rows for layout in layouts for tier in layout.tiers}
    positions, rotates = context * _frequency_sets(config), True
    for name, spec in plan.copied.items():
        if not (target := skeleton.target(name)) or re.search(skeleton.towers, target):
            continue
        size += _MATRIX_BYTES if len(spec.shape) == 2 else _VECTOR_BYTES
        if name.endswith("wpe.weight"):
            values, rotates = values + context * spec.shape[1], False
        elif len(spec.shape) == 1 and not name.endswith("bias"):
            values += 2 * spec.numel  # a norm's weight is stored twice
        else:
            values += spec.numel
            outputs.update(spec.shape[:1])
        if name.endswith("k_proj.bias"):
            large = np.abs(read_floats(checkpoint.tensors[name])).max() >= _LARGE_BIAS
            values += positions * spec.numel if large else 0
    values += sum(outputs)  # products of one width share a bias of zeros
    values += 2 * positions * _rotary_width(config) * rotates  # cosines and sines
    return int(size + 2 * values)


def added_by_parts(skeleton: Skeleton, plan: Plan, tied: Collection[str]) -> int:
    """How much larger an anemll bundle may be. It stores the `tied` tables twice."""
    config = facts.text_config(skeleton.model.config.to_dict())
    running_state = {"linear_attention", "conv"} & set(config.get("layer_types") or ())
    if running_state or config.get("hidden_size_per_layer_input"):
        return 0  # export refuses to make one
    size = _PARTS_BYTES + _PARTS_LAYER_BYTES * (facts.depth(config) or 0)
    size += _PARTS_MATRIX_BYTES * sum(len(layout.tiers) for layout in plan.palettes.values())
    size += _HEAD_PART_BYTES * ((facts.size_of(config, "vocab_size") or 0) // _HEAD_WIDTH)
    for name in tied:
        if layout := plan.palettes.get(name):
            size += sum(TensorSpec("", *spec).nbytes for spec in layout.parts().values())
        else:
            size += 2 * plan.copied[name].numel
    return size


def _ropes(config: Mapping[str, Any]) -> list[Any]:
    """The rotary parameters of each kind of layer."""
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    by_kind = [value for value in given.values() if isinstance(value, dict)]
    return by_kind or [given] * (1 + ("rope_local_base_freq" in config))


def _frequency_sets(config: Mapping[str, Any]) -> int:
    """LongRoPE has one for short texts and one for long."""
    return 1 + any("long_factor" in rope for rope in _ropes(config))


def _rotary_width(config: Mapping[str, Any]) -> int:
    """Summed over the kinds of layer."""
    heads = facts.size_of(config, "num_attention_heads", "n_head") or 1
    head = config.get("head_dim") or (facts.size_of(config, "hidden_size", "n_embd") or 0) // heads
    share = "partial_rotary_factor"
    # Gemma 4's proportional RoPE has a column for each value of its wider heads.
    wide = max(
        [head, *(own.get("head_dim", 0) for own in (config.get("per_layer_config") or {}).values())]
    )
    return sum(
        wide
        if rope.get("rope_type") == "proportional"
        else int(head * (rope.get(share) or config.get(share) or 1))
        for rope in _ropes(config)
    )
