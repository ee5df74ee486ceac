"""Spend a number of bytes where they save the most loss."""

import heapq
from collections.abc import Mapping
from typing import TypeVar

Part = TypeVar("Part", bound=tuple[str, int])
# For each width of a part: its bytes, and its predicted loss.
Options = Mapping[int, tuple[int, float]]


def choose_widths(options: Mapping[Part, Options], spare: int) -> dict[Part, int]:
    """Start with the smallest, and keep taking the step that saves most a byte and still fits."""
    chosen = {part: min(each, key=each.__getitem__) for part, each in options.items()}
    steps: list[tuple[float, Part, int, int]] = []

    def offer(part: Part) -> None:
        size, loss = options[part][chosen[part]]
        for bits, (larger, lower) in options[part].items():
            if larger > size and lower < loss:
                heapq.heappush(steps, ((lower - loss) / (larger - size), part, chosen[part], bits))

    for part in options:
        offer(part)
    while steps:
        _, part, before, bits = heapq.heappop(steps)
        cost = options[part][bits][0] - options[part][before][0]
        if chosen[part] == before and cost <= spare:
            chosen[part], spare = bits, spare - cost
            offer(part)
    return chosen
