"""Finding the runs of MIL ops that Core AI has one op for.

Each function here takes the last op of a run, and gives the op that replaces it, or None.
"""

import math
from collections.abc import Callable

import numpy as np

from ckpt_run.format.packing import unpack
from coreml_run.mlpackage.graph import Array, Constant, Function, Op, ValueType
from coreml_to_coreai.planning.editing import (
    Binding,
    made_by,
    new_op,
    setting,
    with_inputs,
    with_ops,
)


def fuse(function: Function) -> Function:
    ops = []
    for op in function.block.ops:
        fused = _PATTERNS[op.type](function, op) if op.type in _PATTERNS else None
        ops.append(fused or op)
    return with_ops(function, ops)


def _two_joined(f: Function, binding: Binding | None) -> tuple[Binding, ...]:
    """The two values that were concatenated along the last axis, or none."""
    for op in made_by(f, binding, "concat"):
        last = (-1, len(op.outputs[0].type.shape) - 1)
        plain = setting(f, op, "axis") in last and not setting(f, op, "interleave")
        if plain and len(op.inputs["values"]) == 2:
            return op.inputs["values"]
    return ()


def _rms_norm(f: Function, cut: Op) -> Op | None:
    """The exporter's RMSNorm is the first half of the LayerNorm of `[x, -x]`."""
    if not (found := made_by(f, cut.input("x"), "layer_norm")):
        return None
    (norm,) = found
    if not (halves := _two_joined(f, norm.input("x"))):
        return None
    x, negated = halves[0], made_by(f, halves[1], "mul")
    if not negated or negated[0].input("x") != x or setting(f, negated[0], "y") != -1:
        return None
    if norm.input("beta") or not norm.input("gamma") or setting(f, norm, "axes") != [-1]:
        return None
    declared = f.type_of(x)
    from_start = setting(f, cut, "begin") == [0] * len(declared.shape)
    in_order = set(setting(f, cut, "stride") or [1]) == {1}
    whole_rows = all((setting(f, cut, "end_mask") or [False] * 2)[:-1])
    if not (from_start and in_order and whole_rows and cut.outputs[0].type == declared):
        return None
    return new_op(
        "rms_norm", cut.outputs[0], x=x, gamma=norm.input("gamma"), epsilon=norm.input("epsilon")
    )


def _rope(f: Function, add: Op) -> Op | None:
    """`x * [cos, cos] + swapped * [-sin, sin]`, where `swapped` has the halves of `x` exchanged."""
    products = [*made_by(f, add.input("x"), "mul"), *made_by(f, add.input("y"), "mul")]
    if len(products) != 2 or len(add.outputs[0].type.shape) != 4:
        return None
    (x, cos), (swapped, sin) = ((op.input("x"), op.input("y")) for op in products)
    halves = _two_joined(f, swapped)[::-1]
    if not halves or halves not in (_two_joined(f, x), _split_of(f, x, halves[0])):
        return None
    half = f.type_of(halves[0]).shape[-1]
    cosines, sines = _table(f, cos), _table(f, sin)
    if half is None or cosines is None or sines is None:
        return None
    if not (cosines.shape[1] == sines.shape[1] == 2 * half == add.outputs[0].type.shape[-1]):
        return None
    doubled = np.array_equal(cosines[:, :half], cosines[:, half:])
    signed = np.array_equal(-sines[:, :half], sines[:, half:])
    return new_op("rope", add.outputs[0], x=x, cos=cos, sin=sin) if doubled and signed else None


def _split_of(f: Function, x: Binding | None, part: Binding) -> tuple[str, ...]:
    """All the parts, if `part` comes from splitting the last axis of `x`."""
    for op in made_by(f, part, "split"):
        if op.input("x") == x and setting(f, op, "axis") in (-1, 3):
            return tuple(value.name for value in op.outputs)
    return ()


def _table(f: Function, rows: Binding | None) -> Array | None:
    """The constant matrix that a value is, or is some rows of."""
    for op in made_by(f, rows, "gather"):
        rows = op.input("x") if setting(f, op, "axis") == 0 else None
    table = f.constant(rows)
    return table.array() if table and len(table.type.shape) == 2 else None


def _unrepeated_heads(f: Function, attention: Op) -> Op | None:
    """The composite shares a key's head among queries by itself."""
    shared = {}
    for name in ("key", "value"):
        if not (found := made_by(f, attention.input(name), "reshape", "tile", "expand_dims")):
            return None
        merged, tiled, expanded = found
        x, reps = expanded.inputs["x"][0], setting(f, tiled, "reps") or []
        shape = f.type_of(x).shape
        if setting(f, expanded, "axes") != [2] or len(shape) != 4 or shape[1] is None:
            return None
        if reps[:2] + reps[3:] != [1] * 4:
            return None
        if merged.outputs[0].type.shape[:3] != (shape[0], shape[1] * reps[2], shape[2]):
            return None
        shared[name] = x
    return with_inputs(attention, **shared)


def _old_palette(f: Function, op: Op) -> Op | None:
    """Before iOS 18, the indices were packed bytes beside a `shape`, and the palette a vector."""
    shape = setting(f, op, "shape")
    packed, lut = f.constant(op.input("indices")), f.constant(op.input("lut"))
    if shape is None or packed is None or lut is None:
        return None
    bits = (lut.type.size - 1).bit_length()
    indices = Constant(
        ValueType("tensor", f"uint{bits}", tuple(shape)),
        lambda: unpack(packed.array(), bits, math.prod(shape)).reshape(shape),
    )
    table = lut.array().reshape(*[1] * len(shape), -1, 1)
    palette = Constant(ValueType("tensor", lut.type.dtype, table.shape), lambda: table)
    return new_op(op.type, op.outputs[0], indices=indices, lut=palette)


_PATTERNS: dict[str, Callable[[Function, Op], Op | None]] = {
    "constexpr_lut_to_dense": _old_palette,
    "slice_by_index": _rms_norm,
    "add": _rope,
    "scaled_dot_product_attention": _unrepeated_heads,
}
