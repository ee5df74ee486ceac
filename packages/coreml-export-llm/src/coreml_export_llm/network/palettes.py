"""Products with a palette weight, and lookups in one, made of its stored parts as they are.

Row scales multiply results and never the constant: Core ML is reported to fail to load a palette
that `constexpr_blockwise_shift_scale` scales.
"""

from __future__ import annotations

from coreml_export_llm.network.ops import Ops, Value
from coreml_export_llm.source.tensors import Palette


def transformed(g: Ops, x: Value, weight: Palette) -> Value:
    """A product's input, in the coordinates of the weight's tiers."""
    if weight.layout.transform == "mixing":
        return g.matmul(x=x, y=weight.transform, transpose_y=True)
    return g.rotated(g.mul(x=x, y=weight.transform), weight.layout.rotation)


def product(g: Ops, x: Value, weight: Palette, name: str) -> Value:
    """[1, Q, in] to [1, Q, out]."""
    x, parts = transformed(g, x, weight), []
    for tier in weight.tiers:
        y = g.linear(name=f"{name}{tier.suffix}", x=x, weight=tier)
        if (scale := tier.scale_after) is not None:
            y = g.mul(x=y, y=scale)
        parts.append(y)
    y = g.concat(values=tuple(parts), axis=-1) if len(parts) > 1 else parts[0]
    return g.gather(x=y, indices=weight.order, axis=-1) if weight.layout.ordered else y


def lookup(g: Ops, table: Palette, ids: Value) -> Value:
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
    return g.mul(x=g.rotated(x, table.layout.rotation), y=table.transform)
