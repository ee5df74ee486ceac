"""A checkpoint's weights as PyTorch tensors, with the values that quantized ones stand for."""

from collections.abc import Callable, Sequence

import torch
from safetensors import safe_open
from torch import Tensor

from ckpt_run.format.metadata import has_info
from ckpt_run.format.records import QuantizedWeight, contents_of, quantized_weights
from ckpt_run.format.schemes import ACTIVATION_FLOOR, FLOAT8_DYNAMIC, INT8_DYNAMIC, round_up
from ckpt_run.format.tiered_values import TieredValues
from ckpt_run.weights import Matrix, tiered_values
from manifest_common import Checkpoint


class StoredWeights:
    """`shapes` lists them by stored name. Plain ones are read by safetensors, and not by the
    reader of the tools that they serve to check."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint, self._device = checkpoint, device
        self._quantized = quantized_weights(checkpoint)
        self.decodes = bool(self._quantized)
        self._matrices: dict[str, Matrix | TieredValues] = {}
        parts = {name for weight in self._quantized.values() for name in weight.parts.values()}
        self.shapes = {name: t.shape for name, t in checkpoint.tensors.items() if name not in parts}
        self.shapes |= {name: weight.shape for name, weight in self._quantized.items()}
        self._tied = contents_of(checkpoint).tied if has_info(checkpoint.metadata) else {}
        self.shapes |= {name: self.shapes[first] for name, first in self._tied.items()}

    def read(self, key: str, spans: Sequence[slice] = ()) -> Tensor:
        """A weight, or some runs of its rows."""
        key = self._tied.get(key, key)
        weight = self._quantized.get(key)
        if weight is None:
            return self._plain(key, spans)
        if weight.scheme.tile_packed and runs_tile_packed(self._device):
            parts = {
                part: self._plain(name).to(self._device) for part, name in weight.parts.items()
            }
            whole = restore_tile_packed(weight, **parts)
            return torch.cat([whole[rows] for rows in spans]) if spans else whole
        if key not in self._matrices:
            opened = tiered_values if weight.tiered else Matrix.of
            self._matrices[key] = opened(self._checkpoint, weight)
        matrix = self._matrices[key]
        if spans:
            return torch.cat([torch.from_numpy(matrix.floats(rows)) for rows in spans])
        values = torch.empty(matrix.shape)
        for rows in matrix.spans():
            values[rows] = torch.from_numpy(matrix.floats(rows))
        return values.T.contiguous() if weight.tiered and weight.tiered.transposed else values

    def _plain(self, key: str, spans: Sequence[slice] = ()) -> Tensor:
        # Opened anew each time: the pages of a mapped file stay resident until it is closed.
        with safe_open(self._checkpoint.tensors[key].file, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        if len(spans) > 1:
            return torch.cat([tensor[rows] for rows in spans])
        return tensor[spans[0]] if spans else tensor

    def input_rounding(self, key: str) -> Callable[[Tensor], Tensor] | None:
        """What a dynamic type does to the activations that meet this weight."""
        weight = self._quantized.get(key)
        roundings = {INT8_DYNAMIC: _round_int8, FLOAT8_DYNAMIC: _round_float8}
        return roundings.get(weight.scheme.type) if weight else None


def _round_int8(x: Tensor) -> Tensor:
    scale = (x.abs().amax(-1, keepdim=True) / 127.5).clamp(min=torch.finfo(torch.float32).eps)
    return (x * (1 / scale)).round().clamp(-128, 127) * scale


def _round_float8(x: Tensor) -> Tensor:
    largest = torch.finfo(torch.float8_e4m3fn).max
    scale = x.abs().amax().clamp(min=ACTIVATION_FLOOR) / largest
    # Only a CPU is sure to have the type.
    return (x / scale).clamp(-largest, largest).cpu().to(torch.float8_e4m3fn).float().to(x) * scale


def runs_tile_packed(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


def restore_tile_packed(weight: QuantizedWeight, qdata: Tensor, scale_and_zero: Tensor) -> Tensor:
    """Only the CUDA kernel knows the tile order, so have it multiply the identity."""
    rows, columns = weight.shape
    identity = torch.eye(
        columns, round_up(columns, 1024), dtype=torch.bfloat16, device=qdata.device
    )
    product: Tensor = torch.ops.aten._weight_int4pack_mm(
        identity, qdata, weight.scheme.group_size, scale_and_zero
    )
    return product[:, :rows].T.float().contiguous()
