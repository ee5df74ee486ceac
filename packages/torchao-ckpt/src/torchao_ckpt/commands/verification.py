"""Read a written checkpoint back, and measure each tensor against its source."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ckpt_run.format.records import QuantizedWeight, contents_of
from manifest_common import Checkpoint, ToolError
from manifest_common.model.headers import TensorInfo
from torchao_ckpt.storage import read_tensor, slabs
from torchao_ckpt.streaming.restoring import restored_rows
from torchao_ckpt.streaming.workers import for_each_tensor

_FLOATS = ("F16", "BF16", "F32", "F64")


@dataclass(frozen=True)
class Readback:
    """`errors` has ‖stored - source‖ / ‖source‖ for each quantized weight that is finite."""

    errors: dict[str, float]
    non_finite: list[str]


def read_back(source: Checkpoint, written: Checkpoint, device: torch.device) -> Readback:
    contents = contents_of(written)

    def error_of(name: str) -> float:
        if weight := contents.quantized.get(name):
            return round(_relative_error(source.tensors[name], written, weight, device), 5)
        return 0.0 if _check_copy(source.tensors[name], written.tensors[name]) else math.nan

    names = [*contents.plain, *contents.quantized]
    errors = dict(zip(names, for_each_tensor(error_of, names, "Checking", device), strict=True))
    return Readback(
        {name: errors[name] for name in contents.quantized if math.isfinite(errors[name])},
        [name for name in names if not math.isfinite(errors[name])],
    )


def _relative_error(
    source: TensorInfo, written: Checkpoint, weight: QuantizedWeight, device: torch.device
) -> float:
    noise = signal = 0.0
    for slab, chunks in restored_rows(written, weight, device):
        original, start = read_tensor(source, slab).to(device), 0
        for values in chunks:
            exact = original[start : start + len(values)].float().flatten()
            start += len(values)
            miss = values.flatten().sub_(exact)
            noise += float(miss.dot(miss))
            signal += float(exact.dot(exact))
    return math.sqrt(noise / signal) if signal else noise


def _check_copy(source: TensorInfo, copy: TensorInfo) -> bool:
    """Require that a copied tensor equals its source. Returns whether it is finite."""
    finite = True
    for slab in slabs(source):
        stored = read_tensor(copy, slab).flatten()
        if not stored.numel():
            continue
        expected = read_tensor(source, slab).flatten().to(stored.dtype)
        if not np.array_equal(expected.view(torch.uint8).numpy(), stored.view(torch.uint8).numpy()):
            raise ToolError(f"{source.name} read back differently from what was written")
        if copy.dtype in _FLOATS:
            finite &= all(end.isfinite() for end in stored.aminmax())
    return finite
