"""An opened, validated package. Nothing here needs PyTorch."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from coreml_run.errors import PackageError
from coreml_run.mlpackage import metadata, parts
from coreml_run.mlpackage.apple import import_proto
from coreml_run.mlpackage.blobs import WeightFiles
from coreml_run.mlpackage.graph import Array, Constant, Function
from coreml_run.mlpackage.layout import Bundle, find_package, find_specification
from coreml_run.mlpackage.parsing import parse_constant, parse_function
from manifest_common.errors import InputError


class Package:
    """An ML Program's specification, weights and parsed functions."""

    def __init__(
        self,
        spec: Any,
        weights_dir: Path | None,
        path: Path | None = None,
        bundle: Bundle | None = None,
    ) -> None:
        self._spec = spec
        self.weights_dir = weights_dir
        self.path = path
        """The .mlpackage folder; None for a specification in memory."""
        self.bundle = bundle
        self.name = str(path) if path else "the model"
        """How messages refer to it."""
        _require_program(spec, self.name)
        self.metadata: dict[str, str] = dict(sorted(spec.description.metadata.userDefined.items()))
        self.functions: tuple[str, ...] = tuple(sorted(spec.mlProgram.functions))
        self.default_function: str = spec.description.defaultFunctionName or "main"
        if self.default_function not in self.functions:
            raise PackageError(f"{self.name} lacks its default function {self.default_function!r}")
        self._weights = WeightFiles(weights_dir, path.parent if path and path.is_file() else path)
        try:
            self._parsed = {n: parse_function(spec, n, self._weights) for n in self.functions}
        except PackageError as error:
            raise PackageError(f"{self.name}: {error}") from error

    @property
    def spec(self) -> Any:
        """The `Model_pb2.Model`."""
        return self._spec

    @property
    def parts(self) -> tuple[Package, ...]:
        """The packages that make it up: itself, unless it is a `SplitPackage`."""
        return (self,)

    @classmethod
    def from_spec(cls, spec: Any, weights_dir: str | os.PathLike[str] | None = None) -> Package:
        """From a `Model_pb2.Model` in memory and the folder that holds its weight files."""
        return cls(spec, None if weights_dir is None else Path(weights_dir))

    def function(self, name: str | None = None) -> Function:
        """The graph of a named function, or of the default one."""
        if name is not None and name not in self._parsed:
            raise InputError(
                f"{self.name} has no function {name!r}; it has {', '.join(self.functions)}"
            )
        return self._parsed[name or self.default_function]

    def with_functions(self, functions: dict[str, Function]) -> Package:
        """A view that runs other graphs. Its `spec` and its files stay as they are."""
        view = copy.copy(self)
        view._parsed = functions
        return view

    def read_value(self, value: Any) -> Array:
        """Decode a `MIL_pb2.Value` of this package, immediate or in a weight file."""
        return parse_constant(value, self._weights).array()

    def packed(self, constant: Constant) -> Array:
        """The bytes of a constant that is in a weight file, as they lie there."""
        assert constant.blob is not None
        return self._weights.blob(*constant.blob, constant.type.dtype, constant.nbytes)


class SplitPackage(Package):
    """An anemll bundle, seen as one stateful function from token ids and positions to logits."""

    def __init__(self, bundle: Bundle) -> None:
        self.path, self.bundle, self.weights_dir = bundle.path, bundle, None
        self.name = str(bundle.path)
        self.meta = parts.read_meta(bundle.path / parts.META)
        self._parts = tuple(map(open_package, bundle.parts))
        self.metadata = self._parts[-1].metadata | {metadata.INTERFACE: parts.INTERFACE}
        for key in (metadata.PART, metadata.MAX_QUERY):
            self.metadata.pop(key, None)
        vocab = self.metadata.get(metadata.VOCAB_SIZE, "")
        graphs = {part.name: {"": part.function(), **part._parsed} for part in self._parts}
        whole = parts.joined(self.meta, graphs, int(vocab) if vocab.isdecimal() else None)
        self.functions, self.default_function = (whole.name,), whole.name
        self._parsed = {whole.name: whole}

    @property
    def spec(self) -> Any:
        raise PackageError(
            f"{self.name} is an anemll bundle of {len(self._parts)} packages, and this needs a "
            "single one; export the model with another --interface"
        )

    @property
    def parts(self) -> tuple[Package, ...]:
        return self._parts


PackageLike = Package | str | os.PathLike[str]


def open_package(source: PackageLike) -> Package:
    """Open an .mlpackage, or a bundle folder that holds one, and check all its constants."""
    if isinstance(source, Package):
        return source
    path, bundle = find_package(Path(source))
    if bundle and bundle.parts:
        return SplitPackage(bundle)
    spec_path = find_specification(path)
    return Package(_read_spec(spec_path), spec_path.parent / "weights", path, bundle)


def _read_spec(path: Path) -> Any:
    spec = import_proto().Model_pb2.Model()
    try:
        spec.ParseFromString(path.read_bytes())
    except DecodeError as error:
        raise PackageError(
            f"{path} is not a Core ML specification: it is truncated or damaged"
        ) from error
    return spec


def _require_program(spec: Any, name: str) -> None:
    kind = spec.WhichOneof("Type")
    if kind == "mlProgram":
        return
    if kind is None:
        raise PackageError(f"{name} holds no model: its specification is empty or damaged")
    if kind.startswith("neuralNetwork"):
        raise PackageError(
            f"{name} is in the older neural network format, not an ML Program. "
            'Convert its source again with convert_to="mlprogram"'
        )
    if kind.startswith("pipeline"):
        raise PackageError(
            f"{name} is a pipeline, not an ML Program. Save each ML Program in it as a package"
        )
    raise PackageError(f"{name} is a {kind} model, not an ML Program")
