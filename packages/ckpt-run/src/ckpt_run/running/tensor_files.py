"""Read and write safetensors a slab at a time.

The safetensors library writes only whole files, from tensors all held at once.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ckpt_run.model.shards import write_index
from ckpt_run.weights import read_raw
from manifest_common import ToolError
from manifest_common.model.headers import TensorInfo, TensorSpec, encode_header

_SLAB_BYTES = 4 * 2**20
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


def slabs(info: TensorSpec) -> Iterator[slice]:
    """Slices of the first dimension, of a few megabytes each."""
    rows = info.shape[0] if info.shape else 1
    step = max(1, _SLAB_BYTES * rows // max(1, info.nbytes))
    return (slice(start, start + step) for start in range(0, rows, step))


def read_tensor(info: TensorInfo, rows: slice = slice(None)) -> Tensor:
    """A stored tensor, or a run of its rows."""
    if info.dtype not in DTYPES:
        raise ToolError(f"{info.file}: {info.name} has the type {info.dtype}, which cannot be read")
    return torch.from_numpy(read_raw(info, rows)).view(DTYPES[info.dtype])


def read_parts(infos: Mapping[str, TensorInfo], rows: slice) -> dict[str, Tensor]:
    """Some rows of a quantized weight. A scale that all rows share is read whole."""
    return {
        part: read_tensor(info, rows if info.shape[0] > 1 else slice(None))
        for part, info in infos.items()
    }


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


class ShardWriter:
    """Lays out planned files, then takes their tensors in any order, whole or slab by slab."""

    def __init__(
        self, folder: Path, shards: Mapping[str, Sequence[TensorSpec]], metadata: Mapping[str, str]
    ) -> None:
        self._places: dict[str, TensorInfo] = {}
        for name, specs in shards.items():
            offset = (folder / name).write_bytes(encode_header(specs, metadata))
            for spec in specs:
                self._places[spec.name] = TensorInfo(
                    spec.name, spec.dtype, spec.shape, folder / name, offset
                )
                offset += spec.nbytes
        self._written = dict.fromkeys(self._places, 0)
        write_index(folder, shards)

    def append(self, name: str, rows: Tensor) -> None:
        """Write the next rows of a tensor."""
        place, done = self._places[name], self._written[name]
        if rows.dtype != DTYPES[place.dtype] or rows.shape[1:] != place.shape[1:]:
            raise ValueError(f"{name} is {rows.dtype} {list(rows.shape)}, and the plan has {place}")
        if rows.numel():
            with place.file.open("r+b") as file:
                file.seek(place.offset + done)
                self._written[name] += file.write(bytes_of(rows.detach().cpu().contiguous()))

    def finish(self) -> None:
        """A gap in a file would read as zeros, so make sure that there is none."""
        for name, place in self._places.items():
            if self._written[name] != place.nbytes:
                raise ValueError(f"{name} got {self._written[name]} of its {place.nbytes} bytes")
