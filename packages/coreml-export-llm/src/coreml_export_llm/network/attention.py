"""Grouped-query attention, up to its output projection."""

from __future__ import annotations

import math

from coreml_export_llm.network.graph import Graph, Value
from coreml_export_llm.network.sequence import Sequence
from coreml_export_llm.source.architecture import Attention
from coreml_export_llm.source.rope import Rope


def attend(g: Graph, sequence: Sequence, layer: Attention, slot: int, x: Value) -> Value:
    """[1, Q, hidden] to [1, Q, heads * D]. ``slot`` is the layer's row in the KV cache."""
    arch, gate = g.arch, None
    q, k, v = _project(g, x)
    q, k, v = g.heads(q, arch.heads), g.heads(k, arch.kv_heads), g.heads(v, arch.kv_heads)
    if arch.family.output_gate:
        q, gate = g.split(x=q, split_sizes=[arch.head_dim, arch.head_dim], axis=-1)
    if arch.family.qk_norm:
        q, k = g.norm(q, "self_attn.q_norm"), g.norm(k, "self_attn.k_norm")
    if layer.rope:
        q, k = _rotate(g, sequence, layer.rope, q), _rotate(g, sequence, layer.rope, k)
    k, v = sequence.extend("keyCache", slot, k), sequence.extend("valueCache", slot, v)
    k, v = (g.repeat_heads(part, arch.heads // arch.kv_heads) for part in (k, v))  # [1, H, S, D]
    mask = sequence.mask(layer.window)
    if sequence.fused_attention and not arch.attention_cap:
        q = g.scaled(q, layer.scale * math.sqrt(arch.head_dim))  # the op divides by this root
        out = g.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=mask)
    else:
        # Scaling the query, not the product, keeps the scores inside float16.
        q = g.scaled(q, layer.scale / (arch.attention_cap or 1))
        scores = g.matmul(x=q, y=k, transpose_y=True)
        if arch.attention_cap:
            scores = g.soft_cap(scores, arch.attention_cap)
        out = g.matmul(x=g.softmax(x=g.add(x=scores, y=mask), axis=-1), y=v)
    if gate is not None:
        out = g.mul(x=out, y=g.sigmoid(x=gate))
    return g.merge_heads(out, arch.heads * arch.head_dim)


def _project(g: Graph, x: Value) -> list[Value]:
    arch, modules = g.arch, g.arch.family.names.qkv
    query_heads = arch.heads * (2 if arch.family.output_gate else 1)
    widths = [heads * arch.head_dim for heads in (query_heads, arch.kv_heads, arch.kv_heads)]
    if len(modules) == 1:
        fused = g.project(x, modules[0], sum(widths), arch.qkv_bias)
        return list(g.split(x=fused, split_sizes=widths, axis=-1))
    return [g.project(x, m, width, arch.qkv_bias) for m, width in zip(modules, widths, strict=True)]


def _rotate(g: Graph, sequence: Sequence, rope: Rope, x: Value) -> Value:
    cos, sin = sequence.rotation(rope)
    rest = None
    if rope.width < x.shape[-1]:
        x, rest = g.split(x=x, split_sizes=[rope.width, x.shape[-1] - rope.width], axis=-1)
    first, second = g.split(x=x, split_sizes=[rope.width // 2] * 2, axis=-1)
    swapped = g.concat(values=(second, first), axis=-1)  # the sign is in the table
    x = g.add(x=g.mul(x=x, y=cos), y=g.mul(x=swapped, y=sin))
    return x if rest is None else g.concat(values=(x, rest), axis=-1)
