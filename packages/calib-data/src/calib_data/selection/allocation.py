"""Share a number of rows or tokens between groups."""

from collections.abc import Sequence

import numpy as np


def apportion(total: int, weights: Sequence[float], caps: Sequence[int], least: int) -> list[int]:
    """Whole shares in proportion to `weights`, none above its cap, that add up to `total`.

    Every group gets at least `least`, or as near to it as there is room for. Earlier groups win
    ties. If the caps add up to less than `total`, each group gets its cap.
    """
    if sum(caps) <= total:
        return list(caps)
    weight, high = np.asarray(weights, float), np.asarray(caps, float)
    with_room = sum(cap > 0 for cap in caps)
    low = np.minimum(high, min(least, total // with_room))
    # The sum of the clipped shares grows with the scale, so bisect for the scale that fits.
    below, above = 0.0, float((high / weight).max())
    for _ in range(100):
        scale = (below + above) / 2
        if np.clip(scale * weight, low, high).sum() > total:
            above = scale
        else:
            below = scale
    exact = np.clip(below * weight, low, high).round(6)
    shares = np.floor(exact).astype(np.int64)
    by_remainder = np.argsort((shares - exact).round(6), kind="stable")
    shares[by_remainder[: total - shares.sum()]] += 1
    return [int(share) for share in shares]
