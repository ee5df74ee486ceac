"""The ops that hold weights.

Ops carry the names of the modules they come from, so `quantize --skip` and the report speak in
names that the user knows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from coremltools.converters.mil import Builder as mb

from coreml_w8a8.encoders.families import ACTIVATIONS
from manifest_common import ToolError

Var = Any  # A MIL variable; coremltools ships no types.

_SMALLEST_FLOAT16 = 2.0**-24


class Affine(NamedTuple):
    """Stands in for a linear or norm module of torch."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    eps: float = 1e-5


def half(tensor: torch.Tensor, name: str) -> Var:
    values = tensor.detach().to(torch.float16)
    if not values.isfinite().all():
        raise ToolError(f"tensor {name} holds values that float16 cannot represent")
    return mb.const(val=values.contiguous().numpy(), name=name)


def scaled(x: Var, factor: float) -> Var:
    return x if factor == 1 else mb.mul(x=x, y=np.float16(factor))


def linear(x: Var, module: Any, name: str, held: float = 1, weight: Var = None) -> Var:
    """`x` and the result are `held` times their true size. `weight` is the module's, if made."""
    bias = torch.zeros(len(module.weight)) if module.bias is None else module.bias * held
    weight = half(module.weight, f"{name}_weight") if weight is None else weight
    return mb.linear(x=x, weight=weight, bias=half(bias, f"{name}_bias"), name=name)


def activate(x: Var, activation: str | None) -> Var:
    if activation is None:
        return x
    op, arguments = ACTIVATIONS[activation]
    return getattr(mb, op)(x=x, name=f"{x.name}_{op}", **arguments)


def norm(x: Var, module: Any, name: str, held: float = 1) -> Var:
    """`x` is `held` times its true size, and the result is not."""
    if isinstance(module, torch.nn.Identity):
        return scaled(x, 1 / held)
    return mb.layer_norm(
        x=x,
        axes=[-1],
        gamma=half(module.weight, f"{name}_weight"),
        beta=None if module.bias is None else half(module.bias, f"{name}_bias"),
        epsilon=np.float16(max(module.eps * held**2, _SMALLEST_FLOAT16)),
        name=name,
    )
