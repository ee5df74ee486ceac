"""The graph as MIL that keeps the Neural Engine's rules. The network's code is the same."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_run.format.tiered_values import hadamard
from coreml_export_llm.network.ops import Value
from coreml_export_llm.program.mil_graph import MilGraph
from coreml_export_llm.source.tensors import Kernel, ModuleWeight, Tier, Tiered
from coreml_run.mlpackage.limits import MAX_WIDTH, SMALLEST_NORMAL
from manifest_common import ToolError

_ELEMENTWISE = frozenset({"add", "gelu", "mul", "relu", "sigmoid", "tanh"})
_NORM_PEAK = 64.0


@dataclass(frozen=True, eq=False)
class _Channels:
    """[1, Q, C], held as [1, C, 1, Q] until an op needs it otherwise."""

    var: Value

    @property
    def shape(self) -> tuple[Any, ...]:
        return 1, self.var.shape[3], self.var.shape[1]


class EngineGraph(MilGraph):
    """Products are 1x1 convolutions, and what lies between two of them stays in their layout."""

    for_engine = True

    def begin_function(self) -> None:
        super().begin_function()
        self._turned: dict[Value, Value] = {}

    def op(self, kind: str, /, name: str | None = None, **inputs: Any) -> Value:
        if kind in _ELEMENTWISE and isinstance(x := inputs["x"], _Channels):
            y = inputs.get("y")
            if isinstance(y, np.ndarray) and y.ndim == 1:
                y = y[:, None, None]
            elif isinstance(y, _Channels):
                y = y.var
            elif not isinstance(y, float | None):
                return self._plain(kind, name, **inputs)
            return _Channels(self._plain(kind, name, **{**inputs, "x": x.var, "y": y}))
        return self._plain(kind, name, **inputs)

    def _plain(self, kind: str, name: str | None = None, /, **inputs: Any) -> Value:
        return super().op(kind, name, **{key: self.rows(value) for key, value in inputs.items()})

    def rows(self, x: Value) -> Value:
        if isinstance(x, tuple):
            return tuple(map(self.rows, x))
        if not isinstance(x, _Channels):
            return x
        if x not in self._turned:
            self._turned[x] = self.transpose(x=self.squeeze(x=x.var, axes=[2]), perm=[0, 2, 1])
        return self._turned[x]

    def _channels(self, x: Value) -> _Channels:
        if isinstance(x, _Channels):
            return x
        if x not in self._turned:
            turned = self.expand_dims(x=self.transpose(x=x, perm=[0, 2, 1]), axes=[2])
            self._turned[x] = _Channels(turned)
        held: _Channels = self._turned[x]
        return held

    def matrix(self, values: NDArray[Any], name: str) -> Value:
        return self.constant(values[:, :, None, None], name)

    def transformed(self, x: Value, weight: Tiered) -> Value:
        return super().transformed(self._channels(x), weight)

    def linear(
        self, x: Value, weight: Value, bias: Value | None = None, name: str | None = None
    ) -> Value:
        if isinstance(weight, ModuleWeight | Tier):
            weight = Kernel(weight, 0, weight.shape[0])
        width = weight.stop - weight.start if isinstance(weight, Kernel) else weight.shape[0]
        if width > MAX_WIDTH:
            raise ToolError(
                f"{self.prefix}{name} has {width:,} outputs, and "
                f"the Neural Engine is reported to take {MAX_WIDTH:,}; build it for the GPU"
            )
        return _Channels(self._conv(self._channels(x).var, weight, name, bias))

    def _conv(
        self, x: Value, weight: Value, name: str | None = None, bias: Value = None, groups: int = 1
    ) -> Value:
        # Left out, each setting would be a constant of its own in every layer.
        settings = {"strides": [1, 1], "dilations": [1, 1], "pad": [0] * 4, "groups": groups}
        return self._plain(
            "conv", name, x=x, weight=weight, bias=bias, pad_type="valid", **settings
        )

    def rotated(self, x: Value, size: int) -> Value:
        """One grouped convolution, whose kernel all layers of a width share."""
        if size == 1:
            return x
        groups = x.shape[-1] // size
        blocks = np.tile(hadamard(size), (groups, 1))[:, :, None, None]
        kernel = self._bind(blocks, self._name("rotation", numbered=True), private=False)
        return _Channels(self._conv(self._channels(x).var, kernel, groups=groups))

    def repeat_heads(self, x: Value, times: int) -> Value:
        """Keys and values are not copied: `matmul` stacks the queries that share them."""
        if isinstance(x.shape[2], int) or times == 1:
            return x
        # Scores of a flexible length have two unknown sizes, so they cannot be unstacked.
        return self.op("concat", values=(x,) * times, axis=1, interleave=True)

    def matmul(
        self, x: Value, y: Value, transpose_x: bool | None = None, transpose_y: bool | None = None
    ) -> Value:
        if isinstance(y, np.ndarray):
            weight = (y if transpose_y else y.T)[:, :, None, None]
            return _Channels(self._conv(self._channels(x).var, weight))
        shape = x.shape
        if stacked := len(shape) == 4 and shape[1] != y.shape[1]:
            x = self.reshape(x=x, shape=[1, y.shape[1], -1, shape[3]])
        x = self._plain(
            "matmul", x=x, y=y, transpose_x=bool(transpose_x), transpose_y=bool(transpose_y)
        )
        return self.reshape(x=x, shape=[*shape[:3], -1]) if stacked else x

    def silu(self, x: Value) -> Value:
        half = self.mul(x=x, y=0.5)
        return self.mul(x=half, y=self.add(x=self.tanh(x=half), y=1.0))

    def layer_norm(
        self,
        x: Value,
        axes: list[int],
        gamma: Value,
        beta: Value | None,
        epsilon: float,
        name: str | None = None,
    ) -> Value:
        """A subnormal epsilon may be read as zero, so a row is scaled up, and its epsilon with it.

        A row that would pass `_NORM_PEAK` is scaled to that. Beside it, no epsilon counts.
        """
        if epsilon < SMALLEST_NORMAL:
            # RMSNorm's rows hold each value with both signs.
            sizes = x if beta is None else self.abs(x=x)
            peak = self.reduce_max(x=sizes, axes=[-1], keep_dims=True)
            least = _NORM_PEAK * math.sqrt(epsilon / SMALLEST_NORMAL)
            x = self.mul(x=x, y=self.real_div(x=_NORM_PEAK, y=self.maximum(x=peak, y=least)))
            epsilon = SMALLEST_NORMAL
        return self._plain(
            "layer_norm", name, x=x, epsilon=epsilon, axes=axes, gamma=gamma, beta=beta
        )
