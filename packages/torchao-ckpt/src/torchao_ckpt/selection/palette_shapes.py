"""The parts of a model that each get a width, and the layouts that widths give. From headers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from ckpt_run.format.tiers import INT8_BITS, ROTATIONS, WIDTHS, Tier, TieredLayout
from manifest_common.model.headers import TensorSpec
from torchao_ckpt.selection.layers import CONV1D, Layer, Role

# A part: a weight's name, and the number of one of its runs of rows.
Part = tuple[str, int]

_FIRST_TIER = 1024
_LAST_TIER = 512
# A table is mixed if that costs its weights under a bit each.
_ROWS_TO_MIX = 24


@dataclass(frozen=True)
class Target:
    """`free` allows a scale for each row, and a table in another order than its ids."""

    widths: tuple[int, ...]
    group: int
    free: bool


TARGETS = {"gpu": Target(WIDTHS, 64, True), "neural-engine": Target((4, 6, 8), 8, False)}


@dataclass(frozen=True)
class Shape:
    """A matrix, as its layout at the widest. Each tier there is a part."""

    name: str
    widest: TieredLayout
    is_table: bool
    target: Target

    def widths(self, number: int) -> tuple[int, ...]:
        fits = self.target.free or self.widest.tiers[number].group == self.target.group
        return self.target.widths if fits else (INT8_BITS,)

    def bytes(self, number: int, bits: int) -> int:
        parts = self.widest.tier_parts(replace(self.widest.tiers[number], bits=bits))
        return sum(TensorSpec("", *spec).nbytes for spec in parts.values())

    def runs(self, widths: Mapping[Part, int]) -> list[list[int]]:
        """Neighbouring parts of one width are stored as one tier."""
        tiers = self.widest.tiers

        def kind(number: int) -> tuple[int, int]:
            bits = widths[self.name, number]
            return bits, 1 if bits == INT8_BITS else tiers[number].group

        return [list(run) for _, run in groupby(range(len(tiers)), kind)]

    def layout(self, widths: Mapping[Part, int]) -> TieredLayout:
        tiers = []
        for run in self.runs(widths):
            first, bits = self.widest.tiers[run[0]], widths[self.name, run[0]]
            rows = sum(self.widest.tiers[number].rows for number in run)
            tiers.append(Tier(rows, bits, 1 if bits == INT8_BITS else first.group))
        return replace(
            self.widest, tiers=tuple(tiers), ordered=self.widest.ordered and len(tiers) > 1
        )


def shape_of(layer: Layer, target: Target) -> Shape:
    transposed, is_table = layer.obstacle == CONV1D, layer.role in (Role.TABLE, Role.HEAD)
    rows, width = layer.shape[::-1] if transposed else layer.shape
    cuts = {0, rows}
    if is_table:
        whole = rows - rows % target.group
        cuts.add(whole)
        cut = _FIRST_TIER
        while cut <= 0.8 * whole:
            cuts.add(cut)
            cut *= 2
        if not target.free and whole > 4 * _LAST_TIER:  # where many vocabularies have their markers
            cuts.add(whole - _LAST_TIER)
    # Rows that do not divide into groups share one palette.
    sizes = [stop - start for start, stop in pairwise(sorted(cuts))]
    tiers = tuple(Tier(n, INT8_BITS, n if n % target.group else target.group) for n in sizes)
    mixed = is_table and rows >= _ROWS_TO_MIX * width
    widest = TieredLayout(
        width,
        tiers,
        transform="mixing" if mixed else "columns",
        row_scales=target.free,
        ordered=target.free,
        transposed=transposed,
        rotation=1 if mixed else math.gcd(width, max(ROTATIONS)),
    )
    return Shape(layer.name, widest, is_table, target)


def parts_of(shapes: Sequence[Shape]) -> dict[Part, Shape]:
    return {(s.name, number): s for s in shapes for number in range(len(s.widest.tiers))}
