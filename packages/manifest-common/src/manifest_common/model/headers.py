"""Safetensors headers: validated on the way in, and laid out on the way out."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from manifest_common.disk.files import refuse_lfs_pointer
from manifest_common.disk.stamps import file_stamp
from manifest_common.errors import ToolError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_RANK = 32

_DTYPES_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "U16 I16 F16 BF16",
    32: "U32 I32 F32",
    64: "U64 I64 F64 C64",
}
DTYPE_BITS = {name: bits for bits, names in _DTYPES_BY_BITS.items() for name in names.split()}


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * DTYPE_BITS[self.dtype] // 8


@dataclass(frozen=True, slots=True)
class TensorInfo(TensorSpec):
    """A stored tensor: `nbytes` bytes of `file`, from the absolute position `offset`."""

    file: Path
    offset: int


@dataclass(frozen=True)
class Header:
    """One file's tensors, in the order of their bytes, and its `__metadata__`."""

    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]
    stamp: tuple[int, int] | None = field(default=None, compare=False)  # of a local file


def read_header(path: Path) -> Header:
    size, _ = stamp = file_stamp(path)
    with path.open("rb") as file:
        length = header_length(file.read(64), size, path)
        file.seek(8)
        return replace(parse_header(file.read(length), size, path), stamp=stamp)


def header_length(start: bytes, size: int, path: Path) -> int:
    """The length of the JSON that follows the first 8 bytes, from a file's first 64 bytes."""
    refuse_lfs_pointer(start, path)
    if size < 8:
        raise ToolError(f"{path} is truncated: it has only {size} bytes; download it again")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES or start[8:9] not in (b"{", b""):
        if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04")):
            raise ToolError(f"{path} is a pickle or zip file, and only safetensors are read")
        if start[8:9] != b"{":
            raise ToolError(f"{path} is not a safetensors file")
        raise ToolError(
            f"{path} has an oversized header: {length:,} bytes, over the {MAX_HEADER_BYTES:,} limit"
        )
    if 8 + length > size:
        raise ToolError(f"{path} is truncated inside its header; download it again")
    return length


def parse_header(data: bytes, size: int, path: Path) -> Header:
    """Validate a header's JSON against `size`, the length of the whole file."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ToolError(f"{path}: the header lists {key!r} twice")
            found[key] = value
        return found

    try:
        entries = json.loads(data.decode(), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise ToolError(f"{path}: the header is not valid JSON ({error})") from None
    if not isinstance(entries, dict):
        raise ToolError(f"{path}: the header is not a JSON object")
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ToolError(f"{path}: the header's metadata must map strings to strings")

    position = 8 + len(data)
    tensors = [_tensor(name, entry, position, path) for name, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    for index, tensor in enumerate(tensors):
        if tensor.offset < position:
            raise ToolError(f"{path}: tensors {tensors[index - 1].name} and {tensor.name} overlap")
        if tensor.offset > position:
            raise ToolError(f"{path}: there is a gap before tensor {tensor.name}")
        position += tensor.nbytes
    if position > size:
        raise ToolError(
            f"{path} is truncated: it has {size:,} of {position:,} bytes; download it again"
        )
    if position < size:
        raise ToolError(f"{path} has {size - position:,} stray bytes after its last tensor")
    return Header({tensor.name: tensor for tensor in tensors}, metadata)


def _tensor(name: str, entry: Any, data_start: int, path: Path) -> TensorInfo:
    def counts(value: Any) -> bool:
        return isinstance(value, list) and all(type(n) is int and 0 <= n < 2**63 for n in value)

    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, span = fields.get("dtype"), fields.get("shape", 0), fields.get("data_offsets", 0)
    if not (counts(shape) and len(shape) <= MAX_RANK and counts(span) and len(span) == 2):
        raise ToolError(f"{path}: tensor {name} has a malformed shape or offsets")
    if not isinstance(dtype, str) or dtype not in DTYPE_BITS:
        raise ToolError(f"{path}: tensor {name} has the unknown type {dtype!r}")
    if math.prod(shape) * DTYPE_BITS[dtype] != 8 * (span[1] - span[0]):
        raise ToolError(
            f"{path}: tensor {name} is {dtype} {shape}, "
            f"which does not match its {span[1] - span[0]:,} bytes"
        )
    return TensorInfo(name, dtype, tuple(shape), path, data_start + span[0])


def encode_header(tensors: Iterable[TensorSpec], metadata: Mapping[str, str]) -> bytes:
    """The start of a safetensors file. The tensors' bytes must follow in the order given."""
    entries: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))} if metadata else {}
    position = 0
    for tensor in tensors:
        span = [position, position + tensor.nbytes]
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        position = span[1]
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
