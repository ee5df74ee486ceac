"""The layout of a palette weight: runs of rows that each have a width, and what scales them.

With `v` the palettes' values, row r of the weight is `scale[r] * v[r]`, rotated in blocks and times
`columns`, or else times `mixing`. With `order`, the weight's row i is the stored row `order[i]`.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, Literal

from ckpt_run.format.schemes import PALETTE_TENSOR, Shape

WIDTHS = (3, 4, 6, 8)
ROTATIONS = (1, 2, 4, 8, 16, 32, 64)
INT8_BITS = 8  # this width has no palette: its values are signed integers

Transform = Literal["columns", "mixing"]


@dataclass(frozen=True)
class Tier:
    """`group` rows share a palette."""

    rows: int
    bits: int
    group: int


def part_of(kind: str, tier: int) -> str:
    return f"{kind}{tier or ''}"


@dataclass(frozen=True)
class PaletteLayout:
    """The matrix is [out, in]. If `transposed`, the model holds it as [in, out]."""

    width: int
    tiers: tuple[Tier, ...]
    transform: Transform = "columns"
    row_scales: bool = True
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
        """The mean width of its indices."""
        return sum(tier.rows * tier.bits for tier in self.tiers) / self.rows

    def tier_parts(self, tier: Tier) -> dict[str, tuple[str, Shape]]:
        scale = {"scale": ("F16", (tier.rows,))}
        if tier.bits == INT8_BITS:
            return {"qdata": ("I8", (tier.rows, self.width)), **scale}
        return {
            "qdata": ("U8", (tier.rows, -(-self.width * tier.bits // 8))),
            "palette": ("F16", (tier.rows // tier.group, 2**tier.bits)),
            **(scale if self.row_scales else {}),
        }

    def parts(self) -> dict[str, tuple[str, Shape]]:
        """The safetensors dtype and shape of each stored tensor."""
        parts = {
            part_of(kind, number): spec
            for number, tier in enumerate(self.tiers)
            for kind, spec in self.tier_parts(tier).items()
        }
        if self.transform == "mixing":
            parts["mixing"] = ("F16", (self.width, self.width))
        else:
            parts["columns"] = ("F16", (self.width,))
        if self.ordered:
            parts["order"] = ("I32", (self.rows,))
        return parts

    def record(self, dtype: str) -> dict[str, Any]:
        data = {
            "shape": self.shape,
            "tiers": [astuple(tier) for tier in self.tiers],
            "row_scales": self.row_scales,
            "rotation": self.rotation,
            "transposed": self.transposed,
            "dtype": {"_type": "torch.dtype", "_data": dtype},
        }
        return {"_type": PALETTE_TENSOR, "_data": data, "_tensor_data_names": list(self.parts())}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "PaletteLayout":
        """Raises `ValueError`, `TypeError` or `KeyError` for one that makes no sense."""
        data, names = record["_data"], record["_tensor_data_names"]
        tiers, transposed = tuple(Tier(*tier) for tier in data["tiers"]), data["transposed"] is True
        layout = cls(
            data["shape"][0 if transposed else 1],
            tiers,
            "mixing" if "mixing" in names else "columns",
            data["row_scales"] is True,
            "order" in names,
            transposed,
            data["rotation"],
        )
        numbers = [
            layout.width,
            layout.rotation,
            *(number for tier in tiers for number in astuple(tier)),
        ]
        if (
            not all(type(number) is int and number > 0 for number in numbers)
            or any(tier.bits not in WIDTHS or tier.rows % tier.group for tier in tiers)
            or layout.rotation not in ((1,) if "mixing" in names else ROTATIONS)
            or layout.width % layout.rotation
            or list(layout.shape) != list(data["shape"])
        ):
            raise ValueError("the tiers do not fit the shape")
        return layout
