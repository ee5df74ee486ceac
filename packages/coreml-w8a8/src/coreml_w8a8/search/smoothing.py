"""Choose each site's smoothing exponent and clipping by the error that they cause.

An input's channels are scaled by `weight^(1-a) / range^a`, and the weights by the inverse. The
error is that of activations and weights together, weighted by sensitivity, on samples that the
ranges did not come from.

In a convolutional network (one with no attention, layer norm or embedding table), a new subject can
drive a channel far past its calibrated range. So its grids are then widened, up to 4 times, where
that is cheap. Inputs with the fewest positions get the most of that headroom.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from coreml_run.mlpackage.graph import Op
from coreml_w8a8.measuring.ranges import Range
from coreml_w8a8.measuring.sensitivity import Probe
from coreml_w8a8.planning.dataflow import Dataflow
from coreml_w8a8.planning.folding import Fold
from coreml_w8a8.planning.grids import LARGEST, Grid, to_tensor
from coreml_w8a8.planning.placement import Site
from coreml_w8a8.search.rounding import Moments, measure_moments

EXPONENTS = (None, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 1.0)
CLIPS = (1.0, 0.85, 0.7, 0.55, 0.4)
HEADROOMS = (1.25, 1.5, 2.0, 2.5, 3.0, 4.0)
# Bounds each factor, so that scaled float16 constants neither overflow nor vanish.
MAX_FACTOR = 2.0**8
ROOM = 0.9 * LARGEST  # No factor takes a weight or an activation past this.


@dataclass(frozen=True)
class Choice:
    """How one site is quantized."""

    site: Site
    seen: Range
    grid: Grid
    factors: Tensor | None = None
    """[C]: the activation is multiplied by these, and its readers' weights divided."""
    fold: tuple[Fold, ...] = ()
    """Where the factors go; empty means a `mul` of their own."""
    exponent: float | None = None
    clip: float = 1.0
    """The grid's bound as a multiple of the largest value seen. Above 1, it leaves headroom."""
    harm: float | None = None
    """The estimated loss at the output that quantizing this site adds.

    It is negative where the weights gain more than the activation loses.
    """
    plain_harm: float | None = None
    """The same for plain min/max."""
    means: tuple[Tensor, Tensor] | None = None
    """The mean of each scaled channel before and after quantization, for bias correction."""
    keeps_factors: bool = False
    """The factors stay even if the site is left in float16, for the sake of the weights."""
    moments: Moments | None = None
    """Of the unscaled input, where its readers' weights are rounded with compensation."""
    rotation: int = 0
    """The width of the blocks in which the scaled channels are rotated, if they are."""
    overhead: float = 0.0
    """The rotation's multiply-adds, as a multiple of those of the site's layers."""
    rotated: Choice | None = None
    """The same site with a rotation, where that does less harm."""
    outputs: Mapping[Op, Choice] = field(default_factory=dict)
    """The pairs after its layers. Their factors are undone by a `mul` after the pair."""


def follow_folds(choices: Sequence[Choice], dropped: Sequence[Choice] = ()) -> list[Choice]:
    """Refit the grid of each site that a later site's factors pass through, as before a pool."""
    scaled = {
        tensor: choice
        for choice in (*choices, *still_smoothed(dropped))
        for fold in choice.fold
        for tensor in fold.through
        if tensor != choice.site.tensor
    }

    def refit(choice: Choice, later: Choice) -> Choice:
        clip = max(later.clip, 1.0)
        grid = fit_grid(choice.seen, later.factors, clip, choice.grid.dtype)
        return replace(choice, grid=grid, clip=clip)

    return [refit(c, scaled[c.site.tensor]) if c.site.tensor in scaled else c for c in choices]


def still_smoothed(dropped: Sequence[Choice]) -> list[Choice]:
    return [choice for choice in dropped if choice.keeps_factors]


def layer_moments(choices: Sequence[Choice]) -> dict[Op, Moments]:
    return {op: c.moments for c in choices if c.moments for op in c.site.layers}


def layer_means(
    quantized: Sequence[Choice], dropped: Sequence[Choice]
) -> dict[Op, tuple[Tensor, Tensor]]:
    """A layer with a float16 input still has rounded weights, which shift its mean output too."""
    means: dict[Op, tuple[Tensor, Tensor]] = {}
    for choice in (*quantized, *dropped):
        # With a channel count that is not fixed, there is no mean per channel.
        if choice.means is None or len(choice.means[0]) == 1:
            continue
        pair = choice.means
        if any(choice is other for other in dropped):
            undone = None if choice.keeps_factors else choice.factors
            exact = pair[0] if undone is None else pair[0] / undone
            pair = (exact, exact)
        if len({op.type for op in choice.site.layers}) == 1:
            means |= dict.fromkeys(choice.site.layers, pair)
    return means


def plain_choice(site: Site, seen: Range, dtype: str) -> Choice:
    return Choice(site, seen, fit_grid(seen, None, 1.0, dtype))


