"""A bound on the bundle that coreml-export-llm makes of a checkpoint that fills a budget.

Values are counted from their shapes, and one allowance covers the graph.
tests-integration/test_budgets.py holds the exporter to it, for every family.
"""

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ckpt_run.device_memory import Call, Widths, cache_bytes, device_memory
from ckpt_run.format.schemes import FLOAT8_TENSOR
from ckpt_run.format.tiers import TieredLayout
from ckpt_run.model import facts
from ckpt_run.model.bundles import SWIFT_BYTES, SWIFT_ZIPPED_BYTES
from ckpt_run.running.skeleton import Skeleton
from ckpt_run.tokenizer.bundling import TOKEN_DECODER, bytes_beside_package, tokenizer_files
from ckpt_run.tokenizer.loading import ModelTokenizer, NoTokenizer
from ckpt_run.weights import read_floats
from manifest_common import Checkpoint
from manifest_common.model.headers import TensorSpec
from torchao_ckpt.selection.layers import Role
from torchao_ckpt.streaming import encoder_size
from torchao_ckpt.streaming.file_plan import Plan, generates

# The bytes of a package that are not weights, for each matrix or tier that its graph uses.
ALLOWANCE = 7_000
# The same in a zip, with the Huffman codes that a matrix's last values share with what follows.
ZIPPED_ALLOWANCE = 2_000

_HALF = 2  # bytes
# What follows is the exporter's.
_CONTEXT, _ENGINE_CONTEXT = 2048, 512
_LARGE_BIAS = 31.0  # from 32, it stores a key bias rotated for each position
_DELTA_MASK_VALUES = 10 * 64**2  # the delta rule's masks
_CHUNK_BYTES = 400_000_000  # an anemll bundle's chunks of layers are at least this large
_HEAD_PART_ROWS = 2**14  # of an anemll head


