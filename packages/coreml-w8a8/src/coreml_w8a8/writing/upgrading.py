"""Bring a program up to an op set that has the ops of quantization.

This is the one module that uses coremltools' own reader and writer of serialized programs.

Negative indices keep their meaning.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from coreml_run import import_coremltools
from coreml_run.mlpackage.package import Package
from manifest_common import ToolError

_SPECIFICATIONS = {16: 7, 17: 8}
# iOS 17 gave these other inputs, outputs or layouts, so they cannot simply be relabelled.
_REDEFINED = ("crop_resize", "non_maximum_suppression")
# Before iOS 17 these count a negative index from the end. From then on it is out of bounds.
_INDEXED = (
    "gather",
    "gather_along_axis",
    "gather_nd",
    "scatter",
    "scatter_along_axis",
    "scatter_nd",
)


def upgrade(package: Package, opset: int, folder: Path) -> Package:
    """The same program, description and metadata for iOS `opset`, with its weights in `folder`."""
    function, version = package.function(), _SPECIFICATIONS[opset]
    advice = "convert its source again with minimum_deployment_target=ct.target.iOS17"
    for op in function.block.walk():
        if opset >= 17 and op.type in _REDEFINED:
            raise ToolError(
                f"{package.name} targets iOS {function.opset}, and its {op.type} op {op.name!r} "
                f"means something else in iOS 17; {advice}"
            )
    import_coremltools()
    from coremltools.converters.mil import Builder
    from coremltools.converters.mil.backend.mil.load import MILProtoExporter
    from coremltools.converters.mil.frontend.milproto.load import load

    Builder.name_count.clear()  # Else new constants are numbered on from the last program.
    spec = type(package.spec)(specificationVersion=version, description=package.spec.description)
    try:
        program = load(package.spec, version, str(package.weights_dir or ""))
        if opset >= 17:
            for each in program.functions.values():
                _wrap_negative_indices(each)
        spec.mlProgram.CopyFrom(MILProtoExporter(program, str(folder), version).export())
    except (AssertionError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise ToolError(
            f"{package.name} targets iOS {function.opset} and cannot be upgraded "
            f"({error}); {advice}"
        ) from error
    upgraded = Package.from_spec(spec, folder)
    upgraded.name = package.name
    return upgraded


def _wrap_negative_indices(block: Any) -> None:
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil.mil import types

    for op in list(block.operations):
        for nested in op.blocks:
            _wrap_negative_indices(nested)
        if op.op_type not in _INDEXED or types.is_unsigned_int((indices := op.indices).dtype):
            continue
        if indices.val is not None and (np.asarray(indices.val) >= 0).all():
            continue
        data = op.x if op.op_type.startswith("gather") else op.data
        if op.op_type.endswith("_nd"):
            first = op.batch_dims.val if op.inputs.get("batch_dims") is not None else 0
            axes = np.arange(first, first + int(indices.shape[-1]), dtype=np.int32)
        else:
            axes = np.asarray(op.axis.val % data.rank, np.int32)
        with block:
            if any(not isinstance(data.shape[axis], int | np.integer) for axis in axes.flat):
                sizes = mb.gather(x=mb.shape(x=data, before_op=op), indices=axes, before_op=op)
            else:
                sizes = np.asarray(np.array(data.shape, object)[axes], np.int32)
            if indices.dtype != types.int32:
                indices = mb.cast(x=indices, dtype="int32", before_op=op)
            wrapped = mb.select(
                cond=mb.less(x=indices, y=0, before_op=op),
                a=mb.add(x=indices, y=sizes, before_op=op),
                b=indices,
                before_op=op,
            )
        op.set_inputs(no_check_var_types=True, indices=wrapped)
