"""Assemble an encoder and its head as an ML Program, with the MIL builder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Program, get_new_symbol, types

from ckpt_run.running.loading import StreamedModel
from coreml_run.mlpackage.saving import WeightFile, program_to_spec
from coreml_w8a8.encoders import heads
from coreml_w8a8.encoders.conversion_plan import EncoderPlan
from coreml_w8a8.encoders.tokens import Tokens
from coreml_w8a8.encoders.transformer import Transformer
from manifest_common import Row


def build_program(
    plan: EncoderPlan, streamed: StreamedModel, probes: Sequence[Row]
) -> tuple[Any, WeightFile]:
    """The model's specification, and the plan of its weight file. `probes` show how large its
    values get. Several lengths are enumerated shapes of one function, so they share all weights.
    """
    weights = WeightFile()
    placed: dict[str, int] = {}
    mb.name_count.clear()  # Else unnamed ops are numbered on from the last program built.
    shapes = [(1, length) for length in plan.lengths]
    shape = (1, get_new_symbol()) if shapes[1:] else shapes[0]
    spec = {name: mb.TensorSpec(shape, types.int32) for name in plan.input_names}
    with Function(spec, opset_version=getattr(ct.target, plan.minimum_os)) as function:
        tokens = Tokens(function.inputs, plan.lengths)
        if plan.family:
            states = Transformer(plan.family, streamed, tokens).hidden_states(probes)
        else:
            from coreml_export_llm import DecoderBody

            rows = [row.input_ids for row in probes]
            body = DecoderBody(plan.checkpoint, rows, tokens.longest)
            states, weights, placed = body.build(tokens.ids, tokens.real), body.weights, body.placed
        results = zip(
            heads.outputs(plan, streamed.model, states, tokens), plan.output_names, strict=True
        )
        function.set_outputs([mb.cast(x=x, dtype="fp32", name=name) for x, name in results])
    if shapes[1:]:
        function.set_input_types(
            tuple(
                ct.TensorType(name, ct.EnumeratedShapes(shapes, default=shapes[-1]), np.int32)
                for name in plan.input_names
            )
        )
    program = Program()
    program.add_function("main", function)
    return program_to_spec(program, weights, placed), weights
