"""Qwen3.5's gated delta rule, in chunks, with no loop op and no step that float16 breaks.

Per head and token, with a unit key: ``S = exp(g) S``, ``S += beta k (v - k S)``, ``out = q S``.
Within a chunk the corrections depend on each other through a triangular system, solved at once.
"""

from __future__ import annotations

import math

import numpy as np

from coreml_export_llm.network.graph import Graph
from coreml_export_llm.network.mixers.convolution import convolve
from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.ops import Value
from coreml_export_llm.network.sequence import Sequence
from coreml_export_llm.source.architecture import Delta
from coreml_export_llm.source.tensors import FP16_MAX
from coreml_run.mlpackage.limits import SMALLEST_NORMAL

_L2_EPSILON = 1e-6
_LOG_DECAY_FLOOR = -30.0  # already forgets everything, and keeps a chunk's sum finite
_SOFTPLUS_KNEE = 10.0  # exp() overflows float16 at 11.1; above the knee softplus(x) is x


def gated_delta(net: Decoder, sequence: Sequence, layer: Delta, x: Value) -> Value:
    """[1, Q, hidden] to [1, Q, value heads * Dv]."""
    g = net.g
    heads, width = layer.value_heads, layer.value_heads * layer.value_dim
    x = sequence.without_padding(x)
    mixed = net.project(x, "linear_attn.in_proj_qkv", layer.channels)
    mixed = net.activate(convolve(net, sequence, layer, mixed, "linear_attn.conv1d"))
    key_width = layer.key_heads * layer.key_dim
    q, k, v = g.split(x=mixed, split_sizes=[key_width, key_width, width], axis=-1)
    # The query keeps length sqrt(Dk) in place of 1 / sqrt(Dk), or outputs would be subnormal.
    q = _with_length(g, g.heads(q, layer.key_heads), math.sqrt(layer.key_dim))
    k = _with_length(g, g.heads(k, layer.key_heads), 1.0)
    q, k = (g.repeat_heads(part, heads // layer.key_heads) for part in (q, k))
    beta = g.heads(g.sigmoid(x=net.project(x, "linear_attn.in_proj_b", heads)), heads)
    log_decay = g.heads(_log_decay(net, x, heads), heads)  # [1, H, Q, 1]

    chunks = (sequence.to_chunks(part) for part in (q, k, g.heads(v, heads), beta, log_decay))
    shape = (1, heads, layer.key_dim, layer.value_dim)
    out, state = _scan(g, sequence, sequence.recall("recurrentState", layer.slot, shape), *chunks)
    sequence.keep("recurrentState", layer.slot, state)

    gamma = net.vector("linear_attn.norm.weight", layer.value_dim)
    epsilon = max(net.arch.epsilon * layer.key_dim**2, SMALLEST_NORMAL)
    out = g.rms_norm(sequence.from_chunks(out), gamma, epsilon)
    gate = g.silu(x=net.project(x, "linear_attn.in_proj_z", width))
    return g.mul(x=g.merge_heads(out, width), y=gate)


def _with_length(g: Graph, x: Value, length: float) -> Value:
    """Padding gives rows of zeros, so a gain lifts the epsilon out of the subnormal range."""
    width = x.shape[-1]
    gain = 2.0 ** math.ceil(math.log2(SMALLEST_NORMAL * width / _L2_EPSILON) / 2)
    lifted = g.scaled(g.minimum(x=x, y=FP16_MAX / gain), gain)  # no activation is far below zero
    gamma = np.full(width, length / math.sqrt(width), np.float32)
    return g.rms_norm(lifted, gamma, _L2_EPSILON * gain**2 / width)


def _log_decay(net: Decoder, x: Value, heads: int) -> Value:
    g = net.g
    step = net.project(x, "linear_attn.in_proj_a", heads)
    step = g.add(x=step, y=net.vector("linear_attn.dt_bias", heads))
    step = g.maximum(x=g.softplus(x=g.minimum(x=step, y=_SOFTPLUS_KNEE)), y=step)
    rate = -np.exp(net.vector("linear_attn.A_log", heads))
    return g.maximum(x=g.mul(x=step, y=rate), y=_LOG_DECAY_FLOOR)


def _scan(g: Graph, sequence: Sequence, state: Value, *parts: Value) -> tuple[Value, Value]:
    """Run chunks [n, H, C, *] from a state [1, H, Dk, Dv]; return their outputs and the last."""
    q, k, v, beta, log_decay = parts
    row, column = np.indices((sequence.chunk, sequence.chunk))
    upto, before = sequence.square(column <= row), sequence.square(column < row)
    # Each decay is a sum of its own steps: a difference of running sums would cancel in float16.
    between = g.mul(x=g.exp(x=g.matmul(x=upto, y=g.mul(x=log_decay, y=before))), y=upto)
    from_start = g.exp(x=g.matmul(x=upto, y=log_decay))
    to_end = g.exp(x=g.matmul(x=before, y=log_decay, transpose_x=True))
    whole = g.exp(x=g.reduce_sum(x=log_decay, axes=[2], keep_dims=True))

    weighted = g.mul(x=k, y=beta)
    overlap = g.mul(x=g.matmul(x=weighted, y=k, transpose_y=True), y=between)
    solve = _invert(g, sequence, overlap)
    terms = [
        g.matmul(x=solve, y=g.mul(x=v, y=beta)),
        g.matmul(x=solve, y=g.mul(x=weighted, y=from_start)),
        g.mul(x=q, y=from_start),
        g.mul(x=g.matmul(x=q, y=k, transpose_y=True), y=between),
        g.mul(x=k, y=to_end),
        whole,
    ]
    count = sequence.chunk_count
    pieces = [g.split(x=t, split_sizes=[1] * count, axis=0) if count > 1 else [t] for t in terms]
    outputs = []
    for index in range(count):
        values, keys, queries, scores, writers, kept = (piece[index] for piece in pieces)
        change = g.sub(x=values, y=g.matmul(x=keys, y=state))
        outputs.append(g.add(x=g.matmul(x=queries, y=state), y=g.matmul(x=scores, y=change)))
        if sequence.stateful or index + 1 < count:
            written = g.matmul(x=writers, y=change, transpose_x=True)
            state = g.add(x=g.mul(x=state, y=kept), y=written)
    return g.concat(values=tuple(outputs), axis=0) if count > 1 else outputs[0], state


def _invert(g: Graph, sequence: Sequence, a: Value) -> Value:
    """The inverse of ``I + strictly_lower(a)``, by merging diagonal blocks in pairs.

    Every intermediate is the inverse of a smaller such system, so it stays bounded. The shorter
    product ``(I - A)(I + A^2)(I + A^4)...`` overflows on a run of repeated tokens.
    """
    row, column = np.indices((sequence.chunk, sequence.chunk))

    def link(size: int) -> Value:
        lower_left = (row // size == column // size + 1) & (row // size % 2 == 1)
        return g.mul(x=a, y=sequence.square(lower_left))

    inverse = g.sub(x=sequence.square(row == column), y=link(1))
    size = 2
    while size < sequence.chunk:
        across = g.matmul(x=g.matmul(x=inverse, y=link(size)), y=inverse)
        inverse = g.sub(x=inverse, y=across)
        size *= 2
    return inverse
