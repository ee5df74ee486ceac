"""The sequence of ANEMLL's clients: fixed shapes, and one cache for every chunk of layers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.ops import Value
from coreml_export_llm.network.sequence import HIDDEN, Sequence
from coreml_export_llm.source.architecture import Attention
from coreml_run.mlpackage.parts import MASK, POSITIONS, START

STATE = "model_model_kv_cache_0"  # ANEMLL's name. The rows of keys come first, then those of values


class Batched(Sequence):
    """A call writes its tokens at ``current_pos``, and attends over the whole cache under a mask.

    So padding and an earlier prompt leave only rows that are written again before they are seen.
    """

    stateful = True

    def __init__(self, net: Decoder, inputs: Mapping[str, Value], context: int) -> None:
        super().__init__(net, None, context)
        g, self._inputs = net.g, inputs
        self._cache = g.read_state(input=inputs[STATE])  # once: see `Cached`
        self._end = g.add(x=inputs[START], y=self.positions.shape[0])

    @cached_property
    def positions(self) -> Value:
        return self._inputs[POSITIONS]

    def _key_positions(self) -> Value:
        return np.arange(self.context, dtype=np.int32)

    def _causal(self) -> Value:
        """The client's mask, made finite. Swift's opens a stale row, which the positions close."""
        given = self.g.maximum(x=self._inputs[MASK], y=HIDDEN)
        return self.g.minimum(x=given, y=super()._causal())

    def _rows(self, layer: Attention) -> tuple[int, int]:
        return layer.slot, self._cache.shape[0] // 2 + layer.slot

    def write(self, layer: Attention, keys: Value, values: Value) -> tuple[Value, Value]:
        g = self.g
        for row, new in zip(self._rows(layer), (keys, values), strict=True):
            begin = g.concat(values=([row, 0], self._inputs[START], [0]), axis=0)
            end = g.concat(values=([row + 1, layer.kv_heads], self._end, [layer.head_dim]), axis=0)
            updated = g.slice_update(x=self._cache, update=new, begin=begin, end=end)
            self._cache = g.coreml_update_state(state=self._inputs[STATE], value=updated)
        return self.written(layer)

    def written(self, layer: Attention) -> tuple[Value, Value]:
        shape = [layer.kv_heads, self.context, layer.head_dim]
        keys, values = (
            self.g.slice_by_index(x=self._cache, begin=[row, 0, 0, 0], end=[row + 1, *shape])
            for row in self._rows(layer)
        )
        return keys, values
