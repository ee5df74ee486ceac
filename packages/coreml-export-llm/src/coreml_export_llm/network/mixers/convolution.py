"""Convolutions over the last few tokens: LFM2's mixer, and the first step of the delta rule."""

from __future__ import annotations

from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.ops import Value
from coreml_export_llm.network.sequence import Sequence
from coreml_export_llm.source.architecture import Conv, Delta


def gated_convolution(
    net: Decoder, sequence: Sequence, layer: Conv, x: Value, scale: float
) -> Value:
    """[1, Q, hidden] to the same shape, times ``scale``, up to the output projection."""
    g = net.g
    fused = net.project(x, "conv.in_proj", 3 * layer.channels, layer.bias)
    before, after, x = g.split(x=fused, split_sizes=[layer.channels] * 3, axis=-1)
    x = g.mul(x=g.scaled(sequence.without_padding(before), scale), y=x)
    g.watch("inner", x)
    x = convolve(net, sequence, layer, x, "conv.conv")
    if layer.bias:
        x = g.add(x=x, y=net.vector("conv.conv.bias", layer.channels) * scale)
    g.watch("inner", x)
    return g.mul(x=after, y=x)


def convolve(net: Decoder, sequence: Sequence, layer: Conv | Delta, x: Value, module: str) -> Value:
    """Each channel of [1, Q, channels], over its token and the few before it."""
    g = net.g
    history = sequence.recall("convState", layer.slot, (1, layer.kernel - 1, layer.channels))
    x = g.concat(values=(history, x), axis=1)
    if sequence.stateful:
        sequence.keep("convState", layer.slot, g.cut(x, 1, 1 - layer.kernel, None))
    weight = net.vector(f"{module}.weight", layer.channels, 1, layer.kernel)
    x = g.conv(x=g.transpose(x=x, perm=[0, 2, 1]), weight=weight, groups=layer.channels)
    return g.transpose(x=x, perm=[0, 2, 1])
