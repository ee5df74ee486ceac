"""The plans of a palette checkpoint, and the sizes of its folder and of its exported package."""

import json
from collections.abc import Mapping
from functools import cached_property

from ckpt_run.running.skeleton import Skeleton
from ckpt_run.tokenizer.bundling import bytes_beside_package
from ckpt_run.tokenizer.loading import ModelTokenizer, NoTokenizer
from manifest_common import Checkpoint, ToolError
from manifest_common.disk.sizes import format_size
from manifest_common.model.headers import encode_header
from manifest_common.model.layout import CONFIG
from torchao_ckpt.palettes.widths import choose_widths
from torchao_ckpt.selection.layers import Role
from torchao_ckpt.selection.palette_shapes import Part, parts_of, shape_of
from torchao_ckpt.selection.recipe import Recipe, select
from torchao_ckpt.streaming.file_plan import Plan, find_layers, make_plan
from torchao_ckpt.streaming.package_size import added_by_parts, package_bytes

Losses = Mapping[Part, Mapping[int, float]]


class Budget:
    """`limit` is in bytes, or None for the one width that the recipe names."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        skeleton: Skeleton | None,
        recipe: Recipe,
        dtype: str | None,
        shard_bytes: int,
        limit: int | None,
    ) -> None:
        model = skeleton and skeleton.model
        if not (skeleton and model and model.can_generate()) or model.config.is_encoder_decoder:
            raise ToolError(
                "--type palette needs a causal language model that transformers can build, "
                f"and {checkpoint.source.name} is not one"
            )
        self._arguments = checkpoint, skeleton, recipe, dtype, shard_bytes
        self.limit = limit
        layers = find_layers(checkpoint, skeleton, recipe)
        chosen = select(layers, recipe).chosen
        self._in_parts = recipe.target == "neural-engine"
        tied = (layer.name for layer in layers if layer.role is Role.TABLE and layer.tied)
        self._stored_twice = set(tied) if self._in_parts else set()
        self.shapes = [shape_of(layer, recipe.palette_target) for layer in chosen]
        self._parts = parts_of(self.shapes)
        self.narrowest = {
            part: recipe.bits
            if recipe.bits in (widths := shape.widths(part[1]))
            else min(widths, key=lambda bits: shape.bytes(part[1], bits))
            for part, shape in self._parts.items()
        }
        self.smallest = self.size(self.plan(self.narrowest))
        if limit is not None and limit < self.smallest:
            raise ToolError(
                f"--max-bytes {limit:,} cannot be met: the smallest that can is {self.smallest:,} "
                f"({format_size(self.smallest)})"
            )

    def plan(self, widths: Mapping[Part, int]) -> Plan:
        layouts = {shape.name: shape.layout(widths) for shape in self.shapes}
        return make_plan(*self._arguments, True, layouts)

    def size(self, plan: Plan) -> int:
        """The checkpoint's folder or its bundle, whichever is larger."""
        bundle = package_bytes(*self._arguments[:2], plan) + self._beside_package
        if self._in_parts:
            bundle += added_by_parts(self._arguments[1], plan, self._stored_twice)
        return max(self._folder_bytes(plan), bundle)

    @cached_property
    def _beside_package(self) -> int:
        try:
            return bytes_beside_package(ModelTokenizer(self._arguments[0].source))
        except NoTokenizer:
            return 0

    def _folder_bytes(self, plan: Plan) -> int:
        source = self._arguments[0].source
        size = sum((source.folder / n).stat().st_size for n in source.side_files() if n != CONFIG)
        size += len(json.dumps(plan.config, indent=2)) + 1
        for name, specs in plan.shards.items():
            size += len(encode_header(specs, plan.metadata))
            if len(plan.shards) > 1:  # its lines in the index
                size += 100 + sum(len(spec.name) + len(name) + 12 for spec in specs)
        return size + plan.bytes

    def choose(self, losses: Losses | None = None) -> dict[Part, int]:
        """The widths that lose least. Without `losses`, every weight is taken to matter alike."""
        if self.limit is None:
            return dict(self.narrowest)
        options = {
            part: {
                bits: (
                    shape.bytes(part[1], bits) * (1 + (shape.name in self._stored_twice)),
                    losses[part][bits] if losses else shape.bytes(part[1], 8) / 4**bits,
                )
                for bits in shape.widths(part[1])
            }
            for part, shape in self._parts.items()
        }
        # More tiers need a longer header and an order, which the parts' own sizes leave out.
        spare = self.limit - self.smallest
        while spare > 0:
            widths = choose_widths(options, spare)
            if (excess := self.size(self.plan(widths)) - self.limit) <= 0:
                return widths
            spare -= max(excess, 1024)
        return dict(self.narrowest)
