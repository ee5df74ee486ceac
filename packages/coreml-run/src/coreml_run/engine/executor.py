"""The dispatch loop: call each op, round its results, and free what is no longer needed.

Each op computes in float32, and its result is rounded to its declared type. A cache is updated in
place when nothing else can see its old contents.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from coreml_run.engine.opdef import OpDef
from coreml_run.engine.state import Buffer
from coreml_run.engine.tensors import Conform, address, shares_memory
from coreml_run.errors import RunError
from coreml_run.mlpackage.graph import Op

Observer = Callable[[Op | None, str, Tensor], Tensor | None]
"""Sees each value as it is made (`op` is None for an input), and may return a replacement."""

Values = dict[str, Any]

Auditor = Callable[["Step", Values, Tensor, Tensor], None]
"""Sees each rounding: the step, its arguments, and its result before and after."""

_OP_FAILURES = (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError, MemoryError)
_SEEN_THROUGH = (Tensor, Buffer, str)  # a list may hold views that cannot be seen from outside


@dataclass(slots=True)
class Step:
    """An op with its constant arguments bound."""

    op: Op
    row: OpDef
    outputs: list[tuple[str, Conform | None]]
    fixed: dict[str, Any] = field(default_factory=dict)
    direct: list[tuple[str, str]] = field(default_factory=list)
    """Parameters that take one run-time value as it is."""
    converted: list[tuple[str, Callable[[Values], Any]]] = field(default_factory=list)
    frees: list[str] = field(default_factory=list)
    overwrites: str | None = None
    """The state whose memory the op may update in place."""


@dataclass(frozen=True)
class BoundBlock:
    """A block's ops, or those behind some of its values, ready to run."""

    steps: list[Step]
    constants: Values
    """Constants that are looked up by name: outputs, and those that nested blocks capture."""


def execute(
    plan: BoundBlock,
    values: Values,
    observe: Observer | None = None,
    watch: Collection[str] | None = None,
    audit: Auditor | None = None,
) -> None:
    """Run a plan. `values` starts with the block's inputs and ends with its outputs."""
    values.update(plan.constants)
    buffers = [value for value in values.values() if isinstance(value, Buffer)]
    protect_states = bool(buffers) and torch.is_grad_enabled()
    for step in plan.steps:
        function = step.row.function
        if step.overwrites and step.row.in_place and _claim(step, values):
            function = step.row.in_place
        arguments = step.fixed.copy()
        for parameter, name in step.direct:
            arguments[parameter] = values[name]
        for parameter, convert in step.converted:
            arguments[parameter] = convert(values)
        if protect_states and function is step.row.function:
            function = _unshared(step, arguments, buffers)
        try:
            results = function(**arguments)
            if type(results) is not tuple:
                results = (results,)
            if len(results) != len(step.outputs):
                raise ValueError(f"{len(results)} results for {len(step.outputs)} outputs")
        except _OP_FAILURES as error:
            raise RunError(f"{step.op.type} {step.op.name!r} failed: {error}") from error
        for (name, conform), result in zip(step.outputs, results):  # noqa: B905
            value = result
            if conform is not None and isinstance(result, Tensor):
                value = conform(result)
                if audit:
                    audit(step, arguments, result, value)
            if observe and (watch is None or name in watch) and isinstance(value, Tensor):
                replacement = observe(step.op, name, value)
                if replacement is not None:
                    value = replacement
            values[name] = value
        for name in step.frees:
            values.pop(name, None)


def _claim(step: Step, values: Values) -> bool:
    """Make the step's `x` safe to overwrite, if it is the memory of the state."""
    name = str(step.op.input("x"))
    target: Tensor = values[name]
    memory = address(target)
    if (
        name not in step.frees
        or memory != address(values[str(step.overwrites)].tensor)
        or (target.is_inference() and not torch.is_inference_mode_enabled())
        or (target.requires_grad and target.is_leaf)
    ):
        return False
    for other, value in values.items():
        if not isinstance(value, _SEEN_THROUGH):
            return False
        # Views that are still needed get their own memory, which costs less than copying the state.
        if isinstance(value, Tensor) and other != name and address(value) == memory:
            values[other] = value.clone()
    return True


def _unshared(step: Step, arguments: Values, buffers: list[Buffer]) -> Callable[..., Any]:
    """Keep autograd from saving a view of a state, which a later update would overwrite."""
    function = step.row.function
    shared = [
        parameter
        for parameter, _ in step.direct
        if any(shares_memory(arguments[parameter], buffer.tensor) for buffer in buffers)
    ]
    if not shared or step.op.type == "write_state":
        return function
    if step.op.type in ("slice_by_index", "slice_by_size"):
        return lambda **bound: function(**bound).clone()
    arguments.update({parameter: arguments[parameter].clone() for parameter in shared})
    return function
