"""Choose the factors and the grid of a rotated input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from coreml_w8a8.measuring.sensitivity import Probe
from coreml_w8a8.planning.dataflow import Dataflow
from coreml_w8a8.planning.folding import Fold
from coreml_w8a8.planning.grids import Grid, to_tensor
from coreml_w8a8.planning.rotation import rotate, rotation_width, rotation_work
from coreml_w8a8.search.smoothing import ROOM, Choice, Readers

_EXPONENTS = (0.5, 0.7, 0.85)


def offer_rotation(
    flow: Dataflow,
    choices: Sequence[Choice],
    probe: Probe,
    readers: Readers,
    fold: tuple[Fold, ...],
) -> list[Choice]:
    """One site's `choices`, with their rotated forms if the first one's does less harm.

    Nothing that calibration saw is clipped, so the error is that of rounding alone.
    """
    site, dtype = choices[0].site, choices[0].grid.dtype
    if not (width := rotation_width(flow, site)):
        return list(choices)
    x = probe.values.float()
    share = probe.position_cost / probe.position_cost.sum().clamp_min(1e-30)
    weights = {
        op: to_tensor(flow.function.constants[str(op.input("weight"))].array()).flatten(1)
        for op in site.layers
    }

    def fit(plain: Choice, factors: Tensor) -> tuple[Tensor, float]:
        """The rotated probe, and a bound that also holds any one channel's peak in all samples."""
        turned = rotate(x * factors, width)
        spike = float((plain.seen.magnitude * factors).max()) / width**0.5
        return turned, max(float(turned.max()), -float(turned.min()), spike)

    def harm(exponent: float) -> float:
        factors = readers.factors(choices[0].seen, exponent)
        bound = fit(choices[0], factors)[1]
        peaks = {op: rotate(w / factors, width).abs_().amax(1) for op, w in weights.items()}
        if max(bound, *(float(peak.max()) for peak in peaks.values())) > ROOM:
            return float("inf")
        step = Grid.covering(-bound, bound, dtype).scale
        own = step**2 * (probe.channel_cost / factors**2).sum()
        rows = sum(probe.output_cost[op] @ (peak / 127) ** 2 for op, peak in peaks.items())
        return float(own + rows * (readers.energy @ factors**2)) / 12 - readers.unsmoothed

    least, exponent = min((harm(exponent), exponent) for exponent in _EXPONENTS)
    if not least < (choices[0].harm or 0.0):
        return list(choices)

    def rotated(plain: Choice) -> Choice:
        factors = readers.factors(plain.seen, exponent)
        turned, bound = fit(plain, factors)
        grid = Grid.covering(-bound, bound, dtype)
        return replace(
            plain,
            grid=grid,
            factors=factors,
            fold=fold,
            exponent=exponent,
            clip=1.0,
            harm=least,
            means=(share @ turned, share @ grid.snap(turned)),
            rotation=width,
            overhead=rotation_work(flow, site, width),
        )

    return [replace(choice, rotated=rotated(choice)) for choice in choices]
