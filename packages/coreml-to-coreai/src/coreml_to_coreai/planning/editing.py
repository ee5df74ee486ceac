"""Reading and rewriting a function's ops."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from coreml_run.mlpackage.graph import Constant, Function, Op, Value, ValueType

Binding = str | Constant


def setting(function: Function, op: Op, parameter: str) -> Any:
    """A parameter as plain Python. None if it is absent or computed."""
    found = function.constant(op.input(parameter))
    return None if found is None else found.array().tolist()


def made_by(function: Function, binding: Binding | None, *types: str) -> list[Op]:
    """The ops behind a value, nearest first and following `x`, or none if their types differ."""
    found = []
    for wanted in types:
        op = function.producers.get(binding) if isinstance(binding, str) else None
        if op is None or op.type != wanted:
            return []
        found.append(op)
        binding = op.input("x")
    return found


def literal(values: Any) -> Constant:
    """Of booleans or of whole numbers."""
    array = np.asarray(values)
    dtype = "bool" if array.dtype == bool else "int32"
    return Constant(ValueType("tensor", dtype, array.shape), lambda: array.astype(dtype))


def new_op(kind: str, output: Value, **inputs: Binding | tuple[Binding, ...] | None) -> Op:
    bindings = {
        name: given if isinstance(given, tuple) else (given,)
        for name, given in inputs.items()
        if given is not None
    }
    return Op(kind, output.name, bindings, (output,))


def with_inputs(op: Op, **inputs: Binding) -> Op:
    return replace(op, inputs={**op.inputs, **{name: (given,) for name, given in inputs.items()}})


def with_ops(function: Function, ops: Iterable[Op]) -> Function:
    """The function with those of `ops` that an output or a state depends on."""
    needed, live = set(function.block.outputs), []
    for op in reversed(list(ops)):
        if op.type == "write_state" or any(value.name in needed for value in op.outputs):
            needed.update(op.reads())
            live.append(op)
    return replace(function, block=replace(function.block, ops=tuple(reversed(live))))
