"""Tensors that wait on disk, in a file without a name, so that a killed run leaves none behind."""

import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path

import torch
from torch import Tensor

from ckpt_run.running.tensor_files import bytes_of


def scratch_file(owner: object, folder: Path | None) -> BufferedRandom:
    """In `folder`, or else in the system's temporary one. It is gone when `owner` is."""
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    weakref.finalize(owner, _discard, file)
    return file


def _discard(file: BufferedRandom) -> None:
    with suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()


@dataclass(frozen=True)
class _Entry:
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Spool:
    """A list of tensors."""

    def __init__(self, folder: Path | None = None) -> None:
        self._file = scratch_file(self, folder)
        self._entries: list[_Entry] = []

    def append(self, tensor: Tensor) -> int:
        """Returns its index."""
        offset = self._file.seek(0, 2)
        self._file.write(bytes_of(tensor.cpu().contiguous()))
        self._entries.append(_Entry(offset, tensor.shape, tensor.dtype, tensor.device))
        return len(self._entries) - 1

    def read(self, index: int) -> Tensor:
        entry = self._entries[index]
        return self.read_flat(index, slice(None)).view(entry.shape).to(entry.device)

    def read_flat(self, index: int, part: slice) -> Tensor:
        """A run of a tensor's values, on the CPU."""
        entry = self._entries[index]
        span = range(entry.shape.numel())[part]
        values = torch.empty(len(span), dtype=entry.dtype)
        self._file.seek(entry.offset + span.start * entry.dtype.itemsize)
        self._file.readinto(bytes_of(values))
        return values

    def pop(self) -> Tensor:
        """Take the last tensor out, and give its room back."""
        tensor = self.read(-1)
        self._file.truncate(self._entries.pop().offset)
        return tensor
