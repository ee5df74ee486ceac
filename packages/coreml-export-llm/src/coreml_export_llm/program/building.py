"""Build a planned export: the decoder as one package, or else its parts."""

from __future__ import annotations

from collections.abc import Mapping

from coreml_export_llm.network.decoder import decode, logits
from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.ops import Value
from coreml_export_llm.network.rescaling import Scales
from coreml_export_llm.network.sequence import Cached
from coreml_export_llm.program.assembly import Program, build_file, new_graph
from coreml_export_llm.program.compression import Calibrated
from coreml_export_llm.program.export_plan import ExportPlan
from coreml_export_llm.program.interfaces import OUTPUT
from coreml_export_llm.program.splitting import build_parts


def build_program(plan: ExportPlan, scales: list[Scales], calibrated: Calibrated) -> Program:
    if plan.is_split:
        return build_parts(plan, scales)
    signature = plan.signature
    g = new_graph(plan.opset, plan.policy, calibrated)
    net = Decoder(g, plan.arch, plan.tensors, signature.fused_attention)

    def body(inputs: Mapping[str, Value]) -> dict[str, Value]:
        sequence = signature.sequence(net, inputs, signature.context)
        x = decode(net, sequence, scales)
        if isinstance(sequence, Cached) and signature.logits == "last":
            x = sequence.last(x)
        return {OUTPUT: logits(net, x)}

    return Program([build_file(g, {"main": signature.inputs}, body, signature.states)])
