"""The tensors that a stateful model keeps between predictions."""

from __future__ import annotations

import copy
import math
import mmap
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from coreml_run.engine.tensors import Precision, carrier, conformer, from_array, to_array
from coreml_run.mlpackage.graph import Array, Function
from manifest_common.errors import InputError


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that cost time and memory only where they are used, as most of a cache never is."""
    nbytes = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or nbytes < 2**20:
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        # Each head writes the start of its own stretch, and a huge page would fill all of it.
        with suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape).detach()


@dataclass
class Buffer:
    """One state. It alone owns its tensor's memory, so updates can be made in place."""

    tensor: Tensor

    def write(self, value: Tensor) -> None:
        held = self.tensor
        if value.shape != held.shape:
            raise ValueError(f"the state is {list(held.shape)}, the value {list(value.shape)}")
        updated_in_place = value.data_ptr() == held.data_ptr() and value.is_contiguous()
        self.tensor = (
            value if updated_in_place else value.clone(memory_format=torch.contiguous_format)
        )


class State:
    """Mirrors coremltools' `MLState`. Functions that declare the same states can share one."""

    def __init__(self, function: Function, device: torch.device, precision: Precision) -> None:
        self._types = {name: function.types[name] for name in function.states}
        self._precision = precision
        self.buffers: dict[str, Buffer] = {}
        for name, feature in function.states.items():
            dtype = carrier(self._types[name].dtype)
            try:
                self.buffers[name] = Buffer(_zeros(feature.shape, dtype, device))
            except (RuntimeError, OSError, OverflowError) as error:
                raise InputError(
                    f"cannot allocate state {name!r} of shape {list(feature.shape)}"
                ) from error

    def read_state(self, name: str) -> Array:
        """A copy of one state's value."""
        return to_array(self._buffer(name).tensor).copy()

    def write_state(self, name: str, value: ArrayLike) -> None:
        buffer, array = self._buffer(name), np.asarray(value)
        if array.shape != buffer.tensor.shape or array.dtype.kind not in "biuf":
            raise InputError(
                f"state {name!r} takes numbers of shape {list(buffer.tensor.shape)}, "
                f"not {array.dtype} of shape {list(array.shape)}"
            )
        tensor = from_array(array, self._types[name].dtype, buffer.tensor.device)
        conform = conformer(self._types[name], self._precision)
        buffer.tensor = conform(tensor) if conform else tensor

    def copy(self) -> State:
        """An independent state with the same values."""
        other = copy.copy(self)
        other.buffers = {n: Buffer(b.tensor.detach().clone()) for n, b in self.buffers.items()}
        return other

    def _buffer(self, name: str) -> Buffer:
        if name not in self.buffers:
            raise InputError(
                f"no state {name!r}; the model has {', '.join(self.buffers) or 'none'}"
            )
        return self.buffers[name]
