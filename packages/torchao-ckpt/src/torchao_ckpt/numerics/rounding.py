"""Round a weight to 8 bits, with the arithmetic of torchao's `quantize_`.

torchao's own functions make several float32 copies of the whole weight, and refuse float8-dynamic
off a GPU. These work through a few rows at a time; the tests hold them to torchao bit for bit.
"""

import torch
from torch import Tensor

from ckpt_run.rounding.int4 import row_chunks

_FLOAT8 = torch.float8_e4m3fn
_FLOAT8_MAX = torch.finfo(_FLOAT8).max


def _row_peaks(weight: Tensor) -> Tensor:
    """Each row's largest magnitude, in the weight's dtype: torchao rounds its scales to that."""
    peaks = weight.new_empty(len(weight), 1)
    for rows in row_chunks(weight):
        peaks[rows] = weight[rows].abs().amax(dim=1, keepdim=True)
    return peaks


def round_int8(weight: Tensor) -> dict[str, Tensor]:
    """Symmetric int8 with one scale a row."""
    scale = (_row_peaks(weight) / 127.5).clamp(min=torch.finfo(torch.float32).eps).float()
    inverse = 1.0 / scale
    qdata = torch.empty_like(weight, dtype=torch.int8)
    for rows in row_chunks(weight):
        values = weight[rows].to(torch.float32, copy=True)
        qdata[rows] = values.mul_(inverse[rows]).round_().clamp_(-128, 127)
    return {"qdata": qdata, "scale": scale, "zero_point": torch.zeros_like(scale, dtype=torch.int8)}


def round_float8(weight: Tensor, *, per_row: bool) -> dict[str, Tensor]:
    """float8 e4m3 with one scale a row, or one for the tensor."""
    peaks = _row_peaks(weight)
    scale = ((peaks if per_row else peaks.amax(dim=0, keepdim=True)) / _FLOAT8_MAX).float()
    # torchao divides an all-zero row by its zero scale and stores NaN.
    scale = torch.where(scale == 0, 1.0, scale)
    divisor = scale.expand(len(weight), 1)
    qdata = torch.empty_like(weight, dtype=_FLOAT8)
    for rows in row_chunks(weight):
        values = weight[rows].to(torch.float32, copy=True)
        qdata[rows] = values.div_(divisor[rows]).clamp_(-_FLOAT8_MAX, _FLOAT8_MAX)
    return {"qdata": qdata, "scale": scale}


def restore_8bit(qdata: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """The float32 values of int8 or float8 rows."""
    if qdata.dtype == torch.int8:
        values = qdata.float()
    else:
        # A lookup is several times as fast as PyTorch's float8 cast on a CPU.
        table = torch.arange(256, dtype=torch.uint8).view(qdata.dtype).float().to(qdata.device)
        values = table.index_select(0, qdata.view(torch.uint8).flatten().int()).view(qdata.shape)
    if zero_point is not None and zero_point.any():
        values -= zero_point
    return values.mul_(scale)
