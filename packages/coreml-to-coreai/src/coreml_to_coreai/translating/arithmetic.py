"""Ops of each element, along axes, and products."""

import math
from collections.abc import Callable

import coreai.authoring as ai
import numpy as np
from coreai.authoring import Value

from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.graph import Array
from coreml_to_coreai.translating import shaping
from coreml_to_coreai.translating.values import (
    Site,
    Unsupported,
    flipped,
    like,
    literal,
    numpy_type,
    sizes,
    unsigned,
)

Rule = Callable[..., Value]
_GELU_MODES = {"EXACT": "none", "TANH_APPROXIMATION": "tanh"}


def _unary(apply: Rule) -> Rule:
    def rule(x: Value) -> Value:
        return apply(x)

    return rule


def _shifted(apply: Rule, default: float) -> Rule:
    def rule(x: Value, epsilon: float = default) -> Value:
        return apply(ai.broadcasting_add(x, like(x, epsilon)))

    return rule


def _binary(apply: Rule) -> Rule:
    def rule(x: Value, y: Value) -> Value:
        return apply(x, y)

    return rule


def _reduction(apply: Rule) -> Rule:
    def rule(x: Value, axes: list[int] | None = None, keep_dims: bool = False) -> Value:
        axes = sorted(axis % x.type.rank for axis in axes or range(x.type.rank))
        return apply(x, axes) if keep_dims else ai.shrink_dims(apply(x, axes), axes)

    return rule


def _at_least(x: Value, y: Value) -> Value:
    return ai.not_(ai.broadcasting_greater(y, x))


def _l2_norm(x: Value, axes: list[int]) -> Value:
    wide = ai.cast(x, np.float32)
    return ai.cast(ai.sqrt(ai.reduce_sum(ai.mul(wide, wide), axes)), numpy_type(x))


def softplus(x: Value) -> Value:
    wide = ai.cast(x, np.float32)  # in float16, one plus a small number is one
    tail = ai.exp(ai.broadcasting_mul(ai.abs_(wide), -1.0))
    return ai.cast(ai.add(ai.relu(wide), ai.log(ai.broadcasting_add(tail, 1.0))), numpy_type(x))


def gelu(x: Value, mode: str = "EXACT") -> Value:
    if mode not in _GELU_MODES:
        raise Unsupported(f"the mode {mode}")
    return ai.gelu(x, approximate=_GELU_MODES[mode])


def clip(x: Value, alpha: Value, beta: Value) -> Value:
    return ai.broadcasting_minimum(ai.broadcasting_maximum(x, alpha), beta)


def cast(x: Value, dtype: str) -> Value:
    return ai.cast(x, np.dtype(DTYPES[dtype].numpy).type)


def select(cond: Value, a: Value, b: Value) -> Value:
    return ai.broadcasting_where(cond, a, b)


def softmax(x: Value, axis: int = -1) -> Value:
    return ai.softmax(x, axis % x.type.rank)


