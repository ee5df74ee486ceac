"""Attention between a call's tokens, with each family's way to tell where they stand."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil import Builder as mb

from coreml_w8a8.encoders.families import Family
from coreml_w8a8.encoders.layers import Var, half, scaled
from coreml_w8a8.encoders.tokens import Tokens


class Attention:
    """`base` is the transformers model without its head. The layers share what is made here."""

    def __init__(self, family: Family, base: Any, tokens: Tokens) -> None:
        self.family, self.base, self.tokens = family, base, tokens
        self.heads = base.config.num_attention_heads
        self._biases: dict[str | None, Var] = {}
        self._rotations: dict[str | None, tuple[Var, Var]] = {}

    def __call__(self, query: Var, key: Var, value: Var, layer: Any, name: str) -> Var:
        """Three of [1, S, heads * D] to one."""
        width, kind = value.shape[-1], getattr(layer, "attention_type", None)
        query, key, value = map(self._split, (query, key, value))  # [1, heads, S, D]
        if self.family.positions == "rotary":
            query, key = self._rotate(query, kind), self._rotate(key, kind)
        disentangled = self.family.relative == "disentangled"
        terms = [
            t for t in ("c2p", "p2c") if disentangled and t in layer.attention.self.pos_att_type
        ]
        # Scaling before the product keeps it inside float16.
        scale = (query.shape[-1] * (1 + len(terms))) ** -0.5
        query = scaled(query, scale)
        scores = mb.matmul(x=query, y=key, transpose_y=True)  # [1, heads, S, S]
        for term in terms if disentangled and self.base.encoder.relative_attention else ():
            scores = mb.add(x=scores, y=self._relative(term, query, key, layer, scale, name))
        weights = mb.softmax(x=mb.add(x=scores, y=self._bias(kind)), axis=-1)
        y = mb.transpose(x=mb.matmul(x=weights, y=value), perm=[0, 2, 1, 3])
        return mb.reshape(x=y, shape=[1, self._length, width], name=f"{name}_attention")

    @property
    def _length(self) -> int:
        return self.tokens.longest if self.tokens.is_fixed else -1

    def _split(self, x: Var) -> Var:
        x = mb.reshape(x=x, shape=[1, self._length, self.heads, x.shape[-1] // self.heads])
        return mb.transpose(x=x, perm=[0, 2, 1, 3])

    def _bias(self, kind: str | None) -> Var:
        if kind not in self._biases:
            tokens = self.tokens
            bias = mb.expand_dims(x=tokens.penalty, axes=[1, 2])
            if kind == "sliding_attention" and self.base.config.sliding_window < tokens.longest - 1:
                bias = mb.add(x=bias, y=tokens.beyond(self.base.config.sliding_window))
            if self.family.relative == "bias":
                square = self.base.encoder.compute_position_bias(torch.empty(1, tokens.longest, 1))
                # Of rank 3, so that `quantize` does not take it for an embedding table.
                table = half(_along_distance(square), "relative_attention_bias")
                bias = mb.add(x=bias, y=mb.squeeze(x=tokens.by_distance(table, 2), axes=[2]))
            self._biases[kind] = bias
        return self._biases[kind]

    def _rotate(self, x: Var, kind: str | None) -> Var:
        if kind not in self._rotations:
            positions, stem = torch.arange(self.tokens.longest)[None], kind or "rotary"
            (cos,), (sin,) = self.base.rotary_emb(torch.empty(0), positions, *filter(None, [kind]))
            first, second = sin.chunk(2, -1)
            self._rotations[kind] = (
                self.tokens.by_position(cos, f"{stem}_cos"),
                self.tokens.by_position(torch.cat([-first, second], -1), f"{stem}_sin"),
            )
        cos, sin = self._rotations[kind]
        swapped = mb.concat(values=mb.split(x=x, num_splits=2, axis=-1)[::-1], axis=-1)
        return mb.add(x=mb.mul(x=x, y=cos), y=mb.mul(x=swapped, y=sin))

    def _relative(
        self, term: str, query: Var, key: Var, layer: Any, scale: float, name: str
    ) -> Var:
        """DeBERTa's scores of content against distance (c2p), or of distance against content.

        The distances' queries and keys do not depend on the text, so they are stored.
        """
        own, (vectors, places) = layer.attention.self, self._distances
        role = "key" if term == "c2p" else "query"
        project = getattr(own, f"{role}_proj" if own.share_att_key else f"pos_{role}_proj")
        table = project(vectors).unflatten(1, (self.heads, -1)).transpose(0, 1)[None]
        if term == "c2p":
            scores = mb.matmul(x=query, y=half(table, f"{name}_distance_keys"), transpose_y=True)
            return mb.gather_along_axis(x=scores, indices=places, axis=3)
        scores = mb.matmul(
            x=half(table * scale, f"{name}_distance_queries"), y=key, transpose_y=True
        )
        return mb.gather_along_axis(x=scores, indices=places, axis=2)

    @cached_property
    def _distances(self) -> tuple[torch.Tensor, Var]:
        """The embeddings of the distances that can occur, and each pair's row [1, heads, S, S]."""
        encoder = self.base.encoder
        vectors = encoder.get_rel_embedding()
        (buckets,) = _along_distance(encoder.get_rel_pos(torch.empty(1, self.tokens.longest, 1)))
        used, rows = (buckets + len(vectors) // 2).clamp(0, len(vectors) - 1).unique(True, True)
        places = self.tokens.by_distance(rows.numpy().astype(np.int32), 0)
        places = mb.tile(x=mb.expand_dims(x=places, axes=[1]), reps=[1, self.heads, 1, 1])
        return vectors[used], places


def _along_distance(square: torch.Tensor) -> torch.Tensor:
    """[..., queries, keys] values that depend on the distance alone, from its least to its most."""
    return torch.cat([square[..., 0, 1:].flip(-1), square[..., :, 0]], -1)
