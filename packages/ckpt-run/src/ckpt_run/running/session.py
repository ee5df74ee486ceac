"""One text in a checkpoint's key-value cache."""

import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from ckpt_run.metrics import Array
from ckpt_run.model import facts
from ckpt_run.running.heads import token_logits
from ckpt_run.running.loading import StreamedModel

_SLAB_POSITIONS = 128


class CheckpointSession:
    """A `following.Session`."""

    def __init__(self, streamed: StreamedModel) -> None:
        self._streamed = streamed
        config = streamed.model.config.get_text_config()
        self.context = facts.positions(config.to_dict()) or sys.maxsize
        rope = getattr(config, "rope_parameters", None) or {}
        self.rope_switch: int | None = None
        if rope.get("rope_type") == "longrope":
            self.rope_switch = rope["original_max_position_embeddings"]
        self.reset()
        # A sliding window has let go of what lies behind it, and a running state sums it up.
        self.rewinds_freely = all(type(layer) is DynamicLayer for layer in self._cache.layers)

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self._ids)

    def reset(self) -> None:
        self._ids: list[int] = []
        self._cache = DynamicCache(config=self._streamed.model.config)
        self._mark: tuple[int, Any] | None = None

    def mark(self) -> None:
        self._mark = len(self._ids), copy.deepcopy(self._cache)

    def rewind(self, position: int) -> None:
        if self.rewinds_freely and position:
            self._cache.crop(position - len(self._ids))
            del self._ids[position:]
        elif self._mark and self._mark[0] <= position:
            del self._ids[self._mark[0] :]
            self._cache = copy.deepcopy(self._mark[1])
        else:
            self.reset()

    @torch.no_grad()
    def logits(self, ids: Sequence[int], skip: int = 0) -> Iterator[Array]:
        streamed = self._streamed
        new = torch.tensor([ids], device=streamed.device)
        states = streamed.body(input_ids=new, cache=self._cache, use_cache=True)[0][0, skip:]
        self._ids += ids
        starts = range(0, len(states), _SLAB_POSITIONS)
        slabs = (states[start : start + _SLAB_POSITIONS] for start in starts)
        return (token_logits(streamed, slab).cpu().numpy() for slab in slabs)
