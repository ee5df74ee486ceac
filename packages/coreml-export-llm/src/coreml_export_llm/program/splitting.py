"""Build the decoder as ANEMLL's parts: embeddings, chunks of layers and a split head."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import coreml_run
from ckpt_run.format.palettes import INT8_BITS
from coreml_export_llm.network import decoder, palettes
from coreml_export_llm.network.batched import Batched
from coreml_export_llm.network.decoder import Scales
from coreml_export_llm.network.graph import Value
from coreml_export_llm.network.sequence import HIDDEN as MASKED
from coreml_export_llm.program.assembly import File, Program, add_function
from coreml_export_llm.program.compression import Conversion, Policy
from coreml_export_llm.program.interfaces import Choice, Inputs, Signature
from coreml_export_llm.source.architecture import Architecture
from coreml_export_llm.source.tensors import Kernel, Matrix, Palette, Tensors, Tier
from coreml_run.mlpackage import limits, parts
from coreml_run.mlpackage.saving import program_to_spec
from manifest_common import ToolError
from manifest_common.disk.sizes import format_size

_OPSET = 18
_ROOM = 2**16  # for a package's metadata and manifest

# Given a graph and a function's inputs, its outputs by name.
_Body = Callable[[Any, Mapping[str, Value]], Mapping[str, Value]]


def build_parts(
    arch: Architecture, tensors: Tensors, signature: Signature, policy: Policy, scales: list[Scales]
) -> Program:
    """Without ``signature.chunks``, the fewest chunks that keep every file under the limit."""
    builder, depth = _Builder(arch, tensors, signature, policy, scales), len(arch.layers)
    count = math.ceil(arch.vocab / limits.MAX_WIDTH)
    embeddings, head = builder.embeddings(), builder.head(count)
    limit = limits.MAX_FILE_BYTES - _ROOM
    too_large = f"over the {limits.MAX_FILE_BYTES / 1e6:g} MB that a file may have on iOS"
    if (size := max(embeddings.size, head.size)) > limit:
        raise ToolError(
            f"the table takes {format_size(size)}, {too_large}, and cannot be split; "
            "use --embedding-weights int8, a palette checkpoint, or `ckpt-prune vocab`"
        )
    most, number = min(depth, parts.MAX_CHUNKS), signature.chunks or 1
    while True:
        cuts = [depth * index // number for index in range(number + 1)]
        chunks = [builder.chunk(range(start, stop)) for start, stop in pairwise(cuts)]
        if (size := max(chunk.size for chunk in chunks)) <= limit:
            break
        if signature.chunks or number == most:
            fix = "leave out --chunks" if number < most else "use smaller --weights"
            raise ToolError(f"a chunk of {number} takes {format_size(size)}, {too_large}; {fix}")
        number = min(max(number + 1, math.ceil(sum(c.size for c in chunks) / limit)), most)
    luts = map(_commonest_palette, ([embeddings], chunks, [head]))
    meta = parts.Meta("", signature.context, signature.max_query, number, count, *luts)
    return Program([embeddings, *chunks, head], _OPSET, meta)


@dataclass(frozen=True)
class _Builder:
    arch: Architecture
    tensors: Tensors
    signature: Signature
    policy: Policy
    scales: list[Scales]

    def embeddings(self) -> File:
        def body(g: Any, inputs: Mapping[str, Value]) -> dict[str, Value]:
            # Swift leaves the padding of a batch unset.
            ids = g.minimum(x=g.maximum(x=inputs[parts.IDS], y=0), y=self.arch.vocab - 1)
            return {parts.HIDDEN: decoder.embed(g, g.lookup(self.tensors.table, ids), self.scales)}

        ids = ("int32", (1, Choice((1, self.signature.max_query))))
        return self._file({"main": {parts.IDS: ids}}, body)

    def chunk(self, layers: range) -> File:
        context = self.signature.context

        def body(g: Any, inputs: Mapping[str, Value]) -> dict[str, Value]:
            sequence, x = Batched(g, inputs, context), inputs[parts.HIDDEN]
            return {parts.OUTPUT: decoder.run_layers(g, sequence, x, self.scales, layers)}

        sizes = {parts.INFER: 1, parts.PREFILL: self.signature.max_query}
        inputs = {
            name: parts.chunk_inputs(n, self.arch.hidden, context) for name, n in sizes.items()
        }
        return self._file(inputs, body, self.signature.states)

    def head(self, count: int) -> File:
        """Its ops treat positions alike, whatever their number: `coreml-run` relies on that."""
        head, vocab = self.tensors.head, self.arch.vocab
        width = math.ceil(vocab / count / limits.PALETTE_GROUP) * limits.PALETTE_GROUP

        def body(g: Any, inputs: Mapping[str, Value]) -> dict[str, Value]:
            x, outputs = inputs[parts.HIDDEN], {}
            weights: list[Matrix | Tier] = [head]
            if isinstance(head, Palette) and g.keeps(head):
                x, weights = palettes.transformed(g, x, head), [*head.tiers]
            for number, start in enumerate(range(0, count * width, width), 1):
                pieces = tuple(g.linear(x=x, weight=k) for k in _kernels(weights, start, width))
                y = decoder.capped(g, g.concat(values=pieces, axis=-1) if pieces[1:] else pieces[0])
                if short := width - y.shape[-1]:
                    y = g.pad(x=y, pad=[0, short], constant_val=MASKED)
                outputs[f"logits{number}"] = y
            return outputs

        return self._file({"main": {parts.HIDDEN: ("float16", (1, 1, self.arch.hidden))}}, body)

    def _file(
        self,
        functions: Mapping[str, Inputs],
        body: _Body,
        states: Mapping[str, tuple[int, ...]] | None = None,
    ) -> File:
        coreml_run.import_coremltools()
        from coremltools.converters.mil import mil

        from coreml_export_llm.program.engine_graph import EngineGraph

        g = EngineGraph(self.arch, self.tensors, self.policy, _OPSET)

        def outputs(inputs: Mapping[str, Value]) -> dict[str, Value]:
            g.begin_function()
            return {name: g.rows(value) for name, value in body(g, inputs).items()}

        program = mil.Program()
        for name, inputs in functions.items():
            add_function(program, name, inputs, states or {}, _OPSET, outputs)
        program.default_function_name = next(iter(functions))
        program.export_as_multifunction = len(functions) > 1
        return File(program_to_spec(program, g.weights, g.placed), g.weights, g.conversions)


def _kernels(weights: Iterable[Matrix | Tier], start: int, count: int) -> Iterator[Kernel]:
    """Some rows of weights that are stacked."""
    for weight in weights:
        first, last = max(start, 0), min(start + count, weight.shape[0])
        if first < last:
            yield Kernel(weight, first, last)
        start -= weight.shape[0]


def _commonest_palette(files: Iterable[File]) -> int | None:
    sizes: Counter[int] = Counter()
    conversions: Iterable[Conversion] = (c for file in files for c in file.conversions)
    for weight in {c.matrix for c in conversions if c.target.kind == "palette"}:
        for tier in weight.tiers if isinstance(weight, Palette) else ():
            sizes[tier.bits] += math.prod(tier.shape) * (tier.bits != INT8_BITS)
    return max(sorted(+sizes), key=sizes.__getitem__, default=None)
