"""Quantized activations, and the compressed constants: affine, blockwise, palettes and sparse.

The iOS 18 forms nest: one op's output may be another's data, scale or palette.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from coreml_run.engine.opdef import OpDef
from coreml_run.engine.ops.arguments import along, choose

_RANGES = {"int8": (-128, 127), "uint8": (0, 255)}


def quantize(
    input: Tensor,
    scale: Tensor,
    output_dtype: str,
    zero_point: Tensor | None = None,
    axis: int = 0,
) -> Tensor:
    levels = (input / along(scale, axis, input.dim())).round_()
    if zero_point is not None:
        levels += along(zero_point.float(), axis, input.dim())
    return levels.clamp(*choose("output_dtype", output_dtype, _RANGES))


def snap_to_grid(
    input: Tensor, scale: Tensor, output_dtype: str, zero_point: Tensor | None = None
) -> Tensor:
    """No op of MIL's: `quantize`, then `dequantize`, with one scale. NaN takes level 0 as there."""
    zero, scale = 0 if zero_point is None else int(zero_point), scale.reshape(())
    low, high = choose("output_dtype", output_dtype, _RANGES)
    steps = (input / scale).round_().clamp_min_(low - zero).clamp_max_(high - zero)
    return steps.nan_to_num_(-zero).mul_(scale)


def _shift_scale(data: Tensor, offset: Tensor | None, scale: Tensor) -> Tensor:
    # In place on one copy, since the data may be a model's largest tensor.
    values = data.to(torch.float32, copy=True)
    if offset is not None:
        values -= offset.float()
    return values.mul_(scale)


def dequantize(
    input: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int = 0
) -> Tensor:
    offset = None if zero_point is None else along(zero_point, axis, input.dim())
    return _shift_scale(input, offset, along(scale, axis, input.dim()))


def constexpr_affine_dequantize(
    quantized_data: Tensor, zero_point: Tensor, scale: Tensor, axis: int
) -> Tensor:
    return dequantize(quantized_data, scale, zero_point, axis)


def constexpr_cast(source_val: Tensor, output_dtype: str) -> Tensor:
    return source_val


def _blocks(x: Tensor, counts: torch.Size) -> Tensor:
    """Split each dimension into (block, position in the block)."""
    if x.dim() != len(counts) or any(size % n for size, n in zip(x.shape, counts, strict=True)):
        raise ValueError(f"shape {list(x.shape)} does not divide into {list(counts)} blocks")
    return x.reshape([d for size, n in zip(x.shape, counts, strict=True) for d in (n, size // n)])


def constexpr_blockwise_shift_scale(
    data: Tensor, scale: Tensor, offset: Tensor | None = None
) -> Tensor:
    counts = scale.shape
    offset = None if offset is None else _blocks(offset, counts)
    return _shift_scale(_blocks(data, counts), offset, _blocks(scale, counts)).reshape(data.shape)


def _unpack(packed: Tensor, bits: int, shape: list[int]) -> Tensor:
    """Read iOS 16's bit fields, which fill each byte from its least significant bit."""
    count = math.prod(shape)
    if packed.numel() * 8 < count * bits:
        raise ValueError(f"{packed.numel()} bytes do not hold {count} values of {bits} bits")
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    stream = (packed.to(torch.uint8).reshape(-1, 1) >> shifts) & 1
    fields = stream.flatten()[: count * bits].reshape(count, bits) << shifts[:bits]
    return fields.sum(1, dtype=torch.int32).reshape(shape)


def constexpr_lut_to_dense(
    indices: Tensor, lut: Tensor, shape: list[int] | None = None, vector_axis: int = -1
) -> Tensor:
    if shape is not None:  # before iOS 18: one palette of scalars, and packed indices
        return lut[_unpack(indices, (len(lut) - 1).bit_length(), shape)]
    counts, (entries, width) = lut.shape[:-2], lut.shape[-2:]
    starts = torch.arange(counts.numel(), dtype=torch.int32, device=lut.device) * entries
    rows = _blocks(indices, counts) + _blocks(starts.reshape(counts), counts)
    if width == 1:  # the common case, several times faster
        return lut.flatten().index_select(0, rows.flatten()).reshape(indices.shape)
    vectors = lut.reshape(-1, width)[rows.reshape(indices.shape)]
    axis = vector_axis % indices.dim()
    return vectors.movedim(-1, axis + 1).flatten(axis, axis + 1)


def constexpr_sparse_to_dense(
    nonzero_data: Tensor, mask: Tensor, shape: list[int] | None = None
) -> Tensor:
    if shape is not None:  # before iOS 18 the mask is packed
        mask = _unpack(mask, 1, shape)
    present = mask != 0
    if (count := int(present.count_nonzero())) != nonzero_data.numel():
        raise ValueError(f"the mask marks {count} values, but there are {nonzero_data.numel()}")
    return nonzero_data.new_zeros(mask.shape).masked_scatter_(present, nonzero_data)


def constexpr_lut_to_sparse(
    indices_mask: Tensor, indices_nonzero_data: Tensor, lut: Tensor, vector_axis: int = -1
) -> tuple[Tensor, Tensor]:
    indices = constexpr_sparse_to_dense(indices_nonzero_data, indices_mask)
    dense = constexpr_lut_to_dense(indices, lut, vector_axis=vector_axis)
    mask = indices_mask.repeat_interleave(lut.shape[-1], vector_axis)
    return mask, dense[mask != 0]


def constexpr_sparse_blockwise_shift_scale(
    data_mask: Tensor, nonzero_data: Tensor, scale: Tensor, offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    data = constexpr_sparse_to_dense(nonzero_data, data_mask)
    return data_mask, constexpr_blockwise_shift_scale(data, scale, offset)[data_mask != 0]


TABLE = {
    "quantize": OpDef(quantize),
    "dequantize": OpDef(dequantize),
    "constexpr_affine_dequantize": OpDef(constexpr_affine_dequantize),
    "constexpr_blockwise_shift_scale": OpDef(constexpr_blockwise_shift_scale),
    "constexpr_cast": OpDef(constexpr_cast),
    "constexpr_lut_to_dense": OpDef(constexpr_lut_to_dense, exact=True),
    "constexpr_lut_to_sparse": OpDef(constexpr_lut_to_sparse, exact=True),
    "constexpr_sparse_blockwise_shift_scale": OpDef(constexpr_sparse_blockwise_shift_scale),
    "constexpr_sparse_to_dense": OpDef(constexpr_sparse_to_dense, exact=True),
}
