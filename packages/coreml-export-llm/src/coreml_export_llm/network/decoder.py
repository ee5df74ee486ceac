"""The decoder, top to bottom."""

from __future__ import annotations

from dataclasses import dataclass

from coreml_export_llm.network.graph import Graph, Value
from coreml_export_llm.network.mixers.attention import attend
from coreml_export_llm.network.mixers.delta import gated_delta
from coreml_export_llm.network.sequence import Sequence
from coreml_export_llm.source.architecture import Attention


@dataclass(frozen=True)
class Scales:
    """Powers of two at which one branch holds its values, so that they fit float16."""

    inner: float = 1.0  # the input and output of the branch's last projection
    stream: float = 1.0  # the residual stream, once the branch is added
    wide_scores: bool = False  # attention scores cannot be scaled, so they take float32


class _Stream:
    """The residual stream, held at ``held`` times its true size. Each layer adds two branches."""

    def __init__(self, g: Graph, value: Value, scales: list[Scales]) -> None:
        self.g, self.value, self.scales = g, value, scales
        self.held = scales[0].stream

    @property
    def inner(self) -> float:
        return self.scales[self.g.branch].inner

    def normed(self, module: str, gain: float = 1.0) -> Value:
        return self.g.norm(self.value, module, self.held, gain)

    def add(self, x: Value, module: str, bias: bool, post_norm: str | None) -> None:
        """Project ``x``, which is held at ``inner`` times its size, and add it."""
        g, inner, held = self.g, self.inner, self.scales[self.g.branch].stream
        g.watch("inner", x)
        x = g.project(x, module, g.arch.hidden, bias * inner)
        g.watch("inner", x)
        gain = held * g.arch.residual_scale
        x = g.norm(x, post_norm, inner, gain) if post_norm else g.scaled(x, gain / inner)
        g.watch("stream", x)
        self.value = g.add(x=g.scaled(self.value, held / self.held), y=x)
        g.watch("stream", self.value)
        self.held = held
        g.branch += 1


def decode(g: Graph, sequence: Sequence, scales: list[Scales]) -> Value:
    """Token ids [1, Q] to the head's input [1, Q, hidden]."""
    arch, names = g.arch, g.arch.family.names
    g.branch = 0
    stream = _Stream(g, _embed(g, sequence, scales[0].stream), scales)
    for index, layer in enumerate(arch.layers):
        slot = sum(type(earlier) is type(layer) for earlier in arch.layers[:index])
        with g.within(f"{names.layers}.{index}."):
            x = stream.normed(names.mixer_norm)
            if isinstance(layer, Attention):
                x = attend(g, sequence, layer, slot, x, scales[g.branch].wide_scores)
                x = g.scaled(x, stream.inner)
                stream.add(x, names.attention_out, arch.out_bias, names.mixer_post_norm)
            else:
                x = g.scaled(gated_delta(g, sequence, layer, slot, x), stream.inner)
                stream.add(x, "linear_attn.out_proj", False, None)
            x = _expand(g, stream.normed(names.mlp_norm), stream.inner)
            stream.add(x, names.mlp_out, arch.mlp_bias, names.mlp_post_norm)
    # The head is linear, so dividing the logits is free here.
    return stream.normed(names.final_norm, arch.logit_scale / (arch.logit_cap or 1))


def logits(g: Graph, x: Value) -> Value:
    """The head's input to logits [1, Q, vocabulary]."""
    x = g.product(x, g.tensors.head, "lm_head")
    return g.soft_cap(x, g.arch.logit_cap) if g.arch.logit_cap else x


def _embed(g: Graph, sequence: Sequence, held: float) -> Value:
    arch = g.arch
    x = g.lookup(g.tensors.table, sequence.ids)
    x = g.scaled(x, arch.embedding_scale * held)
    if learned := arch.family.names.positions:
        table = g.vector(f"{learned}.weight", arch.max_positions, arch.hidden)[: sequence.context]
        x = g.add(x=x, y=g.scaled(g.gather(x=table, indices=sequence.positions, axis=0), held))
    return x


def _expand(g: Graph, x: Value, scale: float) -> Value:
    """The MLP up to its last projection, times ``scale``."""
    arch, modules = g.arch, g.arch.family.names.mlp_in
    if not arch.family.gated_mlp:
        return g.scaled(g.activate(g.project(x, modules[0], arch.mlp, arch.mlp_bias)), scale)
    if len(modules) == 1:
        fused = g.project(x, modules[0], 2 * arch.mlp, arch.mlp_bias)
        gate, up = g.split(x=fused, split_sizes=[arch.mlp, arch.mlp], axis=-1)
    else:
        gate, up = (g.project(x, module, arch.mlp, arch.mlp_bias) for module in modules)
    # Scaled before the product, which is the first value that can overflow.
    return g.mul(x=g.activate(gate), y=g.scaled(up, scale))
