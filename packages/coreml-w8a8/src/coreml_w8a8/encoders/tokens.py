"""A call's tokens: which are real, where they stand, and how far apart they are.

With several lengths, the token axis is symbolic. No op here reads a shape, so the graph is static
once Core ML has picked one of them.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coreml_export_llm.network.graph import Graph
from coreml_export_llm.network.ops import Value

# Far enough down for softmax to give 0, and near enough that adding a score cannot overflow.
_MASKED = -1e4


class Tokens:
    def __init__(self, g: Graph, inputs: Mapping[str, Value], lengths: tuple[int, ...]) -> None:
        self.g, self.inputs = g, inputs
        self.longest, self.is_fixed = lengths[-1], len(lengths) == 1
        self.ids, self.real = inputs["input_ids"], inputs["attention_mask"]  # int32 [1, S]

    @cached_property
    def mask(self) -> Value:
        """float16 [1, S]."""
        return self.g.cast(x=self.real, dtype="fp16", name="mask")

    @cached_property
    def penalty(self) -> Value:
        """[1, S]: 0 at real tokens and a large negative number at padding."""
        return self.g.mul(x=self.g.sub(x=1.0, y=self.mask), y=_MASKED)

    @cached_property
    def positions(self) -> Value:
        """int32 [1, S]: 0, 1, 2..."""
        if self.is_fixed:
            return self.g.constant(np.arange(self.longest)[None], "position_ids")
        ones = self.g.maximum(x=self.real, y=1)
        return self.g.cumsum(x=ones, axis=1, exclusive=True)

    @cached_property
    def distances(self) -> Value:
        """int32 [1, S, S]: a query's position less a key's."""
        queries, keys = (self.g.expand_dims(x=self.positions, axes=[axis]) for axis in (2, 1))
        return self.g.sub(x=queries, y=keys)

    def by_position(self, table: NDArray[Any], name: str) -> Value:
        """Each token's row of a table, to add to or multiply [..., S, width]."""
        rows = self.g.constant(table[: self.longest], name)
        return rows if self.is_fixed else self.g.gather(x=rows, indices=self.positions, axis=0)

    def by_distance(self, table: Value, axis: int) -> Value:
        """`table` runs along `axis` from 1 - longest to longest - 1. [S, S] replaces that."""
        places = self.g.add(x=self.g.squeeze(x=self.distances, axes=[0]), y=self.longest - 1)
        return self.g.gather(x=table, indices=places, axis=axis)

    def beyond(self, reach: int) -> Value:
        """[1, S, S]: the penalty for keys that are more than `reach` from their query."""
        far = self.g.greater(x=self.g.abs(x=self.distances), y=reach)
        return self.g.mul(x=self.g.cast(x=far, dtype="fp16"), y=_MASKED)
