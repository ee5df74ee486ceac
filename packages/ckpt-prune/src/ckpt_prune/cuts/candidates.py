"""The few cuts worth running the model on, proposed from the distances between layers."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

Drop = tuple[int, ...]
Allowed = Callable[[Drop], bool]

SPANS = 3


def spans(depth: int, count: int) -> list[Drop]:
    """Return every run of `count` neighbouring layers."""
    return [tuple(range(start, start + count)) for start in range(depth - count + 1)]


def propose(distances: Sequence[Sequence[float]], count: int, allowed: Allowed) -> dict[Drop, str]:
    """Return promising sets of `count` layers to drop, each with the method that found it."""
    depth = len(distances) - 1
    influence = [distances[i][i + 1] for i in range(depth)]
    ranked = sorted(range(depth), key=influence.__getitem__)
    by_distance = sorted(spans(depth, count), key=lambda span: distances[span[0]][span[-1] + 1])
    proposals: dict[Drop, str] = {}
    for method, cuts, limit in (
        ("block influence", _near(ranked[:count], influence), 1),
        ("block influence, spread out", _near(_spread(ranked, count), influence), 1),
        ("contiguous span", iter(by_distance), SPANS),
    ):
        for drop in islice(filter(allowed, cuts), limit):
            proposals.setdefault(drop, method)
    return proposals


def _spread(ranked: Sequence[int], count: int) -> list[int]:
    """Avoid neighbours while possible: each may be idle only because the other is there."""
    chosen: list[int] = []
    for layer in ranked:
        if layer - 1 not in chosen and layer + 1 not in chosen:
            chosen.append(layer)
    return [*chosen, *(layer for layer in ranked if layer not in chosen)][:count]


def _near(layers: Sequence[int], influence: Sequence[float]) -> Iterator[Drop]:
    """Yield a set, then the sets one swap away, cheapest first, in case it is not allowed."""
    yield tuple(sorted(layers))
    swaps = [(out, new) for out in layers for new in range(len(influence)) if new not in layers]
    for out, new in sorted(swaps, key=lambda swap: influence[swap[1]] - influence[swap[0]]):
        yield tuple(sorted({*layers, new} - {out}))
