"""Choose the grid of the pair that follows a layer.

Its channels are evened out by `range^-0.75`, which goes into the scales of the weight's rows, and a
`mul` after the pair undoes that. The grid gets headroom where its range is poorly known.
"""

from __future__ import annotations

from coreml_run.mlpackage.graph import Op
from coreml_w8a8.measuring.ranges import Range
from coreml_w8a8.measuring.sensitivity import Probe
from coreml_w8a8.planning.folding import output_fold
from coreml_w8a8.planning.grids import to_tensor
from coreml_w8a8.planning.run_plan import QuantizationPlan
from coreml_w8a8.search.smoothing import MAX_FACTOR, ROOM, Choice, fit_grid, floored

# At 1, every channel would fill the grid, and any of them that went higher would be clipped.
_EXPONENT = 0.75
# A smaller factor would make the row's float16 scale subnormal.
_LEAST_FACTOR = 2.0**-5
# A range is poorly known if it comes from few positions, as after pooling, or from a channel far
# above the median, which only rare tokens wake.
_FEW_POSITIONS, _MASSIVE, _HEADROOM = 256, 32, 1.5


def output_choice(plan: QuantizationPlan, layer: Op, seen: Range, probe: Probe) -> Choice:
    """`probe` is that of the layer's input.

    Each row of the weight has a scale of its own, so evening out the channels costs it nothing.
    """
    fold, factors = output_fold(plan.source.flow, layer, plan.weights), None
    magnitude, cost = floored(seen.magnitude), probe.output_cost[layer]
    if fold:
        weight = to_tensor(plan.weights[str(layer.input("weight"))].constant.array())
        most = (ROOM / MAX_FACTOR / weight.abs_().max()).clamp_min(1)
        factors = ((magnitude.median() / magnitude) ** _EXPONENT).clamp(_LEAST_FACTOR, float(most))
        cost = cost / factors**2
    massive = magnitude.max() > _MASSIVE * magnitude.median()
    clip = _HEADROOM if massive or len(probe.values) < _FEW_POSITIONS else 1.0
    grid = fit_grid(seen, factors, clip, plan.policy.activations)
    harm = grid.scale**2 / 12 * float(cost.sum())
    exponent = _EXPONENT if fold else None
    return Choice(plan.outputs[layer], seen, grid, factors, fold, exponent, clip, harm)
