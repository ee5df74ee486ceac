"""Binding a block's ops into steps for the dispatch loop, and decoding its constants."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from coreml_run.engine import schedule
from coreml_run.engine.binding import Passing, argument, python_name, signature
from coreml_run.engine.executor import Plan, Step, Values, execute
from coreml_run.engine.opdef import Context, OpDef
from coreml_run.engine.ops import OPS
from coreml_run.engine.tensors import Precision, conformer, from_array
from coreml_run.mlpackage.graph import Block, Constant, Function, Op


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