class BundleSize:
    """Of the stateful bundle. With `engine`, of the anemll one too, if the model can have one.

    With no `context`, each is at its default.
    """

    def __init__(self, skeleton: Skeleton, plan: Plan, engine: bool, context: int | None) -> None:
        checkpoint = plan.source
        self._config = whole = skeleton.model.config.to_dict()
        config = facts.text_config(whole)
        self.generates = generates(skeleton, checkpoint)
        self._context, stateful = context, _default_context(config, _CONTEXT)
        self._parameters = sum(parameter.numel() for parameter in skeleton.model.parameters())
        kinds = set(config.get("layer_types") or ())
        running_state = kinds & {"linear_attention", "conv"}
        stateful_only = running_state or config.get("hidden_size_per_layer_input")
        self._engine = engine
        self._in_parts = engine and self.generates and not stateful_only
        self._head_parts = (facts.vocabulary(config) or 0) // _HEAD_PART_ROWS
        tied = {layer.name for layer in plan.layers if layer.role is Role.TABLE and layer.tied}
        self._tied_tables = len(tied)
        self._stored_twice = tied if self._in_parts else set()

        copied = [
            spec
            for name, spec in plan.copied.items()
            if (target := skeleton.target(name)) and not re.search(skeleton.towers, target)
        ]
        self._uses = 1
        if self.generates:
            values = _float_values(checkpoint, config, copied, context or stateful)
        else:
            length = context or encoder_size.usual_length(checkpoint)
            values = encoder_size.float_values(skeleton, checkpoint, copied, length)
            values += 2 * length * _rotary_width(config) if config.get("rope_parameters") else 0
            self._uses = encoder_size.uses_of_a_layer(skeleton.model.config)
        values += sum(spec.numel for spec in copied if spec.name in self._stored_twice)
        if "linear_attention" in kinds:
            values += _DELTA_MASK_VALUES
        self._float_bytes = _HALF * values
        self._float_outputs = [spec.shape[0] for spec in copied if len(spec.shape) > 1]
        self._source = checkpoint.source

    @cached_property
    def _beside_package(self) -> tuple[int, Sequence[bytes]]:
        """Its bytes, and the tokenizer's files among them."""
        try:
            tokenizer = ModelTokenizer(self._source)
        except NoTokenizer:
            return SWIFT_BYTES, []
        files = tokenizer_files(tokenizer)
        if not self.generates:
            del files[TOKEN_DECODER]
        return bytes_beside_package(tokenizer, files), list(files.values())

    def copies(self, name: str) -> int:
        return 2 if name in self._stored_twice else 1

    def of(self, plan: Plan) -> int:
        return self.packages(plan) + self._beside_package[0]

    def packages(self, plan: Plan) -> int:
        return self._constants(plan) + ALLOWANCE * self._products(plan)

    def zipped_beside_values(self, plan: Plan) -> int:
        """The zip of a plan in int8, but for the integers themselves. Floats count whole."""
        values = sum(self.copies(name) * m.rows * m.width for name, m in plan.layouts.items())
        packages = self._constants(plan) - values + ZIPPED_ALLOWANCE * self._products(plan)
        return packages + self._zipped_beside

    @cached_property
    def _zipped_beside(self) -> int:
        size, files = self._beside_package
        saved = sum(len(data) - len(zlib.compress(data)) for data in files)
        return size - saved - SWIFT_BYTES + SWIFT_ZIPPED_BYTES

    def on_device(self, plan: Plan) -> dict[str, Any]:
        """A language model's memory there, as a manifest's results have it."""
        if not self.generates:
            return {}
        config, engine = self._config, self._in_parts
        usual = _ENGINE_CONTEXT if engine else _CONTEXT
        context = self._context or _default_context(config, usual)
        tables = {layer.name for layer in plan.layers if layer.role in (Role.TABLE, Role.HEAD)}
        heads = [layout for name, layout in plan.layouts.items() if name in tables]
        layers = sum(_stored_bytes(m) for name, m in plan.layouts.items() if name not in tables)
        return device_memory(
            Widths.of(config),
            Call.of(config, context, engine=engine),
            package_bytes=self.packages(plan),
            parameters=self._parameters,
            cache_bytes=cache_bytes(config, context),
            tiered_head=any(len(m.tiers) > 1 or m.tiers[0].grid == "palette" for m in heads),
            chunk_bytes=layers if engine else 0,
        ).to_dict()

    def _constants(self, plan: Plan) -> int:
        layouts = plan.layouts.values()
        size = sum(self.copies(name) * _stored_bytes(m) for name, m in plan.layouts.items())
        size += _uniform_bytes(plan)
        rotations = {(m.width, m.rotation) for m in layouts if m.rotation > 1}
        if self._engine:  # a grouped convolution has the matrix once for each group, in each file
            files = 2 + size // _CHUNK_BYTES if self._in_parts else 0
            size += _HALF * (1 + files) * sum(width * side for width, side in rotations)
        else:
            size += _HALF * sum(side**2 for side in {side for _, side in rotations})
        # Products of one width share a bias of zeros.
        return size + self._float_bytes + _HALF * sum(set(self._outputs(plan)))

    def _outputs(self, plan: Plan) -> list[int]:
        tiers = [tier.rows for layout in plan.layouts.values() for tier in layout.tiers]
        return tiers + self._float_outputs

    def _products(self, plan: Plan) -> int:
        used = self._uses * len(self._outputs(plan)) + self._tied_tables
        # Each layer of an anemll bundle is in two functions.
        return 2 * used + self._head_parts if self._in_parts else used


def _stored_bytes(layout: TieredLayout) -> int:
    return sum(TensorSpec("", *spec).nbytes for spec in layout.parts().values())


def _uniform_bytes(plan: Plan) -> int:
    """Of torchao's types. A package holds float8 as float16."""
    size = 0
    for layer, scheme in plan.selection.chosen.items():
        if scheme.tensor_class == FLOAT8_TENSOR:
            size += _HALF * math.prod(layer.shape)
        elif layer.name not in plan.layouts:
            size += sum(TensorSpec("", *spec).nbytes for spec in scheme.parts(layer.shape).values())
    return size


def _default_context(config: Mapping[str, Any], usual: int) -> int:
    return min(usual, facts.positions(config) or usual)


def _float_values(
    checkpoint: Checkpoint, config: Mapping[str, Any], copied: list[TensorSpec], context: int
) -> int:
    """Those of the tensors that are not quantized, and of the tables of positions."""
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
