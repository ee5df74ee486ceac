"""From the protobuf specification to the frozen graph, checking it on the way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from coreml_run.errors import PackageError
from coreml_run.mlpackage.apple import import_proto
from coreml_run.mlpackage.blobs import WeightFiles
from coreml_run.mlpackage.dtypes import DTYPES, decode
from coreml_run.mlpackage.graph import (
    Array,
    Block,
    Constant,
    Feature,
    Function,
    Op,
    Value,
    ValueType,
)

OPSETS = {"CoreML5": 15, "CoreML6": 16, "CoreML7": 17, "CoreML8": 18, "CoreML9": 26}
SPECIFICATION_VERSIONS = {15: 6, 16: 7, 17: 8, 18: 9, 26: 10}
"""The lowest one for each op set."""
_ARRAY_TYPES = {65552: "fp16", 65568: "fp32", 65600: "fp64", 131080: "int8", 131104: "int32"}
_COLORS = {10: "GRAYSCALE", 20: "RGB", 30: "BGR", 40: "GRAYSCALE_FLOAT16"}


def parse_function(spec: Any, name: str, weights: WeightFiles) -> Function:
    """One function of an ML Program."""
    function = spec.mlProgram.functions[name]
    if function.opset not in OPSETS or function.opset not in function.block_specializations:
        raise PackageError(
            f"function {name!r} uses the op set {function.opset!r}; "
            f"this version reads {', '.join(OPSETS)}"
        )
    if spec.specificationVersion < (needed := SPECIFICATION_VERSIONS[OPSETS[function.opset]]):
        raise PackageError(
            f"the op set {function.opset} needs specification version {needed}, "
            f"but the package declares {spec.specificationVersion}"
        )
    inputs = _values(function.inputs)
    body = _block(function.block_specializations[function.opset], weights)
    block = Block(inputs, body.ops, body.outputs)
    if undefined := block.captures():
        raise PackageError(f"function {name!r} reads {undefined[0]!r}, which nothing defines")

    description = next((f for f in spec.description.functions if f.name == name), spec.description)
    parsed = Function(
        name,
        OPSETS[function.opset],
        inputs=_features(description.input),
        outputs=_features(description.output),
        states=_features(description.state),
        block=block,
    )
    for role, described, actual in (
        ("inputs", {*parsed.inputs, *parsed.states}, {value.name for value in inputs}),
        ("outputs", set(parsed.outputs), set(block.outputs)),
    ):
        if described != actual:
            raise PackageError(
                f"the description lists the {role} {sorted(described)}, "
                f"but function {name!r} has {sorted(actual)}"
            )
    return parsed


def parse_constant(value: Any, weights: WeightFiles) -> Constant:
    """A `MIL_pb2.Value`. One in a weight file is checked now and read when asked for."""
    declared = _type(value.type)
    if value.WhichOneof("value") != "blobFileValue":
        array = _immediate(value.immediateValue, declared)
        array.flags.writeable = False
        return Constant(declared, lambda: array)

    blob = (value.blobFileValue.fileName, value.blobFileValue.offset)
    shape = _static_shape(declared)
    data = weights.blob(*blob, declared.dtype, declared.nbytes)
    dtype, bits = declared.dtype, DTYPES[declared.dtype].bits

    @contextmanager
    def mapped(start: int, stop: int) -> Iterator[Array]:
        skipped = start % 8  # eight elements of any type fill whole bytes
        first_byte, end_byte = (start - skipped) * bits // 8, (stop * bits + 7) // 8
        part = data[first_byte:end_byte]
        yield decode(part, dtype, stop - start + skipped)[skipped:]
        weights.release(blob[0], part)

    return Constant(
        declared, lambda: decode(data, dtype, declared.size).reshape(shape), blob, mapped
    )


def _immediate(immediate: Any, declared: ValueType) -> Array:
    numpy_type = DTYPES[declared.dtype].numpy
    if declared.kind == "list":
        items = [_immediate(v.immediateValue, _type(v.type)) for v in immediate.list.values]
        return np.array(items, numpy_type)
    field = immediate.tensor.WhichOneof("value")
    stored: Any = getattr(immediate.tensor, field).values if field else []
    expected = declared.nbytes if field == "bytes" else declared.size
    if len(stored) != expected:
        unit = "bytes" if field == "bytes" else "values"
        raise PackageError(f"a constant holds {len(stored):,} {unit}, not {expected:,}")
    try:
        if field == "bytes":
            array = decode(np.frombuffer(stored, np.uint8), declared.dtype, declared.size)
        else:
            array = np.array(list(stored), numpy_type)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise PackageError(f"a constant's values are not {declared.dtype}") from error
    return array.reshape(_static_shape(declared))


def _static_shape(declared: ValueType) -> tuple[int, ...]:
    shape = tuple(n for n in declared.shape if n is not None)
    if len(shape) != len(declared.shape):
        raise PackageError("a constant has an unknown dimension")
    return shape


def _block(block: Any, weights: WeightFiles) -> Block:
    ops = tuple(_op(op, weights) for op in block.operations)
    return Block(_values(block.inputs), ops, tuple(block.outputs))


def _op(op: Any, weights: WeightFiles) -> Op:
    name = op.outputs[0].name if op.outputs else op.type
    if "name" in op.attributes:
        name = next(iter(op.attributes["name"].immediateValue.tensor.strings.values), name)
    try:
        # Protobuf maps have no stable order, so parameters are sorted.
        inputs: dict[str, tuple[str | Constant, ...]] = {
            parameter: tuple(
                b.name if b.WhichOneof("binding") == "name" else parse_constant(b.value, weights)
                for b in op.inputs[parameter].arguments
            )
            for parameter in sorted(op.inputs)
        }
        # `const`, and the constexpr ops of iOS 16, keep their parameters among the attributes.
        if op.type == "const" or op.type.startswith("constexpr_"):
            for parameter in sorted(set(op.attributes) - {"name"}):
                inputs[parameter] = (parse_constant(op.attributes[parameter], weights),)
        outputs = _values(op.outputs)
        if op.type == "const" and ("val" not in inputs or len(outputs) != 1):
            raise PackageError("it has no value")
        if not outputs and op.type != "write_state":
            raise PackageError("it has no output")
    except PackageError as error:
        raise PackageError(f"{op.type} {name!r}: {error}") from error
    return Op(op.type, name, inputs, outputs, tuple(_block(b, weights) for b in op.blocks))


def _values(named: Iterable[Any]) -> tuple[Value, ...]:
    return tuple(Value(value.name, _type(value.type)) for value in named)


def _type(declared: Any) -> ValueType:
    match declared.WhichOneof("type"):
        case "tensorType":
            shape = tuple(
                d.constant.size if d.HasField("constant") else None
                for d in declared.tensorType.dimensions
            )
            return ValueType("tensor", _dtype(declared.tensorType.dataType), shape)
        case "listType":
            element = _type(declared.listType.type)
            return ValueType("list", element.dtype, element.shape)
        case "stateType":
            wrapped = _type(declared.stateType.wrappedType)
            return ValueType("state", wrapped.dtype, wrapped.shape)
        case "dictionaryType":
            return ValueType("dict", _type(declared.dictionaryType.valueType).dtype)
        case other:
            raise PackageError(f"values of the type {other} are not supported")


@cache
def _dtype(code: int) -> str:
    names = {number: name for name, number in import_proto().MIL_pb2.DataType.items()}
    for name, dtype in DTYPES.items():
        if dtype.proto == names.get(code):
            return name
    raise PackageError(f"the element type {names.get(code, code)} is not supported")


def _features(descriptions: Iterable[Any]) -> dict[str, Feature]:
    return {feature.name: _feature(feature.name, feature.type) for feature in descriptions}


def _feature(name: str, declared: Any) -> Feature:
    kind = (declared.WhichOneof("Type") or "unknown").removesuffix("Type")
    if kind == "image":
        image, sizes = declared.imageType, declared.imageType.imageSizeRange
        ranged = image.HasField("imageSizeRange")
        return Feature(
            name,
            kind,
            shape=(image.height, image.width),
            ranges=_ranges([sizes.heightRange, sizes.widthRange]) if ranged else None,
            shapes=tuple((size.height, size.width) for size in image.enumeratedSizes.sizes),
            optional=declared.isOptional,
            color=_COLORS.get(image.colorSpace),
        )
    if kind not in ("multiArray", "state"):
        return Feature(name, kind, optional=declared.isOptional)
    array = declared.stateType.arrayType if kind == "state" else declared.multiArrayType
    default = array.WhichOneof("defaultOptionalValue")
    return Feature(
        name,
        "state" if kind == "state" else "array",
        dtype=_ARRAY_TYPES.get(array.dataType),
        shape=tuple(array.shape),
        ranges=_ranges(array.shapeRange.sizeRanges) or None,
        shapes=tuple(tuple(option.shape) for option in array.enumeratedShapes.shapes),
        optional=declared.isOptional,
        default=getattr(array, default) if default else None,
    )


def _ranges(ranges: Iterable[Any]) -> tuple[tuple[int, int | None], ...]:
    return tuple((r.lowerBound, None if r.upperBound < 0 else r.upperBound) for r in ranges)
