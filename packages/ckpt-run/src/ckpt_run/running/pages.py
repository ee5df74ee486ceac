"""Memory for a block's weights, which the next block takes over.

Freed into the heap, each block's could stay there. Given back to the system and asked for again,
it would cost several times as much as reading the weights does.
"""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_SMALLEST = 2**16  # values


class Pages:
    def __init__(self) -> None:
        self._spare: dict[int, list[mmap.mmap]] | None = None

    @contextmanager
    def reused(self) -> Iterator[None]:
        """Copies made in here take the pages of those that were freed in here."""
        self._spare = defaultdict(list)
        try:
            yield
        finally:
            self._spare = None

    def copy(self, value: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        if device.type != "cpu" or value.numel() < _SMALLEST:
            return value.to(device, dtype, copy=True)
        size = value.numel() * dtype.itemsize
        spare = (self._spare or {}).get(size)
        pages = spare.pop() if spare else mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        # The tensor's storage holds the view, so it dies with the last tensor that shares it.
        view = memoryview(pages)
        weakref.finalize(view, self._take_back, pages)
        return torch.frombuffer(view, dtype=dtype).view(value.shape).copy_(value)

    def _take_back(self, pages: mmap.mmap) -> None:
        if self._spare is not None:
            self._spare[len(pages)].append(pages)
