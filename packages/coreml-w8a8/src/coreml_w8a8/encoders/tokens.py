"""A call's tokens: which are real, where they stand, and how far apart they are.

With several lengths, the token axis is symbolic. No op here reads a shape, so the graph is static
once Core ML has picked one of them.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from coremltools.converters.mil import Builder as mb

from coreml_w8a8.encoders.layers import Var, half

# Far enough down for softmax to give 0, and near enough that adding a score cannot overflow.
_MASKED = np.float16(-1e4)


class Tokens:
    def __init__(self, inputs: Mapping[str, Var], lengths: tuple[int, ...]) -> None:
        self.inputs, self.longest, self.is_fixed = inputs, lengths[-1], len(lengths) == 1
        self.ids, self.real = inputs["input_ids"], inputs["attention_mask"]  # int32 [1, S]

    @cached_property
    def mask(self) -> Var:
        """float16 [1, S]."""
        return mb.cast(x=self.real, dtype="fp16", name="mask")

    @cached_property
    def penalty(self) -> Var:
        """[1, S]: 0 at real tokens and a large negative number at padding."""
        return mb.mul(x=mb.sub(x=np.float16(1), y=self.mask), y=_MASKED)

    @cached_property
    def positions(self) -> Var:
        """int32 [1, S]: 0, 1, 2..."""
        if self.is_fixed:
            return mb.const(val=np.arange(self.longest, dtype=np.int32)[None], name="position_ids")
        ones = mb.maximum(x=self.real, y=np.int32(1))
        return mb.cumsum(x=ones, axis=1, exclusive=True, name="position_ids")

    @cached_property
    def distances(self) -> Var:
        """int32 [1, S, S]: a query's position less a key's."""
        queries, keys = (mb.expand_dims(x=self.positions, axes=[axis]) for axis in (2, 1))
        return mb.sub(x=queries, y=keys)

    def by_position(self, table: torch.Tensor, name: str) -> Var:
        """Each token's row of a table, to add to or multiply [..., S, width]."""
        rows = half(table[: self.longest], name)
        return rows if self.is_fixed else mb.gather(x=rows, indices=self.positions, axis=0)

    def by_distance(self, table: Var, axis: int) -> Var:
        """`table` runs along `axis` from 1 - longest to longest - 1. [1, S, S] replaces that."""
        places = mb.add(x=self.distances, y=np.int32(self.longest - 1))
        return mb.gather(x=table, indices=places, axis=axis)

    def beyond(self, reach: int) -> Var:
        """[1, S, S]: the penalty for keys that are more than `reach` from their query."""
        far = mb.greater(x=mb.abs(x=self.distances), y=np.int32(reach))
        return mb.mul(x=mb.cast(x=far, dtype="fp16"), y=_MASKED)
