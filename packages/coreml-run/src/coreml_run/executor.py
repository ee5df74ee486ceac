"""The dispatch loop, and the binding of a block's ops into steps for it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from coreml_run import schedule
from coreml_run.binding import Passing, argument, python_name, signature
from coreml_run.errors import RunError
from coreml_run.graph import Block, Constant, Function, Op
from coreml_run.opdef import Context, OpDef
from coreml_run.ops import OPS
from coreml_run.state import Buffer
from coreml_run.tensors import Conform, Precision, conformer, from_array, shares_memory

Observer = Callable[[Op | None, str, Tensor], Tensor | None]
"""Sees each value as it is made (`op` is None for an input), and may return a replacement."""

Values = dict[str, Any]

_OP_FAILURES = (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError, MemoryError)


def _read_state(input: Any) -> Tensor:
    return input.tensor  # type: ignore[no-any-return]


def _write_state(input: Any, data: Tensor) -> tuple[()]:
    input.write(data)
    return ()


def _const(val: Any) -> Any:
    return val


_BUILT_IN = {
    "const": OpDef(_const, exact=True),
    "read_state": OpDef(_read_state, exact=True),
    "write_state": OpDef(_write_state),
}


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
class Plan:
    steps: list[Step]
    constants: Values
    """Constants that are looked up by name: outputs, and those that nested blocks capture."""


def execute(
    plan: Plan,
    values: Values,
    observe: Observer | None = None,
    watch: Collection[str] | None = None,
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
        for (name, conform), value in zip(step.outputs, results):  # noqa: B905
            if conform is not None:
                value = conform(value)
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
    if (
        name not in step.frees
        or not shares_memory(target, values[str(step.overwrites)].tensor)
        or (target.is_inference() and not torch.is_inference_mode_enabled())
        or (target.requires_grad and target.is_leaf)
        or any(isinstance(value, list | tuple) for value in values.values())
    ):
        return False
    # Views that are still needed get their own memory, which costs less than copying the state.
    for other, value in values.items():
        if other != name and shares_memory(value, target):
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


class Planner:
    """Binds one block's ops into steps, and holds its constants once they are decoded."""

    def __init__(
        self, function: Function, block: Block, device: torch.device, precision: Precision
    ) -> None:
        self._function = function
        self._block = block
        self._device = device
        self._precision = precision
        self._decoded: Values = {}
        self._addresses: set[int] = set()
        self.constants = schedule.constant_ops(block.ops)

    def plan(self, outputs: Collection[str] | None = None, exposed: Collection[str] = ()) -> Plan:
        """The steps for the whole block, or for some values. `exposed` constants become steps."""
        ops = self._block.ops if outputs is None else schedule.needed_ops(self._block, outputs)
        keep = self._block.outputs if outputs is None else outputs
        folded = schedule.constant_ops(ops, exposed) if exposed else self.constants
        fixed = folded.keys() - set(exposed)
        ops = [op for op in ops if not (op.outputs and all(v.name in fixed for v in op.outputs))]

        updates = schedule.in_place_updates(ops)
        steps = []
        for op, frees in zip(ops, schedule.last_uses(ops, keep), strict=True):
            if op.outputs and op.outputs[0].name in folded:
                step = self._constant_step(op)
            else:
                step = self._bind(op, fixed, self.constant)
            step.frees = [name for name in frees if name not in fixed]
            step.overwrites = updates.get(op)
            steps.append(step)
        captured = [name for op in ops for block in op.blocks for name in block.captures()]
        return Plan(steps, {n: self.constant(n) for n in (*keep, *captured) if n in fixed})

    def constant(self, name: str) -> Any:
        """A constant's value, decompressed on first use and then kept."""
        if name not in self._decoded:
            value = self._decoded[name] = self._evaluate(name)
            if isinstance(value, Tensor):
                self._addresses.add(value.untyped_storage().data_ptr())
        return self._decoded[name]

    def holds(self, value: Any) -> bool:
        """Whether a value is a view of one of the kept constants."""
        return isinstance(value, Tensor) and value.untyped_storage().data_ptr() in self._addresses

    def _evaluate(self, name: str) -> Any:
        if name in self._decoded:
            return self._decoded[name]
        op = self.constants[name]
        if op.type == "const" and isinstance(literal := op.input("val"), Constant):
            return self._literal(literal)
        # Only the result is kept: the integers behind a decompressed weight are dropped.
        values: Values = {}
        with torch.inference_mode(False), torch.no_grad():
            execute(Plan([self._bind(op, self.constants, self._evaluate)], {}), values)
        return values[name]

    def _literal(self, constant: Constant) -> Any:
        if constant.type.dtype == "string" or constant.type.kind == "list":
            return constant.array().tolist()
        # An ordinary tensor serves runs both with and without autograd.
        with torch.inference_mode(False):
            return from_array(constant.array(), constant.type.dtype, self._device)

    def _constant_step(self, op: Op) -> Step:
        results = tuple(self.constant(value.name) for value in op.outputs)
        return Step(op, OpDef(lambda: results), [(value.name, None) for value in op.outputs])

    def _bind(self, op: Op, fixed: Collection[str], constant: Callable[[str], Any]) -> Step:
        row = _BUILT_IN.get(op.type) or OPS[op.type]
        outputs = [
            (value.name, None if row.exact else conformer(value.type, self._precision))
            for value in op.outputs
        ]
        step = Step(op, row, outputs)
        expected = signature(row.function)
        for mil_name, bindings in op.inputs.items():
            if not bindings:
                continue
            parameter = python_name(mil_name)
            passing = expected.passing.get(parameter, "value")
            known = {
                b: self._literal(b) if isinstance(b, Constant) else constant(b)
                for b in bindings
                if isinstance(b, Constant) or b in fixed
            }
            if all(binding in known for binding in bindings):
                step.fixed[parameter] = argument(passing, [known[b] for b in bindings])
            elif passing == "value":
                step.direct.append((parameter, str(bindings[0])))
            else:
                step.converted.append((parameter, _converter(passing, bindings, known)))
        if expected.takes_context:
            self._bind_context(step)
        return step

    def _bind_context(self, step: Step) -> None:
        op = step.op
        types = {name: self._function.type_of(b[0]) for name, b in op.inputs.items() if b}
        plans = [
            Planner(self._function, b, self._device, self._precision).plan() for b in op.blocks
        ]
        opset, device = self._function.opset, self._device

        def context(outer: Values) -> Context:
            def run_block(index: int, *arguments: Any) -> tuple[Any, ...]:
                block = op.blocks[index]
                values = outer | {v.name: a for v, a in zip(block.inputs, arguments, strict=True)}
                execute(plans[index], values)
                return tuple(values[name] for name in block.outputs)

            return Context(op, opset, device, types, run_block)

        if op.blocks:
            step.converted.append(("ctx", context))
        else:
            step.fixed["ctx"] = context({})


def _converter(
    passing: Passing, bindings: Iterable[Any], known: Mapping[Any, Any]
) -> Callable[[Values], Any]:
    return lambda values: argument(
        passing, [known[b] if b in known else values[b] for b in bindings]
    )
