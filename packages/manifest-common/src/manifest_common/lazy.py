"""A package's public names, imported on first use so that `--help` loads no framework."""

import re
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

_EXPORT = re.compile(r"from ([\w.]+) import \(?\s*(\w+) as \2\b")


def lazy_exports(package: str) -> tuple[list[str], Callable[[str], Any]]:
    """`__all__` and `__getattr__`, from the `from a import b as b` that type checkers see."""
    module = sys.modules[package]
    source = Path(str(module.__file__)).read_text("utf-8")
    homes = {name: home for home, name in _EXPORT.findall(source)}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        setattr(module, name, value := getattr(import_module(homes[name]), name))
        return value

    return sorted(homes), load
