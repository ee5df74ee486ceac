"""The two passes over the input's weights, which run side by side: the copy and the hash."""

import hashlib
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from manifest_common.disk.hashing import Digest
from manifest_common.errors import ToolError
from manifest_common.manifest import Input
from manifest_common.model.checkpoint import Checkpoint
from manifest_common.model.headers import TensorInfo

# Small enough to stay in the processor's cache while it is read, hashed and written.
CHUNK_BYTES = 2**18


def crowds_memory(nbytes: int) -> bool:
    """Whether so many bytes would flood the page cache, on a system that lets us drop them."""
    if not hasattr(os, "posix_fadvise"):
        return False
    return nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def release(file: FileIO | BinaryIO, offset: int, length: int) -> None:
    """Drop a range from the page cache. Pages not yet on disk are sent there, and stay."""
    if length and hasattr(os, "posix_fadvise"):  # a length of zero would mean "to the end"
        os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


class Reader:
    """With `streaming`, a tensor leaves the page cache once each pass that needs it is done.

    The kernel then reuses a few pages, where it would evict other programs' to make room.
    """

    def __init__(
        self, checkpoint: Checkpoint, copied: Iterable[TensorInfo], streaming: bool
    ) -> None:
        self.checkpoint = checkpoint
        self.streaming = streaming
        self._read_twice = {tensor.name for tensor in copied}
        self._released: dict[tuple[Path, int], int] = {}  # where a run ends -> where it starts
        self._lock = threading.Lock()
        self._buffer = memoryview(bytearray(CHUNK_BYTES))

    def chunks(self, tensor: TensorInfo) -> Iterator[memoryview]:
        """Yield a tensor's bytes. Each chunk is overwritten by the next."""
        with FileIO(tensor.file) as file:
            file.seek(tensor.offset)
            yield from _read(file, tensor.nbytes, self._buffer)
            self._passed(file, tensor)

    def slices(
        self, tensor: TensorInfo, axis: int, count: int, kept: Sequence[range]
    ) -> Iterator[memoryview]:
        """Yield the bytes of some runs of `count` equal slices along an axis, as `chunks` does."""
        outer = math.prod(tensor.shape[:axis])
        width = tensor.nbytes // max(outer * count, 1)
        with FileIO(tensor.file) as file:
            for row in range(outer):
                for run in kept:
                    file.seek(tensor.offset + (row * count + run.start) * width)
                    yield from _read(file, len(run) * width, self._buffer)
            self._passed(file, tensor)

    def describe(self) -> Input:
        """Hash the whole input for the manifest."""
        digests = {}
        buffer = memoryview(bytearray(CHUNK_BYTES))
        for name, header in self.checkpoint.headers.items():
            digest = hashlib.sha256()
            with FileIO(self.checkpoint.source.folder / name) as file:
                for tensor in header.tensors.values():
                    for chunk in _read(file, tensor.offset + tensor.nbytes - file.tell(), buffer):
                        digest.update(chunk)
                    self._passed(file, tensor)
                digest.update(file.readall())
                digests[name] = Digest(digest.hexdigest(), file.tell())
        return self.checkpoint.describe(known=digests)

    def _passed(self, file: FileIO, tensor: TensorInfo) -> None:
        if not self.streaming:
            return
        with self._lock:
            if tensor.name in self._read_twice:
                self._read_twice.remove(tensor.name)
                return
            # The cache keeps blocks of up to 2 MiB that a range covers only in part, so each range
            # reaches back over the neighbours that are done.
            start = self._released.pop((tensor.file, tensor.offset), tensor.offset)
            end = tensor.offset + tensor.nbytes
            self._released[tensor.file, end] = start
        release(file, start, end - start)


def _read(file: FileIO, left: int, buffer: memoryview) -> Iterator[memoryview]:
    while left:
        count = file.readinto(buffer[:left])
        if not count:
            raise ToolError(f"{file.name!s} was truncated while it was being read")
        yield buffer[:count]
        left -= count
