"""A decoder's modules, read from its checkpoint by name and applied on a graph."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ckpt_run.weights import Floats
from coreml_export_llm.network.graph import Graph
from coreml_export_llm.network.ops import Value
from coreml_export_llm.network.tiers import Transformed
from coreml_export_llm.source.architecture import Architecture
from coreml_export_llm.source.tensors import Tensors


@dataclass(frozen=True)
class Decoder:
    g: Graph
    arch: Architecture
    tensors: Tensors
    fused_attention: bool = False  # one op, in place of two products and a softmax

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self.tensors.array(self.g.prefix + name, shape)

    def project(
        self,
        x: Value,
        module: str,
        width: int,
        bias: bool = False,
        held: float = 1.0,
        site: str = "unscaled",
    ) -> Value:
        """A linear layer. ``x`` and the result are held at ``held`` times their size."""
        shape = width, x.shape[-1]
        weight = self.tensors.matrix(self.g.prefix + module, shape, self.arch.family.transposed)
        offset = self.vector(f"{module}.bias", width) * np.float32(held) if bias else None
        x = self.g.product(x, weight, module, offset)
        self.g.watch(site, x)
        return x

    def activate(self, x: Value) -> Value:
        return self.g.activate(x, self.arch.activation)

    def norm_for(self, readers: Iterable[str], x: Value, module: str, held: float) -> Value:
        """A norm that only ``readers`` project. It applies their column scales, if they agree."""
        weights = self.tensors.in_tiers(self.g.prefix + reader for reader in readers)
        agree = all(self.g.keeps(w) and w.transforms_like(weights[0]) for w in weights)
        if not (weights and agree and weights[0].layout.transform == "columns"):
            return self.norm(x, module, held)
        scaled = self.norm(x, module, held, weights[0].transform)
        return Transformed(self.g.rotated(scaled, weights[0].layout.rotation))

    def norm(self, x: Value, module: str, held: float = 1.0, gain: float | Floats = 1.0) -> Value:
        """The family's norm, times ``gain``, of a value that is held at ``held`` times its size."""
        family, width = self.arch.family, x.shape[-1]
        gamma = (self.vector(f"{module}.weight", width) + family.norm_offset) * gain
        epsilon = self.arch.epsilon * held**2
        if not family.layer_norm:
            return self.g.rms_norm(x, gamma, epsilon)
        return self.g.norm(x, gamma, self.vector(f"{module}.bias", width) * gain, epsilon)
