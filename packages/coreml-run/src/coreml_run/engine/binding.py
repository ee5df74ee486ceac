"""Matching a graph's ops with rows of the op table, and their arguments with parameters."""

from __future__ import annotations

import inspect
import keyword
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from torch import Tensor

from coreml_run.engine.ops import OPS
from coreml_run.errors import PackageError
from coreml_run.mlpackage.graph import Function, Op

Passing = Literal["value", "variadic", "python"]

# The dispatch loop evaluates these itself. Each is listed with its parameters.
BUILT_IN = {"const": {"val"}, "read_state": {"input"}, "write_state": {"input", "data"}}


class Signature(NamedTuple):
    passing: dict[str, Passing]
    required: frozenset[str]
    takes_context: bool


def python_name(parameter: str) -> str:
    return f"{parameter}_" if keyword.iskeyword(parameter) else parameter


@cache
def signature(function: Callable[..., Any]) -> Signature:
    """How an op function wants each argument, read from its annotations."""
    parameters = dict(inspect.signature(function).parameters)
    takes_context = parameters.pop("ctx", None) is not None
    return Signature(
        {name: _passing(parameter.annotation) for name, parameter in parameters.items()},
        frozenset(name for name, p in parameters.items() if p.default is p.empty),
        takes_context,
    )


def _passing(annotation: Any) -> Passing:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    if re.match(r"(tuple|Sequence)\[(torch\.)?(Tensor|Any)\b", text):
        return "variadic"
    return "value" if re.match(r"(torch\.)?(Tensor|Any)\b", text) else "python"


def argument(passing: Passing, values: Sequence[Any]) -> Any:
    """A parameter's values in the form that the op function asked for."""
    if passing == "variadic":
        return tuple(values)
    if passing == "python" and isinstance(values[0], Tensor):
        return values[0].tolist()
    return values[0]


def check_supported(function: Function, package_name: str) -> None:
    """Refuse a function that has ops or parameters outside the table, naming them all."""
    problems = Counter(filter(None, map(_problem, function.block.walk())))
    if problems:
        listed = ", ".join(f"{problem} (x{count})" for problem, count in sorted(problems.items()))
        raise PackageError(f"{package_name} has ops that coreml-run cannot evaluate: {listed}")


def _problem(op: Op) -> str | None:
    given = {python_name(parameter) for parameter, bound in op.inputs.items() if bound}
    if op.type in BUILT_IN:
        unknown, missing = set(), BUILT_IN[op.type] - given
    elif op.type in OPS:
        expected = signature(OPS[op.type].function)
        unknown, missing = given - set(expected.passing), set(expected.required) - given
    else:
        return op.type or "an op with no type"
    if unknown:
        return f"{op.type} with {' and '.join(sorted(unknown))}"
    return f"{op.type} without {' and '.join(sorted(missing))}" if missing else None
