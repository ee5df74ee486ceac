"""Norms, RoPE and attention as Core AI's composite ops, declared as coreai-torch declares them.

`rms_norm`, `rope`, the two ops of the mask and `is_causal` are not MIL: planning makes them.
"""

import math

import coreai.authoring as ai
import numpy as np
from coreai.authoring import Value

from coreml_run.mlpackage.graph import Array
from coreml_to_coreai.translating.arithmetic import matmul
from coreml_to_coreai.translating.shaping import cut, gather
from coreml_to_coreai.translating.values import (
    Site,
    Unsupported,
    like,
    literal,
    numpy_type,
    size_of,
    sizes,
    vector,
)


def _normalized(x: Value, axes: list[int], epsilon: float, centred: bool) -> Value:
    wide = ai.cast(x, np.float32)  # squares overflow float16
    if centred:
        wide = ai.broadcasting_sub(wide, ai.reduce_mean(wide, axes))
    power = ai.broadcasting_add(ai.reduce_mean(ai.mul(wide, wide), axes), epsilon)
    return ai.cast(ai.broadcasting_mul(wide, ai.rsqrt(power)), numpy_type(x))


def rms_norm(site: Site, x: Value, gamma: Array, epsilon: float = 1e-5) -> Value:
    """`gamma` is that of the LayerNorm of twice the width."""

    def body(x: Value, scale: Value) -> Value:
        return ai.broadcasting_mul(_normalized(x, [x.type.rank - 1], epsilon, False), scale)

    scale = literal(gamma[: len(gamma) // 2])
    attributes = {"axes": -1, "eps": epsilon}
    return site.program.composite("rms_norm", attributes, body, input=x, scale=scale)


def layer_norm(
    site: Site,
    x: Value,
    axes: list[int] | None = None,
    gamma: Array | None = None,
    beta: Array | None = None,
    epsilon: float = 1e-5,
) -> Value:
    rank = x.type.rank
    over = sorted(axis % rank for axis in axes or range(rank))
    shape = [x.type.shape[axis] if axis in over else 1 for axis in range(over[0], rank)]
    if min(shape) < 0:
        raise Unsupported("an axis of unknown size")
    scale = literal(np.ones(shape, numpy_type(x)) if gamma is None else gamma.reshape(shape))
    shift = literal(np.zeros(shape, numpy_type(x)) if beta is None else beta.reshape(shape))

    def body(x: Value, scale: Value, shift: Value) -> Value:
        scaled = ai.broadcasting_mul(_normalized(x, over, epsilon, True), scale)
        return ai.broadcasting_add(scaled, shift)

    if len(over) < len(shape):  # the composite is for the last axes only
        return body(x, scale, shift)
    return site.program.composite(
        "layer_norm", {"axes": over, "eps": epsilon}, body, input=x, gamma=scale, beta=shift
    )


def rope(site: Site, x: Value, cos: Value, sin: Value) -> Value:
    """The second halves of `cos` and `sin` are the composite's, which then ignores its base."""
    half = cos.type.shape[-1] // 2

    def body(x: Value, cos: Value, sin: Value) -> Value:
        first, second, times = cut(x, -1, 0, half), cut(x, -1, half), ai.broadcasting_mul
        turned = [
            ai.sub(times(first, cos), times(second, sin)),
            ai.add(times(first, sin), times(second, cos)),
        ]
        return ai.concat(x.type.rank - 1, turned)

    cos, sin = cut(cos, -1, half), cut(sin, -1, half)
    attributes = {"base": 1e4, "interleaved": False, "scale": 1.0}
    return site.program.composite("rope", attributes, body, input=x, cos=cos, sin=sin)


def _hiding_later_keys(queries: Value, keys: Value, axis: int, dtype: type) -> Value:
    """The additive mask [Q, S] of queries that are the last of the keys along `axis`."""
    count, total = (ai.shrink_dims(vector([size_of(x, axis)]), [0]) for x in (queries, keys))
    rows = ai.expand_dims(ai.range_(ai.sub(total, count), total, 1), [1])
    later = ai.broadcasting_greater(ai.expand_dims(ai.range_(0, total, 1), [0]), rows)
    return ai.broadcasting_where(later, literal(dtype(-math.inf)), literal(dtype(0)))


def causal_mask(queries: Value, keys: Value) -> Value:
    return ai.expand_dims(_hiding_later_keys(queries, keys, 1, np.float16), [0, 1])


def causal_mask_shape(queries: Value, keys: Value) -> Value:
    return vector([1, 1, size_of(queries, 1), size_of(keys, 1)])


def scaled_dot_product_attention(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    is_causal: bool = False,
) -> Value:
    if query.type.rank != 4 or None in sizes(query)[1::2] + sizes(key)[1::2]:
        raise Unsupported("other than [batch, heads, tokens, width] with known heads and width")
    if attn_mask is not None and site.inputs["attn_mask"].dtype == "bool":
        attn_mask = ai.broadcasting_where(attn_mask, like(query, 0), like(query, -math.inf))
    (heads, width), shared = query.type.shape[1::2], key.type.shape[1]

    def body(query: Value, key: Value, value: Value, mask: Value | None = None) -> Value:
        if is_causal:
            mask = _hiding_later_keys(query, key, 2, numpy_type(query))
        if shared != heads:
            own = literal(np.arange(heads, dtype=np.int32) // (heads // shared))
            key, value = gather(key, own, axis=1), gather(value, own, axis=1)
        scaled = ai.broadcasting_mul(query, like(query, width**-0.5))
        scores = matmul(scaled, key, transpose_y=True)
        if mask is not None:
            scores = ai.broadcasting_add(scores, mask)
        return matmul(ai.softmax(scores, 3), value)

    inputs = {"query": query, "key": key, "value": value}
    if attn_mask is not None:
        inputs["attn_mask"] = attn_mask
    attributes = {"is_causal": is_causal, "window_size": 0}
    return site.program.composite("scaled_dot_product_attention", attributes, body, **inputs)


TABLE = {
    "causal_mask": causal_mask,
    "causal_mask_shape": causal_mask_shape,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "rope": rope,
    "scaled_dot_product_attention": scaled_dot_product_attention,
}
