"""What a row of the op table is, and what an op may ask about its place in the graph.

An op is a plain function whose parameters have MIL's names. Each annotation picks how the
argument arrives: `Tensor` as a tensor, `tuple[...]` as a variadic input, `Any` untouched, and
anything else as a Python value. Ops compute in float32 and leave rounding to the dispatch loop.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from coreml_run.mlpackage.graph import Op


@dataclass(frozen=True)
class OpDef:
    """One row of the op table."""

    function: Callable[..., Any]
    exact: bool = False
    """It only moves values that already have the output's type, so they need no rounding."""
    pure: bool = True
    """Equal inputs give equal outputs, so constant inputs let it be evaluated once."""
    in_place: Callable[..., Any] | None = None
    """A variant that overwrites `x`, used when nothing else can see that tensor."""


@dataclass(frozen=True)
class Context:
    """Passed to an op that has a parameter named `ctx`."""

    op: Op
    opset: int
    """The iOS version of the function's op set: 15, 16, 17, 18 or 26."""
    device: torch.device
    run_block: Callable[..., tuple[Any, ...]]
    """`run_block(index, *arguments)` evaluates one of the op's nested blocks."""
