"""A key-value cache on disk, so that writing many rows at once holds one layer's worth of it.

This is the one module that touches transformers' cache classes.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ckpt_run.running.spool import scratch_file
from ckpt_run.running.tensor_files import bytes_of


class _SpooledLayer(DynamicLayer):  # type: ignore[misc]
    """Keeps every position: a sliding window is the mask's business."""

    def __init__(self, buffer: list[Tensor], sliding: bool, scratch: Path | None) -> None:
        super().__init__()
        self.is_sliding, self._buffer, self._length = sliding, buffer, 0
        self._file = scratch_file(self, scratch)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        new = torch.cat([keys, values], dim=-1).permute(2, 0, 1, 3).contiguous()  # [T, B, H, D]
        self._file.write(bytes_of(new))
        self._length += len(new)
        size = self._length * new[0].numel()
        if len(self._buffer[0]) < size:  # shared by all layers, and seldom made anew
            self._buffer[0] = new.new_empty(size * 5 // 4)
        self._file.seek(0)
        self._file.readinto(bytes_of(self._buffer[0][:size]))
        both = self._buffer[0][:size].view(-1, *new.shape[1:]).permute(1, 2, 0, 3)
        return tuple(both.split([keys.shape[-1], values.shape[-1]], dim=-1))

    def get_seq_length(self) -> int:
        return self._length


def new_cache(model: Any, device: torch.device, scratch: Path | None = None) -> Any:
    cache, buffer = DynamicCache(config=model.config), [torch.empty(0)]
    # Layers that share keys hold on to them, and the buffer would not keep them.
    shared = getattr(model.config.get_text_config(), "num_kv_shared_layers", 0)
    if device.type != "cpu" or shared:
        return cache
    for index, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            cache.layers[index] = _SpooledLayer(buffer, layer.is_sliding, scratch)
    return cache
