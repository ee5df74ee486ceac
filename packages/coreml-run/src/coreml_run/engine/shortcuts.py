"""Runs of ops that one op can do in less time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from coreml_run.engine.integer_layers import INTEGER_PRODUCT, IntegerWeights, integer_weights
from coreml_run.engine.schedule import Binding, numbers
from coreml_run.mlpackage.graph import Array, Block, Constant, Function, Op

GROUPED_ATTENTION = "grouped_attention"
SNAP = "snap_to_grid"


class Shortcuts:
    """`skipped` names the values that the stand-ins do without."""

    def __init__(self, block: Block, function: Function) -> None:
        self._block, self._function = block, function
        self._stand_ins: dict[Op, tuple[Op, list[Op]]] = {}
        self.skipped: set[str] = set()
        self.integer_weights: dict[Op, IntegerWeights] = {}
        self._readers = Counter(name for op in block.ops for name in op.reads())

    def applied(self, ops: Sequence[Op], keep: Collection[str]) -> list[Op]:
        """The ops with their stand-ins, less those behind skipped values that nothing reads."""
        given, wanted, kept = set(ops), set(keep), []
        # A plan for a part of the graph may begin inside a run, which then stays as it is.
        stand_ins = {op: new for op, (new, run) in self._stand_ins.items() if given.issuperset(run)}
        for op in (stand_ins.get(op, op) for op in reversed(ops)):
            if not any(v.name in self.skipped and v.name not in wanted for v in op.outputs):
                kept.append(op)
                wanted.update(op.reads())
        return kept[::-1]

    def group_attention(self) -> None:
        """MIL has no grouped attention, so a graph copies its cache for each query head."""
        for op in self._block.ops:
            if op.type == "scaled_dot_product_attention":
                keys, values = (_repeating(self._function, op, name) for name in ("key", "value"))
                if keys and values:
                    unrepeated = {"key": keys[0].inputs["x"], "value": values[0].inputs["x"]}
                    stand_in = replace(
                        op, type=GROUPED_ATTENTION, inputs={**op.inputs, **unrepeated}
                    )
                    self._add(op, stand_in, [*keys, *values])

    def join_grids(self) -> None:
        """A `quantize` that is only undone again needs no integers."""
        for op in self._block.ops:
            first = _undone(self._function, op)
            if first and self._readers[first.outputs[0].name] == 1:
                inputs = {n: bound for n, bound in first.inputs.items() if n != "axis"}
                self._add(op, replace(op, type=SNAP, inputs=inputs), [first])

    def join_integer_layers(self, least: int, streamed: Collection[Binding]) -> None:
        """Those with at least so many weights, which are then held in a byte each."""
        function = self._function
        held: dict[Binding | None, IntegerWeights] = {}  # once, though several layers read them
        for op in self._block.ops:
            second = function.producers.get(str(op.input("x")))
            first = _undone(function, second) if second else None
            if second is None or first is None or op.input("weight") in streamed:
                continue
            weights = integer_weights(function, op)
            if weights is None or weights.stored.type.size < least:
                continue
            inputs = {n: bound for n, bound in first.inputs.items() if n not in ("input", "axis")}
            inputs |= {"x": first.inputs["input"], "bias": op.inputs.get("bias", ())}
            stand_in = replace(op, type=INTEGER_PRODUCT, inputs=inputs)
            self.integer_weights[stand_in] = held.setdefault(op.input("weight"), weights)
            self._add(op, stand_in, [first, second])

    def join_tiers(
        self, constants: Collection[str], decode: Callable[[Binding], Tensor]
    ) -> list[Constant]:
        """A matrix whose rows are stored in tiers becomes one product. Returns those matrices."""
        function, matrices = self._function, []

        @lru_cache(maxsize=1)  # a matrix is read a piece at a time
        def joined(parts: tuple[Binding, ...], order: Binding) -> Array:
            return torch.cat([decode(part) for part in parts])[decode(order)].half().numpy()

        def constant(tiers: list[Op], parameter: str, gather: Op) -> Constant:
            parts = tuple(op.inputs[parameter][0] for op in tiers)
            declared = function.type_of(parts[0])
            shape = gather.outputs[0].type.shape[-1:] + declared.shape[1:]
            order = gather.inputs["indices"][0]
            return Constant(replace(declared, shape=shape), partial(joined, parts, order))

        for gather in self._block.ops:
            tiers = _tiers(function, gather, constants)
            # A table that is also looked up would be held twice.
            if tiers and all(self._readers[str(op.input("weight"))] <= 1 for op in tiers):
                weight, bias = (constant(tiers, name, gather) for name in ("weight", "bias"))
                inputs = {"x": tiers[0].inputs["x"], "weight": (weight,), "bias": (bias,)}
                concat = function.producers[str(gather.input("x"))]
                self._add(gather, replace(gather, type="linear", inputs=inputs), [*tiers, concat])
                matrices.append(weight)
        return matrices

    def _add(self, op: Op, stand_in: Op, skipped: list[Op]) -> None:
        self._stand_ins[op] = stand_in, skipped
        self.skipped |= {each.outputs[0].name for each in skipped}


def _undone(function: Function, op: Op) -> Op | None:
    """The `quantize` before a `dequantize`, if the two have the same single grid."""
    first = function.producers.get(str(op.input("input"))) if op.type == "dequantize" else None
    if first is None or first.type != "quantize":
        return None
    grid = _grid(function, op)
    return first if grid and grid == _grid(function, first) else None


def _grid(function: Function, op: Op) -> list[int] | None:
    """The scale and the zero point, if the whole tensor has one of each."""
    scale = numbers(function, op, "scale")
    zero = numbers(function, op, "zero_point") if op.input("zero_point") else [0]
    return scale + zero if scale and zero and len(scale) == len(zero) == 1 else None


def _tiers(function: Function, gather: Op, constants: Collection[str]) -> list[Op]:
    """The float16 linears of one input whose columns a gather puts back in order."""
    concat = function.producers.get(str(gather.input("x"))) if gather.type == "gather" else None
    if concat is None or concat.type != "concat":
        return []
    tiers = [op for b in concat.inputs["values"] if (op := function.producers.get(str(b)))]
    fits = (
        len(tiers) == len(concat.inputs["values"])
        and all(_is_half_linear(function, op, constants) for op in tiers)
        and len(
            {(op.input("x"), function.type_of(op.inputs["weight"][0]).shape[1:]) for op in tiers}
        )
        == 1
        and numbers(function, gather, "axis") == numbers(function, concat, "axis") == [-1]
        and numbers(function, gather, "batch_dims") == [0]
        and numbers(function, concat, "interleave") == [False]
    )
    if not fits or len(function.type_of(gather.inputs["indices"][0]).shape) != 1:
        return []
    rows = sum(function.type_of(op.inputs["weight"][0]).shape[0] or 0 for op in tiers)
    in_order = sorted(numbers(function, gather, "indices") or ()) == list(range(rows))
    return tiers if in_order and gather.outputs[0].type.shape[-1:] == (rows,) else []


def _is_half_linear(function: Function, op: Op, constants: Collection[str]) -> bool:
    x, weight, bias = (op.input(name) for name in ("x", "weight", "bias"))
    return (
        op.type == "linear"
        and x is not None
        and weight is not None
        and bias is not None
        and all(isinstance(b, Constant) or b in constants for b in (weight, bias))
        and function.type_of(bias).shape == function.type_of(weight).shape[:1]
        and all(function.type_of(b).dtype == "fp16" for b in (x, weight, bias, op.outputs[0].name))
    )


def _repeating(function: Function, attention: Op, parameter: str) -> list[Op]:
    """The ops that make an argument by repeating each head of [batch, heads, tokens, width]."""
    ops: list[Op] = []
    binding = attention.input(parameter)
    for kind in ("reshape", "tile", "expand_dims"):
        if (op := function.producers.get(str(binding))) is None or op.type != kind:
            return []
        ops.insert(0, op)
        binding = op.input("x")
    source, query = (function.types.get(str(b)) for b in (binding, attention.input("query")))
    if not (source and query and len(source.shape) == len(query.shape) == 4):
        return []
    (batch, heads, tokens, width), wanted = source.shape, query.shape[1]
    axes, reps, shape = map(partial(numbers, function), ops, ("axes", "reps", "shape"))
    fits = (
        heads
        and wanted
        and (axes, reps) == ([2], [1, 1, wanted / heads, 1, 1])
        and shape in ([batch, wanted, -1, width], [batch, wanted, tokens, width])
    )
    return ops if fits else []
