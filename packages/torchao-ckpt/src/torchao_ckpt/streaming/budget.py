"""Widths for a palette plan, such that its folder and its exported bundle both fit a size."""

from collections.abc import Mapping
from dataclasses import replace

from ckpt_run.running.skeleton import Skeleton
from manifest_common import ToolError
from manifest_common.disk.sizes import format_size
from torchao_ckpt.palettes.widths import Options, choose_widths
from torchao_ckpt.selection.palette_shapes import Part, parts_of, shape_of
from torchao_ckpt.selection.recipe import Recipe
from torchao_ckpt.streaming.file_plan import Plan
from torchao_ckpt.streaming.package_size import BundleSize

Losses = dict[Part, dict[int, float]]


class Budget:
    """`plan` has no widths yet. `limit` is in bytes, or None for the recipe's one width."""

    def __init__(self, skeleton: Skeleton, plan: Plan, recipe: Recipe, limit: int | None) -> None:
        self.checkpoint, self._plan, self.limit = plan.source, plan, limit
        self._bundle = BundleSize(skeleton, plan, recipe.target == "neural-engine")
        self.shapes = [shape_of(layer, recipe.palette_target) for layer in plan.selection.chosen]
        self._parts = parts_of(self.shapes)
        self.narrowest = {part: self._narrowest(part, recipe.bits) for part in self._parts}
        self._narrowest_plan = self.with_widths(self.narrowest)
        self.smallest = self.size(self._narrowest_plan)
        if limit is not None and limit < self.smallest:
            raise ToolError(
                f"--max-bytes {limit:,} cannot be met: the smallest that can is {self.smallest:,} "
                f"({format_size(self.smallest)})"
            )

    def _narrowest(self, part: Part, asked: int | None) -> int:
        shape, number = self._parts[part], part[1]
        if asked is not None and asked in shape.widths(number):
            return asked
        return min(shape.widths(number), key=lambda bits: shape.bytes(number, bits))

    def with_widths(self, widths: Mapping[Part, int]) -> Plan:
        layouts = {shape.name: shape.layout(widths) for shape in self.shapes}
        return replace(self._plan, palettes=layouts)

    def size(self, plan: Plan) -> int:
        """The checkpoint's folder or its bundle, whichever is larger."""
        return max(plan.folder_bytes, self._bundle.of(plan))

    def largest_folder(self) -> int:
        """The most that the checkpoint can take, whatever is measured."""
        if self.limit is None:
            return self._narrowest_plan.folder_bytes
        widest = {part: max(shape.widths(part[1])) for part, shape in self._parts.items()}
        return min(self.limit, self.size(self.with_widths(widest)))

    def choose(self, losses: Losses) -> tuple[dict[Part, int], Plan]:
        """The widths that lose least. With no `losses`, every weight is taken to matter alike."""
        if self.limit is None:
            return self.narrowest, self._narrowest_plan
        options = {part: self._options(part, losses.get(part)) for part in self._parts}
        # More tiers need a longer header and an order, which the parts' own sizes leave out.
        spare = self.limit - self.smallest
        while spare > 0:
            widths = choose_widths(options, spare)
            plan = self.with_widths(widths)
            excess = self.size(plan) - self.limit
            if excess <= 0:
                return widths, plan
            spare -= max(excess, 1024)
        return self.narrowest, self._narrowest_plan

    def _options(self, part: Part, losses: Mapping[int, float] | None) -> Options:
        shape, number = self._parts[part], part[1]
        copies = 2 if shape.name in self._bundle.stored_twice else 1
        options = {}
        for bits in shape.widths(number):
            loss = losses[bits] if losses else shape.bytes(number, 8) / 4**bits
            options[bits] = copies * shape.bytes(number, bits), loss
        return options
