"""Binding a block's ops into steps for the dispatch loop, and decoding its constants."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ckpt_run.running import products
from coreml_run.engine import schedule
from coreml_run.engine.binding import Passing, argument, python_name, signature
from coreml_run.engine.executor import BoundBlock, Step, Values, execute
from coreml_run.engine.integer_layers import INTEGER_PRODUCT, integer_product
from coreml_run.engine.opdef import Context, OpDef
from coreml_run.engine.ops import OPS
from coreml_run.engine.ops.compression import snap_to_grid
from coreml_run.engine.ops.linear import grouped_attention
from coreml_run.engine.schedule import Binding
from coreml_run.engine.shortcuts import GROUPED_ATTENTION, SNAP, Shortcuts
from coreml_run.engine.tensors import Precision, conformer, from_array
from coreml_run.engine.weights import STREAMING, Weight, WeightReader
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
    GROUPED_ATTENTION: OpDef(grouped_attention),
    INTEGER_PRODUCT: OpDef(integer_product),
    SNAP: OpDef(snap_to_grid),
}


# In elements. A smaller constant is always kept.
_LARGE = 2**18
_SHARED = 2**12  # a smaller one is not looked for in a pool
_HALVED = 2**14  # a smaller matrix is kept in float32
_DECODED_BYTES = 4  # of an element, in float32
RESIDENT_BYTES = 768 * 2**20
"""The most that decoded weights may take in a model that is allowed to stream."""


class Pool:
    """For functions that run together: the size of all their matrices, and those now decoded."""

    def __init__(self, functions: Iterable[Function]) -> None:
        self.size = 0
        for function in functions:
            _, dense = schedule.large_constants(function.block, function, _LARGE)
            self.size += sum(function.type_of(binding).size for binding in dense)
        self.decoded: dict[Hashable, Any] = {}


class Planner:
    """Binds one block's ops into steps, and holds its constants once they are decoded."""

    def __init__(
        self,
        function: Function,
        block: Block,
        device: torch.device,
        precision: Precision,
        stream: bool = False,
        pool: Pool | None = None,
        package: str = "",
    ) -> None:
        self._pool, self._package = pool, package
        self._function = function
        self._block = block
        self._device = device
        self._precision = precision
        self._decoded: Values = {}
        self._addresses: set[int] = set()
        self.constants = schedule.constant_ops(block.ops)
        halves = precision == "declared" and device.type == "cpu" and products.HAS_FLOAT16
        self._halved = schedule.half_matrices(block, function, _HALVED) if halves else set()
        self.shortcuts = Shortcuts(block, function)
        self.shortcuts.group_attention()
        self.shortcuts.join_grids()
        # A run without shortcuts would hold the tiers too, which `stream` leaves no room for.
        if halves and not stream and not pool:
            self._halved.update(self.shortcuts.join_tiers(self.constants, self._evaluate))
        self._halves: dict[Hashable, Any] = pool.decoded if pool else {}
        self.streamed = self._too_large() if stream else set()
        """The constants that are decoded by each op that reads them, and then dropped."""
        if precision == "declared" and device.type == "cpu" and products.HAS_INT8 and not pool:
            self.shortcuts.join_integer_layers(_HALVED, self.streamed)

    def _too_large(self) -> set[Binding]:
        large, dense = schedule.large_constants(self._block, self._function, _LARGE)
        if self._pool:
            return large - dense if _DECODED_BYTES * self._pool.size <= RESIDENT_BYTES else large
        # Looking up a few rows costs little, so tables are the first to stay in the file.
        for kept in (large, dense):
            if sum(map(self._decoded_bytes, kept)) <= RESIDENT_BYTES:
                return large - kept
        return large

    def _decoded_bytes(self, binding: Binding) -> int:
        return self._size(binding) * (2 if binding in self._halved else _DECODED_BYTES)

    def _weight(self, binding: Binding) -> Weight | None:
        reader = WeightReader(self.constants, self._evaluate, self._device, self._precision)
        return reader.weight(binding)

    def _size(self, binding: Binding) -> int:
        return self._function.type_of(binding).size

    def plan(
        self,
        outputs: Collection[str] | None = None,
        exposed: Collection[str] = (),
        ops: Sequence[Op] | None = None,
        shortcuts: bool = True,
    ) -> BoundBlock:
        """The steps for the whole block, or for some values. `exposed` constants become steps.

        `ops` stands in for the ops behind the outputs. With `shortcuts`, the values that they skip
        are made only if an output needs them.
        """
        if ops is None:
            ops = self._block.ops if outputs is None else schedule.needed_ops(self._block, outputs)
        keep = self._block.outputs if outputs is None else outputs
        if shortcuts:
            ops = self.shortcuts.applied(ops, keep)
        folded = schedule.constant_ops(ops, exposed) if exposed else self.constants
        fixed = folded.keys() - set(exposed)
        ops = [op for op in ops if not (op.outputs and all(v.name in fixed for v in op.outputs))]

        updates = schedule.in_place_updates(ops)
        steps = []
        for op, frees in zip(ops, schedule.last_uses(ops, keep), strict=True):
            if op.outputs and op.outputs[0].name in folded:
                step = self._constant_step(op)
            else:
                step = self._bind(op, fixed, self.constant, self.streamed)
            step.frees = [name for name in frees if name not in fixed]
            step.overwrites = updates.get(op)
            steps.append(step)
        captured = [name for op in ops for block in op.blocks for name in block.captures()]
        return BoundBlock(steps, {n: self.constant(n) for n in (*keep, *captured) if n in fixed})

    def constant(self, name: str) -> Any:
        """A constant's value, decompressed on first use and then kept, unless it is streamed."""
        if name in self.streamed:
            return self._evaluate(name)
        if name not in self._decoded:
            value = self._decoded[name] = self._shared(name)
            if isinstance(value, Tensor):
                self._addresses.add(value.untyped_storage().data_ptr())
        return self._decoded[name]

    def _shared(self, name: str) -> Any:
        if self._pool is None or self._size(name) < _SHARED:
            return self._evaluate(name)
        key = self._package, self._identity(name)
        if key not in self._pool.decoded:
            self._pool.decoded[key] = self._evaluate(name)
        return self._pool.decoded[key]

    def _identity(self, binding: Binding) -> Hashable:
        """What a constant is made of, which is the same in each function that has it."""
        if isinstance(binding, Constant):
            return binding.type, binding.blob or binding.array().tobytes()
        op = self.constants[binding]
        if not op.type.startswith("const") or len(op.outputs) > 1:
            return op, binding
        made_of = ((name, *map(self._identity, op.inputs[name])) for name in sorted(op.inputs))
        return op.type, *made_of

    def holds(self, value: Any) -> bool:
        """Whether a value is a view of one of the kept constants."""
        return isinstance(value, Tensor) and value.untyped_storage().data_ptr() in self._addresses

    def _evaluate(self, name: Binding) -> Any:
        if isinstance(name, Constant):
            return self._literal(name)
        if name in self._decoded:
            return self._decoded[name]
        op = self.constants[name]
        if op.type == "const" and isinstance(literal := op.input("val"), Constant):
            return self._literal(literal)
        # Only the result is kept: the integers behind a decompressed weight are dropped.
        values: Values = {}
        with torch.inference_mode(False), torch.no_grad():
            if self._size(name) >= _LARGE and (weight := self._weight(name)):
                row = OpDef(lambda: weight.rows(0, len(weight)))
                step = Step(op, row, [(name, None)])
            else:
                step = self._bind(op, self.constants, self._evaluate)
            execute(BoundBlock([step], {}), values)
        return values[name]

    def _literal(self, constant: Constant) -> Any:
        if constant.type.dtype == "string" or constant.type.kind == "list":
            return constant.array().tolist()
        # An ordinary tensor serves runs both with and without autograd.
        with torch.inference_mode(False):
            if constant.type.size >= _LARGE and (weight := self._weight(constant)):
                return weight.rows(0, len(weight))
            with constant.elements(0, constant.type.size) as values:
                shaped = values.reshape([n or 0 for n in constant.type.shape])
                return from_array(shaped, constant.type.dtype, self._device)

    def _constant_step(self, op: Op) -> Step:
        row = OpDef(lambda: tuple(self.constant(value.name) for value in op.outputs))
        return Step(op, row, [(value.name, None) for value in op.outputs])

    def _bind(
        self,
        op: Op,
        fixed: Collection[str],
        constant: Callable[[str], Any],
        streamed: Collection[Binding] = (),
    ) -> Step:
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
            constants = [b for b in bindings if isinstance(b, Constant) or b in fixed]
            if (
                constants
                and op.type in STREAMING
                and self._bind_half(step, parameter, constants[0])
            ):
                continue
            known = {
                b: self._literal(b) if isinstance(b, Constant) else constant(b)
                for b in constants
                if b not in streamed
            }
            if late := [b for b in constants if b in streamed]:
                self._bind_streamed(step, parameter, passing, bindings, known, late)
            elif all(binding in known for binding in bindings):
                step.fixed[parameter] = argument(passing, [known[b] for b in bindings])
            elif passing == "value":
                step.direct.append((parameter, str(bindings[0])))
            else:
                step.converted.append((parameter, _converter(passing, bindings, known)))
        if op.type == INTEGER_PRODUCT:
            step.fixed["weights"] = self.shortcuts.integer_weights[op]
        if expected.takes_context:
            self._bind_context(step)
        return step

    def _bind_half(self, step: Step, parameter: str, binding: Binding) -> bool:
        """Whether the argument is a matrix that is kept in float16, and is now bound as one."""
        sliced, function = STREAMING[step.op.type]
        if parameter != sliced or binding not in self._halved or binding in self.streamed:
            return False
        key = "half", self._package, self._identity(binding) if self._pool else binding
        if key not in self._halves:
            if (weight := self._weight(binding)) is None:
                return False
            self._halves[key] = weight.in_half()
        step.row, step.fixed[parameter] = replace(step.row, function=function), self._halves[key]
        return True

    def _bind_streamed(
        self,
        step: Step,
        parameter: str,
        passing: Passing,
        bindings: Sequence[Binding],
        known: Mapping[Binding, Any],
        late: Sequence[Binding],
    ) -> None:
        sliced, function = STREAMING.get(step.op.type, (None, None))
        if function and parameter == sliced and (weight := self._weight(late[0])):
            step.row = replace(step.row, function=function)
            step.fixed[parameter] = weight
            return

        def decode(values: Values) -> Any:
            decoded = {binding: self._evaluate(binding) for binding in late}
            return _converter(passing, bindings, {**known, **decoded})(values)

        step.converted.append((parameter, decode))
        if len(known) + len(late) == len(bindings):
            step.fixed[parameter] = None  # an audit tells constants by their place here

    def _bind_context(self, step: Step) -> None:
        op = step.op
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

            return Context(op, opset, device, run_block)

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
