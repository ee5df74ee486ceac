"""An encoder and its head as one ML Program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckpt_run.running.loading import StreamedModel
from coreml_export_llm.network.ops import Value
from coreml_export_llm.program.assembly import File, build_file, new_graph
from coreml_export_llm.program.body import DecoderBody
from coreml_export_llm.program.compression import AS_STORED
from coreml_export_llm.program.interfaces import Choice
from coreml_w8a8.encoders import heads
from coreml_w8a8.encoders.conversion_plan import EncoderPlan
from coreml_w8a8.encoders.layers import Layers
from coreml_w8a8.encoders.tokens import Tokens
from coreml_w8a8.encoders.transformer import Transformer
from manifest_common import Row


def build_program(plan: EncoderPlan, streamed: StreamedModel, probes: Sequence[Row]) -> File:
    """`probes` show how large the values get.

    Several lengths are enumerated shapes of one function, so they share all weights.
    """
    g = new_graph(plan.opset, AS_STORED, engine=plan.for_engine)
    layers = Layers(g, streamed, plan.carried.matrices)
    *shorter, longest = plan.lengths

    def body(inputs: Mapping[str, Value]) -> dict[str, Value]:
        tokens = Tokens(g, inputs, plan.lengths)
        if plan.family:
            states = Transformer(layers, plan.family, tokens).hidden_states(probes)
        else:
            rows = [row.input_ids for row in probes]
            decoder = DecoderBody(plan.checkpoint, rows, longest, graph=g)
            states = decoder.build(tokens.ids, tokens.real)
        values = heads.outputs(layers, plan, states, tokens)
        named = zip(plan.output_names, values, strict=True)
        return {name: g.cast(x=value, dtype="fp32", name=name) for name, value in named}

    length = Choice((longest, *shorter)) if shorter else longest
    return build_file(g, {"main": dict.fromkeys(plan.input_names, ("int32", (1, length)))}, body)
