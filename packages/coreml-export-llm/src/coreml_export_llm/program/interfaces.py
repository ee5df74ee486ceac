"""The ways to call a package: their inputs, their states and the system that they need."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ckpt_run.device_memory import DELTA_CHUNK, ENGINE_BATCH, Call, aligned
from coreml_export_llm.network.batched import STATE, Batched
from coreml_export_llm.network.sequence import Cached, Padded, SwiftCached
from coreml_export_llm.options import DEFAULT_CONTEXT, MIN_CONTEXT, ExportOptions, Interface, Logits
from coreml_export_llm.source.architecture import Architecture
from coreml_run.mlpackage import parts
from coreml_run.mlpackage.limits import MAX_WIDTH
from manifest_common import ToolError

OUTPUT = "logits"


@dataclass(frozen=True)
class Range:
    """A flexible dimension. Equal names mean equal sizes."""

    name: str
    low: int
    high: int


@dataclass(frozen=True)
class Choice:
    """A last dimension that takes one of these sizes, the first by default."""

    sizes: tuple[int, ...]


Inputs = Mapping[str, tuple[str, tuple[int | Range | Choice, ...]]]  # name: numpy type, shape


@dataclass(frozen=True)
class Signature:
    interface: Interface
    context: int
    max_query: int
    inputs: Inputs
    states: Mapping[str, tuple[int, ...]]  # all float16
    sequence: type[Cached] | type[Padded] | type[Batched]
    logits: Logits = "all"
    chunks: int | None = None  # for anemll, if their number was asked for
    fused_attention: bool = False

    @property
    def largest_call(self) -> Call:
        one_row = self.logits == "last" or self.interface == "anemll"
        return Call(self.context, self.max_query, 1 if one_row else self.max_query)

    def state_bytes(self, *names: str) -> int:
        return sum(2 * math.prod(self.states[name]) for name in names if name in self.states)


def choose_signature(
    arch: Architecture, options: ExportOptions, fitted_context: int | None = None
) -> Signature:
    """``fitted_context`` is the one that the checkpoint's budget assumed."""
    interface = options.interface
    usual = max(fitted_context or DEFAULT_CONTEXT[interface], MIN_CONTEXT)
    context = options.context or min(usual, arch.max_positions)
    if context > arch.max_positions:
        raise ToolError(
            f"--context {context} is past the model's max_position_embeddings of "
            f"{arch.max_positions}; choose a shorter one"
        )
    if interface in ("swift-transformers", "anemll") and (switch := arch.rope_switch(context)):
        if options.context or switch < MIN_CONTEXT:
            raise ToolError(
                f"LongRoPE needs the text fed again once it passes {switch} tokens, which "
                f"{interface} does not do; use --context {switch}, or another --interface"
            )
        context = switch
    if interface == "anemll":
        return _for_anemll(arch, options, context)
    if interface == "logits":
        fixed = ("int32", (1, context))
        inputs = {"input_ids": fixed, "attention_mask": fixed}
        return Signature(interface, context, context, inputs, {}, Padded)
    if arch.delta_layers and interface == "swift-transformers":
        raise ToolError(
            f"{arch.family.title} takes at most {DELTA_CHUNK} tokens a call, and "
            "swift-transformers sends a whole prompt at once; use another --interface"
        )
    query = Range("query", 1, min(DELTA_CHUNK, context) if arch.delta_layers else context)
    mask: tuple[int | Range, ...] = (1, 1, query, Range("end", 1, context))
    if interface == "swift-transformers":
        mask = (1, 1, 1, Range("end", 2, context + 1))
    return Signature(
        interface,
        context,
        query.high,
        {"inputIds": ("int32", (1, query)), "causalMask": ("float16", mask)},
        _states(arch, context),
        Cached if interface == "stateful" else SwiftCached,
        options.logits,
        fused_attention=not (options.decompose_attention or arch.attention_cap),
    )


def _for_anemll(arch: Architecture, options: ExportOptions, context: int) -> Signature:
    """The inputs are those of a chunk's prefill."""
    obstacle = None
    if arch.recurrent:
        obstacle = (
            "keeps a running state, which the clients' padding and repeated token would spoil"
        )
    elif arch.per_layer_width:
        obstacle = "looks up the token ids in every layer, and the clients give a chunk none"
    elif context < ENGINE_BATCH and not options.context:
        obstacle = f"takes {context} tokens here, and the clients send {ENGINE_BATCH} at a time"
    if obstacle:
        raise ToolError(
            f"--interface anemll cannot run {arch.family.title} ({arch.model_type}): it "
            f"{obstacle}; use --interface stateful"
        )
    if (options.chunks or 1) > len(arch.layers):
        raise ToolError(f"--chunks {options.chunks} is more than the {len(arch.layers)} layers")
    whole = min(context - context % ENGINE_BATCH, MAX_WIDTH)
    if options.context and context != whole:
        raise ToolError(
            f"--interface anemll needs a --context that is a multiple of {ENGINE_BATCH}, up to "
            f"{MAX_WIDTH}, such as {max(whole, ENGINE_BATCH)}"
        )
    states = {STATE: _aligned((2 * arch.cache_rows, arch.kv_heads, whole, arch.head_dim))}
    inputs = parts.chunk_inputs(ENGINE_BATCH, arch.hidden, whole)
    return Signature("anemll", whole, ENGINE_BATCH, inputs, states, Batched, chunks=options.chunks)


def _states(arch: Architecture, context: int) -> dict[str, tuple[int, ...]]:
    cache = (arch.cache_rows, 1, arch.kv_heads, context, arch.head_dim)
    shapes: dict[str, tuple[int, ...]] = {"keyCache": cache, "valueCache": cache}
    if arch.recurrent:
        first = arch.recurrent[0]
        shapes["convState"] = (len(arch.recurrent), 1, first.kernel - 1, first.channels)
    if arch.delta_layers:
        count, layer = len(arch.delta_layers), arch.delta_layers[0]
        shapes["recurrentState"] = (count, 1, layer.value_heads, layer.key_dim, layer.value_dim)
    return {name: _aligned(shape) for name, shape in shapes.items()}


def _aligned(shape: tuple[int, ...]) -> tuple[int, ...]:
    *outer, width = shape
    return *outer, aligned(width)
