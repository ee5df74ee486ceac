"""A model's sizes in float32, from which the room that a run of it takes is estimated."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from torch import nn

from ckpt_run.model import facts
from ckpt_run.resources import LIBRARY_BYTES, Needs, compared_states_bytes
from ckpt_run.running.batches import BATCH_TOKENS
from ckpt_run.running.loading import RESIDENT_BYTES, TOKEN_TABLE, find_blocks
from ckpt_run.running.skeleton import Skeleton
from manifest_common import Row

FLOAT = 4  # bytes
_TOKENIZER_BYTES = 1000  # for each token of the vocabulary
# Comparing two models holds so many positions' logits: a slab of each, and the work on them.
_COMPARED_POSITIONS = 1024
_BUILT_IN_LENGTH = 192


@dataclass(frozen=True)
class RowSizes:
    tokens: int = 0
    longest: int = 0

    @classmethod
    def of(cls, rows: Iterable[Row] | None) -> Self:
        lengths = [sum(row.attention_mask) for row in rows or ()]
        return cls(sum(lengths), max(lengths, default=0))

    def __add__(self, other: "RowSizes") -> "RowSizes":
        return RowSizes(self.tokens + other.tokens, max(self.longest, other.longest))


class Footprint:
    """Its methods give bytes, and err on the high side."""

    def __init__(self, skeleton: Skeleton) -> None:
        model = skeleton.model
        config = facts.text_config(model.config.to_dict())
        blocks = list(find_blocks(skeleton.body)) or [skeleton.body]
        self._blocks = [FLOAT * sum(p.numel() for p in block.parameters()) for block in blocks]
        self.depth, self.largest_block = len(blocks), max(self._blocks)
        self.vocabulary = facts.vocabulary(config) or 0
        self.hidden = getattr(model.config.get_text_config(), "hidden_size", None) or 0
        self.compared_logits = FLOAT * _COMPARED_POSITIONS * self.vocabulary

        # XᵀX of the inputs of each matrix in a block.
        squares = [[FLOAT * width**2 for width in _input_widths(block)] for block in blocks]
        self.largest_square = max(max(each, default=0) for each in squares)
        self.block_squares = max(map(sum, squares))
        sides = (side for block in blocks for p in block.parameters() for side in p.shape)
        self._widest = max(sides, default=0)

        inside = {p for block in blocks for p in block.parameters()}
        head = getattr(model.get_output_embeddings(), "weight", None)
        self._tables: list[int] = []
        self._outside = 0
        for name, parameter in model.named_parameters():
            if parameter is head or TOKEN_TABLE.search(name):
                self._tables.append(FLOAT * parameter.numel())
            elif parameter not in inside and not re.search(skeleton.towers, name):
                self._outside += FLOAT * parameter.numel()

        def size(*names: str) -> int:
            return facts.size_of(config, *names) or 0

        heads = size("num_attention_heads", "n_head", "n_heads") or 1
        self._head_width = max(size("global_head_dim"), size("head_dim") or self.hidden // heads)
        # Only eager attention holds each head's scores.
        self._score_heads = heads if model.config._attn_implementation == "eager" else 0
        self._per_layer_input = self.depth * size("hidden_size_per_layer_input")
        self.shares_keys = bool(size("num_kv_shared_layers"))
        # What one layer caches of a token; and of a row, if its state runs on.
        self.cached_token = 2 * FLOAT * (size("num_key_value_heads") or heads) * self._head_width
        delta_rule = size("linear_num_value_heads") * size("linear_key_head_dim")
        state_space = 2 * self.hidden * size("state_size", "ssm_state_size", "mamba_d_state")
        self.running_state = FLOAT * (delta_rule * size("linear_value_head_dim") + state_space)

    def states(self, tokens: int) -> int:
        """The hidden states at one depth."""
        return FLOAT * self.hidden * tokens

    def weights(self, keep: bool) -> int:
        """What a `StreamedModel` holds. While a block is read, it is there as stored too."""
        room = RESIDENT_BYTES if keep else 0
        blocks = sum(self._blocks) if sum(self._blocks) <= room else self.largest_block
        return blocks + self.largest_block // 2 + self._beside_blocks(room)

    def _beside_blocks(self, room: int) -> int:
        return self._outside + sum(size for size in self._tables if size <= room // 4)

    def loaded(self, keep: bool) -> int:
        """Those weights, the libraries and the tokenizer."""
        return LIBRARY_BYTES + _TOKENIZER_BYTES * self.vocabulary + self.weights(keep)

    def one_batch(self, rows: RowSizes) -> int:
        """The activations inside a block, going forwards."""
        tokens = min(rows.tokens, max(BATCH_TOKENS, rows.longest))
        scores = (1 + 3 * self._score_heads) * rows.longest
        chunks = self.running_state // 16  # a running state is worked out in chunks of tokens
        return tokens * (FLOAT * (4 * self._widest + 12 * self.hidden + scores) + chunks)

    def recorded(self, rows: RowSizes) -> int:
        """Batches with what a model hands its layers: masks, rotary tables and shared keys."""
        values = self.hidden + self._per_layer_input + 4 * self._head_width
        masks = 2 * FLOAT * rows.longest if self._score_heads else rows.longest
        shared = 2 * self.cached_token if self.shares_keys else 0
        return rows.tokens * (FLOAT * values + masks + shared)

    def comparing(self, data: RowSizes) -> Needs:
        """Measuring one such model against another, on `data` and the built-in text."""
        rows = data + RowSizes(BATCH_TOKENS, _BUILT_IN_LENGTH)
        # One model's blocks are freed before the other's are read.
        both = self.loaded(keep=True) + self._beside_blocks(RESIDENT_BYTES)
        memory = both + self.one_batch(rows) + self.compared_logits
        return Needs(0, compared_states_bytes(self.hidden, data.tokens), memory)


def _input_widths(block: nn.Module) -> list[int]:
    widths = []
    for module in block.modules():
        if isinstance(module, nn.Linear):
            widths.append(module.in_features)
        elif type(module).__name__ == "Conv1D":  # GPT-2's, which is [in, out]
            widths.append(len(module.get_parameter("weight")))
    return widths
