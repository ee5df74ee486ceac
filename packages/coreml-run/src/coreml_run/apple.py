"""Importing coremltools without its noise and its cost. Its internals are touched only here.

A plain `import coremltools` imports every framework it can convert from, which takes ten seconds
and half a gigabyte, and logs a dozen warnings off macOS.
"""

from __future__ import annotations

import importlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_UNUSED = (
    "transformers",
    "torchao",
    "torchvision",
    "torchaudio",
    "executorch",
    "tensorflow",
    "sklearn",
    "xgboost",
    "libsvm",
)

# The modules that read coremltools' "torch is installed" flags as they load, in import order.
_TORCH_FRONTEND = (
    "coremltools._deps",
    "coremltools.converters.mil.frontend.torch",
    "coremltools.converters._converters_entry",
    "coremltools.models.model",
    "coremltools.optimize",
)


def import_coremltools(*, torch_frontend: bool = False) -> Any:
    """Import coremltools quietly, without pulling in frameworks that are not loaded yet.

    Pass `torch_frontend=True` before converting a PyTorch model. That also works after an
    earlier call without it.
    """
    with _quiet():
        if torch_frontend:
            importlib.import_module("torch")
        with _hidden([*_UNUSED, "torch"]):
            coremltools = importlib.import_module("coremltools")
            if torch_frontend and not coremltools._deps._HAS_TORCH:
                _enable_torch_frontend()
    return coremltools


def import_proto() -> Any:
    """`coremltools.proto` alone: all that reading a package needs, in a few milliseconds."""
    name = "coremltools.proto"
    if name in sys.modules:
        return sys.modules[name]
    parent = None if "coremltools" in sys.modules else importlib.util.find_spec("coremltools")
    if parent is None:
        return importlib.import_module(name)
    # An empty parent stands in, so that its `__init__` does not run. The submodule keeps its real
    # name, and a later full import shares these message classes.
    sys.modules["coremltools"] = importlib.util.module_from_spec(parent)
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["coremltools"]


def _enable_torch_frontend() -> None:
    # `convert` registers itself for profiling, and refuses to do so twice.
    sys.modules["coremltools.converters._profile_utils"]._FUNCTION_PROFILE_REGISTRY.clear()
    for name in _TORCH_FRONTEND:
        module = sys.modules[name]
        kept = {key: value for key, value in vars(module).items() if isinstance(value, type)}
        importlib.reload(module)
        # Objects made before the reload must stay instances of the classes that others import.
        vars(module).update(kept)


@contextmanager
def _hidden(names: Iterable[str]) -> Iterator[None]:
    """Make `import name` fail for each module that is not already loaded."""
    absent = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


@contextmanager
def _quiet() -> Iterator[None]:
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
