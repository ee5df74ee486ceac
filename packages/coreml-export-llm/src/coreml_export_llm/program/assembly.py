"""Build the decoder as an ML Program.

No graph pass runs: the graph is written in its final form, and ``remove_redundant_ops`` is known
to break stateful models.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

import coreml_run
from coreml_export_llm.network.decoder import Scales, decode, logits
from coreml_export_llm.network.sequence import Cached
from coreml_export_llm.program.compression import Conversion, Policy
from coreml_export_llm.program.interfaces import OUTPUT, Range, Signature
from coreml_export_llm.source.architecture import Architecture
from coreml_export_llm.source.tensors import Tensors
from coreml_run.mlpackage.saving import WeightFile, program_to_spec


@dataclass(frozen=True)
class Program:
    """A Model message, and the plan of its weight file. No matrix has been read for it yet."""

    spec: Any
    weights: WeightFile
    conversions: list[Conversion]
    opset: int

    @property
    def size(self) -> int:
        return int(self.spec.ByteSize()) + self.weights.size


def build_program(
    arch: Architecture,
    tensors: Tensors,
    signature: Signature,
    policy: Policy,
    scales: list[Scales],
) -> Program:
    ct = coreml_run.import_coremltools()
    from coremltools.converters.mil import mil

    from coreml_export_llm.program.mil_graph import MilGraph

    kinds = {policy.weights, *(policy.format(m).kind for m in tensors.tables)}
    opset = 18 if signature.states or kinds & {"int4", "palette"} else 17
    declared = _declare(ct, signature)
    placeholders = {
        item.name: mil.Builder.placeholder(item.shape.symbolic_shape, item.dtype)
        for item in declared
    }
    for name, shape in signature.states.items():
        placeholders[name] = mil.Builder.state_tensor_placeholder(shape, mil.types.fp16)
    target = getattr(ct.target, f"iOS{opset}")
    g = MilGraph(arch, tensors, policy, opset)
    with _own_numbering(mil.Builder), mil.Function(placeholders, target) as function:
        sequence = signature.sequence(g, function.inputs, signature.context)
        x = decode(g, sequence, scales)
        if isinstance(sequence, Cached) and signature.logits == "last":
            x = sequence.last(x)
        output = logits(g, x)
        output.set_name(OUTPUT)
        function.set_outputs([output])
    function.set_input_types(declared)
    program = mil.Program()
    program.add_function("main", function)
    return Program(program_to_spec(program, g.weights, g.placed), g.weights, g.conversions, opset)


def _declare(ct: Any, signature: Signature) -> tuple[Any, ...]:
    sizes = (size for _, shape in signature.inputs.values() for size in shape)
    ranges = {size: None for size in sizes if isinstance(size, Range)}
    flexible = {size: ct.RangeDim(size.low, size.high, default=size.low) for size in ranges}
    return tuple(
        ct.TensorType(
            name=name,
            shape=[flexible[size] if isinstance(size, Range) else size for size in shape],
            dtype=np.dtype(dtype).type,
        )
        for name, (dtype, shape) in signature.inputs.items()
    )


@contextmanager
def _own_numbering(builder: Any) -> Iterator[None]:
    """The builder numbers default constants process-wide, which would vary the bytes."""
    earlier, builder.name_count = builder.name_count, defaultdict(int)
    try:
        yield
    finally:
        builder.name_count = earlier
