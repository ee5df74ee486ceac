"""Where the tokens of one call stand: their positions, what they may see, what is remembered.

Each state is read once, and its updated value passed on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_run.device_memory import DELTA_CHUNK
from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.ops import Value
from coreml_export_llm.source.architecture import Attention
from coreml_export_llm.source.rope import Rope
from coreml_run.mlpackage.metadata import LAST_POSITION

HIDDEN = -30000.0  # finite, and far enough from -65504 that adding a score leaves it so


class Sequence:
    """``context`` real tokens and no memory. The interfaces override what differs for them."""

    stateful = False

    def __init__(self, net: Decoder, ids: Value, context: int) -> None:
        self.g, self.ids, self.context = net.g, ids, context
        self._bidirectional = net.arch.bidirectional
        self.chunk = min(DELTA_CHUNK, context)
        self.chunk_count = 1 if self.stateful else math.ceil(context / self.chunk)
        self._made: dict[Hashable, Any] = {}

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    @cached_property
    def positions(self) -> Value:
        """int32 [Q]."""
        return np.arange(self.context, dtype=np.int32)

    @cached_property
    def length(self) -> Value:
        """int32 [1]: the real tokens so far, this call's included."""
        return np.array([self.context], np.int32)

    def table_rows(self, rope: Rope) -> Value:
        """int32 [Q]: each token's row in ``rope.tables``."""
        if not rope.switches_within(self.context):
            return self.positions
        g = self.g
        long = g.cast(x=g.greater(x=self.length, y=rope.switch), dtype="int32")
        return g.add(x=self.positions, y=g.mul(x=long, y=self.context))

    def rotation(self, rope: Rope) -> tuple[Value, Value]:
        """cos and signed sin at each position, [Q, width]."""

        def look_up() -> list[Value]:
            rows = self.table_rows(rope)
            return [self.g.gather(x=t, indices=rows, axis=0) for t in rope.tables(self.context)]

        cos, sin = self._once(rope, look_up)
        return cos, sin

    def query_gains(self, rope: Rope) -> Value | None:
        """What multiplies the query at each position, [Q, 1]."""
        if (table := rope.query_gains(self.context)) is None:
            return None
        return self._once(
            ("gains", rope), lambda: self.g.gather(x=table, indices=self.positions, axis=0)
        )

    def mask(self, window: int | None) -> Value:
        """The additive mask [1, 1, Q, S] of a layer that sees less than ``window`` places far."""
        g, causal = self.g, self._once("causal", self._causal)
        if window is None or window >= self.context:
            return causal

        def narrow() -> Value:
            far = g.abs(x=self._distance) if self._bidirectional else self._distance
            near = g.less(x=far, y=window)
            return g.minimum(x=causal, y=self._additive(near))

        return self._once(window, narrow)

    @cached_property
    def _distance(self) -> Value:
        """int32 [1, 1, Q, S]: how far each key lies behind each query."""
        queries = self.g.expand_dims(x=self.positions, axes=[0, 1, 3])
        return self.g.sub(x=queries, y=self.g.expand_dims(x=self._key_positions(), axes=[0, 1, 2]))

    def _key_positions(self) -> Value:
        return self.positions

    def _causal(self) -> Value:
        return self._additive(self._in_order())

    def _in_order(self) -> Value:
        """bool [1, 1, Q, S]: the keys that each query may see, padding and windows aside."""
        ahead = self.context if self._bidirectional else 0
        return self.g.greater_equal(x=self._distance, y=-ahead)

    def _additive(self, visible: Value) -> Value:
        g = self.g
        return g.mul(x=g.sub(x=1.0, y=g.cast(x=visible, dtype="fp16")), y=HIDDEN)

    def without_padding(self, x: Value) -> Value:
        return x

    def watch_scores(self, scores: Value) -> None:
        self.g.watch("scores", scores)

    def write(self, layer: Attention, keys: Value, values: Value) -> tuple[Value, Value]:
        """Append a layer's keys and values; return all so far."""
        self._made["row", layer.slot] = (
            self.extend("keyCache", layer.slot, keys),
            self.extend("valueCache", layer.slot, values),
        )
        return self.written(layer)

    def written(self, layer: Attention) -> tuple[Value, Value]:
        """All keys and values so far in the layer's row, which an earlier layer may have filled."""
        keys, values = self._made["row", layer.slot]
        return keys, values

    def extend(self, state: str, slot: int, new: Value) -> Value:
        """Append keys or values [1, H, Q, D]; return all so far."""
        return new

    def recall(self, state: str, slot: int, shape: tuple[int, ...]) -> Value:
        """What ``keep`` stored in the last call."""
        return self._once(shape, lambda: self.g.fill(shape=list(shape), value=0.0))

    def keep(self, state: str, slot: int, value: Value) -> None:
        """Store a value for the next call, if there can be one."""

    def square(self, pattern: NDArray[np.bool_]) -> Value:
        """A [chunk, chunk] pattern as ones and zeros [1, 1, C, C], for chunks of C tokens."""
        return pattern[None, None].astype(np.float32)

    def to_chunks(self, x: Value) -> Value:
        """[1, H, Q, D] to [chunks, H, C, D]."""
        if self.chunk_count == 1:
            return x
        g, (_, heads, _, width) = self.g, x.shape
        if short := -self.context % self.chunk:
            x = g.pad(x=x, pad=[0, short, 0, 0], constant_val=0.0)
        x = g.reshape(x=x, shape=[heads, self.chunk_count, self.chunk, width])
        return g.transpose(x=x, perm=[1, 0, 2, 3])

    def from_chunks(self, x: Value) -> Value:
        if self.chunk_count == 1:
            return x
        g, (_, heads, _, width) = self.g, x.shape
        x = g.reshape(x=g.transpose(x=x, perm=[1, 0, 2, 3]), shape=[1, heads, -1, width])
        return g.cut(x, 2, 0, self.context) if self.context % self.chunk else x


