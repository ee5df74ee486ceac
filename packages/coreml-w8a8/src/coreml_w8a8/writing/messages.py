"""Build the protobuf messages of single ops, laid out as coremltools serializes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from coreml_run.mlpackage.apple import import_proto
from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.saving import WEIGHT_REFERENCE, WeightFile
from coreml_w8a8.planning.dataflow import Array
from coreml_w8a8.planning.grids import Packed

Message = Any  # coremltools ships no types for its protobuf classes.

MIL_pb2 = import_proto().MIL_pb2
_INLINE_BELOW = 10  # coremltools keeps smaller tensors in the specification.


def _dtype_name(array: Array) -> str:
    return "string" if array.dtype.kind == "U" else array.dtype.name.replace("float", "fp")


def tensor_type(dtype: str, shape: Sequence[int | None]) -> Message:
    result = MIL_pb2.ValueType()
    result.tensorType.dataType = MIL_pb2.DataType.Value(DTYPES[dtype].proto)
    result.tensorType.rank = len(shape)
    for size in shape:
        dimension = result.tensorType.dimensions.add()
        if size is None:
            dimension.unknown.SetInParent()
        else:
            dimension.constant.size = size
    return result


def retyped(value_type: Message, dtype: str) -> Message:
    result = MIL_pb2.ValueType()
    result.CopyFrom(value_type)
    result.tensorType.dataType = MIL_pb2.DataType.Value(DTYPES[dtype].proto)
    return result


def literal(data: Any, blobs: WeightFile | None = None) -> Message:
    """A string or an array as a value: in `blobs` if that is given and the array is large."""
    array = np.asarray(data)
    dtype = _dtype_name(array)
    value = MIL_pb2.Value(type=tensor_type(dtype, array.shape))
    if blobs is not None and array.size >= _INLINE_BELOW:
        value.blobFileValue.fileName = WEIGHT_REFERENCE
        value.blobFileValue.offset = blobs.add(array)
        return value
    tensor = value.immediateValue.tensor
    fields = {"string": tensor.strings, "int32": tensor.ints, "fp32": tensor.floats}
    if dtype in fields:
        fields[dtype].values.extend(array.reshape(-1).tolist())
    else:
        tensor.bytes.values = array.tobytes()
    return value


def operation(op_type: str, name: str, value_type: Message, **inputs: str | Message) -> Message:
    """An op with one output. An input is the name of a value, or a literal."""
    op = MIL_pb2.Operation(type=op_type)
    op.attributes["name"].CopyFrom(literal(name))
    op.outputs.add(name=name, type=value_type)
    for parameter, binding in inputs.items():
        bind(op, parameter, binding)
    return op


def constant(name: str, value: Message) -> Message:
    op = operation("const", name, value.type)
    op.attributes["val"].CopyFrom(value)
    return op


def bind(op: Message, parameter: str, binding: str | Message) -> None:
    arguments = op.inputs[parameter].arguments
    del arguments[:]
    if isinstance(binding, str):
        arguments.add(name=binding)
    else:
        arguments.add(value=binding)


def bindings(op: Message) -> Iterator[Message]:
    for parameter in sorted(op.inputs):
        yield from op.inputs[parameter].arguments


def walk(block: Message) -> Iterator[Message]:
    """Every op of a block, nested ones included."""
    for op in block.operations:
        yield op
        for nested in op.blocks:
            yield from walk(nested)


def dtype_of(value: Message) -> str:
    name = MIL_pb2.DataType.Name(value.type.tensorType.dataType)
    return next(dtype for dtype, row in DTYPES.items() if row.proto == name)


def weight_parts(packed: Packed, dtype: str, opset: int, blobs: WeightFile) -> dict[str, Message]:
    """The parameters of the constexpr op that coremltools uses for this op set."""
    scale, zero_point = packed.scale.astype(dtype), packed.zero_point
    if opset >= 18:
        parts = {"data": packed.data, "scale": scale, "offset": zero_point}
    else:
        shape = () if packed.axis is None else (-1,)
        zero_point = np.zeros(scale.shape, np.int8) if zero_point is None else zero_point
        parts = {
            "quantized_data": packed.data,
            "scale": scale.reshape(shape),
            "zero_point": zero_point.reshape(shape),
            "axis": np.asarray(packed.axis or 0, np.int32),
        }
    return {name: literal(array, blobs) for name, array in parts.items() if array is not None}


def constexpr(name: str, value_type: Message, parts: dict[str, Message]) -> Message:
    if "data" in parts:
        return operation("constexpr_blockwise_shift_scale", name, value_type, **parts)
    # Before iOS 18, a constexpr op keeps its parameters among its attributes.
    op = operation("constexpr_affine_dequantize", name, value_type)
    for parameter, value in parts.items():
        op.attributes[parameter].CopyFrom(value)
    return op