def search_choice(
    flow: Dataflow,
    site: Site,
    probe: Probe,
    unprobed: Range,
    ranges: Sequence[Range],
    dtype: str,
    weights: Readers | None,
    fold: tuple[Fold, ...],
    convolutional: bool = False,
    slack: float = 0.0,
    exponents: Sequence[float | None] = EXPONENTS,
) -> list[Choice]:
    """The best exponent and clipping, applied to each of `ranges`.

    Candidates are built from the range of the `unprobed` samples, so that one which fits only
    the samples it has seen pays for that. In a `convolutional` network, the site may add `slack`
    harm for the sake of a wider grid. Without `weights`, the site is not smoothed.
    """
    x = probe.values.float()

    def harm(factors: Tensor | None, clips: tuple[float, ...]) -> tuple[float, float]:
        scaled = x if factors is None else x * factors
        cost = probe.channel_cost if factors is None else probe.channel_cost / factors**2
        found: list[tuple[float, float]] = []
        for clip in clips:
            error = fit_grid(unprobed, factors, clip, dtype).snap(scaled).sub_(scaled).square_()
            found.append((float(probe.position_cost @ (error @ cost)), clip))
            if found[-1][0] > 1.5 * min(found)[0]:
                break  # Past its minimum, the error of clipping only grows.
        least, clip = min(found, key=lambda pair: pair[0])
        return least + (weights.added_harm(factors) if weights else 0.0), clip

    def factors_of(seen: Range, exponent: float | None) -> Tensor | None:
        return weights.factors(seen, exponent) if weights and exponent is not None else None

    candidates = exponents if weights else [None]
    results = {each: harm(factors_of(unprobed, each), CLIPS) for each in candidates}
    exponent = min(results, key=lambda candidate: results[candidate][0])
    least, clip = results[exponent]
    gain, moments = 0.0, None
    if convolutional:
        moments = measure_moments(flow, site, probe)
        chosen = factors_of(unprobed, exponent)
        affordable = least + slack
        for wider in sorted(c for c in (*CLIPS, *HEADROOMS) if c > clip):
            if (widened := harm(chosen, (wider,)))[0] > affordable:
                break
            least, clip = widened
        # Folded factors are free at run time, so weights that they help keep them with a float16
        # input too. Set against the input's harm, that gain would hide the worst inputs.
        if weights and fold:
            gain = max(-weights.added_harm(chosen), 0.0)

    plain_harm = harm(None, (1.0,))[0]
    share = probe.position_cost / probe.position_cost.sum().clamp_min(1e-30)

    def applied(seen: Range) -> Choice:
        factors = factors_of(seen, exponent)
        grid = fit_grid(seen, factors, clip, dtype)
        scaled = x if factors is None else x * factors
        return Choice(
            site,
            seen,
            grid,
            factors,
            fold if factors is not None else (),
            exponent,
            clip,
            harm=least + gain,
            plain_harm=plain_harm,
            means=(share @ scaled, share @ grid.snap(scaled)),
            keeps_factors=gain > 0,
            moments=moments,
        )

    return [applied(seen) for seen in ranges]


def fit_grid(seen: Range, factors: Tensor | None, clip: float, dtype: str) -> Grid:
    low = float((seen.low if factors is None else seen.low * factors).min())
    high = float((seen.high if factors is None else seen.high * factors).max())
    if clip > 1:
        return Grid.covering(clip * low, clip * high, dtype)
    bound = clip * max(-low, high)
    return Grid.covering(max(low, -bound), min(high, bound), dtype)


class Readers:
    """The weights that read a site, and what smoothing adds to their own rounding error."""

    def __init__(
        self,
        flow: Dataflow,
        site: Site,
        probe: Probe,
        fold: Sequence[Fold],
        common: Range | None = None,
    ) -> None:
        """With a `common` range, every site that these weights read gets the same factors."""
        self._common = common
        self.energy = probe.position_cost @ probe.values.float().square()
        self._layers = []
        for op in site.layers:
            weight = to_tensor(flow.function.constants[str(op.input("weight"))].array()).abs_()
            groups = int(flow.setting(op, "groups", 1))
            weight = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
            taps = weight.shape[3]
            # [groups, outputs, inputs], and the cost of an error in each output
            self._layers.append((weight.amax(3), probe.output_cost[op].view(groups, -1) * taps))
        columns = [weight.amax(1).flatten() for weight, _ in self._layers]
        largest = torch.stack(columns).amax(0)
        self._columns, self._least = floored(largest), (largest / ROOM).clamp(max=1)
        folded = filter(None, (flow.constant(each.op, each.parameter) for each in fold))
        self._folded = max((float(to_tensor(c.array()).abs().max()) for c in folded), default=0.0)
        self.unsmoothed = self._harm(torch.ones_like(self.energy))

    def factors(self, seen: Range, exponent: float) -> Tensor:
        """SmoothQuant's balance of activation and weight ranges, exact in float16."""
        seen = self._common or seen
        factors = self._columns ** (1 - exponent) / floored(seen.magnitude) ** exponent
        factors = (factors / factors.median()).clamp(1 / MAX_FACTOR, MAX_FACTOR)
        most = (ROOM / seen.magnitude.clamp(min=self._folded)).clamp(min=1)
        return factors.clamp(self._least, most).half().float()

    def added_harm(self, factors: Tensor | None) -> float:
        return 0.0 if factors is None else self._harm(factors) - self.unsmoothed

    def _harm(self, factors: Tensor) -> float:
        total = 0.0
        for weight, cost in self._layers:
            groups = len(weight)
            step = (weight / factors.view(groups, 1, -1)).amax(2) / 127
            energy = (self.energy * factors**2).view(groups, -1).sum(1, keepdim=True)
            total += float((cost * step**2 / 12 * energy).sum())
        return total


def floored(magnitudes: Tensor) -> Tensor:
    """A channel that calibration never woke must not be amplified without bound."""
    awake = magnitudes[magnitudes > 0]
    return magnitudes.clamp_min(float(awake.median()) / 8 if len(awake) else 1.0)
