"""Choosing between the PyTorch simulation and Apple's runtime, behind one interface."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from functools import partial
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from coreml_run.engine.features import check_inputs
from coreml_run.engine.runner import Runner
from coreml_run.engine.split_model import SplitModel
from coreml_run.errors import PackageError, RunError
from coreml_run.mlpackage.apple import import_coremltools
from coreml_run.mlpackage.graph import Array, Feature
from coreml_run.mlpackage.package import Package, PackageLike, SplitPackage, open_package
from coreml_run.mlpackage.positions import for_every_token
from manifest_common.errors import InputError, UsageError

if TYPE_CHECKING:
    from coreml_run.engine.tensors import Precision

_ON_MACOS = sys.platform == "darwin"

BACKENDS = ("torch", "coreml")
COMPUTE_UNITS = {
    "all": "ALL",
    "cpu-only": "CPU_ONLY",
    "cpu-and-gpu": "CPU_AND_GPU",
    "cpu-and-ne": "CPU_AND_NE",
}


def check_backend(backend: str, device: str = "cpu", compute_units: str = "auto") -> None:
    """Refuse a choice that cannot work here. It loads nothing, so call it before slow work."""
    if backend not in BACKENDS:
        raise UsageError(f"unknown backend {backend!r}; use {' or '.join(BACKENDS)}")
    if compute_units not in (known := ("auto", *COMPUTE_UNITS)):
        raise UsageError(f"unknown compute units {compute_units!r}; use {', '.join(known)}")
    if backend == "torch" and compute_units not in ("auto", "all"):
        raise UsageError("--compute-units needs --backend coreml")
    if backend == "coreml" and device != "cpu":
        raise UsageError("--device is for the torch backend; with coreml use --compute-units")
    if backend == "coreml" and not _ON_MACOS:
        raise InputError("--backend coreml needs macOS; the torch backend runs anywhere")


def load(
    package: PackageLike,
    function: str | None = None,
    *,
    backend: str = "torch",
    device: str = "cpu",
    compute_units: str = "auto",
    precision: Precision = "declared",
    stream: bool = False,
    every_token: bool = False,
) -> Runner:
    """Open a package on a backend. `stream` bounds PyTorch's memory: see `Model`.

    With `every_token`, the torch backend gives logits for all of a call's tokens, even from a
    package that was exported with `--logits last`.
    """
    if backend == "coreml" and precision != "declared":
        raise UsageError("only the torch backend can run a float16 package in float32")
    check_backend(backend, device, compute_units)
    package = open_package(package)
    package.function(function)
    if backend == "coreml":
        if not isinstance(package, SplitPackage):
            return AppleModel(package, function, compute_units)
        units = "cpu-and-ne" if compute_units == "auto" else compute_units  # as its clients load it
        return SplitModel(package, partial(AppleModel, compute_units=units))
    from coreml_run.engine.model import Model
    from coreml_run.engine.planner import Pool

    if isinstance(package, SplitPackage):
        pool = Pool([part.function() for part in package.parts])
        return SplitModel(
            package, partial(Model, device=device, precision=precision, stream=stream, pool=pool)
        )
    package = for_every_token(package) if every_token else package
    return Model(package, function, device=device, precision=precision, stream=stream)


class _InputBuffer:
    """The memory through which one input reaches Core ML, call after call.

    Core ML lets go of an input some time after the call, on a thread that does not hold the GIL.
    If that frees the array, Python crashes (coremltools 9.0). So no array that it was given is ever
    freed, even with its model.
    """

    _given: ClassVar[list[Array]] = []

    def __init__(self, feature: Feature) -> None:
        # The bridge takes float16 inputs as float32.
        self._dtype = feature.dtype if feature.dtype in ("int8", "int32") else "float32"
        self._memory: Array = np.empty(0, self._dtype)
        self._views: dict[tuple[int, ...], Array] = {}

    def hold(self, values: Array) -> Array:
        """A lasting, contiguous copy of `values`, which the next call overwrites."""
        if values.size > self._memory.size:
            # Doubling bounds the memory that a growing mask leaves behind.
            self._memory = np.empty(max(values.size, 2 * self._memory.size), self._dtype)
            self._views = {}
        if values.shape not in self._views:
            self._views[values.shape] = self._memory[: values.size].reshape(values.shape)
            self._given.append(self._views[values.shape])
        view = self._views[values.shape]
        view[...] = values
        return view


class AppleModel:
    """A package on Apple's runtime, with the same checks and errors as the PyTorch backend."""

    def __init__(self, package: Package, function: str | None, compute_units: str) -> None:
        self.package = package
        self.function = package.function(function)
        self._buffers = {
            name: _InputBuffer(feature)
            for name, feature in self.function.inputs.items()
            if feature.kind == "array"
        }
        if compute_units == "auto":
            # Stateful language models are reported not to load once the Neural Engine is allowed.
            compute_units = "cpu-and-gpu" if self.function.states else "all"
        kinds = {op.type for op in self.function.block.walk()}
        if compute_units == "cpu-only" and "scaled_dot_product_attention" in kinds:
            raise UsageError(
                f"{package.name} has fused attention, which is reported to crash Core ML on the "
                "CPU alone; use --compute-units cpu-and-gpu, or export it with "
                "`coreml-export-llm export --decompose-attention`"
            )
        ct = import_coremltools()
        # coremltools reports a model that will not compile as a warning, and fails only later.
        with warnings.catch_warnings(record=True) as caught, TemporaryDirectory() as empty:
            warnings.simplefilter("always")
            try:
                self._model = ct.models.MLModel(
                    str(package.path) if package.path else package.spec,
                    weights_dir=None if package.path else str(package.weights_dir or empty),
                    compute_units=ct.ComputeUnit[COMPUTE_UNITS[compute_units]],
                    function_name=self.function.name if len(package.functions) > 1 else None,
                )
            except Exception as error:  # coremltools raises the bare class too
                raise PackageError(f"Core ML cannot load {package.name}: {error}") from error
        if self._model.__proxy__ is None:
            reason = "; ".join(str(warning.message) for warning in caught)
            reason = reason or f"it needs the macOS that goes with iOS {self.function.opset}"
            raise PackageError(f"Core ML cannot load {package.name}: {reason}")

    def make_state(self) -> Any:
        """A fresh `MLState`, or None for a model without states."""
        return self._model.make_state() if self.function.states else None

    def predict(self, data: Mapping[str, Any], state: Any = None) -> dict[str, Any]:
        if self.function.states and state is None:
            raise InputError(f"{self.package.name} is stateful: pass state=model.make_state()")
        arrays = check_inputs(self.function, data)
        for name, feature in self.function.inputs.items():
            if feature.kind == "image" and name not in data:
                raise InputError(
                    f"coremltools needs the image {name!r}, even though it is optional"
                )
        inputs = dict(data)
        for name in self._buffers.keys() & data.keys():
            inputs[name] = self._buffers[name].hold(arrays[name])
        try:
            outputs = self._model.predict(inputs, state=state)
        except RuntimeError as error:
            raise RunError(f"Core ML failed on {self.package.name}: {error}") from error
        return {name: outputs[name] for name in self.function.outputs}
