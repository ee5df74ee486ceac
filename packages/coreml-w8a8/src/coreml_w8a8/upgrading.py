"""Bring a program up to the iOS 17 op set, the first with `quantize` and `dequantize`.

This is the one module that uses coremltools' own reader of serialized programs.
"""

from __future__ import annotations

from pathlib import Path

from coreml_run import import_coremltools, open_package
from coreml_run.package import Package
from coreml_run.saving import WeightFile, program_to_spec, save_spec
from manifest_common import ToolError

MINIMUM_OPSET = 17
_SPECIFICATION = 8
# iOS 17 gave these other inputs, outputs or layouts, so they cannot simply be relabelled.
_REDEFINED = ("crop_resize", "non_maximum_suppression")


def upgrade(package: Package, path: Path) -> Package:
    """Save the same program, description and metadata for iOS 17 at `path`, and open it."""
    function = package.function()
    advice = "convert its source again with minimum_deployment_target=ct.target.iOS17"
    for op in function.block.walk():
        if op.type in _REDEFINED:
            raise ToolError(
                f"{package.name} targets iOS {function.opset}, and its {op.type} op {op.name!r} "
                f"means something else in iOS 17; {advice}"
            )
    import_coremltools()
    from coremltools.converters.mil.frontend.milproto.load import load

    weights = WeightFile()
    try:
        program = load(package.spec, _SPECIFICATION, str(package.weights_dir or ""))
        upgraded = program_to_spec(program, weights)
    except (AssertionError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise ToolError(
            f"{package.name} targets iOS {function.opset} and cannot be upgraded ({error}); {advice}"
        ) from error
    upgraded.description.CopyFrom(package.spec.description)
    save_spec(upgraded, path, weights)
    return open_package(path)
