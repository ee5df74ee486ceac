"""Puts this runtime where coremltools expects Apple's, and watches what a test does with it.

All that the conformance run changes in coremltools is changed here.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch

from coreml_run.engine.model import Model
from coreml_run.engine.ops import OPS
from coreml_run.engine.ops.control_flow import TensorList
from coreml_run.engine.ops.indexing import IndexOutOfBounds
from coreml_run.errors import RunError
from coreml_run.mlpackage.apple import import_coremltools

_MACOS = (26, 0)
# Passes that are slow to set up, each with an op without which it has nothing to rewrite.
_SLOW_PASSES = {
    "common::fuse_gelu_tanh_approximation": "tanh",
    "common::fuse_prelu": "relu",
    "common::reduce_transposes": "transpose",
}
HALF_TOLERANCE = 2**-8
"""Four float16 steps, as a share of the largest expected value (or of 1, if that is more)."""


@dataclass
class Trace:
    """What one run of one test did."""

    wrong_op: str | None = None
    allow_half: bool = False
    """Widen each comparison to `HALF_TOLERANCE`."""
    reached: bool = False
    uses_half: bool = False
    predicted: bool = False
    compared: bool = False
    ops: set[str] = field(default_factory=set)


class Bridge:
    """While `patch` lasts, every prediction of an `MLModel` runs on this runtime."""

    def __init__(self, patch: pytest.MonkeyPatch, device: str, all_opsets: bool) -> None:
        self.trace = Trace()
        self.device = device
        patch.setenv("PYMIL_TEST_TARGETS", "mlprogram")
        patch.setenv("INCLUDE_MIL_FP32_UNIT_TESTS", "1")
        patch.setenv("RUN_BACKWARD_COMPATIBILITY", "1" if all_opsets else "0")
        # Any other compute unit would widen the float32 tolerance to that of float16.
        patch.setenv("COMPUTE_UNITS", "CPU_ONLY")
        import_coremltools(torch_frontend=True)
        self._replace_runtime(patch)
        _skip_overhead(patch)
        # Set after the import, so that the tests get their reference and the converter is spared.
        has_tensorflow = importlib.util.find_spec("tensorflow") is not None
        patch.setattr(_module("_deps"), "_HAS_TF_2", has_tensorflow)
        self._watch_comparisons(patch)
        for name, row in OPS.items():
            in_place = row.in_place and self._watch_op(name, row.in_place)
            watched = replace(row, function=self._watch_op(name, row.function), in_place=in_place)
            patch.setitem(OPS, name, watched)

    def _replace_runtime(self, patch: pytest.MonkeyPatch) -> None:
        """Off macOS the tests pass without predicting, so they must believe that this is one."""
        model = _module("models.model")
        patch.setattr(model, "_MLModelProxy", type("Proxy", (_Proxy,), {"bridge": self}))
        for module in model, _module("models.utils"):
            patch.setattr(module, "_is_macos", lambda: True)
            patch.setattr(module, "_macos_version", lambda: _MACOS)
        patch.setattr(_module("converters.mil.testing_utils"), "_IS_MACOS", True)

    def _watch_comparisons(self, patch: pytest.MonkeyPatch) -> None:
        numpy_assert: Callable[..., None] = np.testing.assert_allclose
        numpy_allclose = np.allclose

        def assert_allclose(actual: Any, expected: Any, *args: Any, **kwargs: Any) -> None:
            self.trace.compared |= self.trace.predicted
            if self.trace.allow_half and self.trace.predicted:
                largest = float(np.max(np.abs(expected), initial=1))
                kwargs["atol"] = max(kwargs.get("atol", 0), HALF_TOLERANCE * largest)
            numpy_assert(actual, expected, *args, **kwargs)

        def allclose(*args: Any, **kwargs: Any) -> bool:
            self.trace.compared |= self.trace.predicted
            return numpy_allclose(*args, **kwargs)

        patch.setattr(np.testing, "assert_allclose", assert_allclose)
        patch.setattr(np, "allclose", allclose)

    def _watch_op(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def watched(**arguments: Any) -> Any:
            self.trace.ops.add(name)
            result = function(**arguments)
            return _spoil(result) if name == self.trace.wrong_op else result

        return watched


class _Proxy:
    """Stands in for the native object through which `MLModel` reaches Core ML."""

    bridge: Bridge

    def __init__(self, path: str, compute_units: str, function: str, *_: object) -> None:
        self._path, self._function = path, function or None

    @staticmethod
    def maximum_supported_specification_version() -> int:
        return int(import_coremltools()._SPECIFICATION_VERSION_IOS_26)

    @functools.cached_property
    def _model(self) -> Model:
        if not self._path.endswith(".mlpackage"):
            pytest.skip("it predicts with a neural network, which is not an ML Program")
        self.bridge.trace.reached = True
        model = Model(self._path, self._function, device=self.bridge.device)
        self.bridge.trace.uses_half |= any(t.dtype == "fp16" for t in model.function.types.values())
        return model

    def newState(self) -> Any:
        return self._model.make_state()

    def predict(self, data: dict[str, Any], state: Any) -> dict[str, Any]:
        try:
            outputs = self._model.predict(data, state)
        except RunError as error:
            if not isinstance(error.__cause__, IndexOutOfBounds):
                raise
            # The tests of `validate_indices` look for Core ML's wording.
            message = f"Unable to compute the prediction using ML Program: {error}"
            raise RuntimeError(message) from error
        self.bridge.trace.predicted = True
        return outputs


def _skip_overhead(patch: pytest.MonkeyPatch) -> None:
    """Drop work that is most of a small conversion's time and has no effect on its result."""
    patch.setattr(_module("converters._converters_entry"), "gc", SimpleNamespace(collect=int))
    patch.setattr(_module("converters.mil.mil.passes.pass_pipeline"), "tqdm", _no_bar)
    # The converter checks its own graph after each of a hundred passes.
    patch.setattr(_module("converters.mil.mil").Program, "validate", lambda *_, **__: None)
    registry = _module("converters.mil.mil.passes.pass_registry").PASS_REGISTRY
    for name, op_type in _SLOW_PASSES.items():
        graph_pass = type(registry[name])
        patch.setattr(graph_pass, "apply", _only_with(op_type, graph_pass.apply))


def _only_with(op_type: str, apply: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    return lambda self, prog: apply(self, prog) if prog.find_ops(op_type=op_type) else None


def _no_bar(items: Any, **_: object) -> Any:
    return items


def _module(name: str) -> Any:
    return importlib.import_module(f"coremltools.{name}")


def _spoil(value: Any) -> Any:
    """A wrong result of the right shape: floats off by 2% and 0.02, integers by 1."""
    if isinstance(value, tuple):
        return tuple(_spoil(item) for item in value)
    if isinstance(value, TensorList):
        return replace(value, items=(*_spoil(value.items), None))
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bool:
        return ~value
    return value * 1.02 + 0.02 if value.is_floating_point() else value + 1
