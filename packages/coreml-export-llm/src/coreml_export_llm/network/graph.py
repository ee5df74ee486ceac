"""What a decoder or an encoder is written against: the ops, and the layers that are made of them.

Nothing here knows a model. A subclass decides how a weight is stored, and how values are laid out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coreml_export_llm.network import tiers
from coreml_export_llm.network.ops import Ops, Value
from coreml_export_llm.source.architecture import ACTIVATIONS
from coreml_export_llm.source.tensors import Tiered

_SMALLEST_FP16 = 2.0**-24


class Graph(Ops):
    for_engine = False  # whether it keeps the Neural Engine's rules

    def __init__(self) -> None:
        self.prefix = ""
        self.branch = 0  # each layer has two: its mixer, then its MLP with what follows it
        self._last_input: tuple[Value, Tiered, Value] | None = None

    def watch(self, site: str, value: Value) -> None:
        """Mark a value of the current branch whose size decides how it is held."""

    def keeps(self, weight: Tiered) -> bool:
        """Whether a weight keeps its tiers. If not, it is a matrix like any other."""
        return True

    def constant(self, values: NDArray[Any], name: str) -> Value:
        """A constant with a name of its own, which several ops may read."""
        return values

    def matrix(self, values: NDArray[Any], name: str) -> Value:
        """Such a constant [out, in], as the weight of a ``product``."""
        return self.constant(values, name)

    @contextmanager
    def within(self, prefix: str) -> Iterator[None]:
        """Look up modules, and name ops, below ``prefix``."""
        self.prefix = prefix
        yield
        self.prefix = ""

    def product(self, x: Value, weight: Value, name: str, bias: Value | None = None) -> Value:
        """A linear layer, whatever the format of its weight [out, in]."""
        if isinstance(weight, Tiered) and self.keeps(weight):
            x = x.value if isinstance(x, tiers.Transformed) else self.transformed(x, weight)
            return tiers.product(self, x, weight, name, bias)
        return self.linear(name=name, x=x, weight=weight, bias=bias)

    def transformed(self, x: Value, weight: Tiered) -> Value:
        """``x`` as the weight's tiers take it. Products in a row with one transform share it."""
        if self._last_input:
            earlier_x, earlier_weight, result = self._last_input
            if earlier_x is x and weight.transforms_like(earlier_weight):
                return result
        result = tiers.transformed(self, x, weight)
        self._last_input = x, weight, result
        return result

    def lookup(self, table: Value, ids: Value, name: str | None = None) -> Value:
        if isinstance(table, Tiered) and self.keeps(table):
            return tiers.lookup(self, table, ids)
        return self.gather(name=name, x=table, indices=ids, axis=0)

    def activate(self, x: Value, activation: str) -> Value:
        """``activation`` is a name in a config."""
        functions: dict[str, Callable[[Value], Value]] = {
            "gelu": partial(self.gelu, mode="EXACT"),
            "gelu_tanh": partial(self.gelu, mode="TANH_APPROXIMATION"),
            "relu": self.relu,
            "sigmoid": self.sigmoid,
            "silu": self.silu,
            "tanh": self.tanh,
        }
        return functions[ACTIVATIONS[activation]](x)

    def scaled(self, x: Value, factor: float) -> Value:
        return x if abs(factor - 1) < 1e-9 else self.mul(x=x, y=float(factor))

    def soft_cap(self, x: Value, cap: float) -> Value:
        """``cap * tanh(x)``, for an ``x`` that was already divided by the cap."""
        return self.mul(x=self.tanh(x=x), y=cap)

    def norm(
        self, x: Value, gamma: Value, beta: Value | None, epsilon: float, name: str | None = None
    ) -> Value:
        """LayerNorm over the last axis, with an epsilon that float16 does not round to zero."""
        return self.layer_norm(x, [-1], gamma, beta, max(epsilon, _SMALLEST_FP16), name)

    def rms_norm(self, x: Value, gamma: NDArray[Any], epsilon: float) -> Value:
        """``[x, -x]`` has mean zero, so its LayerNorm is the RMSNorm of ``x``.

        The direct form squares ``x`` in float16, which overflows from 256 up.
        """
        both = self.concat(values=(x, self.mul(x=x, y=-1.0)), axis=-1)
        normed = self.norm(both, np.tile(gamma, 2), None, epsilon)
        return self.cut(normed, -1, 0, x.shape[-1])

    def rope(self, x: Value, cos: Value, sin: Value, interleaved: bool = False) -> Value:
        """Heads [1, H, Q, D], turned by rows of ``Rope.tables``, which may be narrower than D."""
        width, rest = cos.shape[-1], None
        if width < x.shape[-1]:
            x, rest = self.split(x=x, split_sizes=[width, x.shape[-1] - width], axis=-1)
        if interleaved:
            # Queries and keys change order alike, so their products stay as they are.
            first, second = (self.cut(x, -1, start, None, step=2) for start in (0, 1))
            x = self.concat(values=(first, second), axis=-1)
        else:
            first, second = self.split(x=x, split_sizes=[width // 2] * 2, axis=-1)
        swapped = self.concat(values=(second, first), axis=-1)  # the sign is in the table
        x = self.add(x=self.mul(x=x, y=cos), y=self.mul(x=swapped, y=sin))
        return x if rest is None else self.concat(values=(x, rest), axis=-1)

    def cut(self, x: Value, axis: int, start: int, stop: int | None, step: int = 1) -> Value:
        """``x[start:stop:step]`` along one axis."""
        rank = len(x.shape)
        begin, end, to_the_end, stride = [0] * rank, [0] * rank, [True] * rank, [1] * rank
        begin[axis], stride[axis] = start, step
        if stop is not None:
            end[axis], to_the_end[axis] = stop, False
        return self.slice_by_index(x, begin, end, to_the_end, stride if step > 1 else None)

    def heads(self, x: Value, count: int) -> Value:
        """[1, Q, count * D] to [1, count, Q, D]."""
        split = self.reshape(x=x, shape=[1, -1, count, x.shape[-1] // count])
        return self.transpose(x=split, perm=[0, 2, 1, 3])

    def merge_heads(self, x: Value, width: int) -> Value:
        """[1, H, Q, D] to [1, Q, H * D]."""
        return self.reshape(x=self.transpose(x=x, perm=[0, 2, 1, 3]), shape=[1, -1, width])

    def repeat_heads(self, x: Value, times: int) -> Value:
        """[1, H, S, D] to [1, H * times, S, D], each head's copies together."""
        if times == 1:
            return x
        copies = self.tile(x=self.expand_dims(x=x, axes=[2]), reps=[1, 1, times, 1, 1])
        return self.reshape(x=copies, shape=[1, x.shape[1] * times, -1, x.shape[3]])
