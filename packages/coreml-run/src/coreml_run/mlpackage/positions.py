"""Logits for every token from a package that gives them for a call's last token only."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.graph import Constant, Function, Op, Value, ValueType
from coreml_run.mlpackage.package import Package


def for_every_token(package: Package) -> Package:
    """A view for measuring, whose head also runs on the tokens before the one that is picked.

    The model is causal, so their logits are what a call that ended there would give. The last
    token's still come through the op that picks it. Any other package is returned as it is.
    """
    if package.metadata.get(metadata.LOGITS) != "last":
        return package
    return package.with_functions({n: _widened(package.function(n)) for n in package.functions})


def _widened(function: Function) -> Function:
    pick = function.producers.get(metadata.LAST_POSITION)
    if pick is None or pick.type != "gather" or len(pick.outputs[0].type.shape) != 3:
        return function  # an edited package, which is then fed one token at a time
    ops: list[Op] = []
    wider: set[str] = set()
    for op in function.block.ops:
        if op is pick:
            ops += _with_earlier_tokens(pick)
        elif wider.isdisjoint(op.reads()):
            ops.append(op)
            continue
        else:
            ops.append(replace(op, outputs=tuple(map(_any_length, op.outputs))))
        wider.update(value.name for value in op.outputs)
    outputs = {
        name: replace(feature, shape=(), ranges=None) if name in wider else feature
        for name, feature in function.outputs.items()
    }
    return replace(function, outputs=outputs, block=replace(function.block, ops=tuple(ops)))


def _with_earlier_tokens(pick: Op) -> list[Op]:
    (last,) = pick.outputs
    joined = _any_length(last)
    picked = replace(last, name=f"{last.name}.picked")
    earlier = replace(joined, name=f"{last.name}.earlier")
    bounds = {"begin": [0, 0, 0], "end": [1, -1, 0], "end_mask": [True, False, True]}
    cut = {"x": pick.inputs["x"], **{key: (_literal(value),) for key, value in bounds.items()}}
    both: dict[str, tuple[str | Constant, ...]] = {
        "values": (earlier.name, picked.name),
        "axis": (_literal(1),),
    }
    return [
        replace(pick, outputs=(picked,)),
        Op("slice_by_index", earlier.name, cut, (earlier,)),
        Op("concat", f"{last.name}.joined", both, (joined,)),
    ]


def _any_length(value: Value) -> Value:
    shape = tuple(None if axis == 1 else size for axis, size in enumerate(value.type.shape))
    return replace(value, type=replace(value.type, shape=shape))


def _literal(value: Any) -> Constant:
    is_mask = np.asarray(value).dtype == bool
    array = np.asarray(value, bool if is_mask else np.int32)
    return Constant(ValueType("tensor", "bool" if is_mask else "int32", array.shape), lambda: array)
