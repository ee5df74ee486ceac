"""What a loaded package offers, on either backend."""

from collections.abc import Mapping
from typing import Any, Protocol

from coreml_run.mlpackage.graph import Function
from coreml_run.mlpackage.package import Package


class Runner(Protocol):
    package: Package
    function: Function

    def make_state(self) -> Any: ...
    def predict(self, data: Mapping[str, Any], state: Any = None) -> dict[str, Any]: ...