class Packed(Sequence):
    """Known texts side by side, each with its own positions, so that one pass measures them all.

    Attention keeps them apart. A running state goes on, as through one longer text.
    """

    def __init__(self, net: Decoder, texts: list[list[int]]) -> None:
        self._lengths = [len(text) for text in texts]
        numbers = np.repeat(np.arange(len(texts)), self._lengths)
        self._same_text = numbers[:, None] == numbers
        super().__init__(net, np.concatenate(texts)[None], sum(self._lengths))

    @cached_property
    def positions(self) -> Value:
        return np.concatenate([np.arange(length, dtype=np.int32) for length in self._lengths])

    @cached_property
    def length(self) -> Value:
        return np.array([max(self._lengths)], np.int32)

    def _in_order(self) -> Value:
        return super()._in_order() & self._same_text

    def watch_scores(self, scores: Value) -> None:
        super().watch_scores(scores * self._same_text)


class Padded(Sequence):
    """A fixed length, with padding on either side."""

    def __init__(self, net: Decoder, inputs: Mapping[str, Value], context: int) -> None:
        g = net.g
        self._real = inputs["attention_mask"]  # int32 [1, N]
        # Padding takes the id of a real token. A pad token's embedding is often all zeros, and its
        # norm is 0 / 0 on a device that reads the subnormal epsilon as zero.
        ids = g.mul(x=inputs["input_ids"], y=self._real)
        real_id = g.reduce_max(x=ids, axes=[1], keep_dims=True)
        filling = g.mul(x=g.sub(x=1, y=self._real), y=real_id)
        super().__init__(net, g.add(x=ids, y=filling), context)

    @cached_property
    def positions(self) -> Value:
        g = self.g
        counted = g.cumsum(x=g.reshape(x=self._real, shape=[-1]), axis=0)
        return g.maximum(x=g.sub(x=counted, y=1), y=0)

    @cached_property
    def length(self) -> Value:
        return self.g.reduce_sum(x=self._real, axes=[1], keep_dims=False)

    def _causal(self) -> Value:
        g = self.g
        queries = g.reshape(x=self._real, shape=[1, 1, -1, 1])
        keys = g.reshape(x=self._real, shape=[1, 1, 1, -1])
        # Only padding sees padding. It sees itself, so no row of the softmax is empty.
        allowed = g.greater_equal(x=keys, y=queries)
        return self._additive(g.logical_and(x=self._in_order(), y=allowed))

    def without_padding(self, x: Value) -> Value:
        g = self.g
        real = self._once(
            "real", lambda: g.cast(x=g.reshape(x=self._real, shape=[1, -1, 1]), dtype="fp16")
        )
        return g.mul(x=x, y=real)


