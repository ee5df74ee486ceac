"""Build the decoder as an ML Program.

No graph pass runs: the graph is written in its final form, and ``remove_redundant_ops`` is known
to break stateful models.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

import coreml_run
from coreml_export_llm.network.decoder import Scales, decode, logits
from coreml_export_llm.network.graph import Value
from coreml_export_llm.network.sequence import Cached
from coreml_export_llm.program.compression import Conversion, Policy
from coreml_export_llm.program.interfaces import OUTPUT, Choice, Inputs, Range, Signature
from coreml_export_llm.source.architecture import Architecture
from coreml_export_llm.source.tensors import Tensors
from coreml_run.mlpackage.parts import Meta
from coreml_run.mlpackage.saving import WeightFile, program_to_spec


@dataclass(frozen=True)
class File:
    """A Model message, and the plan of its weight file. No matrix has been read for it yet."""

    spec: Any
    weights: WeightFile
    conversions: list[Conversion]

    @property
    def size(self) -> int:
        return int(self.spec.ByteSize()) + self.weights.size


@dataclass(frozen=True)
class Program:
    """One package, or the parts that ``meta`` lists."""

    files: list[File]
    opset: int
    meta: Meta | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def conversions(self) -> list[Conversion]:
        return [conversion for file in self.files for conversion in file.conversions]

    def count(self, test: Callable[[Conversion], object]) -> int:
        """The matrices that pass a test, however many pieces and copies each is stored in."""
        return len({conversion.matrix for conversion in self.conversions if test(conversion)})


def build_package(
    arch: Architecture,
    tensors: Tensors,
    signature: Signature,
    policy: Policy,
    scales: list[Scales],
) -> Program:
    coreml_run.import_coremltools()
    from coremltools.converters.mil import mil

    from coreml_export_llm.program.mil_graph import MilGraph

    kinds = {policy.weights, *(policy.format(m).kind for m in tensors.tables)}
    opset = 18 if signature.states or kinds & {"int4", "palette"} else 17
    g = MilGraph(arch, tensors, policy, opset)

    def body(inputs: Mapping[str, Value]) -> dict[str, Value]:
        sequence = signature.sequence(g, inputs, signature.context)
        sequence.fused_attention = signature.fused_attention
        x = decode(g, sequence, scales)
        if isinstance(sequence, Cached) and signature.logits == "last":
            x = sequence.last(x)
        return {OUTPUT: logits(g, x)}

    program = mil.Program()
    add_function(program, "main", signature.inputs, signature.states, opset, body)
    spec = program_to_spec(program, g.weights, g.placed)
    return Program([File(spec, g.weights, g.conversions)], opset)


def add_function(
    program: Any,
    name: str,
    inputs: Inputs,
    states: Mapping[str, tuple[int, ...]],
    opset: int,
    body: Callable[[Mapping[str, Value]], Mapping[str, Value]],
) -> None:
    """``body`` is given the inputs and states, and returns the outputs, all by name."""
    ct = coreml_run.import_coremltools()
    from coremltools.converters.mil import mil

    declared = _declare(ct, inputs)
    placeholders = {
        item.name: mil.Builder.placeholder(item.shape.symbolic_shape, item.dtype)
        for item in declared
    }
    for state, shape in states.items():
        placeholders[state] = mil.Builder.state_tensor_placeholder(shape, mil.types.fp16)
    target = getattr(ct.target, f"iOS{opset}")
    with _own_numbering(mil.Builder), mil.Function(placeholders, target) as function:
        outputs = body(function.inputs)
        for output, value in outputs.items():
            value.set_name(output)
        function.set_outputs(list(outputs.values()))
    function.set_input_types(declared)
    program.add_function(name, function)


def _declare(ct: Any, inputs: Inputs) -> tuple[Any, ...]:
    sizes = (size for _, shape in inputs.values() for size in shape)
    ranges = {size: None for size in sizes if isinstance(size, Range)}
    flexible = {size: ct.RangeDim(size.low, size.high, default=size.low) for size in ranges}

    def declared(shape: tuple[int | Range | Choice, ...]) -> Any:
        if isinstance(last := shape[-1], Choice):
            return ct.EnumeratedShapes([(*shape[:-1], size) for size in last.sizes])
        return [flexible[size] if isinstance(size, Range) else size for size in shape]

    return tuple(
        ct.TensorType(name=name, shape=declared(shape), dtype=np.dtype(dtype).type)
        for name, (dtype, shape) in inputs.items()
    )


@contextmanager
def _own_numbering(builder: Any) -> Iterator[None]:
    """The builder numbers default constants process-wide, which would vary the bytes."""
    earlier, builder.name_count = builder.name_count, defaultdict(int)
    try:
        yield
    finally:
        builder.name_count = earlier
