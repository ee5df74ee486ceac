"""The layout of a tiered weight: runs of rows that each have a grid, and a transform of the rows.

A stored row is its grid's values, rotated in blocks and times `columns`, or else times `mixing`.
With `order`, the weight's row i is the stored row `order[i]`.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, Literal

from ckpt_run.format.schemes import Shape

WIDTHS = (3, 4, 6, 8)
ROTATIONS = (1, 2, 4, 8, 16, 32, 64)
INT4_BITS, INT8_BITS = 4, 8

Grid = Literal["palette", "int4", "int8"]
Transform = Literal["columns", "mixing"]


@dataclass(frozen=True)
class Tier:
    """`group` rows share a palette. With a `block`, that many columns share an int4 scale."""

    rows: int
    bits: int
    group: int = 1
    block: int = 0

    @property
    def grid(self) -> Grid:
        if self.bits == INT8_BITS:
            return "int8"
        return "int4" if self.block else "palette"


def part_of(kind: str, tier: int) -> str:
    return f"{kind}{tier or ''}"


@dataclass(frozen=True)
class TieredLayout:
    """The matrix is [out, in]. If `transposed`, the model holds it as [in, out]."""

    width: int
    tiers: tuple[Tier, ...]
    transform: Transform | None = None
    row_scales: bool = True  # of palettes; the other grids always have scales
    ordered: bool = False
    transposed: bool = False
    rotation: int = 1  # the size of its Hadamard blocks

    @property
    def rows(self) -> int:
        return sum(tier.rows for tier in self.tiers)

    @property
    def shape(self) -> Shape:
        """As the model holds it."""
        return (self.width, self.rows) if self.transposed else (self.rows, self.width)

    @property
    def bits(self) -> float:
        """The mean width of its values, without their scales."""
        return sum(tier.rows * tier.bits for tier in self.tiers) / self.rows

    def tier_parts(self, tier: Tier) -> dict[str, tuple[str, Shape]]:
        scale = {"scale": ("F16", (tier.rows,))}
        if tier.grid == "int8":
            return {"qdata": ("I8", (tier.rows, self.width)), **scale}
        packed = ("U8", (tier.rows, -(-self.width * tier.bits // 8)))
        if tier.grid == "int4":
            return {"qdata": packed, "scale": ("F16", (tier.rows, self.width // tier.block))}
        palette = ("F16", (tier.rows // tier.group, 2**tier.bits))
        return {"qdata": packed, "palette": palette, **(scale if self.row_scales else {})}

    def parts(self) -> dict[str, tuple[str, Shape]]:
        """The safetensors dtype and shape of each stored tensor."""
        parts = {
            part_of(kind, number): spec
            for number, tier in enumerate(self.tiers)
            for kind, spec in self.tier_parts(tier).items()
        }
        if self.transform == "mixing":
            parts["mixing"] = ("F16", (self.width, self.width))
        elif self.transform == "columns":
            parts["columns"] = ("F16", (self.width,))
        if self.ordered:
            parts["order"] = ("I32", (self.rows,))
        return parts

    def record(self, tensor_class: str, dtype: str) -> dict[str, Any]:
        data = {
            "shape": self.shape,
            "tiers": [astuple(tier) if tier.block else astuple(tier)[:3] for tier in self.tiers],
            "row_scales": self.row_scales,
            "rotation": self.rotation,
            "transposed": self.transposed,
            "dtype": {"_type": "torch.dtype", "_data": dtype},
        }
        return {"_type": tensor_class, "_data": data, "_tensor_data_names": list(self.parts())}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "TieredLayout":
        """Raises `ValueError`, `TypeError` or `KeyError` for one that makes no sense."""
        data, names = record["_data"], record["_tensor_data_names"]
        transposed = data["transposed"] is True
        width = data["shape"][0 if transposed else 1]
        numbers = [width, data["rotation"], *(number for tier in data["tiers"] for number in tier)]
        if not all(type(number) is int and number > 0 for number in numbers):
            raise ValueError("a size is not a positive whole number")
        transforms: tuple[Transform, ...] = ("mixing", "columns")
        layout = cls(
            width,
            tuple(Tier(*tier) for tier in data["tiers"]),
            next((kind for kind in transforms if kind in names), None),
            data["row_scales"] is True,
            "order" in names,
            transposed,
            data["rotation"],
        )
        if (
            not all(_fits(tier, width) for tier in layout.tiers)
            or layout.rotation not in ((1,) if "mixing" in names else ROTATIONS)
            or width % layout.rotation
            or list(layout.shape) != list(data["shape"])
        ):
            raise ValueError("the tiers do not fit the shape")
        return layout


def _fits(tier: Tier, width: int) -> bool:
    if tier.block:
        return (tier.bits, tier.group) == (INT4_BITS, 1) and width % tier.block == 0
    return tier.bits in WIDTHS and tier.rows % tier.group == 0
