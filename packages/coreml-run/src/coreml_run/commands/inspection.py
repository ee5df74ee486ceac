"""Describing a package from its graph alone, without running it or importing PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from coreml_run.analysis.hazards import Hazard, find_hazards, is_blockwise
from coreml_run.analysis.neural_engine import Violation, find_violations
from coreml_run.analysis.share import int8_share
from coreml_run.feeding.tokens import takes_tokens, token_layout
from coreml_run.mlpackage.graph import Feature, Function, Op
from coreml_run.mlpackage.package import Package, PackageLike, open_package
from manifest_common.errors import UsageError

# By specification version, which can be higher than the op set alone needs.
_SYSTEMS = {
    6: "iOS 15, macOS 12",
    7: "iOS 16, macOS 13",
    8: "iOS 17, macOS 14",
    9: "iOS 18, macOS 15",
    10: "iOS 26, macOS 26",
}


@dataclass(frozen=True)
class Port:
    """An input, output or state."""

    name: str
    type: str
    shape: str
    optional: bool


@dataclass(frozen=True)
class Inspection:
    package: str
    function: str
    functions: tuple[str, ...]
    minimum_os: str
    interface: str | None
    """How it takes token rows, if it does."""
    inputs: list[Port]
    outputs: list[Port]
    states: list[Port]
    state_bytes: int
    ops: dict[str, int]
    weight_bytes: dict[str, int]
    """Stored bytes by format. A compressed format includes its scales and tables."""
    int8_share: float
    metadata: dict[str, str]
    warnings: list[Hazard]
    parts: dict[str, int]
    """For an anemll bundle, each package's stored weight bytes."""
    target: str | None
    violations: list[Violation] | None
    """Each op that breaks a rule of the target, if one was named."""


def inspect_package(
    package: PackageLike, function: str | None = None, *, target: str | None = None
) -> Inspection:
    """What one function takes, gives, holds and needs. A bundle of parts is taken as a whole.

    `target="neural-engine"` also holds `function`, or else every function, to that engine's rules.
    """
    if target not in (None, "neural-engine"):
        raise UsageError(f"--target takes neural-engine, not {target!r}")
    package = open_package(package)
    graph = package.function(function)
    tokens = takes_tokens(package, function)
    split = len(package.parts) > 1
    graphs = [part.function() for part in package.parts] if split else [graph]
    weights = [Counter(_weight_bytes(each)) for each in graphs]
    names = [part.path.name for part in package.parts if split and part.path]
    return Inspection(
        package=package.name,
        function=graph.name,
        functions=package.functions,
        minimum_os=_minimum_os(package),
        interface=token_layout(package, function).interface if tokens else None,
        inputs=_ports(graph, graph.inputs),
        outputs=_ports(graph, graph.outputs),
        states=_ports(graph, graph.states),
        state_bytes=sum(graph.types[name].nbytes for name in graph.states),
        ops=dict(Counter(op.type for each in graphs for op in each.block.walk()).most_common()),
        weight_bytes=dict(sum(weights, Counter[str]()).most_common()),
        int8_share=int8_share(package, function),
        metadata=package.metadata,
        warnings=[hazard for each in graphs for hazard in find_hazards(each)],
        parts={name: held.total() for name, held in zip(names, weights, strict=False)},
        target=target,
        violations=find_violations(package, function) if target else None,
    )


def _minimum_os(package: Package) -> str:
    version = max(part.spec.specificationVersion for part in package.parts)
    return _SYSTEMS.get(version, f"specification version {version}")


def _ports(graph: Function, features: Mapping[str, Feature]) -> list[Port]:
    ports = []
    for name, feature in features.items():
        kind, shape = feature.dtype or feature.kind, feature.describe_shape()
        if feature.kind == "image":
            kind = f"{feature.color} image"
        elif feature.kind not in ("array", "state"):
            shape = ""
        elif not feature.shape:
            sizes = ("?" if n is None else str(n) for n in graph.types[name].shape)
            shape = f"[{', '.join(sizes)}]"
        ports.append(Port(name, kind, shape, feature.optional))
    return ports


def _weight_bytes(graph: Function) -> dict[str, int]:
    formats: dict[object, tuple[str, int]] = {}
    ops = list(graph.block.walk())
    # A decompression claims its constants before any `const` op that also holds them.
    for op in sorted(ops, key=lambda op: not op.type.startswith("constexpr_")):
        compressed = op.type.startswith("constexpr_")
        for binding in (binding for bindings in op.inputs.values() for binding in bindings):
            constant = graph.constant(binding)
            if constant and constant.nbytes:
                label = _format(graph, op) if compressed else constant.type.dtype
                formats.setdefault(constant.blob or constant, (label, constant.nbytes))
    totals: Counter[str] = Counter()
    for label, nbytes in formats.values():
        totals[label] += nbytes
    return dict(totals.most_common())


def _format(graph: Function, op: Op) -> str:
    """A name for how a `constexpr` op stores its weight."""
    types = {name: graph.type_of(bindings[0]) for name, bindings in op.inputs.items() if bindings}
    sparse = "sparse " if "sparse" in op.type else ""
    if "lut" in types:
        entries = types["lut"].shape[-2:][:1] or (1,)
        return f"{sparse}{((entries[0] or 1) - 1).bit_length()}-bit palette"
    data = types.get("quantized_data") or types.get("data") or types.get("nonzero_data")
    if "scale" in types and data:
        varying = sum(n != 1 for n in types["scale"].shape)
        blockwise = "blockwise" in op.type and is_blockwise(data, types["scale"])
        grouping = "blockwise" if blockwise else "per-channel" if varying else "per-tensor"
        return f"{sparse}{data.dtype} {grouping}"
    stored = data or types.get("source_val")
    return f"{sparse}{stored.dtype}" if stored else op.type
