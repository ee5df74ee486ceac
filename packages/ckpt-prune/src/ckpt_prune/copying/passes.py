"""Read the input's tensors through one small buffer."""

import math
from collections.abc import Iterator, Sequence
from io import FileIO

from manifest_common.errors import ToolError
from manifest_common.model.checkpoint import Checkpoint
from manifest_common.model.headers import TensorInfo

# Small enough to stay in the processor's cache while it is read, hashed and written.
CHUNK_BYTES = 2**18


class Reader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._buffer = memoryview(bytearray(CHUNK_BYTES))

    def chunks(self, tensor: TensorInfo) -> Iterator[memoryview]:
        """Yield a tensor's bytes. Each chunk is overwritten by the next."""
        with FileIO(tensor.file) as file:
            file.seek(tensor.offset)
            yield from _read(file, tensor.nbytes, self._buffer)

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


def _read(file: FileIO, left: int, buffer: memoryview) -> Iterator[memoryview]:
    while left:
        count = file.readinto(buffer[:left])
        if not count:
            raise ToolError(f"{file.name!s} was truncated while it was being read")
        yield buffer[:count]
        left -= count
