"""Coarse int8: the price of an error at which the deflated values fill a size.

A prediction sets the price, each slab's true size corrects it for those that follow, and a slab
that would leave too little for them is rounded again.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from ckpt_run.format.deflating import weights_compressor
from ckpt_run.format.tiers import TieredLayout
from ckpt_run.running.tensor_files import bytes_of
from manifest_common.terminal import console
from torchao_ckpt.solver.grids import Int8, Parts, RowScales
from torchao_ckpt.solver.matrices import Matrix

# What a value takes at the coarsest step, with room for what the feedback adds to its spread.
_LEAST_BITS = 2.5
_CODE_BYTES = 100  # a tensor's own table of Huffman codes
_LOG_PRICES = np.linspace(-70.0, 10.0, 161)
_RETRY = 0.01  # the first rise of the price's logarithm, which then doubles


def least_bytes(layout: TieredLayout) -> int:
    """Of its deflated values."""
    return math.ceil(layout.rows * layout.width * _LEAST_BITS / 8) + _CODE_BYTES


class Pricing:
    """`room` is for the deflated values, and `used` is what those that were rounded take.

    `copies` says how often the zip holds a matrix.
    """

    def __init__(
        self, matrices: Mapping[str, Matrix], copies: Callable[[str], int], room: int
    ) -> None:
        self._matrices, self._copies, self._room, self.used = matrices, copies, room, 0
        self._curves, self._values = [], []
        for matrix in console.track(matrices.values(), "Pricing errors", len(matrices)):
            for slab, _ in matrix.slabs():
                times = copies(matrix.shape.name)
                curve = _predicted_bytes(RowScales.of(slab), slab.values.shape[1])
                self._curves.append(times * curve)
                self._values.append(times * slab.values.numel())
        self._bias = 0.0  # bytes a value that were not predicted, of late

    def round(self) -> Iterator[tuple[str, Parts]]:
        curves = list(accumulate(self._curves[::-1]))  # of a slab and all that follow it
        values_left = sum(self._values)
        for name in console.track(list(self._matrices), "Rounding"):
            yield name, self._matrices[name].whole_parts()
            for slab, feedback in self._matrices[name].slabs():
                own, count = self._curves[-len(curves)], self._values[-len(curves)]
                wanted = self._room - self.used - self._bias * values_left
                log_price, rise = np.interp(-wanted, -curves.pop(), _LOG_PRICES), _RETRY
                values_left -= count
                most = self._room - self.used - values_left * _LEAST_BITS / 8
                while True:
                    parts, _ = Int8(math.exp(log_price)).round(slab, feedback)
                    size = self._copies(name) * _deflated_bytes(parts["qdata"])
                    if size <= most or log_price >= _LOG_PRICES[-1]:
                        break
                    # Each halving of the step takes a bit a value, and a quarter of the price.
                    log_price += rise + math.log(4) * 8 * (size - most) / count
                    rise *= 2
                self.used += size
                missed = (size - np.interp(log_price, _LOG_PRICES, own)) / count
                self._bias += (missed - self._bias) * min(1.0, 8 * count / sum(self._values))
                yield name, parts


def _predicted_bytes(rows: RowScales, width: int) -> NDArray[np.float64]:
    """At each price, from the entropy of normal values."""
    steps = rows.steps(torch.from_numpy(np.exp(_LOG_PRICES)).to(rows.rms)[:, None])
    bits = torch.log2(2 * math.pi * math.e * ((rows.rms / steps).square() + 1 / 12)) / 2
    return np.asarray(bits.clamp(1, 8).sum(1).cpu().numpy() * width / 8, np.float64)


def _deflated_bytes(values: torch.Tensor) -> int:
    compressor = weights_compressor()
    return len(compressor.compress(bytes_of(values.cpu()))) + len(compressor.flush())
