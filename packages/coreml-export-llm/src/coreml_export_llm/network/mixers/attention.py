"""Grouped-query attention, up to its output projection."""

from __future__ import annotations

import math

import numpy as np

from coreml_export_llm.network.graph import Graph, Value
from coreml_export_llm.network.sequence import Sequence
from coreml_export_llm.source.architecture import Attention
from coreml_export_llm.source.rope import Rope

_LARGE_BIAS = 32.0  # float16 steps by 1/32 from here, and keys differ by about 1


def attend(
    g: Graph, sequence: Sequence, layer: Attention, slot: int, x: Value, wide: bool
) -> Value:
    """[1, Q, hidden] to [1, Q, heads * D].

    ``slot`` is the layer's row in the KV cache. ``wide`` computes the scores in float32.
    """
    arch, gate = g.arch, None
    key_bias = _centred_key_bias(g, sequence, layer)
    q, k, v = _project(g, x, key_bias=key_bias is None)
    q, k, v = g.heads(q, arch.heads), g.heads(k, arch.kv_heads), g.heads(v, arch.kv_heads)
    if arch.family.output_gate:
        q, gate = g.split(x=q, split_sizes=[arch.head_dim, arch.head_dim], axis=-1)
    if arch.family.qk_norm:
        q, k = g.norm(q, "self_attn.q_norm"), g.norm(k, "self_attn.k_norm")
    if layer.rope:
        q, k = _rotate(g, sequence, layer.rope, q), _rotate(g, sequence, layer.rope, k)
    if key_bias is not None:
        k = g.add(x=k, y=key_bias)
    k, v = sequence.extend("keyCache", slot, k), sequence.extend("valueCache", slot, v)
    k, v = (g.repeat_heads(part, arch.heads // arch.kv_heads) for part in (k, v))  # [1, H, S, D]
    mask = sequence.mask(layer.window)
    if wide:
        q, k, mask, scale = (g.cast(x=part, dtype="fp32") for part in (q, k, mask, layer.scale))
        scores = g.mul(x=g.matmul(x=q, y=k, transpose_y=True), y=scale)
        weights = g.cast(x=g.softmax(x=g.add(x=scores, y=mask), axis=-1), dtype="fp16")
        out = g.matmul(x=weights, y=v)
    elif sequence.fused_attention and not arch.attention_cap:
        q = g.scaled(q, layer.scale * math.sqrt(arch.head_dim))  # the op divides by this root
        out = g.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=mask)
    else:
        q = g.scaled(q, layer.scale / (arch.attention_cap or 1))  # the raw product is larger
        scores = g.matmul(x=q, y=k, transpose_y=True)
        if arch.attention_cap:
            scores = g.soft_cap(scores, arch.attention_cap)
        else:
            g.watch("scores", scores)
        out = g.matmul(x=g.softmax(x=g.add(x=scores, y=mask), axis=-1), y=v)
    if gate is not None:
        out = g.mul(x=out, y=g.sigmoid(x=gate))
    return g.merge_heads(out, arch.heads * arch.head_dim)


def _project(g: Graph, x: Value, key_bias: bool) -> list[Value]:
    arch, modules = g.arch, g.arch.family.names.qkv
    query_heads = arch.heads * (2 if arch.family.output_gate else 1)
    widths = [heads * arch.head_dim for heads in (query_heads, arch.kv_heads, arch.kv_heads)]
    if len(modules) == 1:
        fused = g.project(x, modules[0], sum(widths), arch.qkv_bias)
        return list(g.split(x=fused, split_sizes=widths, axis=-1))
    biases = (arch.qkv_bias, arch.qkv_bias and key_bias, arch.qkv_bias)
    return [g.project(x, *part) for part in zip(modules, widths, biases, strict=True)]


def _centred_key_bias(g: Graph, sequence: Sequence, layer: Attention) -> Value | None:
    """A large key bias, rotated ahead of time and less its mean over positions: [1, H, Q, D].

    Added in float16, such a bias would round away the differences between keys. Softmax ignores
    what all keys share, so taking the mean out is exact.
    """
    arch, rope, modules = g.arch, layer.rope, g.arch.family.names.qkv
    plain_keys = len(modules) == 3 and not (arch.family.qk_norm or arch.attention_cap)
    if not (arch.qkv_bias and plain_keys and rope and rope.width == arch.head_dim):
        return None
    bias = g.vector(f"{modules[1]}.bias", arch.kv_heads * arch.head_dim).reshape(arch.kv_heads, -1)
    if np.abs(bias).max() < _LARGE_BIAS:
        return None
    cos, sin = (table[:, None] for table in rope.tables(sequence.context))
    turned = bias * cos + np.roll(bias, rope.width // 2, axis=-1) * sin  # [positions, H, D]
    table = (turned - turned.mean(axis=0)).reshape(len(turned), -1)
    return g.heads(g.gather(x=table, indices=sequence.table_rows(rope), axis=0), arch.kv_heads)


def _rotate(g: Graph, sequence: Sequence, rope: Rope, x: Value) -> Value:
    cos, sin = sequence.rotation(rope)
    rest = None
    if rope.width < x.shape[-1]:
        x, rest = g.split(x=x, split_sizes=[rope.width, x.shape[-1] - rope.width], axis=-1)
    first, second = g.split(x=x, split_sizes=[rope.width // 2] * 2, axis=-1)
    swapped = g.concat(values=(second, first), axis=-1)  # the sign is in the table
    x = g.add(x=g.mul(x=x, y=cos), y=g.mul(x=swapped, y=sin))
    return x if rest is None else g.concat(values=(x, rest), axis=-1)
