"""How declared types are carried in PyTorch, and how a result is brought to its type.

Every float is held as float32, and a float16 value is one rounded to float16's grid. Integers up
to 32 bits are held as int32, since PyTorch lacks most kernels for the unsigned types.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.graph import Array, ValueType

Precision = Literal["declared", "float32"]
Conform = Callable[[Tensor], Tensor]


def carrier(dtype: str) -> torch.dtype:
    """The PyTorch type that holds values of a MIL type."""
    if dtype == "bool":
        return torch.bool
    if dtype.startswith("fp"):
        return torch.float32
    return torch.int64 if dtype in ("int64", "uint32") else torch.int32


def from_array(array: Array, dtype: str, device: torch.device) -> Tensor:
    """A tensor that owns its memory, so that neither a caller nor a mapped file can change it."""
    return borrowed(array).to(carrier(dtype), copy=True).to(device)


def borrowed(array: Array) -> Tensor:
    """The array as a tensor to copy from. It may share read-only memory."""
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return torch.from_numpy(array)


def to_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().contiguous().numpy()


def conformer(declared: ValueType, precision: Precision) -> Conform | None:
    """The function that rounds a result to its declared type; None if it is not a tensor."""
    dtype = declared.dtype
    if declared.kind not in ("tensor", "state") or dtype == "string":
        return None
    if dtype == "fp16" and precision == "declared":
        return _round_to_half
    if dtype.startswith("fp"):
        return Tensor.float
    if dtype == "bool":
        return Tensor.bool
    if dtype == "int64":
        return Tensor.long
    if dtype == "int32":
        return Tensor.int

    bits, held = DTYPES[dtype].bits, carrier(dtype)
    mask, half = 2**bits - 1, 2 ** (bits - 1)
    if dtype.startswith("u"):
        return lambda tensor: tensor.to(held) & mask
    return lambda tensor: ((tensor.to(held) + half) & mask) - half


def _round_to_half(tensor: Tensor) -> Tensor:
    return tensor.half().float()


def address(tensor: Tensor) -> int:
    """Of its storage, which all of its views share."""
    return tensor.untyped_storage().data_ptr()


def shares_memory(value: Any, tensor: Tensor) -> bool:
    """Whether `value` is a view of the same storage as `tensor`."""
    return isinstance(value, Tensor) and address(value) == address(tensor)
