"""Describe a checkpoint from its headers. No framework is imported."""

from collections import Counter
from dataclasses import asdict, dataclass
from math import prod
from typing import Any

from ckpt_run.format.metadata import QuantizationInfo, has_info
from ckpt_run.format.records import contents_of
from ckpt_run.format.schemes import Shape
from ckpt_run.model.opening import open_headers
from manifest_common.disk.files import StrPath
from torchao_ckpt.selection.layers import natural_order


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
        storage = weight.scheme.type.name
        if weight.tiered:
            widths = dict.fromkeys(str(tier.bits) for tier in weight.tiered.tiers)
            storage += f" {'/'.join(widths)}-bit"
        tensors.append(TensorReport(weight.name, storage, weight.shape, size))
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
