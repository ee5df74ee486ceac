"""The graph as float32 numpy, to find the activations that float16 could not hold.

It runs before there is a package, on every export, so it loads no framework and keeps one slice
of one matrix in memory.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from coreml_export_llm.network.decoder import decode, logits
from coreml_export_llm.network.graph import Graph
from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.ops import Value
from coreml_export_llm.network.rescaling import Peaks, unscaled
from coreml_export_llm.network.sequence import Packed
from coreml_export_llm.source.architecture import Architecture
from coreml_export_llm.source.tensors import ModuleWeight, Tensors, Tier, Tiered
from manifest_common import ToolError

_PASS_TOKENS = 512  # enough to outweigh reading the weights, and attention stays small


def _linear(x: Value, weight: ModuleWeight | Tier, bias: Value = None) -> Value:
    y = np.concatenate([weight.floats(rows) @ x[0].T for rows in weight.spans()]).T[None]
    return y if bias is None else y + bias


def _gather(x: Value, indices: Value, axis: int) -> Value:
    if not isinstance(x, ModuleWeight | Tier):
        found = x.take(indices, axis)
        return found.astype(np.float32) if found.dtype.kind == "f" else found
    return np.concatenate([x.floats(slice(row, row + 1)) for row in indices[0]])[None]


def _layer_norm(x: Value, axes: Value, gamma: Value, epsilon: float, beta: Value = 0) -> Value:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + epsilon) * gamma + beta


def _matmul(x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


def _softmax(x: Value, axis: int) -> Value:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _slice(
    x: Value,
    begin: list[int],
    end: list[int],
    end_mask: list[bool],
    stride: list[int] | None = None,
) -> Value:
    stops = [None if open_end else stop for stop, open_end in zip(end, end_mask, strict=True)]
    return x[tuple(map(slice, begin, stops, stride or [1] * x.ndim))]


def _depthwise_conv(x: Value, weight: Value, groups: int) -> Value:
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[-1], axis=-1)
    return (windows * weight).sum(-1)


def _pad(x: Value, pad: list[int], constant_val: float) -> Value:
    widths = np.reshape([0] * (2 * x.ndim - len(pad)) + pad, (-1, 2))
    return np.pad(x, widths, constant_values=constant_val)


def _sigmoid(x: Value) -> Value:
    return 0.5 + 0.5 * np.tanh(x / 2)


_OPS: Mapping[str, Callable[..., Value]] = {
    "abs": lambda x: np.abs(x),
    "add": lambda x, y: x + y,
    "cast": lambda x, dtype: x.astype(np.int32 if dtype == "int32" else np.float32),
    "concat": lambda values, axis: np.concatenate(values, axis),
    "conv": _depthwise_conv,
    "exp": lambda x: np.exp(x),
    "expand_dims": lambda x, axes: np.expand_dims(x, axes),
    "fill": lambda shape, value: np.full(shape, value, np.float32),
    "gather": _gather,
    # The tanh form stands in for the exact one too: they differ by less than 0.001.
    "gelu": lambda x, mode: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "layer_norm": _layer_norm,
    "less": lambda x, y: x < y,
    "linear": _linear,
    "matmul": _matmul,
    "maximum": lambda x, y: np.maximum(x, y),
    "minimum": lambda x, y: np.minimum(x, y),
    "mul": lambda x, y: x * y,
    "pad": _pad,
    "reduce_sum": lambda x, axes, keep_dims: x.sum(tuple(axes), keepdims=keep_dims),
    "relu": lambda x: np.maximum(x, 0),
    "reshape": lambda x, shape: x.reshape(shape),
    "select": lambda cond, a, b: np.where(cond, a, b),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "slice_by_index": _slice,
    "softmax": _softmax,
    "softplus": lambda x: np.logaddexp(x, 0),
    "split": lambda x, split_sizes, axis: np.split(x, np.cumsum(split_sizes)[:-1], axis),
    "sub": lambda x, y: x - y,
    "tanh": lambda x: np.tanh(x),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, perm: x.transpose(perm),
}


class NumpyGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.peaks: dict[tuple[int, str], float] = defaultdict(float)

    def op(self, kind: str, /, name: str | None = None, **inputs: Any) -> Value:
        return _OPS[kind](**{key: value for key, value in inputs.items() if value is not None})

    def watch(self, site: str, value: Value) -> None:
        peak = float(np.abs(value).max())
        if not math.isfinite(peak):
            raise ToolError(f"layer {self.branch // 2} gives NaN or infinity even in float32")
        self.peaks[self.branch, site] = max(self.peaks[self.branch, site], peak)


class _ShapeGraph(NumpyGraph):
    """Gives zeros in place of what a matrix would, so that none is read."""

    def watch(self, site: str, value: Value) -> None:
        """These values mean nothing."""

    def keeps(self, weight: Tiered) -> bool:
        return False

    def product(self, x: Value, weight: Value, name: str, bias: Value | None = None) -> Value:
        return np.zeros((*x.shape[:-1], weight.shape[0]), np.float32)

    def lookup(self, table: Value, ids: Value, name: str | None = None) -> Value:
        return np.zeros((*ids.shape, table.shape[1]), np.float32)


def list_weights(arch: Architecture, tensors: Tensors) -> list[ModuleWeight]:
    """Every matrix that the model applies. Refuses a missing, misshapen or unused tensor."""
    net = Decoder(_ShapeGraph(), arch, tensors)
    with np.errstate(all="ignore"):
        logits(net, decode(net, Packed(net, [[0]]), unscaled(arch)))
    tensors.require_all_used()
    return list(tensors.matrices.values())


def measure_peaks(
    arch: Architecture, tensors: Tensors, rows: Iterable[list[int]], context: int
) -> Peaks:
    """The largest magnitude at each watched site, over every token: a rare one may peak alone."""
    g = NumpyGraph()
    net = Decoder(g, arch, tensors)
    with np.errstate(all="ignore"):  # `watch` reports what matters, with its layer
        for texts in _passes(rows, min(context, _PASS_TOKENS)):
            decode(net, Packed(net, texts), unscaled(arch))
    return g.peaks


def _passes(rows: Iterable[list[int]], longest: int) -> Iterator[list[list[int]]]:
    """The rows in pieces of up to ``longest`` tokens, as many at a time as fill a pass."""
    pieces: list[list[int]] = []
    for row in rows:
        for start in range(0, len(row), longest):
            piece = row[start : start + longest]
            if sum(map(len, pieces)) + len(piece) > _PASS_TOKENS:
                yield pieces
                pieces = []
            pieces.append(piece)
    yield pieces
