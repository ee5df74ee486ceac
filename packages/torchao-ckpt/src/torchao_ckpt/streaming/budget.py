"""Grids for a plan, such that its folder and its exported bundle both fit a size."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from ckpt_run.format.tiers import INT8_BITS
from manifest_common import ToolError
from manifest_common.disk.sizes import format_size
from torchao_ckpt.selection.layers import Layer, Role
from torchao_ckpt.selection.recipe import Recipe
from torchao_ckpt.selection.shapes import (
    GPU,
    MENUS,
    Choice,
    Part,
    Precision,
    Shape,
    parts_of,
    shape_of,
)
from torchao_ckpt.solver.matrices import Losses
from torchao_ckpt.solver.pricing import least_bytes
from torchao_ckpt.solver.widths import Options, choose_sparingly
from torchao_ckpt.streaming.file_plan import Plan
from torchao_ckpt.streaming.package_size import ALLOWANCE, BundleSize

# Float16 has seven ops or more for each linear. So blockwise adds at most one for each, on its
# splits and its tables' tiers together, and the graph grows by under 15%.
_SPLIT_OPS, _LOOKUP_TIER_OPS = 3, 7


class Budget:
    """`plan` has no layouts yet. `limit` bounds the files and `download` the zip, in bytes.

    With neither, every part gets the recipe's one width.
    """

    def __init__(
        self,
        plan: Plan,
        recipe: Recipe,
        bundle: BundleSize,
        limit: int | None = None,
        download: int | None = None,
    ) -> None:
        self.checkpoint, self._plan, self.bundle = plan.source, plan, bundle
        self.limit, self.download = limit, download
        # An encoder only looks its table up, so the Neural Engine's limits do not bind that.
        tables = recipe.menu if bundle.generates else MENUS[recipe.type, GPU]
        shapes = {
            layer: shape_of(layer, tables if layer.role is Role.TABLE else recipe.menu)
            for layer in plan.selection.chosen
        }
        self._tables = {layer: shape for layer, shape in shapes.items() if shape.is_table}
        self._spare_ops = len(shapes) - len(self._tables) if recipe.menu.splits else math.inf
        if not self._affords_tiers(2):
            self._tables = {layer: shape.in_one_part() for layer, shape in self._tables.items()}
        self.shapes = list((shapes | self._tables).values())
        self._parts = parts_of(self.shapes)
        self.narrowest = {part: self._narrowest(part, recipe.bits) for part in self._parts}
        self._narrowest_plan = least = self.with_choices(self.narrowest)
        if download is None:
            self.smallest, flag, asked = self.size(least), "--max-bytes", limit
        else:
            values = sum(bundle.copies(n) * least_bytes(m) for n, m in least.layouts.items())
            self.smallest = bundle.zipped_beside_values(least) + values
            flag, asked = "--max-download", download
        if asked is not None and asked < self.smallest:
            raise ToolError(
                f"{flag} {asked:,} cannot be met: the smallest that can is {self.smallest:,} "
                f"({format_size(self.smallest)})"
            )

    def _narrowest(self, part: Part, bits: int | None) -> Choice:
        shape = self._parts[part]
        choices = [choice for choice in shape.choices(part[1]) if len(choice) == 1]
        if bits is None:
            return min(choices, key=shape.bytes)
        return next(choice for choice in choices if choice[0].bits in (bits, INT8_BITS))

    def with_choices(self, chosen: Mapping[Part, Choice]) -> Plan:
        return replace(self._plan, layouts={s.name: s.layout(chosen) for s in self.shapes})

    def size(self, plan: Plan) -> int:
        """The checkpoint's folder or its bundle, whichever is larger."""
        return max(plan.folder_bytes, self.bundle.of(plan))

    def largest_folder(self) -> int:
        """The most that the checkpoint can take, whatever is measured."""
        if self.limit is None:
            return self._narrowest_plan.folder_bytes
        widest = {part: max(s.choices(part[1]), key=s.bytes) for part, s in self._parts.items()}
        return min(self.limit, self.size(self.with_choices(widest)))

    def choose(self, losses: Losses) -> Plan:
        """The plan that loses least. With no `losses`, every weight is taken to matter alike."""
        if self.limit is None:
            return self._narrowest_plan
        options = {part: self._options(part, losses.get(part)) for part in self._parts}
        # A table's tiers need a longer header and an order, which its parts' sizes leave out.
        spare = self.limit - self.smallest
        while spare > 0:
            chosen = choose_sparingly(options, spare, _is_split, self._has_few_ops)
            if not self._has_few_ops(chosen):
                chosen = self._with_falling_tiers(chosen)
            plan = self.with_choices(chosen)
            excess = self.size(plan) - self.limit
            if excess <= 0:
                return plan
            spare -= max(excess, 1024)
        return self._narrowest_plan

    def _has_few_ops(self, chosen: Mapping[Part, Choice]) -> bool:
        ops = _SPLIT_OPS * sum(map(_is_split, chosen.values()))
        for layer, shape in self._tables.items():
            ops += _table_ops(layer, shape, len(shape.layout(chosen).tiers))
        return ops <= self._spare_ops

    def _affords_tiers(self, count: int) -> bool:
        ops = sum(_table_ops(layer, shape, count) for layer, shape in self._tables.items())
        return ops <= self._spare_ops

    def _with_falling_tiers(self, chosen: Mapping[Part, Choice]) -> dict[Part, Choice]:
        """The last bytes go to any part that they fit, which can give a precision two tiers."""
        falling = dict(chosen)
        for shape in self._tables.values():
            for earlier, part in pairwise(parts_of([shape])):
                as_earlier = (Precision.of(falling[earlier][0]).tier(chosen[part][0].rows),)
                falling[part] = min(chosen[part], as_earlier, key=shape.bytes)
        return falling

    def _choices(self, part: Part) -> list[Choice]:
        shape = self._parts[part]
        choices = shape.choices(part[1])
        tiered = len(shape.widest.tiers) > 1  # only a table has several parts
        if tiered and not self._affords_tiers(len(shape.menu.precisions)):
            return [self.narrowest[part], choices[-1]]  # a shallow model affords two tiers
        return choices

    def _options(self, part: Part, losses: Mapping[Choice, float] | None) -> Options[Choice]:
        shape, options = self._parts[part], {}
        for choice in self._choices(part):
            size = self.bundle.copies(shape.name) * shape.bytes(choice)
            if losses:
                options[choice] = size + ALLOWANCE * _is_split(choice), losses[choice]
            elif not _is_split(choice):
                options[choice] = size, choice[0].rows * shape.widest.width / 4 ** choice[0].bits
        return options


def _table_ops(layer: Layer, shape: Shape, tiers: int) -> int:
    """What a package spends on looking it up and on scoring with it, beyond one op for each."""
    looked_up, scores = layer.role is Role.TABLE, layer.role is Role.HEAD or bool(layer.tied)
    ops = looked_up + scores if shape.widest.transform else 0
    if tiers > 1 and looked_up:
        ops += _LOOKUP_TIER_OPS * (tiers - 1) + 1
    if tiers > 1 and scores:
        ops += tiers + 1
    return ops


def _is_split(choice: Choice) -> bool:
    return len(choice) > 1
