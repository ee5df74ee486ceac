"""Devices and dtypes as users name them."""

import torch

from manifest_common import ToolError, UsageError
from torchao_ckpt.metadata import COMPUTE_DTYPES

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def find_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"--device {name} is not a device; use cpu, cuda, cuda:N or mps") from None
    if device.type != "cpu":
        present = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if present and present.type == device.type else 0
        if (device.index or 0) >= count:
            raise ToolError(f"--device {name} is not available to PyTorch here; use --device cpu")
    return device


def find_dtype(name: str | torch.dtype) -> torch.dtype:
    text = dtype_name(name).lower()
    text = _SHORT_DTYPES.get(text, text)
    if text not in COMPUTE_DTYPES:
        raise UsageError(f"the dtype must be one of {', '.join(COMPUTE_DTYPES)}, not {text}")
    dtype: torch.dtype = getattr(torch, text)
    return dtype


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
