"""Devices and dtypes as users name them."""

import torch

from ckpt_run.format.metadata import COMPUTE_DTYPES
from ckpt_run.running.devices import require_device, works
from manifest_common import UsageError

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def find_device(name: str | torch.device) -> torch.device:
    return torch.device(require_device(name))


def find_dtype(name: str | torch.dtype) -> torch.dtype:
    text = dtype_name(name).lower()
    text = _SHORT_DTYPES.get(text, text)
    if text not in COMPUTE_DTYPES:
        raise UsageError(f"the dtype must be one of {', '.join(COMPUTE_DTYPES)}, not {text}")
    dtype: torch.dtype = getattr(torch, text)
    return dtype


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def best_device() -> torch.device:
    """A GPU if one works."""
    return torch.device(next((kind for kind in ("cuda", "mps") if works(kind)), "cpu"))
