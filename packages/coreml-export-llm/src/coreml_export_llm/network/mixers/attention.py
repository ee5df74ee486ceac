"""Grouped-query attention, up to its output projection."""

from __future__ import annotations

import math

import numpy as np

from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.ops import Value
from coreml_export_llm.network.sequence import Sequence
from coreml_export_llm.source.architecture import Attention

_LARGE_BIAS = 32.0  # float16 steps by 1/32 from here, and keys differ by about 1


def attend(net: Decoder, sequence: Sequence, layer: Attention, x: Value, wide: bool) -> Value:
    """[1, Q, hidden] to [1, Q, heads * D]. ``wide`` computes the scores in float32."""
    g = net.g
    arch, gate = net.arch, None
    key_bias = _centred_key_bias(net, sequence, layer)
    q, *own = _project(net, layer, x, key_bias=key_bias is None)
    query_norm, key_norm = arch.family.names.qk_norms
    q = _heads(net, q, arch.heads, query_norm)
    if arch.family.output_gate:
        q, gate = g.split(x=q, split_sizes=[layer.head_dim, layer.head_dim], axis=-1)
    q = _positioned(net, sequence, layer, q, query_norm)
    if layer.rope and (gains := sequence.query_gains(layer.rope)) is not None:
        q = g.mul(x=q, y=gains)
    if layer.shared:
        k, v = sequence.written(layer)
    else:
        k, v = _heads(net, own[0], layer.kv_heads, key_norm), g.heads(own[-1], layer.kv_heads)
        k = _positioned(net, sequence, layer, k, key_norm)
        if key_bias is not None:
            k = g.add(x=k, y=key_bias)
        if arch.family.value_norm:
            v = g.rms_norm(v, np.ones(layer.head_dim, np.float32), arch.epsilon)
        k, v = sequence.write(layer, k, v)
    k, v = (g.repeat_heads(part, arch.heads // layer.kv_heads) for part in (k, v))  # [1, H, S, D]
    mask = sequence.mask(layer.window)
    if wide:
        q, k, mask, scale = (g.cast(x=part, dtype="fp32") for part in (q, k, mask, layer.scale))
        scores = g.mul(x=g.matmul(x=q, y=k, transpose_y=True), y=scale)
        weights = g.cast(x=g.softmax(x=g.add(x=scores, y=mask), axis=-1), dtype="fp16")
        out = g.matmul(x=weights, y=v)
    elif net.fused_attention:
        q = g.scaled(q, layer.scale * math.sqrt(layer.head_dim))  # the op divides by this root
        out = g.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=mask)
    else:
        q = g.scaled(q, layer.scale / (arch.attention_cap or 1))  # the raw product is larger
        scores = g.matmul(x=q, y=k, transpose_y=True)
        if arch.attention_cap:
            scores = g.soft_cap(scores, arch.attention_cap)
        else:
            sequence.watch_scores(scores)
        out = g.matmul(x=g.softmax(x=g.add(x=scores, y=mask), axis=-1), y=v)
    if gate is not None:
        out = g.mul(x=out, y=g.sigmoid(x=gate))
    return g.merge_heads(out, arch.heads * layer.head_dim)


def _project(net: Decoder, layer: Attention, x: Value, key_bias: bool) -> list[Value]:
    """Queries, keys and values, as far as the layer has a projection for them."""
    arch, modules = net.arch, net.arch.family.names.qkv
    query_heads = arch.heads * (2 if arch.family.output_gate else 1)
    widths = [heads * layer.head_dim for heads in (query_heads, layer.kv_heads, layer.kv_heads)]
    if len(modules) == 1:
        fused = net.project(x, modules[0], sum(widths), arch.qkv_bias)
        return net.g.split(x=fused, split_sizes=widths, axis=-1)
    parts = [net.project(x, modules[0], widths[0], arch.qkv_bias)]
    if not layer.shared:
        parts.append(net.project(x, modules[1], widths[1], arch.qkv_bias and key_bias))
    if not (layer.shared or layer.keys_as_values):
        parts.append(net.project(x, modules[2], widths[2], arch.qkv_bias))
    return parts


def _heads(net: Decoder, x: Value, count: int, norm: str) -> Value:
    if net.arch.family.qk_norm == "projection":
        x = net.norm(x, norm)
    return net.g.heads(x, count)


def _positioned(net: Decoder, sequence: Sequence, layer: Attention, x: Value, norm: str) -> Value:
    """Query or key heads after RoPE, and after the norm that comes before or behind it."""
    if net.arch.family.qk_norm == "head":
        x = net.norm(x, norm)
    if layer.rope:
        x = net.g.rope(x, *sequence.rotation(layer.rope), net.arch.family.interleaved_rope)
    return net.norm(x, norm) if net.arch.family.qk_norm == "rotated" else x


def _centred_key_bias(net: Decoder, sequence: Sequence, layer: Attention) -> Value | None:
    """A large key bias, rotated ahead of time and less its mean over positions: [1, H, Q, D].

    Added in float16, such a bias would round away the differences between keys. Softmax ignores
    what all keys share, so taking the mean out is exact.
    """
    g = net.g
    arch, rope, modules = net.arch, layer.rope, net.arch.family.names.qkv
    plain_keys = len(modules) == 3 and not (arch.family.qk_norm or arch.attention_cap)
    if not (arch.qkv_bias and plain_keys and rope and rope.width == layer.head_dim):
        return None
    bias = net.vector(f"{modules[1]}.bias", layer.kv_heads * layer.head_dim).reshape(
        layer.kv_heads, -1
    )
    if np.abs(bias).max() < _LARGE_BIAS:
        return None
    if arch.family.interleaved_rope:
        bias = np.hstack([bias[:, 0::2], bias[:, 1::2]])
    cos, sin = (table[:, None] for table in rope.tables(sequence.context))
    turned = bias * cos + np.roll(bias, rope.width // 2, axis=-1) * sin  # [positions, H, D]
    table = (turned - turned.mean(axis=0)).reshape(len(turned), -1)
    return g.heads(g.gather(x=table, indices=sequence.table_rows(rope), axis=0), layer.kv_heads)