def cumsum(x: Value, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Value:
    sums = ai.scan(x, unsigned(axis % x.type.rank), reverse)
    return ai.sub(sums, x) if exclusive else sums


def matmul(x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    if min(x.type.rank, y.type.rank) < 2:
        raise Unsupported("a vector in place of a matrix")
    return ai.broadcasting_batch_matmul(
        flipped(x) if transpose_x else x, flipped(y) if transpose_y else y
    )


def linear(x: Value, weight: Value, bias: Array | None = None) -> Value:
    return _with_bias(matmul(x, weight, transpose_y=True), bias, 0)


def _with_bias(y: Value, bias: Array | None, later_axes: int) -> Value:
    if bias is None or not bias.any():  # MIL gives zeros to a layer that has none
        return y
    return ai.broadcasting_add(y, literal(bias.reshape(-1, *[1] * later_axes)))


def _padding(
    x: Value, pad_type: str, pad: list[int] | None, spans: list[int], strides: list[int]
) -> list[int]:
    """Before and after each spatial axis, for windows that cover `spans` elements."""
    if pad_type in ("valid", "custom"):
        return pad if pad and pad_type == "custom" else []
    if pad_type != "same":
        raise Unsupported(f"the pad_type {pad_type}")
    amounts = []
    for size, span, stride in zip(sizes(x)[2:], spans, strides, strict=True):
        if size is None and stride > 1:
            raise Unsupported("a stride and `same` padding on an axis of unknown size")
        total = max(span - ((size or 0) % stride or stride), 0)
        amounts += [total // 2, total - total // 2]
    return amounts


def conv(
    x: Value,
    weight: Value,
    bias: Array | None = None,
    strides: list[int] | None = None,
    pad_type: str = "valid",
    pad: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
) -> Value:
    if (rank := x.type.rank - 2) > 2:
        raise Unsupported("three spatial axes")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    kernel = zip(weight.type.shape[2:], dilations, strict=True)
    spans = [(size - 1) * step + 1 for size, step in kernel]
    x = shaping.pad(x, _padding(x, pad_type, pad, spans, strides))
    if rank == 2:
        return _with_bias(ai.conv2d(x, weight, strides, dilations, groups), bias, 2)
    x, weight = ai.expand_dims(x, [2]), ai.expand_dims(weight, [2])
    y = ai.conv2d(x, weight, [1, *strides], [1, *dilations], groups)
    return _with_bias(ai.shrink_dims(y, [2]), bias, 1)


def max_pool(
    site: Site,
    x: Value,
    kernel_sizes: list[int],
    strides: list[int] | None = None,
    pad_type: str = "valid",
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Value:
    if len(kernel_sizes) != 2 or ceil_mode:
        raise Unsupported("ceil_mode" if ceil_mode else "other than two spatial axes")
    strides = strides or [1, 1]
    x = shaping.pad(x, _padding(x, pad_type, pad, kernel_sizes, strides), constant_val=-math.inf)
    result = ai.TensorType([size or -1 for size in site.outputs[0].shape], numpy_type(x))
    window = map(unsigned, (kernel_sizes, strides, [1, 1]))
    return ai.maxpool2d(result, x, *window, False)


TABLE = {
    "abs": _unary(ai.abs_),
    "cos": _unary(ai.cos),
    "erf": _unary(ai.erf),
    "exp": _unary(ai.exp),
    "logical_not": _unary(ai.not_),
    "relu": _unary(ai.relu),
    "sigmoid": _unary(ai.sigmoid),
    "silu": _unary(ai.silu),
    "sin": _unary(ai.sin),
    "sqrt": _unary(ai.sqrt),
    "tanh": _unary(ai.tanh),
    "log": _shifted(ai.log, 1e-45),
    "rsqrt": _shifted(ai.rsqrt, 1e-12),
    "add": _binary(ai.broadcasting_add),
    "equal": _binary(ai.broadcasting_equal),
    "greater": _binary(ai.broadcasting_greater),
    "greater_equal": _binary(_at_least),
    "less": _binary(lambda x, y: ai.broadcasting_greater(y, x)),
    "less_equal": _binary(lambda x, y: _at_least(y, x)),
    "logical_and": _binary(ai.broadcasting_and),
    "logical_or": _binary(ai.broadcasting_or),
    "maximum": _binary(ai.broadcasting_maximum),
    "minimum": _binary(ai.broadcasting_minimum),
    "mul": _binary(ai.broadcasting_mul),
    "not_equal": _binary(ai.broadcasting_not_equal),
    "pow": _binary(ai.broadcasting_pow),
    "real_div": _binary(ai.broadcasting_divide),
    "sub": _binary(ai.broadcasting_sub),
    "reduce_l2_norm": _reduction(_l2_norm),
    "reduce_max": _reduction(ai.reduce_max),
    "reduce_mean": _reduction(ai.reduce_mean),
    "reduce_min": _reduction(ai.reduce_min),
    "reduce_sum": _reduction(ai.reduce_sum),
    "cast": cast,
    "clip": clip,
    "conv": conv,
    "cumsum": cumsum,
    "gelu": gelu,
    "linear": linear,
    "matmul": matmul,
    "max_pool": max_pool,
    "select": select,
    "softmax": softmax,
    "softplus": softplus,
}
