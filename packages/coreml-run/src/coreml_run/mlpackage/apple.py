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

from manifest_common.terminal import console

_FRAMEWORKS = (
    *("torch", "torchao", "torchvision", "torchaudio", "executorch", "transformers"),
    *("tensorflow", "sklearn", "xgboost", "libsvm"),
)


def import_coremltools(*, torch_frontend: bool = False) -> Any:
    """Import coremltools quietly.

    Under a command line it is also kept from loading other frameworks, unless `torch_frontend`
    asks for them. That disables its converters for good, so a library call never does it.
    """
    commanded = console.in_command()
    with _quiet(), _hidden(_FRAMEWORKS if commanded and not torch_frontend else ()):
        return importlib.import_module("coremltools")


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
