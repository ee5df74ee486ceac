"""Open the package to quantize, and refuse one that cannot be."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from coreml_run import TokenLayout, open_package, takes_tokens, token_layout
from coreml_run.mlpackage.package import Package
from coreml_w8a8.planning.dataflow import Dataflow
from manifest_common import ToolError


@dataclass(frozen=True)
class Source:
    package: Package
    flow: Dataflow
    """The function that is calibrated."""
    layout: TokenLayout | None
    """How token rows map onto the inputs, if it takes tokens."""

    @classmethod
    def of(cls, package: Package, function: str | None = None) -> Source:
        layout = token_layout(package, function) if takes_tokens(package, function) else None
        return cls(package, Dataflow(package.function(function)), layout)

    @property
    def other_flows(self) -> list[Dataflow]:
        names = [name for name in self.package.functions if name != self.flow.function.name]
        return [Dataflow(self.package.function(name)) for name in names]


def open_source(path: Path | Package, function: str | None = None) -> Source:
    package = open_package(path)
    if len(package.parts) > 1:
        raise ToolError(
            f"{package.name} is an anemll bundle, for which int8 activations are reported to gain "
            "nothing or not to compile; for int8 weights, export it with --weights int8"
        )
    for name in package.functions:
        for op in package.function(name).block.walk():
            if op.type.startswith("constexpr_lut_"):
                raise ToolError(
                    f"{package.name} is already quantized or compressed: it has palette weights "
                    f"({op.name!r}); start from the float16 package"
                )
            if op.type in ("quantize", "dequantize") or op.type.startswith("constexpr_"):
                raise ToolError(
                    f"{package.name} is already quantized or compressed ({op.type} {op.name!r}); "
                    "start from the float16 package"
                )
    return Source.of(package, function)
