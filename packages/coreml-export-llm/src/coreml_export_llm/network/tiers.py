"""Products with a tiered weight, and lookups in one, made of its stored parts as they are.

A palette's row scales multiply results and never the constant: Core ML is reported to fail to
load a palette that `constexpr_blockwise_shift_scale` scales.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from coreml_export_llm.network.ops import Ops, Value
from coreml_export_llm.source.tensors import Tiered


@dataclass(frozen=True)
class Transformed:
    """An input that is ``transformed`` already. Only the products that it was made for take it."""

    value: Value

    @property
    def shape(self) -> Any:
        return self.value.shape


def transformed(g: Ops, x: Value, weight: Tiered) -> Value:
    """A product's input, in the coordinates of the weight's tiers."""
    if weight.layout.transform == "mixing":
        return g.matmul(x=x, y=weight.transform, transpose_y=True)
    if weight.layout.transform == "columns":
        x = g.mul(x=x, y=weight.transform)
    return g.rotated(x, weight.layout.rotation)


def product(g: Ops, x: Value, weight: Tiered, name: str, bias: Value | None) -> Value:
    """[1, Q, in], already ``transformed``, to [1, Q, out]."""
    # A bias is free inside a product, unless a scale must come between them.
    inside = isinstance(bias, np.ndarray) and all(t.scale_after is None for t in weight.tiers)
    biases = _by_tier(bias, weight) if inside else [None] * len(weight.tiers)
    parts = []
    for tier, own_bias in zip(weight.tiers, biases, strict=True):
        y = g.linear(name=f"{name}{tier.suffix}", x=x, weight=tier, bias=own_bias)
        if (scale := tier.scale_after) is not None:
            y = g.mul(x=y, y=scale)
        parts.append(y)
    y = g.concat(values=tuple(parts), axis=-1) if len(parts) > 1 else parts[0]
    if weight.layout.ordered:
        y = g.gather(x=y, indices=weight.order, axis=-1)
    return y if bias is None or inside else g.add(x=y, y=bias)


def _by_tier(bias: Value, weight: Tiered) -> list[Value]:
    stored = bias[np.argsort(weight.order)] if weight.layout.ordered else bias
    return np.split(stored, np.cumsum([tier.rows for tier in weight.layout.tiers[:-1]], dtype=int))


def lookup(g: Ops, table: Tiered, ids: Value) -> Value:
    """[1, Q] to [1, Q, width]. Each tier gives its nearest row, and the right tier's is kept."""
    if table.layout.ordered:
        ids = g.gather(x=table.order, indices=ids, axis=0)
    x, start = None, 0
    for tier in table.tiers:
        stop = start + tier.shape[0]
        rows = g.maximum(x=g.sub(x=ids, y=start), y=0) if start else ids
        if stop < table.shape[0]:
            rows = g.minimum(x=rows, y=tier.shape[0] - 1)
        found = g.gather(x=tier, indices=rows, axis=0)
        if (scale := tier.scale_after) is not None:
            factors = g.gather(x=scale, indices=rows, axis=0)
            found = g.mul(x=found, y=g.expand_dims(x=factors, axes=[2]))
        if start:
            reached = g.greater_equal(x=g.expand_dims(x=ids, axes=[2]), y=start)
            found = g.select(cond=reached, a=found, b=x)
        x, start = found, stop
    if table.layout.transform == "mixing":
        return g.matmul(x=x, y=table.transform)
    x = g.rotated(x, table.layout.rotation)
    return g.mul(x=x, y=table.transform) if table.layout.transform else x
