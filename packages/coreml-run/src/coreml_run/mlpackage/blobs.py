"""Reading Core ML weight files through a memory map, with every offset checked first.

A file starts with a 64-byte header (blob count, format version). A constant's offset points at a
64-byte record (sentinel, element type, size in bytes, offset of the data, unused bits).
"""

from __future__ import annotations

import mmap
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from coreml_run.errors import PackageError
from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.layout import member, require_content

HEADER = struct.Struct("<II56x")
RECORD = struct.Struct("<IIQQQ32x")
VERSION = 2
SENTINEL = 0xDEADBEEF
_PREFIX = "@model_path/weights/"
# A read also maps its neighbours, up to one huge page.
_NEIGHBOURHOOD = 2**21


def _release(data: mmap.mmap, start: int, size: int) -> None:
    if size and hasattr(mmap, "MADV_DONTNEED"):
        first = max(start - start % mmap.PAGESIZE - _NEIGHBOURHOOD, 0)
        data.madvise(mmap.MADV_DONTNEED, first, start - first + size + _NEIGHBOURHOOD)


class WeightFiles:
    """The weight files of one package, each mapped on first use."""

    def __init__(self, folder: Path | None, root: Path | None = None) -> None:
        self._folder = folder
        self._root = root or folder
        self._files: dict[str, tuple[Path, mmap.mmap]] = {}

    def blob(self, file_name: str, offset: int, dtype: str, nbytes: int) -> NDArray[np.uint8]:
        """The bytes of one constant, once its record agrees with what the graph declares."""
        if file_name not in self._files:
            self._files[file_name] = self._map(file_name)
        path, data = self._files[file_name]
        cut_short = f"the file has {len(data):,} bytes. It is truncated, or from another model"
        if offset < HEADER.size or offset + RECORD.size > len(data):
            raise PackageError(f"blob offset {offset:,} is outside {path}: {cut_short}")
        sentinel, code, size, start, _ = RECORD.unpack_from(data, offset)
        _release(data, offset, RECORD.size)
        if sentinel != SENTINEL:
            raise PackageError(
                f"no blob starts at offset {offset:,} of {path}. "
                "The file is damaged, or from another model"
            )
        if (code, size) != (DTYPES[dtype].code, nbytes):
            stored = next((name for name, t in DTYPES.items() if t.code == code), f"type {code}")
            raise PackageError(
                f"the graph declares {nbytes:,} bytes of {dtype}, but {path} holds {size:,} bytes "
                f"of {stored} at offset {offset:,}. The file is damaged, or from another model"
            )
        if start + size > len(data):
            raise PackageError(f"its data ends at byte {start + size:,} of {path}, but {cut_short}")
        return np.frombuffer(data, np.uint8, size, start)

    def release(self, file_name: str, part: NDArray[np.uint8]) -> None:
        """Take the pages under part of a blob out of the process's memory. It stays readable."""
        data = self._files[file_name][1]
        _release(data, part.ctypes.data - np.frombuffer(data, np.uint8).ctypes.data, part.size)

    def _map(self, file_name: str) -> tuple[Path, mmap.mmap]:
        if not file_name.startswith(_PREFIX):
            raise PackageError(f"the path {file_name!r} leads out of the package's weights folder")
        if self._folder is None or self._root is None:
            raise PackageError(f"it is stored in {file_name}, but no weights folder was given")
        path = member(self._root, self._folder, file_name.removeprefix(_PREFIX))
        require_content(path, "weight file")
        with path.open("rb") as file:
            header = file.read(HEADER.size)
            if len(header) < HEADER.size:
                raise PackageError(f"the weight file {path} is truncated: {len(header)} bytes")
            if HEADER.unpack(header)[1] != VERSION:
                raise PackageError(f"{path} is not a Core ML weight file of version {VERSION}")
            return path, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
