"""An encoder from token ids to hidden states, top to bottom."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb

from ckpt_run.running.loading import StreamedModel
from coreml_w8a8.encoders.attention import Attention
from coreml_w8a8.encoders.families import Family
from coreml_w8a8.encoders.headroom import measure_scales
from coreml_w8a8.encoders.layers import Affine, Var, activate, half, linear, norm, scaled
from coreml_w8a8.encoders.tokens import Tokens
from manifest_common import Row


class Transformer:
    def __init__(self, family: Family, streamed: StreamedModel, tokens: Tokens) -> None:
        self.family, self.streamed, self.tokens = family, streamed, tokens
        self.base, self.config = streamed.body, streamed.model.config
        self.attend = Attention(family, self.base, tokens)
        self.held = 1.0  # the residual stream is this many times its true size
        self._matrices: dict[tuple[Any, str], Var] = {}

    def hidden_states(self, probes: Sequence[Row]) -> Var:
        """[1, S, hidden]. `probes` show how large the values get."""
        family, layers = self.family, list(self._layers())
        scales = measure_scales(self.streamed, family, [layer for _, layer in layers], probes)
        x = embedded = self._embed()
        conv = getattr(self.base.encoder, "conv", None) if family.relative else None
        for index, (block, layer) in enumerate(layers):
            self.streamed.load(block)
            name, held = f"layer_{index}", scales[layer]
            x = self._branch(x, layer, name, held, "attention", self._attention)
            x = self._branch(x, layer, name, held, "mlp", self._mlp)
            if conv and index == 0:
                x = self._convolve(embedded, x, conv)
        if family.final_norm:
            x = norm(x, self.base.get_submodule(family.final_norm), "final_norm", self.held)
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

    def _embed(self) -> Var:
        family, tokens, tables = self.family, self.tokens, self.base.embeddings

        def look_up(module: Any, name: str, indices: Var, rows: int | None = None) -> Var:
            table = half(self.streamed.read(module.weight)[:rows], f"{name}_weight")
            return mb.gather(x=table, indices=indices, axis=0, name=name)

        x = look_up(self.base.get_submodule(family.words), "word_embeddings", tokens.ids)
        types = getattr(tables, "token_type_embeddings", None)
        if "token_type_ids" in tokens.inputs:
            type_ids = tokens.inputs["token_type_ids"]
            x = mb.add(x=x, y=look_up(types, "token_type_embeddings", type_ids))
        elif types is not None:
            x = mb.add(x=x, y=half(types.weight[0], "token_type"))
        learned = getattr(tables, "position_embeddings", None)
        if family.positions == "after-padding":
            # Counted on the mask, not on the pad id, so that any id may fill the padding.
            count = mb.mul(x=mb.cumsum(x=tokens.real, axis=1), y=tokens.real)
            indices = mb.add(x=count, y=np.int32(tables.padding_idx))
            rows = tokens.longest + tables.padding_idx + 1
            x = mb.add(x=x, y=look_up(learned, "position_embeddings", indices, rows))
        elif learned is not None:
            x = mb.add(x=x, y=tokens.by_position(learned.weight, "positions"))
        if early := getattr(tables, "embed_proj", None):  # DeBERTa widens before the norm
            x = linear(x, early, "embeddings_widening")
        x = norm(x, self.base.get_submodule(family.embeddings_norm), "embeddings_norm")
        if widening := dict(self.base.named_modules()).get(family.widening):
            x = linear(x, widening, "embeddings_widening")
        return x

    def _branch(
        self, x: Var, layer: Any, name: str, held: float, kind: str, inner: Callable[..., Var]
    ) -> Var:
        """Add the attention or the MLP to the stream, with its norm before or after."""
        own_norm = layer.get_submodule(getattr(self.family, f"{kind}_norm"))
        normed = partial(norm, module=own_norm, name=f"{name}_{kind}_norm")
        y = inner(normed(x, held=self.held) if self.family.final_norm else x, layer, name, held)
        (y,) = self._project(
            y, layer, [getattr(self.family, f"{kind}_out")], name, [f"{kind}_out"], held
        )
        x = mb.add(x=scaled(x, held / self.held), y=y)
        if not self.family.final_norm:
            return normed(x, held=held)
        self.held = held
        return x

    def _attention(self, x: Var, layer: Any, name: str, held: float) -> Var:
        query, key, value = self._project(
            x, layer, self.family.qkv, name, ["query", "key", "value"]
        )
        return scaled(self.attend(query, key, value, layer, name), held)

    def _mlp(self, x: Var, layer: Any, name: str, held: float) -> Var:
        roles = ["mlp_gate", "mlp_in"] if self.family.gated else ["mlp_in"]
        first, *second = self._project(x, layer, self.family.mlp_in, name, roles)
        y = activate(first, getattr(self.config, self.family.activation_field))
        # Scaled before the product, which is the first value that can overflow.
        return mb.mul(x=y, y=scaled(second[0], held)) if second else scaled(y, held)

    def _project(
        self, x: Var, layer: Any, paths: Sequence[str], name: str, roles: list[str], held: float = 1
    ) -> list[Var]:
        """One linear op for each role, from as many modules or from one that holds them all."""
        modules = [layer.get_submodule(path) for path in paths]
        if len(modules) < len(roles):
            weight, bias, count = modules[0].weight, modules[0].bias, len(roles)
            biases = [None] * count if bias is None else bias.chunk(count)
            modules = list(map(Affine, weight.chunk(count), biases))
        results = []
        for role, module in zip(roles, modules, strict=True):
            # A repeated layer shares its matrices. `quantize` corrects each use's own bias.
            if (layer, role) not in self._matrices:
                self._matrices[layer, role] = half(module.weight, f"{name}_{role}_weight")
            results.append(linear(x, module, f"{name}_{role}", held, self._matrices[layer, role]))
        return results

    def _convolve(self, embedded: Var, x: Var, module: Any) -> Var:
        """DeBERTa-v2 adds a convolution of the embeddings to its first layer's output."""
        # Padding becomes zeros, as past the end of a text.
        y = mb.mul(x=embedded, y=mb.expand_dims(x=self.tokens.mask, axes=[2]))
        y = mb.conv(
            x=mb.transpose(x=y, perm=[0, 2, 1]),
            weight=half(module.conv.weight, "conv_weight"),
            bias=half(module.conv.bias, "conv_bias"),
            pad_type="same",
            groups=module.conv.groups,
            name="conv",
        )
        y = mb.transpose(x=activate(y, module.conv_act), perm=[0, 2, 1])
        return norm(mb.add(x=x, y=y), module.LayerNorm, "conv_norm")
