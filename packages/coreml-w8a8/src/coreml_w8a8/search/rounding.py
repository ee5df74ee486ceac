"""Round a small conv's weights so that their errors cancel on typical inputs, as in GPTQ.

A network's first convs read channels and neighbouring pixels that move together, so the errors of
rounding each weight to the nearest step add up over the whole image instead of averaging out.

The channels' covariance is measured, and that of neighbouring positions assumed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from ckpt_run.rounding.feedback import Feedback
from coreml_w8a8.measuring.sensitivity import Probe
from coreml_w8a8.planning.dataflow import Dataflow
from coreml_w8a8.planning.grids import Packed, pack, to_tensor
from coreml_w8a8.planning.placement import Site

# The work grows with weights times columns and is repeated for each trial.
_MAX_WEIGHTS, _MAX_COLUMNS = 2**16, 1024
# The probe keeps single positions, so how alike adjacent ones are is assumed.
_NEIGHBOUR_CORRELATION = 0.8
# Each channel is given this much independent noise, for what the probe has not seen.
_DAMPING = 0.05


@dataclass(frozen=True)
class Moments:
    """Of an input's channels."""

    mean: Tensor
    covariance: Tensor

    def scaled(self, factors: Tensor) -> Moments:
        return Moments(self.mean * factors, self.covariance * factors.outer(factors))


def measure_moments(flow: Dataflow, site: Site, probe: Probe) -> Moments | None:
    """None unless a small conv reads the site."""
    shapes = [flow.shape(str(op.input("weight"))) for op in site.layers if op.type == "conv"]
    if not any(is_small(shape, probe.values.shape[1]) for shape in shapes):
        return None
    x = probe.values.double()
    mean = x.mean(0)
    return Moments(mean, (x - mean).T @ (x - mean) / len(x))


def is_small(shape: tuple[int | None, ...], channels: int) -> bool:
    """Whether a weight is that of a small conv in which every filter reads all `channels`."""
    outputs, *columns = (size or 0 for size in shape)
    fits = math.prod(columns) <= min(_MAX_COLUMNS, _MAX_WEIGHTS // outputs)
    return fits and len(columns) > 1 and columns[0] == channels


def pack_compensated(values: Tensor, moments: Moments) -> Packed:
    """On the grid of `pack`, a column at a time, with later columns making up for each error."""
    packed = pack(values.clone(), 0)
    feedback = Feedback.of(_gram(moments, values.shape[2:]), _DAMPING)
    steps = (values / to_tensor(packed.scale)).flatten(1)
    data = feedback.round(steps, lambda _, column: column.round().clamp_(-127, 127))
    return replace(packed, data=data.to(torch.int8).view(values.shape).numpy())


def _gram(moments: Moments, kernel: torch.Size) -> Tensor:
    """The mean product of the inputs that each two of a filter's weights meet."""
    offsets = [torch.arange(size, dtype=torch.float64) for size in kernel]
    taps = reduce(torch.kron, [_NEIGHBOUR_CORRELATION ** (o[:, None] - o).abs() for o in offsets])
    mean = moments.mean.repeat_interleave(len(taps))
    return torch.kron(moments.covariance.contiguous(), taps) + mean.outer(mean)
