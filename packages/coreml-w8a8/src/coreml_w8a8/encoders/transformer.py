"""An encoder from token ids to hidden states, top to bottom."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from coreml_export_llm.network.ops import Value
from coreml_w8a8.encoders.attention import Attention
from coreml_w8a8.encoders.families import Family
from coreml_w8a8.encoders.headroom import measure_scales
from coreml_w8a8.encoders.layers import Layers, floats, norm
from coreml_w8a8.encoders.tokens import Tokens
from manifest_common import Row

# A branch, from its input, its layer and the scale at which its output is held.
_Inner = Callable[[Value, Any, float], Value]


class Transformer:
    def __init__(self, layers: Layers, family: Family, tokens: Tokens) -> None:
        self.layers, self.family, self.tokens = layers, family, tokens
        self.g, self.streamed = layers.g, layers.streamed
        self.base, self.config = self.streamed.body, self.streamed.model.config
        self.attend = Attention(self.g, family, self.base, tokens)
        self.held = 1.0  # the residual stream is this many times its true size

    def hidden_states(self, probes: Sequence[Row]) -> Value:
        """[1, S, hidden]. `probes` show how large the values get."""
        g, family, layers = self.g, self.family, list(self._layers())
        modules = [layer for _, layer in layers]
        scales = measure_scales(self.streamed, family, modules, probes, g.for_engine)
        x = embedded = self._embed()
        conv = getattr(self.base.encoder, "conv", None) if family.relative else None
        for index, (block, layer) in enumerate(layers):
            self.streamed.load(block)
            with g.within(f"layer_{index}."):
                held = scales[layer]
                attention_norm = layer.get_submodule(family.attention_norm)
                mlp_norm = layer.get_submodule(family.mlp_norm)
                x = self._branch(x, self._attention, layer, held, attention_norm, "attention_norm")
                x = self._branch(x, self._mlp, layer, held, mlp_norm, "mlp_norm")
            if conv and index == 0:
                x = self._convolve(embedded, x, conv)
        if family.final_norm:
            x = norm(g, x, self.base.get_submodule(family.final_norm), "final_norm", self.held)
        return x

    def _layers(self) -> Iterator[tuple[str, Any]]:
        """Each layer in the order run, after the path of its block. ALBERT's come repeatedly."""
        blocks: list[tuple[str, Any]] = list(self.streamed.blocks.items())
        if self.config.model_type != "albert":
            yield from blocks
            return
        depth = self.config.num_hidden_layers
        for index in range(depth):
            path, group = blocks[int(index / (depth / len(blocks)))]
            yield from ((path, layer) for layer in group.albert_layers)

    def _embed(self) -> Value:
        g, family, tokens, tables = self.g, self.family, self.tokens, self.base.embeddings
        look_up, linear = self.layers.look_up, self.layers.linear
        x = look_up(self.base.get_submodule(family.words), "word_embeddings", tokens.ids)
        types = getattr(tables, "token_type_embeddings", None)
        if "token_type_ids" in tokens.inputs:
            type_ids = tokens.inputs["token_type_ids"]
            x = g.add(x=x, y=look_up(types, "token_type_embeddings", type_ids))
        elif types is not None:
            x = g.add(x=x, y=g.constant(floats(types.weight[0]), "token_type"))
        learned = getattr(tables, "position_embeddings", None)
        if family.positions == "after-padding":
            # Counted on the mask, not on the pad id, so that any id may fill the padding.
            count = g.mul(x=g.cumsum(x=tokens.real, axis=1), y=tokens.real)
            indices = g.add(x=count, y=tables.padding_idx)
            rows = tokens.longest + tables.padding_idx + 1
            x = g.add(x=x, y=look_up(learned, "position_embeddings", indices, rows))
        elif learned is not None:
            x = g.add(x=x, y=tokens.by_position(floats(learned.weight), "positions"))
        if early := getattr(tables, "embed_proj", None):  # DeBERTa widens before the norm
            x = linear(x, early, "embeddings_widening")
        x = norm(g, x, self.base.get_submodule(family.embeddings_norm), "embeddings_norm")
        if widening := dict(self.base.named_modules()).get(family.widening):
            x = linear(x, widening, "embeddings_widening")
        return x

    def _branch(
        self, x: Value, inner: _Inner, layer: Any, held: float, own_norm: Any, name: str
    ) -> Value:
        """Add the attention or the MLP to the stream, with its norm before or after."""
        g = self.g
        if not self.family.final_norm:
            y = inner(x, layer, held)
            return norm(g, g.add(x=g.scaled(x, held), y=y), own_norm, name, held)
        y = inner(norm(g, x, own_norm, name, self.held), layer, held)
        x = g.add(x=g.scaled(x, held / self.held), y=y)
        self.held = held
        return x

    def _attention(self, x: Value, layer: Any, held: float) -> Value:
        query, key, value = self._project(x, layer, self.family.qkv, ["query", "key", "value"])
        y = self.g.scaled(self.attend(query, key, value, layer), held)
        return self._project(y, layer, [self.family.attention_out], ["attention_out"], held)[0]

    def _mlp(self, x: Value, layer: Any, held: float) -> Value:
        g, family = self.g, self.family
        activation = getattr(self.config, family.activation_field)
        if family.gated:
            gate, up = self._project(x, layer, family.mlp_in, ["mlp_gate", "mlp_in"])
            # Scaled before the product, which is the first value that can overflow.
            y = g.mul(x=g.activate(gate, activation), y=g.scaled(up, held))
        else:
            (y,) = self._project(x, layer, family.mlp_in, ["mlp_in"])
            y = g.scaled(g.activate(y, activation), held)
        return self._project(y, layer, [family.mlp_out], ["mlp_out"], held)[0]

    def _project(
        self, x: Value, layer: Any, paths: Sequence[str], roles: list[str], held: float = 1
    ) -> list[Value]:
        modules = [layer.get_submodule(path) for path in paths]
        return self.layers.linears(x, modules, roles, held)

    def _convolve(self, embedded: Value, x: Value, module: Any) -> Value:
        """DeBERTa-v2 adds a convolution of the embeddings to its first layer's output."""
        g = self.g
        # Padding becomes zeros, as past the end of a text.
        y = g.mul(x=embedded, y=g.expand_dims(x=self.tokens.mask, axes=[2]))
        y = g.conv(
            x=g.transpose(x=y, perm=[0, 2, 1]),
            weight=floats(module.conv.weight),
            bias=floats(module.conv.bias),
            pad_type="same",
            groups=module.conv.groups,
            name="conv",
        )
        y = g.transpose(x=g.activate(y, module.conv_act), perm=[0, 2, 1])
        return norm(g, g.add(x=x, y=y), module.LayerNorm, "conv_norm")
