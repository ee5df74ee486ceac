"""The parts of a model that each get a grid, and the layouts that follow. From headers."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from ckpt_run.format.schemes import BLOCKWISE, INT8_COARSE, PALETTE
from ckpt_run.format.tiers import INT8_BITS, ROTATIONS, Tier, TieredLayout
from manifest_common.model.headers import TensorSpec
from torchao_ckpt.selection.layers import CONV1D, Layer, Role

# A part: a weight's name, and the number of one of its runs of rows.
Part = tuple[str, int]
# How a part is stored: as one tier, or with its costliest rows apart.
Choice = tuple[Tier, ...]

GPU, ENGINE = "gpu", "neural-engine"

_FIRST_TIER = 1024
_LAST_TIER = 512
# A table is mixed if that costs its weights under a bit each.
_ROWS_TO_MIX = 24
_AFTER_NO_NORM = re.compile(r"\.(o|out|down|c)_proj\.")
_SPLIT_ROWS = 32  # a linear's tiers are multiples of this, as a GPU's tiles are
_SPLIT_SHARES = (1 / 32, 1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8)


class Precision(NamedTuple):
    """A tier's grid. With a `block` it is int4, and else a palette or int8."""

    bits: int
    block: int = 0

    @classmethod
    def of(cls, tier: Tier) -> "Precision":
        return cls(tier.bits, tier.block)

    def tier(self, rows: int) -> Tier:
        one_palette = self.bits != INT8_BITS and not self.block
        return Tier(rows, self.bits, rows if one_palette else 1, self.block)


INT8 = Precision(INT8_BITS)


@dataclass(frozen=True)
class Menu:
    """What a type may use on a target. Of the precisions with one width, the first is the usual."""

    precisions: tuple[Precision, ...]
    rotates: bool = False  # columns are scaled and rotated, for a few ops at each input
    spares_ops: bool = False  # they are not scaled where no norm could take the scales in
    reorders: bool = False  # rows may be stored in another order than their own
    splits: bool = False  # a linear may have two tiers

    @property
    def widths(self) -> list[int]:
        return sorted({precision.bits for precision in self.precisions})


# Smaller blocks would lose a little less, but the GPU's speed is reported only from 32 columns up.
MENUS = {
    (BLOCKWISE.name, GPU): Menu(
        (Precision(4, 32), Precision(4, 64), Precision(4, 128), INT8), reorders=True, splits=True
    ),
    (PALETTE.name, GPU): Menu(
        (Precision(3), Precision(4), Precision(6), INT8),
        rotates=True,
        spares_ops=True,
        reorders=True,
    ),
    (PALETTE.name, ENGINE): Menu((Precision(4), Precision(6), INT8), rotates=True),
    (INT8_COARSE.name, GPU): Menu((INT8,)),
    (INT8_COARSE.name, ENGINE): Menu((INT8,)),
}


@dataclass(frozen=True)
class Shape:
    """A matrix, as its layout at the widest. Each tier there is a part."""

    name: str
    widest: TieredLayout
    is_table: bool
    menu: Menu

    @property
    def precisions(self) -> list[Precision]:
        return [each for each in self.menu.precisions if self.widest.width % (each.block or 1) == 0]

    def choices(self, number: int) -> list[Choice]:
        rows = self.widest.tiers[number].rows
        choices: list[Choice] = [(precision.tier(rows),) for precision in self.precisions]
        if self.menu.splits and not self.is_table:
            cuts = {round(share * rows / _SPLIT_ROWS) * _SPLIT_ROWS for share in _SPLIT_SHARES}
            choices += [
                (INT8.tier(cut), precision.tier(rows - cut))
                for cut in sorted(cuts)
                for precision in self.precisions
                if 0 < cut < rows and precision != INT8
            ]
        return choices

    def in_one_part(self) -> "Shape":
        return replace(self, widest=replace(self.widest, tiers=(INT8.tier(self.widest.rows),)))

    def bytes(self, choice: Choice) -> int:
        specs = chain(*(self.widest.tier_parts(tier).values() for tier in choice))
        order = [("I32", (self.widest.rows,))] if len(choice) > 1 else []
        return sum(TensorSpec("", *spec).nbytes for spec in (*specs, *order))

    def layout(self, chosen: Mapping[Part, Choice]) -> TieredLayout:
        """Neighbouring parts of one precision are stored as one tier."""
        parts = chain(*(chosen[self.name, number] for number in range(len(self.widest.tiers))))
        tiers = tuple(
            precision.tier(sum(tier.rows for tier in run))
            for precision, run in groupby(parts, Precision.of)
        )
        return replace(self.widest, tiers=tiers, ordered=self.widest.ordered and len(tiers) > 1)


def shape_of(layer: Layer, menu: Menu) -> Shape:
    transposed, is_table = layer.obstacle == CONV1D, layer.role in (Role.TABLE, Role.HEAD)
    rows, width = layer.shape[::-1] if transposed else layer.shape
    cuts = _table_cuts(rows, menu) if is_table and len(menu.precisions) > 1 else [0, rows]
    mixed = is_table and rows >= _ROWS_TO_MIX * width
    rotated = menu.rotates and not mixed
    scaled = rotated and not (menu.spares_ops and _AFTER_NO_NORM.search(layer.name))
    widest = TieredLayout(
        width,
        tuple(INT8.tier(stop - start) for start, stop in pairwise(cuts)),
        transform="mixing" if mixed else "columns" if scaled else None,
        ordered=menu.reorders and (is_table or menu.splits),
        transposed=transposed,
        rotation=math.gcd(width, max(ROTATIONS)) if rotated else 1,
    )
    return Shape(layer.name, widest, is_table, menu)


def _table_cuts(rows: int, menu: Menu) -> list[int]:
    cuts, cut = {0, rows}, _FIRST_TIER
    while cut <= 0.8 * rows:
        cuts.add(cut)
        if menu.reorders and cut * 3 // 2 <= 0.8 * rows:
            cuts.add(cut * 3 // 2)
        cut *= 2
    if not menu.reorders and rows > 4 * _LAST_TIER:  # where many vocabularies have their markers
        cuts.add(rows - _LAST_TIER)
    return sorted(cuts)


def parts_of(shapes: Sequence[Shape]) -> dict[Part, Shape]:
    return {(s.name, number): s for s in shapes for number in range(len(s.widest.tiers))}
