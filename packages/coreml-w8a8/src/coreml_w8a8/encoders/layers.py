"""torch's modules, applied on a graph.

Ops carry the names of the modules they come from, so `quantize --skip` and the report speak in
names that the user knows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from coreml_export_llm.network.graph import Graph
from coreml_export_llm.network.ops import Value


class Affine(NamedTuple):
    """Stands in for a linear or norm module of torch."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    eps: float = 1e-5


def floats(tensor: torch.Tensor) -> NDArray[np.float32]:
    return tensor.detach().float().numpy()


def matrix(g: Graph, weight: torch.Tensor, name: str) -> Value:
    return g.matrix(floats(weight), f"{name}_weight")


def linear(
    g: Graph, x: Value, module: Any, name: str, held: float = 1, weight: Value | None = None
) -> Value:
    """`x` and the result are `held` times their true size. `weight` is the module's, if made."""
    bias = torch.zeros(len(module.weight)) if module.bias is None else module.bias * held
    if weight is None:
        weight = matrix(g, module.weight, name)
    return g.product(x, weight, name, floats(bias))


def norm(g: Graph, x: Value, module: Any, name: str, held: float = 1) -> Value:
    """`x` is `held` times its true size, and the result is not."""
    if isinstance(module, torch.nn.Identity):
        return g.scaled(x, 1 / held)
    # Without a beta, the engine's graph would take this for an RMSNorm.
    beta = torch.zeros(len(module.weight)) if module.bias is None else module.bias
    return g.norm(x, floats(module.weight), floats(beta), module.eps * held**2, name)
