"""Bring a program up to an op set that has the ops of quantization.

This is the one module that uses coremltools' own reader and writer of serialized programs.
"""

from __future__ import annotations

from pathlib import Path

from coreml_run import import_coremltools
from coreml_run.mlpackage.package import Package
from manifest_common import ToolError

_SPECIFICATIONS = {16: 7, 17: 8}
# iOS 17 gave these other inputs, outputs or layouts, so they cannot simply be relabelled.
_REDEFINED = ("crop_resize", "non_maximum_suppression")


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
        spec.mlProgram.CopyFrom(MILProtoExporter(program, str(folder), version).export())
    except (AssertionError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise ToolError(
            f"{package.name} targets iOS {function.opset} and cannot be upgraded "
            f"({error}); {advice}"
        ) from error
    upgraded = Package.from_spec(spec, folder)
    upgraded.name = package.name
    return upgraded
