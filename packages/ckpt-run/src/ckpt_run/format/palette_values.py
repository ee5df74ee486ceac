"""The indices and the values of a stored palette weight, some rows at a time."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_run.format.errors import InvalidMetadataError
from ckpt_run.format.packing import unpack
from ckpt_run.format.palettes import INT8_BITS, PaletteLayout, part_of

Array = NDArray[Any]

_CHUNK = 2**19  # values


def hadamard(size: int) -> NDArray[np.float32]:
    """Sylvester's matrix, scaled to be its own inverse."""
    odd = np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) % 2
    return np.asarray(np.where(odd, -1, 1) / size**0.5, np.float32)


class PaletteValues:
    """`read(part, rows)` gives rows of a stored part."""

    def __init__(
        self, name: str, layout: PaletteLayout, read: Callable[[str, slice], Array]
    ) -> None:
        self.name, self.layout, self._read = name, layout, read
        self.shape = layout.rows, layout.width

    def part(self, kind: str, tier: int = 0, rows: slice = slice(None)) -> Array:
        return self._read(part_of(kind, tier), rows)

    @cached_property
    def order(self) -> Array:
        order = self.part("order")
        if not np.array_equal(np.sort(order), np.arange(len(order))):
            raise InvalidMetadataError(f"the order of {self.name} does not name each row once")
        return order

    @cached_property
    def _transform(self) -> Array:
        return self.part(self.layout.transform).astype(np.float32)

    def spans(self, tier: int | None = None) -> Iterator[slice]:
        """Runs of the rows of the whole matrix, or of one tier."""
        rows = self.layout.rows if tier is None else self.layout.tiers[tier].rows
        step = max(1, _CHUNK // self.layout.width)
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def indices(self, tier: int, rows: slice) -> Array:
        """Uint8 places in a palette, or the int8 values themselves."""
        bits, stored = self.layout.tiers[tier].bits, self.part("qdata", tier, rows)
        return stored if bits == INT8_BITS else unpack(stored, bits, self.layout.width)

    def floats(self, rows: slice = slice(None)) -> NDArray[np.float32]:
        """Rows of the [out, in] matrix."""
        wanted = self.order[rows] if self.layout.ordered else np.arange(self.layout.rows)[rows]
        values, start = np.empty((len(wanted), self.layout.width), np.float32), 0
        for number, tier in enumerate(self.layout.tiers):
            inside = (start <= wanted) & (wanted < start + tier.rows)
            if inside.any():
                values[inside] = self._tier_rows(number, wanted[inside] - start)
            start += tier.rows
        if self.layout.transform == "mixing":
            return np.asarray(values @ self._transform)
        size = self.layout.rotation
        values = (values.reshape(-1, size) @ hadamard(size)).reshape(values.shape)
        values *= self._transform
        return values

    def _tier_rows(self, number: int, rows: Array) -> Array:
        tier, first = self.layout.tiers[number], int(rows.min())
        span = slice(first, int(rows.max()) + 1)  # a tier keeps its rows in their own order
        values = self.part("qdata", number, span)[rows - first]
        if tier.bits != INT8_BITS:
            groups = slice(first // tier.group, (span.stop - 1) // tier.group + 1)
            starts = (rows // tier.group - groups.start).astype(np.int32) << tier.bits
            places = unpack(values, tier.bits, self.layout.width) + starts[:, None]
            values = self.part("palette", number, groups).astype(np.float32).take(places)
        if tier.bits == INT8_BITS or self.layout.row_scales:
            values = values * self.part("scale", number, span)[rows - first, None].astype(
                np.float32
            )
        return np.asarray(values)
