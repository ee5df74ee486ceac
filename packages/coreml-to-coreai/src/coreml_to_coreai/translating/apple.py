"""What Core AI's public API lacks. Its private names are touched only here."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import coreai.authoring as ai
import numpy as np
from coreai._compiler import ir
from coreai._compiler.dialects import coreai as dialect
from coreai.authoring import Value
from coreai.authoring.graph_builder import GraphOp

from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.graph import Array

Attributes = Mapping[str, bool | int | float | list[int]]

_wrap = Value._from_mlir
_PRODUCTS = (
    "coreai.batch_matmul",
    "coreai.decomposable.broadcasting_batch_matmul",
    "coreai.conv2d",
)


def _element_type(dtype: str) -> Any:
    bits = DTYPES[dtype].bits
    if dtype.startswith("fp"):
        return {16: ir.F16Type, 32: ir.F32Type, 64: ir.F64Type}[bits].get()
    unsigned = dtype.startswith("u")
    return ir.IntegerType.get_unsigned(bits) if unsigned else ir.IntegerType.get_signed(bits)


def stored(dtype: str, shape: Sequence[int | None], data: Array) -> Value:
    """A constant over these bytes, which are not copied. Core AI packs bits as Core ML does.

    Left to Core AI, a large constant would get another name in each process.
    """
    declared = ir.RankedTensorType.get(list(shape), _element_type(dtype))
    resource = ir.DenseResourceElementsAttr.get_from_buffer(data, "weight", declared)
    return _wrap(dialect.ConstantOp(value=resource).result)


def inline(array: Array, dtype: str) -> Value:
    """A constant inside the graph, where the optimizer can read it."""
    return _wrap(dialect.constant(array, None if dtype == "bool" else _element_type(dtype)))


def with_sizes(value: Value, sizes: Sequence[int | None]) -> Value:
    """Restore the fixed sizes that Core AI forgets once any bound or size is computed."""
    inner = value._to_mlir()
    pairs = zip(inner.type.shape, sizes, strict=True)
    shape = [inferred if size is None else size for inferred, size in pairs]
    inner.set_type(ir.RankedTensorType.get(shape, inner.type.element_type))
    return value


class Program:
    """A module of functions, and of the composite ops that they call."""

    def __init__(self) -> None:
        self.module = ai.Module.create()
        self._composites: dict[tuple[str, ...], Any] = {}

    def add_function(
        self,
        name: str,
        inputs: Mapping[str, ai.TensorType],
        states: Collection[str],
        body: Callable[..., Mapping[str, Value]],
    ) -> None:
        """A state is an input that the output of the same name replaces."""
        graph = _graph(name, inputs, body)
        described = []
        for argument in inputs:
            attributes = {"coreai.name": ir.StringAttr.get(argument)}
            if argument in states:
                attributes["MutableBuffers.buffer_mutation"] = ir.StringAttr.get(argument)
            described.append(ir.DictAttr.get(attributes))
        graph.arg_attrs = described

    def composite(
        self, name: str, attributes: Attributes, body: Callable[..., Value], **inputs: Value
    ) -> Value:
        """Call an op that a device may have a kernel for. `body` runs where it has none."""
        settings = ", ".join(f"{key} = {_attribute(value)}" for key, value in attributes.items())
        declaration = (
            f'#coreai.composite_declaration<"{name}" = {{input_names = {json.dumps(list(inputs))}, '
            f'op_attrs = {{{settings}, version = 1 : si64}}, output_names = ["output"]}}>'
        )
        types = {key: value.type for key, value in inputs.items()}
        key = (declaration, *map(str, types.values()))
        if key not in self._composites:
            with ir.InsertionPoint.at_block_begin(self.module._body):
                self._composites[key] = _graph(
                    f"{name}_{len(self._composites)}",
                    types,
                    lambda *arguments: {"output": body(*arguments)},
                    private=True,
                    no_inline=True,
                    composite_decl=ir.Attribute.parse(declaration),
                )
        (result,) = self._composites[key](*(value._to_mlir() for value in inputs.values()))
        return _wrap(result)


def _attribute(value: bool | int | float | list[int]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_attribute, value))}]"
    if isinstance(value, bool):
        return json.dumps(value)
    return f"{value} : si64" if isinstance(value, int) else f"{value:.8e} : f32"


def _graph(
    name: str,
    inputs: Mapping[str, ai.TensorType],
    body: Callable[..., Mapping[str, Value]],
    **flags: Any,
) -> Any:
    types = [declared._to_mlir() for declared in inputs.values()]
    graph = GraphOp(name, types, [], list(inputs), **flags)
    with graph.block:
        outputs = body(*map(_wrap, graph.arguments))
        graph.outputs_spec = [(key, value._to_mlir()) for key, value in outputs.items()]
    return graph


def widen_products(program: ai.AIProgram) -> None:
    """Have each float16 product sum in float32, and round its result."""
    module = program._module
    with module._context, ir.Location.unknown():
        for graph in module._body.operations:
            for op in list(graph.regions[0].blocks[0].operations):
                if op.name in _PRODUCTS and op.result.type.element_type == ir.F16Type.get():
                    _widen(op)


def _widen(op: Any) -> None:
    with ir.InsertionPoint(op):
        for index in (0, 1):
            op.operands[index] = ai.cast(_wrap(op.operands[index]), np.float32)._to_mlir()
    op.result.set_type(ir.RankedTensorType.get(op.result.type.shape, ir.F32Type.get()))
    with ir.InsertionPoint.after(op):
        narrow = ai.cast(_wrap(op.result), np.float16)._to_mlir()
    op.result.replace_all_uses_except(narrow, narrow.owner)
