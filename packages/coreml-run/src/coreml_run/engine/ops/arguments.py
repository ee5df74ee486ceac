"""Reading the kinds of argument that many ops share: named modes and per-channel vectors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor

T = TypeVar("T")


def choose(parameter: str, value: str, options: Mapping[str, T]) -> T:
    """Look up a string parameter. Converters differ in the case they write it in."""
    for name, option in options.items():
        if name.lower() == value.lower():
            return option
    raise ValueError(f"{parameter} is {value!r}; expected one of {', '.join(options)}")


def one_of(parameter: str, value: str, *names: str) -> str:
    """The name among `names` that a string parameter stands for."""
    return choose(parameter, value, {name: name for name in names})


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shape a vector so that it broadcasts along one axis. A scalar stays as it is."""
    if vector.dim() == 0:
        return vector
    shape = [1] * rank
    shape[axis] = -1
    return vector.reshape(shape)
