"""Read and write safetensors as PyTorch tensors, a slab at a time."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ckpt_run.format.shard_writer import ShardWriter
from ckpt_run.weights import read_raw
from manifest_common import ToolError
from manifest_common.model.headers import TensorInfo, TensorSpec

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


class TensorWriter(ShardWriter):
    def append(self, name: str, rows: Tensor) -> None:
        """Write the next rows of a tensor."""
        place = self.places[name]
        if rows.dtype != DTYPES[place.dtype] or rows.shape[1:] != place.shape[1:]:
            raise ValueError(f"{name} is {rows.dtype} {list(rows.shape)}, and the plan has {place}")
        if rows.numel():
            self.write(name, [bytes_of(rows.detach().cpu().contiguous())])
