"""A bound on the bundle that coreml-export-llm makes of a palette checkpoint.

Values are counted from their shapes, and one allowance covers the graph.
tests-integration/test_palette_budget.py holds the exporter to it, for every family.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckpt_run.model import facts
from ckpt_run.running.skeleton import Skeleton
from ckpt_run.tokenizer.bundling import bytes_beside_package
from ckpt_run.tokenizer.loading import ModelTokenizer, NoTokenizer
from ckpt_run.weights import read_floats
from manifest_common import Checkpoint
from manifest_common.model.headers import TensorSpec
from torchao_ckpt.selection.layers import Role
from torchao_ckpt.streaming.file_plan import Plan

# The bytes of a package that are not weights, for each matrix or tier that its graph uses.
ALLOWANCE = 7_000

_HALF = 2  # bytes
# What follows is the exporter's.
_CONTEXT = 2048
_LARGE_BIAS = 31.0  # from 32, it stores a key bias rotated for each position
_DELTA_MASK_VALUES = 10 * 64**2  # the delta rule's masks
_HEAD_PART_ROWS = 2**14  # of an anemll head


class BundleSize:
    """Of the stateful bundle. With `engine`, of the anemll one too, if the model can have one."""

    def __init__(self, skeleton: Skeleton, plan: Plan, engine: bool) -> None:
        checkpoint = plan.source
        config = facts.text_config(skeleton.model.config.to_dict())
        kinds = set(config.get("layer_types") or ())
        running_state = kinds & {"linear_attention", "conv"}
        self._in_parts = engine and not (running_state or config.get("hidden_size_per_layer_input"))
        self._head_parts = (facts.vocabulary(config) or 0) // _HEAD_PART_ROWS
        tied = {layer.name for layer in plan.layers if layer.role is Role.TABLE and layer.tied}
        self._tied_tables = len(tied)
        self.stored_twice = tied if self._in_parts else set()

        copied = [
            spec
            for name, spec in plan.copied.items()
            if (target := skeleton.target(name)) and not re.search(skeleton.towers, target)
        ]
        values = _float_values(checkpoint, config, copied)
        values += sum(spec.numel for spec in copied if spec.name in self.stored_twice)
        if "linear_attention" in kinds:
            values += _DELTA_MASK_VALUES
        self._float_bytes = _HALF * values
        self._float_outputs = [spec.shape[0] for spec in copied if len(spec.shape) > 1]
        try:
            self._beside_package = bytes_beside_package(ModelTokenizer(checkpoint.source))
        except NoTokenizer:
            self._beside_package = 0

    def of(self, plan: Plan) -> int:
        return self.packages(plan) + self._beside_package

    def packages(self, plan: Plan) -> int:
        size = self._float_bytes
        for name, layout in plan.palettes.items():
            stored = sum(TensorSpec("", *spec).nbytes for spec in layout.parts().values())
            size += 2 * stored if name in self.stored_twice else stored

        tiers = [tier for layout in plan.palettes.values() for tier in layout.tiers]
        rotations = {layout.rotation for layout in plan.palettes.values()}
        size += _HALF * sum(side**2 for side in rotations)
        # Products of one width share a bias of zeros.
        outputs = [tier.rows for tier in tiers] + self._float_outputs
        size += _HALF * sum(set(outputs))

        used = len(outputs) + self._tied_tables
        if self._in_parts:  # each layer is in two functions
            used = 2 * used + self._head_parts
        return size + ALLOWANCE * used


def _float_values(
    checkpoint: Checkpoint, config: Mapping[str, Any], copied: list[TensorSpec]
) -> int:
    """Those of the tensors that are not palettes, and of the tables of positions."""
    context = min(_CONTEXT, facts.positions(config) or _CONTEXT)
    positions = context * _frequency_sets(config)
    rotary = 2 * positions * _rotary_width(config)  # cosines and sines
    values = 0
    for spec in copied:
        if spec.name.endswith("wpe.weight"):
            values += context * spec.shape[1]
            rotary = 0
        elif len(spec.shape) == 1 and not spec.name.endswith("bias"):
            values += 2 * spec.numel  # a norm's weight is stored twice
        else:
            values += spec.numel
        if spec.name.endswith("k_proj.bias"):
            largest = np.abs(read_floats(checkpoint.tensors[spec.name])).max()
            if largest >= _LARGE_BIAS:
                values += positions * spec.numel
    return values + rotary


def _ropes(config: Mapping[str, Any]) -> list[Any]:
    """The rotary parameters of each kind of layer."""
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    by_kind = [value for value in given.values() if isinstance(value, dict)]
    if by_kind:
        return by_kind
    return [given, given] if "rope_local_base_freq" in config else [given]


def _frequency_sets(config: Mapping[str, Any]) -> int:
    """LongRoPE has one for short texts and one for long."""
    return 2 if any("long_factor" in rope for rope in _ropes(config)) else 1


def _rotary_width(config: Mapping[str, Any]) -> int:
    """Summed over the kinds of layer."""
    heads = facts.size_of(config, "num_attention_heads", "n_head") or 1
    head = config.get("head_dim") or (facts.size_of(config, "hidden_size", "n_embd") or 0) // heads
    own_layers = (config.get("per_layer_config") or {}).values()
    widest_head = max([head, *(own.get("head_dim", 0) for own in own_layers)])
    width = 0
    for rope in _ropes(config):
        if rope.get("rope_type") == "proportional":  # Gemma 4's, across all of its wider heads
            width += widest_head
        else:
            share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
            width += int(head * share)
    return width
