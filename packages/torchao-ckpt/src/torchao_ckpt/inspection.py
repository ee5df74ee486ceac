"""Describe a checkpoint from its headers. No framework is imported."""

from collections import Counter
from dataclasses import asdict, dataclass
from math import prod
from typing import Any

from manifest_common import Checkpoint
from manifest_common.files import StrPath
from manifest_common.remote import open_headers
from torchao_ckpt.errors import MetadataError
from torchao_ckpt.layers import natural_order
from torchao_ckpt.metadata import QuantizationInfo, has_info
from torchao_ckpt.records import Contents, read_contents
from torchao_ckpt.schemes import Shape


@dataclass(frozen=True)
class TensorReport:
    """`storage` is a quantization type, or the safetensors dtype of a plain tensor."""

    name: str
    storage: str
    shape: Shape
    bytes: int


@dataclass(frozen=True)
class Inspection:
    """`quantization` is None for a checkpoint without this tool's or Irodori-TTS's metadata."""

    quantization: QuantizationInfo | None
    files: int
    parameters: int
    bytes: int
    bytes_by_storage: dict[str, int]
    tensors: list[TensorReport]

    def to_dict(self, every_tensor: bool = True) -> dict[str, Any]:
        data = asdict(self) | {"quantization": self.quantization and self.quantization.to_dict()}
        return {key: value for key, value in data.items() if every_tensor or key != "tensors"}


def contents_of(checkpoint: Checkpoint) -> Contents:
    """Match a quantized checkpoint's tensors with its metadata. Errors name the checkpoint."""
    specs = {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.tensors.items()}
    try:
        return read_contents(specs, checkpoint.metadata)
    except MetadataError as error:
        raise type(error)(f"{checkpoint.source.name}: {error}") from error


def inspect_checkpoint(model: StrPath, *, revision: str | None = None) -> Inspection:
    """Say how a checkpoint is quantized and where its bytes go, and check its metadata."""
    checkpoint = open_headers(model, revision)
    stored = checkpoint.tensors
    contents = contents_of(checkpoint) if has_info(checkpoint.metadata) else None
    tensors = [
        TensorReport(name, stored[name].dtype, stored[name].shape, stored[name].nbytes)
        for name in (contents.plain if contents else stored)
    ]
    for weight in contents.quantized.values() if contents else ():
        size = sum(stored[name].nbytes for name in weight.parts.values())
        tensors.append(TensorReport(weight.name, weight.scheme.type.name, weight.shape, size))
    tensors.sort(key=lambda tensor: natural_order(tensor.name))
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.storage] += tensor.bytes
    return Inspection(
        contents.info if contents else None,
        len(checkpoint.headers),
        sum(prod(tensor.shape) for tensor in tensors),
        sizes.total(),
        dict(sizes.most_common()),
        tensors,
    )
