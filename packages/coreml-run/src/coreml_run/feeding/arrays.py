"""Reading `.npz` and `.npy` files as memory maps, and splitting them into samples."""

from __future__ import annotations

import lzma
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from coreml_run.mlpackage.graph import Array, Feature
from manifest_common.errors import InputError

# NumPy evaluates a header as a Python literal, and zipfile seeks wherever an archive says.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError),
    *(SyntaxError, TokenError, TypeError, ValueError),
)
_FREELY_EXPANDED_BYTES = 2**30
_MAX_EXPANSION = 100


def read_arrays(path: Path, default_name: str) -> dict[str, Array]:
    """Each array of the file by name. A lone array without a name gets `default_name`."""
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return {default_name: _mapped(file, path.stat().st_size)}
        arrays = {}
        with zipfile.ZipFile(path) as archive:
            expanded = sum(entry.file_size for entry in archive.infolist())
            if expanded > max(_FREELY_EXPANDED_BYTES, _MAX_EXPANSION * path.stat().st_size):
                raise InputError(
                    f"{path} expands to {expanded:,} bytes, past the limit of 1 GiB or "
                    f"{_MAX_EXPANSION} times its size; save it with numpy.savez, uncompressed"
                )
            for entry in archive.infolist():
                if entry.filename.endswith(".npy") and not entry.filename.startswith("__MACOSX"):
                    with archive.open(entry) as member:
                        name = entry.filename.removesuffix(".npy")
                        arrays[name] = _mapped(member, entry.file_size, names=name == "label")
    except _DAMAGE as error:
        raise InputError(f"cannot read {path} as NumPy arrays: {error}") from error
    if not arrays:
        raise InputError(f"{path} holds no arrays")
    return {default_name: arrays["arr_0"]} if list(arrays) == ["arr_0"] else arrays


def holds(path: Path, *names: str) -> bool:
    """Whether a file is an `.npz` with these arrays. `read_arrays` names any damage."""
    if not path.is_file():  # to open and close a named pipe would end its writer
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return {f"{name}.npy" for name in names} <= set(archive.namelist())
    except _DAMAGE:
        return False


def _mapped(file: IO[bytes], size: int, names: bool = False) -> Array:
    """One array, unpacked to a temporary file so that memory does not grow with it."""
    if npy.read_magic(file) == (1, 0):
        shape, fortran, dtype = npy.read_array_header_1_0(file)
    else:
        shape, fortran, dtype = npy.read_array_header_2_0(file)
    kinds = "biufU" if names else "biuf"
    if dtype.kind not in kinds:
        raise ValueError(f"it holds {dtype} values, and only plain numbers are read")
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes != size - file.tell():
        raise ValueError(f"an array of shape {list(shape)} has {size - file.tell():,} bytes")
    if not nbytes:
        return np.empty(shape, dtype)
    if nbytes > shutil.disk_usage(tempfile.gettempdir()).free:
        raise ValueError(f"an array of {nbytes:,} bytes does not fit in the temporary folder")
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        return np.memmap(copy, dtype, "r", 0, shape or (1,), "F" if fortran else "C")


def split(
    arrays: Mapping[str, Array], inputs: Mapping[str, Feature]
) -> tuple[int, Callable[[int], dict[str, Array]]]:
    """How many samples the arrays hold, and a function that gives one.

    An array is one sample if its shape fits the input, and is then the same in every sample.
    Otherwise its first axis counts samples, with or without the input's batch axis after it.
    """
    stacks: dict[str, Array] = {}
    for name, array in arrays.items():
        if name in inputs and (stack := _as_stack(array, inputs[name])) is not None:
            stacks[name] = stack
    counts = {name: len(stack) for name, stack in stacks.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"the arrays hold different numbers of samples: {listed}")

    def sample(index: int) -> dict[str, Array]:
        return {n: np.array(stacks[n][index] if n in stacks else a) for n, a in arrays.items()}

    return next(iter(counts.values()), 1), sample


def _as_stack(array: Array, feature: Feature) -> Array | None:
    if feature.kind == "image":
        planes = array.ndim == 3 and feature.color not in ("RGB", "BGR") and array.shape[-1] > 4
        return array if array.ndim >= 4 or planes else None
    if feature.accepts(array.shape):
        return None
    if feature.accepts(array.shape[1:]):
        return array
    batch = feature.shape[0] if feature.shape else 1
    for size in (1, batch):
        if size and len(array) % size == 0 and feature.accepts((size, *array.shape[1:])):
            return array.reshape(len(array) // size, size, *array.shape[1:])
    return None
