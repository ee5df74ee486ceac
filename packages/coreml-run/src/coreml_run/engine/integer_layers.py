"""Layers with an 8-bit input and 8-bit weights, multiplied as integers.

The ops as written round both factors to float16 first. These sums are exact, so a result differs
from theirs by about one step of float16.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ckpt_run.running import products
from coreml_run.engine.ops.compression import quantize
from coreml_run.engine.schedule import numbers
from coreml_run.engine.tensors import borrowed
from coreml_run.mlpackage.graph import Constant, Function, Op

INTEGER_PRODUCT = "integer_product"
# Each op that scales stored integers, with its parameters for them and for their zero point.
_SCALING = {
    "constexpr_affine_dequantize": ("quantized_data", "zero_point"),
    "constexpr_blockwise_shift_scale": ("data", "offset"),
}
_MOST_COLUMNS = 2**16  # a longer sum could pass 32 bits


@dataclass(frozen=True)
class IntegerWeights:
    """A stored int8 matrix with a scale for each row, read when it is first used."""

    stored: Constant
    stored_scales: Constant

    @cached_property
    def levels(self) -> Tensor:
        with self.stored.elements(0, self.stored.type.size) as values:
            return borrowed(values).view(self.stored.type.shape[0] or 0, -1).clone()

    @cached_property
    def scales(self) -> Tensor:
        return borrowed(self.stored_scales.array()).float().flatten()

    @cached_property
    def row_sums(self) -> Tensor:
        return self.levels.sum(1, dtype=torch.int32)


def integer_weights(function: Function, layer: Op) -> IntegerWeights | None:
    """None unless the op is a plain matrix product with such weights, centred on zero."""
    scaling = function.producers.get(str(layer.input("weight")))
    if scaling is None or scaling.type not in _SCALING or not _is_product(function, layer):
        return None
    data, zero = _SCALING[scaling.type]
    stored, scales = (function.constant(scaling.input(name)) for name in (data, "scale"))
    if stored is None or scales is None:
        return None
    rows = stored.type.shape[0] or 1
    fits = (
        stored.type.dtype == "int8"
        and 1 < stored.type.size // rows <= _MOST_COLUMNS
        and scales.type.shape[:1] == (rows,)
        and scales.type.size == rows
        and _absent_or_all(function, scaling, "axis", 0)
        and _absent_or_all(function, scaling, zero, 0)
    )
    return IntegerWeights(stored, scales) if fits else None


def integer_product(
    x: Tensor,
    weights: Any,
    scale: Tensor,
    output_dtype: str,
    zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """No op of MIL's: `quantize` and `dequantize` with one scale, then `linear` or `conv`."""
    # A convolution's channels come before its other dimensions, however many a batch adds.
    channels = 1 - len(weights.stored.type.shape)
    middle = 128 if output_dtype == "uint8" else 0
    levels = quantize(x, scale, output_dtype, zero_point).nan_to_num_(0).sub_(middle)
    sums = products.integer_linear(levels.to(torch.int8).movedim(channels, -1), weights.levels)
    sums += (middle - (0 if zero_point is None else int(zero_point))) * weights.row_sums
    result = sums.float().mul_(scale.reshape(()) * weights.scales)
    return (result if bias is None else result.add_(bias)).movedim(-1, channels)


def _is_product(function: Function, op: Op) -> bool:
    if op.type != "conv":
        return op.type == "linear"
    pointwise = set(function.type_of(op.inputs["weight"][0]).shape[2:]) == {1}
    plain = {"groups": 1, "strides": 1, "pad": 0}
    return pointwise and all(_absent_or_all(function, op, *each) for each in plain.items())


def _absent_or_all(function: Function, op: Op, parameter: str, value: int) -> bool:
    return op.input(parameter) is None or set(numbers(function, op, parameter) or ()) == {value}
