"""Attention between a call's tokens, with each family's way to tell where they stand."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from coreml_export_llm.network.graph import Graph
from coreml_export_llm.network.ops import Value
from coreml_export_llm.source.rope import Rope
from coreml_w8a8.encoders.families import Family
from coreml_w8a8.encoders.layers import floats
from coreml_w8a8.encoders.tokens import Tokens


class Attention:
    """`base` is the transformers model without its head. The layers share what is made here."""

    def __init__(self, g: Graph, family: Family, base: Any, tokens: Tokens) -> None:
        self.g, self.family, self.base, self.tokens = g, family, base, tokens
        self.heads = base.config.num_attention_heads
        self._biases: dict[str | None, Value] = {}
        self._rotations: dict[str | None, tuple[Value, Value]] = {}

    def __call__(self, query: Value, key: Value, value: Value, layer: Any) -> Value:
        """Three of [1, S, heads * D] to one."""
        g, width, kind = self.g, value.shape[-1], getattr(layer, "attention_type", None)
        query, key, value = (g.heads(x, self.heads) for x in (query, key, value))
        if self.family.positions == "rotary":
            query, key = (g.rope(x, *self._rotation(kind)) for x in (query, key))
        terms = []
        if self.family.relative == "disentangled":
            terms = [term for term in ("c2p", "p2c") if term in layer.attention.self.pos_att_type]
        # Scaling before the product keeps it inside float16.
        scale = (query.shape[-1] * (1 + len(terms))) ** -0.5
        query = g.scaled(query, scale)
        scores = g.matmul(x=query, y=key, transpose_y=True)  # [1, heads, S, S]
        if terms and self.base.encoder.relative_attention:
            for term in terms:
                scores = g.add(x=scores, y=self._relative(term, query, key, layer, scale))
        weights = g.softmax(x=g.add(x=scores, y=self._bias(kind)), axis=-1)
        return g.merge_heads(g.matmul(x=weights, y=value), width)

    def _bias(self, kind: str | None) -> Value:
        if kind not in self._biases:
            g, tokens = self.g, self.tokens
            bias = g.expand_dims(x=tokens.penalty, axes=[1, 2])
            if kind == "sliding_attention" and self.base.config.sliding_window < tokens.longest - 1:
                bias = g.add(x=bias, y=tokens.beyond(self.base.config.sliding_window))
            if self.family.relative == "bias":
                square = self.base.encoder.compute_position_bias(torch.empty(1, tokens.longest, 1))
                # Of rank 3, so that `quantize` does not take it for an embedding table.
                table = g.constant(floats(_along_distance(square)), "relative_attention_bias")
                bias = g.add(x=bias, y=tokens.by_distance(table, 2))
            self._biases[kind] = bias
        return self._biases[kind]

    def _rotation(self, kind: str | None) -> tuple[Value, Value]:
        """cos and signed sin at each position. ModernBERT has a set for each kind of layer."""
        if kind not in self._rotations:
            module, prefix = self.base.rotary_emb, f"{kind}_" if kind else ""
            frequencies = getattr(module, f"{prefix}inv_freq").tolist()
            rope = Rope(tuple(frequencies), gain=getattr(module, f"{prefix}attention_scaling"))
            cos, sin = rope.tables(self.tokens.longest)
            self._rotations[kind] = (
                self.tokens.by_position(cos, "cos"),
                self.tokens.by_position(sin, "sin"),
            )
        return self._rotations[kind]

    def _relative(self, term: str, query: Value, key: Value, layer: Any, scale: float) -> Value:
        """DeBERTa's scores of content against distance (c2p), or of distance against content.

        The distances' queries and keys do not depend on the text, so they are stored.
        """
        g, own = self.g, layer.attention.self
        vectors, places = self._distances
        role = "key" if term == "c2p" else "query"
        project = getattr(own, f"{role}_proj" if own.share_att_key else f"pos_{role}_proj")
        table = floats(project(vectors).unflatten(1, (self.heads, -1)).transpose(0, 1)[None])
        if term == "c2p":
            scores = g.transpose(x=self._against(table, query, "distance_keys"), perm=[0, 1, 3, 2])
            return g.gather_along_axis(x=scores, indices=places, axis=3)
        scores = self._against(table * scale, key, "distance_queries")
        return g.gather_along_axis(x=scores, indices=places, axis=2)

    def _against(self, table: NDArray[np.float32], x: Value, name: str) -> Value:
        """Each head's stored [1, heads, R, D] times its [1, heads, S, D]: [1, heads, R, S]."""
        g, (_, heads, count, width) = self.g, table.shape
        if not g.for_engine:
            return g.matmul(x=g.constant(table, name), y=x, transpose_y=True)
        x = g.reshape(x=g.transpose(x=x, perm=[0, 1, 3, 2]), shape=[1, heads * width, 1, -1])
        weight = g.matrix(table.reshape(-1, width), f"{name}_weight")
        x = g.conv(x=x, weight=weight, groups=heads, name=name)
        return g.reshape(x=x, shape=[1, heads, count, -1])

    @cached_property
    def _distances(self) -> tuple[torch.Tensor, Value]:
        """The embeddings of the distances that can occur, and each pair's row [1, heads, S, S]."""
        g, encoder = self.g, self.base.encoder
        vectors = encoder.get_rel_embedding()
        (buckets,) = _along_distance(encoder.get_rel_pos(torch.empty(1, self.tokens.longest, 1)))
        buckets = (buckets + len(vectors) // 2).clamp(0, len(vectors) - 1)
        used, rows = buckets.unique(return_inverse=True)
        places = self.tokens.by_distance(rows.numpy(), 0)
        places = g.tile(x=g.expand_dims(x=places, axes=[0, 1]), reps=[1, self.heads, 1, 1])
        return vectors[used], places


def _along_distance(square: torch.Tensor) -> torch.Tensor:
    """[..., queries, keys] values that depend on the distance alone, from its least to its most."""
    return torch.cat([square[..., 0, 1:].flip(-1), square[..., :, 0]], -1)
