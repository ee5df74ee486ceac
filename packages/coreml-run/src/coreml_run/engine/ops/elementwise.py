"""Arithmetic, comparisons and logic, element by element, with NumPy's broadcasting."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from coreml_run.engine.opdef import OpDef


def unary(kernel: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """Give a PyTorch function MIL's parameter name."""

    def op(x: Tensor) -> Tensor:
        return kernel(x)

    return op


def binary(kernel: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Give a PyTorch function MIL's parameter names."""

    def op(x: Tensor, y: Tensor) -> Tensor:
        return kernel(x, y)

    return op


def real_div(x: Tensor, y: Tensor) -> Tensor:
    # Dividing integers as floats would lose those above 2**24.
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def cast(x: Tensor, dtype: str) -> Tensor:
    """The dispatch loop converts every result to its declared type, which is all a cast is."""
    return x


def clip(x: Tensor, alpha: float, beta: float) -> Tensor:
    return x.clamp(alpha, beta)


def threshold(x: Tensor, alpha: float) -> Tensor:
    return x.clamp(min=alpha)


def inverse(x: Tensor, epsilon: float = 1e-4) -> Tensor:
    return torch.reciprocal(x + epsilon)


def log(x: Tensor, epsilon: float = 1e-45) -> Tensor:
    return torch.log(x + epsilon)


def rsqrt(x: Tensor, epsilon: float = 1e-12) -> Tensor:
    return torch.rsqrt(x + epsilon)


def select(cond: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(cond, a, b)


TABLE = {
    "add": OpDef(binary(torch.add)),
    "sub": OpDef(binary(torch.sub)),
    "mul": OpDef(binary(torch.mul)),
    "real_div": OpDef(real_div),
    "floor_div": OpDef(binary(torch.floor_divide)),
    "mod": OpDef(binary(torch.remainder)),
    "pow": OpDef(binary(torch.pow)),
    "maximum": OpDef(binary(torch.maximum), exact=True),
    "minimum": OpDef(binary(torch.minimum), exact=True),
    "equal": OpDef(binary(torch.eq)),
    "not_equal": OpDef(binary(torch.ne)),
    "greater": OpDef(binary(torch.gt)),
    "greater_equal": OpDef(binary(torch.ge)),
    "less": OpDef(binary(torch.lt)),
    "less_equal": OpDef(binary(torch.le)),
    "logical_and": OpDef(binary(torch.logical_and)),
    "logical_or": OpDef(binary(torch.logical_or)),
    "logical_xor": OpDef(binary(torch.logical_xor)),
    "logical_not": OpDef(unary(torch.logical_not)),
    "select": OpDef(select, exact=True),
    "abs": OpDef(unary(torch.abs), exact=True),
    "acos": OpDef(unary(torch.acos)),
    "asin": OpDef(unary(torch.asin)),
    "atan": OpDef(unary(torch.atan)),
    "atanh": OpDef(unary(torch.atanh)),
    "cast": OpDef(cast),
    "ceil": OpDef(unary(torch.ceil)),
    "clip": OpDef(clip),
    "cos": OpDef(unary(torch.cos)),
    "cosh": OpDef(unary(torch.cosh)),
    "erf": OpDef(unary(torch.erf)),
    "exp": OpDef(unary(torch.exp)),
    "exp2": OpDef(unary(torch.exp2)),
    "floor": OpDef(unary(torch.floor)),
    "inverse": OpDef(inverse),
    "log": OpDef(log),
    "round": OpDef(unary(torch.round)),
    "rsqrt": OpDef(rsqrt),
    "sign": OpDef(unary(torch.sign)),
    "sin": OpDef(unary(torch.sin)),
    "sinh": OpDef(unary(torch.sinh)),
    "sqrt": OpDef(unary(torch.sqrt)),
    "square": OpDef(unary(torch.square)),
    "tan": OpDef(unary(torch.tan)),
    "tanh": OpDef(unary(torch.tanh)),
    "threshold": OpDef(threshold),
}
