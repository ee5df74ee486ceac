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

from coreml_export_llm.network.decoder import Scales, decode
from coreml_export_llm.network.graph import Graph, Value
from coreml_export_llm.network.sequence import Packed
from coreml_export_llm.source.architecture import Architecture
from coreml_export_llm.source.tensors import FP16_MAX, Matrix, Tensors, Tier
from manifest_common import ToolError

# Other text will peak higher than the text measured, so a value is rescaled once it comes within
# a factor of two of float16's limit, and then to a quarter of it.
_TRIGGER = 2.0**15
_TARGET = 2.0**14
# The Neural Engine's products are reported to stop at half of float16's range.
_ENGINE_LIMIT = FP16_MAX / 2
_ENGINE_PEAK = 2.0**13
WIDE_SCORES = 128.0  # float16 steps by 1/8 from here, which moves an attention weight by 13%
_PASS_TOKENS = 512  # enough to outweigh reading the weights, and attention stays small

Peaks = Mapping[tuple[int, str], float]


def _linear(x: Value, weight: Matrix | Tier, bias: Value = None) -> Value:
    y = np.concatenate([weight.floats(rows) @ x[0].T for rows in weight.spans()]).T[None]
    return y if bias is None else y + bias


def _gather(x: Value, indices: Value, axis: int) -> Value:
    if not isinstance(x, Matrix | Tier):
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
    def __init__(self, arch: Architecture, tensors: Tensors) -> None:
        super().__init__(arch, tensors)
        self.peaks: dict[tuple[int, str], float] = defaultdict(float)

    def op(self, kind: str, /, name: str | None = None, **inputs: Any) -> Value:
        return _OPS[kind](**inputs)

    def watch(self, site: str, value: Value) -> None:
        peak = float(np.abs(value).max())
        if not math.isfinite(peak):
            raise ToolError(f"layer {self.branch // 2} gives NaN or infinity even in float32")
        self.peaks[self.branch, site] = max(self.peaks[self.branch, site], peak)


def unscaled(arch: Architecture) -> list[Scales]:
    return [Scales()] * (2 * len(arch.layers))


def measure_peaks(
    arch: Architecture, tensors: Tensors, rows: Iterable[list[int]], context: int
) -> Peaks:
    """The largest magnitude at each watched site, over every token: a rare one may peak alone."""
    g = NumpyGraph(arch, tensors)
    with np.errstate(all="ignore"):  # `watch` reports what matters, with its layer
        for texts in _passes(rows, min(context, _PASS_TOKENS)):
            decode(g, Packed(g, texts), unscaled(arch))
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


def choose_scales(arch: Architecture, peaks: Peaks, engine: bool = False) -> list[Scales]:
    """Powers of two change only the exponent, and every norm undoes them, so this is exact.

    For the Neural Engine (``engine``) values are held lower, and nothing takes float32.
    """
    trigger, target = (_ENGINE_PEAK, _ENGINE_PEAK) if engine else (_TRIGGER, _TARGET)

    def fit(peak: float, scale: float) -> float:
        return scale if peak * scale <= trigger else 2.0 ** -math.ceil(math.log2(peak / target))

    scales, stream = [], 1.0
    for branch in range(2 * len(arch.layers)):
        if (peak := peaks.get((branch, "unscaled"), 0)) > FP16_MAX:
            raise ToolError(
                f"layer {branch // 2} computes {peak:.3g} where no norm follows to undo a "
                "rescaling, and float16 ends at 65,504, so this model cannot be exported"
            )
        peak = max(peak, peaks.get((branch, "scores"), 0))
        if engine and peak > _ENGINE_LIMIT:
            raise ToolError(
                f"layer {branch // 2} computes {peak:.3g} where it cannot be rescaled, and the "
                f"Neural Engine's products are reported to end at {_ENGINE_LIMIT:,.0f}; "
                "use --interface stateful"
            )
        stream = fit(peaks[branch, "stream"], stream)
        wide = not engine and peaks.get((branch, "scores"), 0) > WIDE_SCORES
        scales.append(Scales(fit(peaks[branch, "inner"], 1.0), stream, wide))
    return scales
