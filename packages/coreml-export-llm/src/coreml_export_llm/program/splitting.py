"""Build the decoder as ANEMLL's parts: embeddings, chunks of layers and a split head."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING

from coreml_export_llm.network import decoder
from coreml_export_llm.network.batched import Batched
from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.ops import Value
from coreml_export_llm.network.rescaling import Scales
from coreml_export_llm.network.sequence import HIDDEN as MASKED
from coreml_export_llm.program.assembly import File, Program, build_file, new_graph
from coreml_export_llm.program.export_plan import ExportPlan
from coreml_export_llm.program.interfaces import Choice
from coreml_export_llm.source.tensors import Kernel, ModuleWeight, Tier, Tiered
from coreml_run.mlpackage import limits, parts
from manifest_common import ToolError
from manifest_common.disk.sizes import format_size

if TYPE_CHECKING:
    from coreml_export_llm.program.mil_graph import MilGraph

_ROOM = 2**16  # for a package's metadata and manifest


def build_parts(plan: ExportPlan, scales: list[Scales]) -> Program:
    """Without ``signature.chunks``, the fewest chunks that keep every file under the limit."""
    builder, signature = _Builder(plan, scales), plan.signature
    count = math.ceil(plan.arch.vocab / limits.MAX_WIDTH)
    embeddings, head = builder.embeddings(), builder.head(count)
    limit = limits.MAX_FILE_BYTES - _ROOM
    too_large = f"over the {limits.MAX_FILE_BYTES / 1e6:g} MB that a file may have on iOS"
    if (size := max(embeddings.size, head.size)) > limit:
        raise ToolError(
            f"the table takes {format_size(size)}, {too_large}, and cannot be split; "
            "use --embedding-weights int8, a palette checkpoint, or `ckpt-prune vocab`"
        )
    most = min(len(plan.arch.layers), parts.MAX_CHUNKS)
    number = signature.chunks or _fewest_chunks(plan, limit, most)
    while True:
        chunks = [builder.chunk(layers) for layers in _spread(len(plan.arch.layers), number)]
        if (size := max(chunk.size for chunk in chunks)) <= limit:
            break
        if signature.chunks or number == most:
            fix = "leave out --chunks" if number < most else "use smaller --weights"
            raise ToolError(f"a chunk of {number} takes {format_size(size)}, {too_large}; {fix}")
        number += 1  # the matrices fit, but not with the graph around them
    luts = map(_commonest_palette, ([embeddings], chunks, [head]))
    meta = parts.Meta("", signature.context, signature.max_query, number, count, *luts)
    return Program([embeddings, *chunks, head], meta)


def _spread(depth: int, number: int) -> list[range]:
    """The layers of each of ``number`` chunks."""
    cuts = [depth * index // number for index in range(number + 1)]
    return [range(start, stop) for start, stop in pairwise(cuts)]


def _fewest_chunks(plan: ExportPlan, limit: int, most: int) -> int:
    """By the size of their matrices."""
    sizes = [plan.layer_bytes(index) for index in range(len(plan.arch.layers))]
    for number in range(1, most):
        if all(sum(sizes[i] for i in layers) <= limit for layers in _spread(len(sizes), number)):
            return number
    return most


class _Builder:
    def __init__(self, plan: ExportPlan, scales: list[Scales]) -> None:
        self.plan, self.scales = plan, scales
        self.arch, self.tensors, self.signature = plan.arch, plan.tensors, plan.signature

    def _start_file(self) -> tuple[MilGraph, Decoder]:
        g = new_graph(self.plan.opset, self.plan.policy, engine=True)
        return g, Decoder(g, self.arch, self.tensors)

    def embeddings(self) -> File:
        g, net = self._start_file()

        def body(inputs: Mapping[str, Value]) -> dict[str, Value]:
            # Swift leaves the padding of a batch unset.
            ids = g.minimum(x=g.maximum(x=inputs[parts.IDS], y=0), y=self.arch.vocab - 1)
            return {
                parts.HIDDEN: decoder.embed(net, g.lookup(self.tensors.table, ids), self.scales)
            }

        ids = ("int32", (1, Choice((1, self.signature.max_query))))
        return build_file(g, {"main": {parts.IDS: ids}}, body)

    def chunk(self, layers: range) -> File:
        context = self.signature.context
        g, net = self._start_file()

        def body(inputs: Mapping[str, Value]) -> dict[str, Value]:
            sequence, x = Batched(net, inputs, context), inputs[parts.HIDDEN]
            return {parts.OUTPUT: decoder.run_layers(net, sequence, x, self.scales, layers)}

        sizes = {parts.INFER: 1, parts.PREFILL: self.signature.max_query}
        inputs = {
            name: parts.chunk_inputs(n, self.arch.hidden, context) for name, n in sizes.items()
        }
        return build_file(g, inputs, body, self.signature.states)

    def head(self, count: int) -> File:
        """Its ops treat positions alike, whatever their number: `coreml-run` relies on that."""
        head, vocab = self.tensors.head, self.arch.vocab
        width = math.ceil(vocab / count / limits.PALETTE_GROUP) * limits.PALETTE_GROUP
        g, net = self._start_file()

        def body(inputs: Mapping[str, Value]) -> dict[str, Value]:
            x, outputs = inputs[parts.HIDDEN], {}
            weights: list[ModuleWeight | Tier] = [head]
            if isinstance(head, Tiered) and g.keeps(head):
                x, weights = g.transformed(x, head), [*head.tiers]
            for number, start in enumerate(range(0, count * width, width), 1):
                pieces = tuple(_product(g, x, k) for k in _kernels(weights, start, width))
                y = g.concat(values=pieces, axis=-1) if len(pieces) > 1 else pieces[0]
                y = decoder.capped(net, y)
                if short := width - y.shape[-1]:
                    y = g.pad(x=y, pad=[0, short], constant_val=MASKED)
                outputs[f"logits{number}"] = y
            return outputs

        return build_file(g, {"main": {parts.HIDDEN: ("float16", (1, 1, self.arch.hidden))}}, body)


def _product(g: MilGraph, x: Value, kernel: Kernel) -> Value:
    y = g.linear(x=x, weight=kernel)
    if isinstance(kernel.weight, Tier) and (scale := kernel.weight.scale_after) is not None:
        return g.mul(x=y, y=scale[kernel.start : kernel.stop])
    return y


def _kernels(weights: Iterable[ModuleWeight | Tier], start: int, count: int) -> Iterator[Kernel]:
    """Some rows of weights that are stacked."""
    for weight in weights:
        first, last = max(start, 0), min(start + count, weight.shape[0])
        if first < last:
            yield Kernel(weight, first, last)
        start -= weight.shape[0]


def _commonest_palette(files: Iterable[File]) -> int | None:
    sizes: Counter[int] = Counter()
    kept = {c.matrix for file in files for c in file.conversions if c.target.kind == "palette"}
    tiers = [tier for weight in kept if isinstance(weight, Tiered) for tier in weight.tiers]
    for tier in tiers:
        if tier.grid == "palette":
            sizes[tier.bits] += math.prod(tier.shape)
    return max(sorted(sizes), key=lambda bits: sizes[bits], default=None)
