"""The decoder, top to bottom."""

from __future__ import annotations

import math
from collections.abc import Iterable

from coreml_export_llm.network.mixers.attention import attend
from coreml_export_llm.network.mixers.convolution import gated_convolution
from coreml_export_llm.network.mixers.delta import gated_delta
from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.ops import Value
from coreml_export_llm.network.rescaling import Scales
from coreml_export_llm.network.sequence import Sequence
from coreml_export_llm.source.architecture import Attention, Conv, Layer


class _Stream:
    """The residual stream, held at ``held`` times its true size. Each layer adds two branches."""

    def __init__(self, net: Decoder, value: Value, scales: list[Scales], first_layer: int) -> None:
        self.net, self.g, self.value, self.scales = net, net.g, value, scales
        self.held = scales[max(2 * first_layer - 1, 0)].stream

    @property
    def inner(self) -> float:
        return self.scales[self.g.branch].inner

    def normed(self, module: str | None, readers: Iterable[str]) -> Value:
        """A branch's input, which is the stream itself in a family that has no norm there."""
        if module is None:
            self.g.watch("unscaled", self.value)
            return self.g.scaled(self.value, 1 / self.held)
        return self.net.norm_for(readers, self.value, module, self.held)

    def add(self, x: Value, module: str, bias: bool, post_norm: str | None) -> None:
        """Project ``x``, which is held at ``inner`` times its size, and add it."""
        net, g = self.net, self.g
        inner, held = self.inner, self.scales[g.branch].stream
        g.watch("inner", x)
        x = net.project(x, module, net.arch.hidden, bias, inner, site="inner")
        gain = held * net.arch.residual_scale
        x = net.norm(x, post_norm, inner, gain) if post_norm else g.scaled(x, gain / inner)
        g.watch("stream", x)
        self.value = g.add(x=g.scaled(self.value, held / self.held), y=x)
        g.watch("stream", self.value)
        self.held = held


def decode(net: Decoder, sequence: Sequence, scales: list[Scales]) -> Value:
    """Token ids [1, Q] to the head's input [1, Q, hidden]."""
    rows = net.g.lookup(net.tensors.table, sequence.ids)
    x = embed(net, rows, scales)
    per_layer = _per_layer_inputs(net, sequence, rows) if net.arch.per_layer_width else None
    return run_layers(net, sequence, x, scales, range(len(net.arch.layers)), per_layer)


def embed(net: Decoder, rows: Value, scales: list[Scales]) -> Value:
    """The table's rows to the first layer's input."""
    return net.g.scaled(rows, net.arch.embedding_scale * scales[0].stream)


def run_layers(
    net: Decoder,
    sequence: Sequence,
    x: Value,
    scales: list[Scales],
    layers: range,
    per_layer: Value | None = None,
) -> Value:
    """The stream [1, Q, hidden] through some layers, and after the last one the final norm."""
    g, arch, names = net.g, net.arch, net.arch.family.names
    if names.positions and layers.start == 0:
        table = net.vector(f"{names.positions}.weight", arch.max_positions, arch.hidden)
        learned = g.gather(x=table[: sequence.context], indices=sequence.positions, axis=0)
        x = g.add(x=x, y=g.scaled(learned, scales[0].stream))
    stream = _Stream(net, x, scales, layers.start)
    for index in layers:
        layer = arch.layers[index]
        with g.within(f"{names.layers}.{index}."):
            g.branch = 2 * index
            _mix(net, sequence, stream, layer)
            g.branch += 1
            width = arch.shared_mlp if isinstance(layer, Attention) and layer.shared else arch.mlp
            x = _expand(net, stream.normed(names.mlp_norm, names.mlp_in), width, stream.inner)
            stream.add(x, names.mlp_out, arch.mlp_bias, names.mlp_post_norm)
            if per_layer is not None:
                _add_own_input(net, stream, per_layer, index)
            if arch.family.layer_scalar:
                stream.value = g.scaled(stream.value, float(net.vector("layer_scalar", 1)[0]))
                g.watch("stream", stream.value)
    if layers.stop < len(arch.layers):
        return stream.value
    # The head is linear, so dividing the logits is free here.
    gain = arch.logit_scale / (arch.logit_cap or 1)
    return net.norm(stream.value, names.final_norm, stream.held, gain)


def _mix(net: Decoder, sequence: Sequence, stream: _Stream, layer: Layer) -> None:
    """Add the branch that reads other tokens."""
    g, names = net.g, net.arch.family.names
    x = stream.normed(names.mixer_norm, names.qkv if isinstance(layer, Attention) else ())
    if isinstance(layer, Attention):
        x = attend(net, sequence, layer, x, stream.scales[g.branch].wide_scores)
        x = g.scaled(x, stream.inner)
        stream.add(x, names.attention_out, net.arch.out_bias, names.mixer_post_norm)
    elif isinstance(layer, Conv):
        x = gated_convolution(net, sequence, layer, x, stream.inner)
        stream.add(x, "conv.out_proj", layer.bias, None)
    else:
        x = g.scaled(gated_delta(net, sequence, layer, x), stream.inner)
        stream.add(x, "linear_attn.out_proj", False, None)


def logits(net: Decoder, x: Value) -> Value:
    """The head's input to logits [1, Q, vocabulary]."""
    return capped(net, net.g.product(x, net.tensors.head, "lm_head"))


def capped(net: Decoder, x: Value) -> Value:
    return net.g.soft_cap(x, net.arch.logit_cap) if net.arch.logit_cap else x


def _per_layer_inputs(net: Decoder, sequence: Sequence, rows: Value) -> Value:
    """Gemma 4's [1, Q, layers * width]: a second table's rows, plus a projection of the first's.

    The embedding's scale and the projection's cancel, so this starts from the stored rows.
    """
    g = net.g
    depth, width = len(net.arch.layers), net.arch.per_layer_width
    x = net.project(rows, "per_layer_model_projection", depth * width)
    x = g.reshape(x=x, shape=[1, -1, depth, width])
    x = net.norm(x, "per_layer_projection_norm", gain=math.sqrt(1 / 2))
    own = g.scaled(g.lookup(net.tensors.per_layer_table, sequence.ids), math.sqrt(width / 2))
    return g.add(x=g.reshape(x=x, shape=[1, -1, depth * width]), y=own)


def _add_own_input(net: Decoder, stream: _Stream, per_layer: Value, index: int) -> None:
    g, width = net.g, net.arch.per_layer_width
    gate = g.scaled(net.project(stream.value, "per_layer_input_gate", width), 1 / stream.held)
    own = g.scaled(g.cut(per_layer, -1, index * width, (index + 1) * width), stream.inner)
    x = g.mul(x=net.activate(gate), y=own)
    stream.add(x, "per_layer_projection", False, "post_per_layer_input_norm")


def _expand(net: Decoder, x: Value, width: int, scale: float) -> Value:
    """The MLP up to its last projection, times ``scale``."""
    g = net.g
    arch, modules = net.arch, net.arch.family.names.mlp_in
    if not arch.family.gated_mlp:
        return g.scaled(net.activate(net.project(x, modules[0], width, arch.mlp_bias)), scale)
    if len(modules) == 1:
        fused = net.project(x, modules[0], 2 * width, arch.mlp_bias)
        gate, up = g.split(x=fused, split_sizes=[width, width], axis=-1)
    else:
        gate, up = (net.project(x, module, width, arch.mlp_bias) for module in modules)
    # Scaled before the product, which is the first value that can overflow.
    return g.mul(x=net.activate(gate), y=g.scaled(up, scale))
