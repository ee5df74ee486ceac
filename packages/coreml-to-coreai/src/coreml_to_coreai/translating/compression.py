"""Compressed weights, which keep their bits, and quantized activations."""

import coreai.authoring as ai
import numpy as np
from coreai.authoring import Value

from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.graph import Array, ValueType
from coreml_to_coreai.translating.values import Site, Unsupported, literal

_BLOCK = 32


def constexpr_lut_to_dense(indices: Value, lut: Value, vector_axis: int = 0) -> Value:
    return ai.lut_to_dense(indices, lut, literal(np.int16(vector_axis % indices.type.rank)))


def constexpr_blockwise_shift_scale(
    site: Site, data: Value, scale: Array, offset: Array | None = None
) -> Value:
    if offset is not None and site.inputs["offset"].dtype != site.inputs["data"].dtype:
        raise Unsupported("an offset that is no whole number")
    return _scaled(data, site.inputs["data"], scale, offset)


def constexpr_affine_dequantize(
    site: Site, quantized_data: Value, zero_point: Array, scale: Array, axis: int
) -> Value:
    along = [1] * quantized_data.type.rank
    along[axis] = -1
    scale, zero_point = np.broadcast_arrays(scale.reshape(along), zero_point.reshape(along))
    return _scaled(quantized_data, site.inputs["quantized_data"], scale, zero_point)


def _scaled(data: Value, declared: ValueType, scale: Array, offset: Array | None) -> Value:
    if offset is None:
        offset = np.zeros(scale.shape, DTYPES[declared.dtype].numpy)
    if DTYPES[declared.dtype].bits == 8:
        scale, offset = (_in_blocks(each, data.type.shape) for each in (scale, offset))
    nothing = literal(np.zeros(scale.shape, scale.dtype))
    return ai.blockwise_shift_scale(data, literal(scale), literal(offset, declared.dtype), nothing)


def _in_blocks(per_channel: Array, shape: tuple[int, ...]) -> Array:
    """8 bits with one scale a channel are reported to give garbage on the GPU, and blocks not.

    So each channel's value is repeated for every 32 weights, or the next number that divides them.
    """
    whole = [axis for axis, count in enumerate(per_channel.shape) if count == 1]
    if per_channel.size == 1 or len(whole) != len(shape) - 1 or not whole:
        return per_channel
    axis = max(whole, key=lambda axis: shape[axis])
    width = shape[axis]
    block = next((size for size in range(_BLOCK, width) if width % size == 0), width)
    return per_channel.repeat(width // block, axis)


def _affine(x: Value, scale: Array, zero: Array | None, dtype: str, axis: int) -> list[Value]:
    zeros = np.zeros(scale.shape, dtype) if zero is None else np.broadcast_to(zero, scale.shape)
    return list(map(literal, (scale, zeros, np.zeros_like(scale), np.int32(axis % x.type.rank))))


def quantize(
    input: Value, scale: Array, output_dtype: str, zero_point: Array | None = None, axis: int = 0
) -> Value:
    return ai.quantize(input, *_affine(input, scale, zero_point, output_dtype, axis))


def dequantize(
    site: Site, input: Value, scale: Array, zero_point: Array | None = None, axis: int = 0
) -> Value:
    dtype = site.inputs["input"].dtype
    return ai.dequantize(input, *_affine(input, scale, zero_point, dtype, axis))


TABLE = {
    "constexpr_affine_dequantize": constexpr_affine_dequantize,
    "constexpr_blockwise_shift_scale": constexpr_blockwise_shift_scale,
    "constexpr_lut_to_dense": constexpr_lut_to_dense,
    "dequantize": dequantize,
    "quantize": quantize,
}