class Cached(Sequence):
    """Apple's pattern: the mask's width is the end of this call's tokens in the KV cache."""

    stateful = True
    _extra_columns = 0

    def __init__(self, net: Decoder, inputs: Mapping[str, Value], context: int) -> None:
        super().__init__(net, inputs["inputIds"], context)
        g, self._inputs = net.g, inputs
        self._count = g.cut(g.shape(x=self.ids), 0, 1, 2)
        width = g.cut(g.shape(x=inputs["causalMask"]), 0, 3, 4)
        self.length = g.sub(x=width, y=self._extra_columns) if self._extra_columns else width
        self._start = g.sub(x=self.length, y=self._count)

    def last(self, x: Value) -> Value:
        """[1, Q, width] to [1, 1, width]."""
        index = self.g.sub(x=self._count, y=1)
        return self.g.gather(name=LAST_POSITION, x=x, indices=index, axis=1)

    def _range(self, start: Value) -> Value:
        return self.g.range_1d(start=start, end=self.g.squeeze(x=self.length), step=1)

    @cached_property
    def positions(self) -> Value:
        return self._range(self.g.squeeze(x=self._start))

    def _key_positions(self) -> Value:
        return self._range(0)

    def _causal(self) -> Value:
        return self._inputs["causalMask"]

    def _current(self, state: str) -> Value:
        """Each state is read once, and its updated value passed on.

        With one read per layer, coremltools' passes merge the reads across the writes: prefill
        stays right and decoding goes wrong.
        """
        return self._once(state, lambda: self.g.read_state(input=self._inputs[state]))

    def _write(self, state: str, value: Value, begin: Value, end: Value) -> None:
        g, current = self.g, self._current(state)
        first = [True] + [False] * (len(current.shape) - 1)
        updated = g.slice_update(x=current, update=value, begin=begin, end=end, squeeze_mask=first)
        self._made[state] = g.coreml_update_state(state=self._inputs[state], value=updated)

    def extend(self, state: str, slot: int, new: Value) -> Value:
        g, (_, heads, _, width) = self.g, new.shape

        def vector(*parts: Value) -> Value:
            return g.concat(values=parts, axis=0)

        begin, end = self._once(
            ("span", slot),
            lambda: (
                vector([slot, 0, 0], self._start, [0]),
                vector([slot + 1, 1, heads], self.length, [width]),
            ),
        )
        self._write(state, new, begin, end)
        return g.slice_by_index(
            x=self.recall(state, slot, (1, heads, self.context, width)),
            begin=[0, 0, 0, 0],
            end=self._once(
                ("so far", heads, width), lambda: vector([1, heads], self.length, [width])
            ),
            end_mask=[True, True, False, True],
        )

    def recall(self, state: str, slot: int, shape: tuple[int, ...]) -> Value:
        return self.g.slice_by_index(
            x=self._current(state),
            begin=[slot] + [0] * len(shape),
            end=[slot + 1, *shape],
            squeeze_mask=[True] + [False] * len(shape),
        )

    def keep(self, state: str, slot: int, value: Value) -> None:
        # The last axis of a state may be padded, so the value gives its own width.
        inner = [*self._current(state).shape[1:-1], value.shape[-1]]
        self._write(state, value, [slot] + [0] * len(inner), [slot + 1, *inner])

    def square(self, pattern: NDArray[np.bool_]) -> Value:
        g, whole = self.g, super().square(pattern)
        end = self._once(
            "square", lambda: g.concat(values=([1, 1], self._count, self._count), axis=0)
        )
        return self._once(
            pattern.tobytes(),
            lambda: g.slice_by_index(
                x=whole, begin=[0, 0, 0, 0], end=end, end_mask=[True, True, False, False]
            ),
        )


class SwiftCached(Cached):
    """swift-transformers passes zeros [1, 1, 1, tokens + 1], even in prefill: only a length."""

    _extra_columns = 1

    def _causal(self) -> Value:
        return Sequence._causal(self)
