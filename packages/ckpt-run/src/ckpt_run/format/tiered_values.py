"""The codes and the values of a stored tiered weight, some rows at a time."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_run.format.errors import InvalidMetadataError
from ckpt_run.format.packing import unpack
from ckpt_run.format.tiers import INT4_BITS, TieredLayout, part_of

Array = NDArray[Any]

_CHUNK = 2**19  # values


def hadamard(size: int) -> NDArray[np.float32]:
    """Sylvester's matrix, scaled to be its own inverse."""
    odd = np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) % 2
    return np.asarray(np.where(odd, -1, 1) / size**0.5, np.float32)


class TieredValues:
    """`read(part, rows)` gives rows of a stored part."""

    def __init__(
        self, name: str, layout: TieredLayout, read: Callable[[str, slice], Array]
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
        assert self.layout.transform
        return self.part(self.layout.transform).astype(np.float32)

    def spans(self, tier: int | None = None) -> Iterator[slice]:
        """Runs of the rows of the whole matrix, or of one tier."""
        rows = self.layout.rows if tier is None else self.layout.tiers[tier].rows
        step = max(1, _CHUNK // self.layout.width)
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def indices(self, tier: int, rows: slice) -> Array:
        """Uint8 places in a palette, or the signed integers of the other grids, as int8."""
        return self._codes(tier, self.part("qdata", tier, rows))

    def _codes(self, number: int, stored: Array) -> Array:
        tier = self.layout.tiers[number]
        if tier.grid == "int8":
            return stored
        codes = unpack(stored, tier.bits, self.layout.width)
        if tier.grid == "int4":  # two's complement
            return np.asarray((codes << INT4_BITS).view(np.int8) >> INT4_BITS)
        return codes

    def floats(self, rows: slice = slice(None)) -> NDArray[np.float32]:
        """Rows of the [out, in] matrix."""
        wanted = self.order[rows] if self.layout.ordered else np.arange(self.layout.rows)[rows]
        values, start = np.empty((len(wanted), self.layout.width), np.float32), 0
        for number, tier in enumerate(self.layout.tiers):
            inside = (start <= wanted) & (wanted < start + tier.rows)
            if inside.any():
                values[inside] = self.tier_floats(number, wanted[inside] - start)
            start += tier.rows
        if self.layout.transform == "mixing":
            return np.asarray(values @ self._transform)
        if (size := self.layout.rotation) > 1:
            values = (values.reshape(-1, size) @ hadamard(size)).reshape(values.shape)
        if self.layout.transform == "columns":
            values *= self._transform
        return values

    def tier_floats(self, number: int, rows: Array) -> Array:
        """Some rows of a tier as stored, before the transform."""
        tier, first = self.layout.tiers[number], int(rows.min())
        span = slice(first, int(rows.max()) + 1)  # a tier keeps its rows in their own order
        values = self._codes(number, self.part("qdata", number, span)[rows - first])
        if tier.grid == "palette":
            groups = slice(first // tier.group, (span.stop - 1) // tier.group + 1)
            starts = (rows // tier.group - groups.start).astype(np.int32) << tier.bits
            palettes = self.part("palette", number, groups).astype(np.float32)
            values = palettes.take(values + starts[:, None])
            if not self.layout.row_scales:
                return np.asarray(values)
        scales = self.part("scale", number, span)[rows - first].astype(np.float32)
        scales = scales.reshape(len(rows), -1, 1)
        blocks = values.reshape(len(rows), scales.shape[1], -1) * scales
        return np.asarray(blocks.reshape(values.shape))
