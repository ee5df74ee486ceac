"""torch's modules, applied on a graph.

Ops carry the names of the modules they come from, so `quantize --skip` and the report speak in
names that the user knows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ckpt_run.running.loading import StreamedModel
from coreml_export_llm.network.graph import Graph
from coreml_export_llm.network.ops import Value
from coreml_export_llm.source.tensors import ModuleWeight


@dataclass(frozen=True, eq=False)
class Affine:
    """Stands in for a linear or norm module of torch."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    eps: float = 1e-5


def floats(tensor: torch.Tensor) -> NDArray[np.float32]:
    return tensor.detach().float().numpy()


class Layers:
    """Every product and lookup with a model's weight is made here, which decides its format."""

    def __init__(
        self, g: Graph, streamed: StreamedModel, carried: Mapping[str, ModuleWeight]
    ) -> None:
        self.g, self.streamed = g, streamed
        # A tensor that transformers splits on its way in is found under its first module.
        self._carried: dict[Any, ModuleWeight] = {
            streamed.model.get_submodule(target.removesuffix(".weight")): matrix
            for key, matrix in carried.items()
            if (target := streamed.skeleton.target(key))
        }
        # A repeated layer shares its matrices. `quantize` corrects each use's own bias.
        self._constants: dict[tuple[Any, str], Value] = {}

    def look_up(self, table: Any, name: str, ids: Value, rows: int | None = None) -> Value:
        """No id reaches `rows`."""
        if (weight := self._carried.get(table)) is None:
            values = floats(self.streamed.read(table.weight)[:rows])
            weight = self.g.constant(values, f"{name}_weight")
        return self.g.lookup(weight, ids, name)

    def linear(self, x: Value, module: Any, name: str, held: float = 1) -> Value:
        """`x` and the result are `held` times their true size."""
        return self.linears(x, [module], [name], held)[0]

    def linears(
        self, x: Value, modules: Sequence[Any], names: Sequence[str], held: float = 1
    ) -> list[Value]:
        """A result for each name, from as many modules or from one that holds them all."""
        g, count = self.g, len(names)
        biases = [floats(_bias(module)) * held for module in modules]
        stored = [self._carried.get(module) for module in modules]
        whole = np.concatenate(biases)
        if count > 1 and stored[0] and stored[0].shape[0] == len(whole):
            fused = g.product(x, stored[0], "_".join(names), whole)
            return g.split(x=fused, split_sizes=[len(whole) // count] * count, axis=-1)
        weights = [module.weight for module in modules]
        if len(modules) < count:
            modules, stored = [modules[0]] * count, [None] * count
            weights, biases = weights[0].chunk(count), np.split(whole, count)
        return [
            g.product(x, matrix or self._constant(module, weight, name), name, bias)
            for module, matrix, weight, name, bias in zip(
                modules, stored, weights, names, biases, strict=True
            )
        ]

    def _constant(self, module: Any, weight: torch.Tensor, name: str) -> Value:
        if (module, name) not in self._constants:
            self._constants[module, name] = self.g.matrix(floats(weight), f"{name}_weight")
        return self._constants[module, name]


def _bias(module: Any) -> torch.Tensor:
    return torch.zeros(len(module.weight)) if module.bias is None else module.bias


def norm(g: Graph, x: Value, module: Any, name: str, held: float = 1) -> Value:
    """`x` is `held` times its true size, and the result is not."""
    if isinstance(module, torch.nn.Identity):
        return g.scaled(x, 1 / held)
    # Without a beta, the engine's graph would take this for an RMSNorm.
    return g.norm(x, floats(module.weight), floats(_bias(module)), module.eps * held**2, name)
