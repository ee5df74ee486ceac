"""Decisions about a block that need only its graph: what to run, fold, free and overwrite."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from coreml_run.engine.ops import OPS
from coreml_run.mlpackage.graph import Block, Constant, Function, Op

Binding = str | Constant

# Constants are evaluated recursively, so a longer chain of them is left to the loop.
_MAX_FOLDED_DEPTH = 32
_AFTER_HEAD = frozenset({"add", "cast", "identity", "mul", "real_div", "sub", "tanh"})


def needed_ops(block: Block, outputs: Collection[str], all_writes: bool = False) -> list[Op]:
    """The ops behind `outputs`, with the state writes that come before the last of them."""
    wanted = set(outputs)
    kept: list[Op] = []
    for op in reversed(block.ops):
        writes = op.type == "write_state" or any(
            inner.type == "write_state" for nested in op.blocks for inner in nested.walk()
        )
        if (writes and (kept or all_writes)) or any(value.name in wanted for value in op.outputs):
            kept.append(op)
            wanted.update(op.reads())
    return kept[::-1]


def constant_ops(ops: Sequence[Op], varying: Collection[str] = ()) -> dict[str, Op]:
    """The values that are the same in every run, each with the op that makes it."""
    depths: dict[str, int] = {}
    constants = {}
    for op in ops:
        row = OPS.get(op.type)
        if op.blocks or not (op.type == "const" or (row and row.pure)):
            continue
        reads = op.reads()
        if any(name not in depths or name in varying for name in reads):
            continue
        depth = 1 + max((depths[name] for name in reads), default=0)
        if depth <= _MAX_FOLDED_DEPTH:
            for value in op.outputs:
                depths[value.name], constants[value.name] = depth, op
    return constants


def large_constants(
    block: Block, function: Function, least: int
) -> tuple[set[Binding], set[Binding]]:
    """Those that computing ops read, and among them those that are more than looked up."""
    constants = constant_ops(block.ops)
    large: set[Binding] = set()
    dense: set[Binding] = set()
    for op in block.ops:
        if op.outputs and op.outputs[0].name in constants:
            continue
        for binding in (b for bindings in op.inputs.values() for b in bindings):
            fixed = isinstance(binding, Constant) or binding in constants
            if fixed and function.type_of(binding).size >= least:
                large.add(binding)
                if op.type != "gather":
                    dense.add(binding)
    return large, dense


def half_matrices(block: Block, function: Function, least: int) -> set[Binding]:
    """The float16 constants that are only looked up, and multiplied with float16 values."""
    constants = constant_ops(block.ops)
    matrices: set[Binding] = set()
    others: set[Binding] = set()
    for op in block.ops:
        read = [binding for bindings in op.inputs.values() for binding in bindings]
        weight = op.input("weight")
        if op.type in ("linear", "conv") and weight is not None:
            floats = [b for name in ("x", "weight", "bias") for b in op.inputs.get(name, ())]
            declared = function.type_of(weight)
            if (
                (isinstance(weight, Constant) or weight in constants)
                and declared.size >= least
                and set(declared.shape[2:]) <= {1}
                and all(function.type_of(b).dtype == "fp16" for b in (*floats, op.outputs[0].name))
            ):
                matrices.add(weight)
                read.remove(weight)
        others.update(read if op.type != "gather" else ())
    return matrices - others


def head_ops(function: Function, output: str, constants: Collection[str]) -> list[Op]:
    """The last products behind an output and the ops after them, if they treat positions alike.

    Several products, as for a table in tiers, must share one input. The first op reads it as `x`.
    """
    head: set[Op] = set()
    inputs: set[str | Constant] = set()
    pending: list[str | Constant] = [output]
    while pending:
        name = pending.pop()
        if not isinstance(name, str) or name in constants or name not in function.producers:
            return []
        if (op := function.producers[name]) in head:
            continue
        head.add(op)
        data = "values" if op.type == "concat" else "x"
        others = [b for p, bound in op.inputs.items() if p != data for b in bound]
        if not op.inputs.get(data) or any(
            isinstance(b, str) and b not in constants for b in others
        ):
            return []
        if op.type == "linear" or (op.type == "matmul" and _is_projection(function, op)):
            inputs.update(op.inputs[data])
        elif any(len(function.type_of(binding).shape) > 1 for binding in others):
            return []
        elif op.type in _AFTER_HEAD or _moves_columns(function, op):
            pending += op.inputs[data]
        else:
            return []
    if len(inputs) != 1:
        return []
    (shared,) = inputs
    if not isinstance(shared, str) or shared in constants:
        return []
    return [op for op in function.block.ops if op in head]


def numbers(function: Function, op: Op, parameter: str) -> list[int] | None:
    """None if the argument is not a plain constant."""
    value = function.constant(op.input(parameter))
    return list(value.array().ravel().tolist()) if value else None


def _setting(function: Function, op: Op, parameter: str) -> object:
    """A scalar argument: 0 if it is left out, and None if it is not a plain constant."""
    if op.input(parameter) is None:
        return 0
    values = numbers(function, op, parameter)
    return values[0] if values and len(values) == 1 else None


def _moves_columns(function: Function, op: Op) -> bool:
    return (
        op.type in ("concat", "gather")
        and _setting(function, op, "axis") == -1
        and _setting(function, op, "batch_dims") == 0
        and all(len(function.type_of(b).shape) == 1 for b in op.inputs.get("indices", ()))
    )


def _is_projection(function: Function, op: Op) -> bool:
    upright, matrix = _setting(function, op, "transpose_x") == 0, op.input("y")
    return upright and matrix is not None and len(function.type_of(matrix).shape) == 2


def last_uses(ops: Sequence[Op], keep: Collection[str]) -> list[list[str]]:
    """For each op, the values that nothing needs after it."""
    seen = set(keep)
    frees = []
    for op in reversed(ops):
        names = dict.fromkeys([*op.reads(), *(value.name for value in op.outputs)])
        frees.append([name for name in names if name not in seen])
        seen.update(names)
    return frees[::-1]


def in_place_updates(ops: Sequence[Op]) -> dict[Op, str]:
    """The ops that may overwrite a state's memory, each with that state's name.

    Such an op updates the state's contents, and the state is written before it is next read.
    """
    next_is_write: dict[str, bool] = {}
    overwritten: dict[Op, set[str]] = {}
    for op in reversed(ops):
        row = OPS.get(op.type)
        if row and row.in_place:
            overwritten[op] = {state for state, write in next_is_write.items() if write}
        elif op.type in ("read_state", "write_state"):
            next_is_write[str(op.input("input"))] = op.type == "write_state"
        elif op.blocks:
            next_is_write.update(dict.fromkeys(op.reads(), False))

    contents: dict[str, str] = {}
    updates = {}
    for op in ops:
        target = op.input("x")
        if op.type == "read_state":
            contents[op.outputs[0].name] = str(op.input("input"))
        elif (
            isinstance(target, str)
            and contents.get(target) in overwritten.get(op, ())
            and op.reads().count(target) == 1
        ):
            updates[op] = contents[target]
            contents[op.outputs[0].name] = contents[target]
    return updates
