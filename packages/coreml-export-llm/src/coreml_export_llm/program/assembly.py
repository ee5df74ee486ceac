"""Assemble what a network does on a graph as an ML Program.

No graph pass runs: the graph is written in its final form, and ``remove_redundant_ops`` is known
to break stateful models.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

import coreml_run
from coreml_export_llm.network.ops import Value
from coreml_export_llm.program.compression import FLOAT16, Calibrated, Conversion, Policy
from coreml_export_llm.program.interfaces import Choice, Inputs, Range
from coreml_run.mlpackage.parts import Meta
from coreml_run.mlpackage.saving import WeightFile, program_to_spec

if TYPE_CHECKING:
    from coreml_export_llm.program.mil_graph import MilGraph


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
    meta: Meta | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def chunks(self) -> int | None:
        return self.meta.num_chunks if self.meta else None

    @property
    def conversions(self) -> list[Conversion]:
        return [conversion for file in self.files for conversion in file.conversions]

    def count(self, test: Callable[[Conversion], object]) -> int:
        """The matrices that pass a test, however many pieces and copies each is stored in."""
        return len({conversion.matrix for conversion in self.conversions if test(conversion)})


# Given a function's inputs and states, its outputs, all by name.
Body = Callable[[Mapping[str, Value]], Mapping[str, Value]]


def new_graph(
    opset: int,
    policy: Policy = FLOAT16,
    calibrated: Calibrated | None = None,
    *,
    engine: bool = False,
    scope: str = "",
) -> MilGraph:
    """A graph for one file. With ``engine``, it has the Neural Engine's layout."""
    coreml_run.import_coremltools()  # quietly, before the modules that import it plainly
    from coreml_export_llm.program.engine_graph import EngineGraph
    from coreml_export_llm.program.mil_graph import MilGraph

    kind = EngineGraph if engine else MilGraph
    return kind(opset, policy, calibrated or {}, scope)


def build_file(
    g: MilGraph,
    functions: Mapping[str, Inputs],
    body: Body,
    states: Mapping[str, tuple[int, ...]] | None = None,
) -> File:
    """Run ``body`` on ``g`` once for each function. The first is the default one."""
    from coremltools.converters.mil import mil

    program = mil.Program()
    for name, inputs in functions.items():
        program.add_function(name, _function(g, inputs, states or {}, body))
    program.default_function_name = next(iter(functions))
    program.export_as_multifunction = len(functions) > 1
    return File(program_to_spec(program, g.weights, g.placed), g.weights, g.conversions)


def _function(
    g: MilGraph, inputs: Inputs, states: Mapping[str, tuple[int, ...]], body: Body
) -> Any:
    ct = coreml_run.import_coremltools()
    from coremltools.converters.mil import mil

    declared = _declare(ct, inputs)
    placeholders = {
        item.name: mil.Builder.placeholder(item.shape.symbolic_shape, item.dtype)
        for item in declared
    }
    for state, shape in states.items():
        placeholders[state] = mil.Builder.state_tensor_placeholder(shape, mil.types.fp16)
    target = getattr(ct.target, f"iOS{g.opset}")
    with _own_numbering(mil.Builder), mil.Function(placeholders, target) as function:
        g.begin_function()
        outputs = {name: g.rows(value) for name, value in body(function.inputs).items()}
        for name, value in outputs.items():
            value.set_name(name)
        function.set_outputs(list(outputs.values()))
    function.set_input_types(declared)
    return function


def _declare(ct: Any, inputs: Inputs) -> tuple[Any, ...]:
    """Equal ranges, and equal choices, are one object, so that MIL knows their sizes for equal."""

    @cache
    def flexible(size: Range) -> Any:
        return ct.RangeDim(size.low, size.high, default=size.low)

    @cache
    def declared(shape: tuple[int | Range | Choice, ...]) -> Any:
        if isinstance(last := shape[-1], Choice):
            return ct.EnumeratedShapes([(*shape[:-1], size) for size in last.sizes])
        return [flexible(size) if isinstance(size, Range) else size for size in shape]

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
