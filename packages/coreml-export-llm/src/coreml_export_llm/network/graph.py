"""What the decoder is written against: MIL ops by name, and the layers that hold weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_run.format.palette_values import hadamard
from coreml_export_llm.network import palettes
from coreml_export_llm.source.architecture import ACTIVATIONS, Architecture
from coreml_export_llm.source.tensors import Matrix, Palette, Tensors

Value = Any  # a MIL variable, or a numpy array when measuring

_SMALLEST_FP16 = 2.0**-24


class Graph(ABC):
    """``graph.add(x=a, y=b)`` applies the MIL op ``add``, and so on for every op."""

    def __init__(self, arch: Architecture, tensors: Tensors) -> None:
        self.arch = arch
        self.tensors = tensors
        self.prefix = ""
        self.branch = 0  # each layer has two: its mixer, then its MLP with what follows it

    @abstractmethod
    def op(self, kind: str, /, name: str | None = None, **inputs: Any) -> Value:
        """Apply one op. An input may be a value, a constant, a ``Matrix`` or a ``Tier``."""

    @abstractmethod
    def watch(self, site: str, value: Value) -> None:
        """Mark a value of the current branch whose size decides how it is held."""

    def keeps(self, weight: Palette) -> bool:
        """Whether a palette weight stays one. If not, it is a matrix like any other."""
        return True

    def __getattr__(self, kind: str) -> Callable[..., Value]:
        return partial(self.op, kind)

    @contextmanager
    def within(self, prefix: str) -> Iterator[None]:
        """Look up modules, and name ops, below ``prefix``."""
        self.prefix = prefix
        yield
        self.prefix = ""

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self.tensors.array(self.prefix + name, shape)

    def project(
        self, x: Value, module: str, width: int, bias: float = 0.0, site: str = "unscaled"
    ) -> Value:
        """A linear layer. ``bias`` multiplies the stored bias; 0 means that there is none."""
        weight: Matrix = self.tensors.matrix(
            self.prefix + module, (width, x.shape[-1]), self.arch.family.transposed
        )
        offset = self.vector(f"{module}.bias", width) * np.float32(bias) if bias else None
        x = self.product(x, weight, module, offset)
        self.watch(site, x)
        return x

    def product(self, x: Value, weight: Matrix, name: str, bias: Value = None) -> Value:
        if isinstance(weight, Palette) and self.keeps(weight):
            x = palettes.product(self, x, weight, name)
            return x if bias is None else self.add(x=x, y=bias)
        return self.linear(name=name, x=x, weight=weight, bias=bias)

    def lookup(self, table: Matrix, ids: Value) -> Value:
        if isinstance(table, Palette) and self.keeps(table):
            return palettes.lookup(self, table, ids)
        return self.gather(x=table, indices=ids, axis=0)

    def rotated(self, x: Value, size: int) -> Value:
        """Each run of ``size`` values times Hadamard's matrix, which is symmetric."""
        if size == 1:
            return x
        runs = self.reshape(x=x, shape=[1, -1, size])
        # Left out, each flag would be a constant of its own in every layer.
        runs = self.matmul(x=runs, y=hadamard(size), transpose_x=False, transpose_y=False)
        return self.reshape(x=runs, shape=[1, -1, x.shape[-1]])

    def activate(self, x: Value) -> Value:
        kind, parameters = ACTIVATIONS[self.arch.activation]
        return self.op(kind, x=x, **parameters)

    def scaled(self, x: Value, factor: float) -> Value:
        return x if abs(factor - 1) < 1e-9 else self.mul(x=x, y=float(factor))

    def soft_cap(self, x: Value, cap: float) -> Value:
        """``cap * tanh(x)``, for an ``x`` that was already divided by the cap."""
        return self.mul(x=self.tanh(x=x), y=cap)

    def norm(self, x: Value, module: str, held: float = 1.0, gain: float = 1.0) -> Value:
        """The family's norm, times ``gain``, of a value that is held at ``held`` times its size."""
        family, width = self.arch.family, x.shape[-1]
        gamma = (self.vector(f"{module}.weight", width) + family.norm_offset) * gain
        epsilon = self.arch.epsilon * held**2
        if not family.layer_norm:
            return self.rms_norm(x, gamma, epsilon)
        beta = self.vector(f"{module}.bias", width) * gain
        epsilon = max(epsilon, _SMALLEST_FP16)
        return self.layer_norm(x=x, axes=[-1], gamma=gamma, beta=beta, epsilon=epsilon)

    def rms_norm(self, x: Value, gamma: NDArray[Any], epsilon: float) -> Value:
        """``[x, -x]`` has mean zero, so its LayerNorm is the RMSNorm of ``x``.

        The direct form squares ``x`` in float16, which overflows from 256 up.
        """
        both = self.concat(values=(x, self.mul(x=x, y=-1.0)), axis=-1)
        normed = self.layer_norm(
            x=both, axes=[-1], gamma=np.tile(gamma, 2), epsilon=max(epsilon, _SMALLEST_FP16)
        )
        return self.cut(normed, -1, 0, x.shape[-1])

    def cut(self, x: Value, axis: int, start: int, stop: int | None, step: int = 1) -> Value:
        """``x[start:stop:step]`` along one axis."""
        others = [i != axis % len(x.shape) for i in range(len(x.shape))]
        stride = {"stride": [1 if other else step for other in others]} if step > 1 else {}
        return self.slice_by_index(
            x=x,
            begin=[0 if other else start for other in others],
            end=[0 if other else stop or 0 for other in others],
            end_mask=[other or stop is None for other in others],
            **stride,
        )

    def heads(self, x: Value, count: int) -> Value:
        """[1, Q, count * D] to [1, count, Q, D]."""
        split = self.reshape(x=x, shape=[1, -1, count, x.shape[-1] // count])
        return self.transpose(x=split, perm=[0, 2, 1, 3])

    def merge_heads(self, x: Value, width: int) -> Value:
        """[1, H, Q, D] to [1, Q, H * D]."""
        return self.reshape(x=self.transpose(x=x, perm=[0, 2, 1, 3]), shape=[1, -1, width])

    def repeat_heads(self, x: Value, times: int) -> Value:
        """[1, H, S, D] to [1, H * times, S, D], each head's copies together."""
        if times == 1:
            return x
        copies = self.tile(x=self.expand_dims(x=x, axes=[2]), reps=[1, 1, times, 1, 1])
        return self.reshape(x=copies, shape=[1, x.shape[1] * times, -1, x.shape[3]])
