"""Spend a number of bytes where they save the most loss."""

import heapq
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

Part = TypeVar("Part", bound=tuple[str, int])
Choice = TypeVar("Choice", bound=Hashable)
# For each choice of a part: its bytes, and its predicted loss.
Options = Mapping[Choice, tuple[int, float]]

_PRICE_STEPS = 12


def choose_widths(options: Mapping[Part, Options[Choice]], spare: int) -> dict[Part, Choice]:
    """Start with the smallest, and keep taking the step that saves most a byte and still fits."""
    listed = {part: sorted(each, key=each.__getitem__) for part, each in options.items()}
    chosen = dict.fromkeys(options, 0)
    steps: list[tuple[float, Part, int]] = []

    def offer(part: Part) -> None:
        size, loss = options[part][listed[part][chosen[part]]]
        gains = [
            ((lower - loss) / (larger - size), part, at)
            for at, (larger, lower) in enumerate(map(options[part].__getitem__, listed[part]))
            if 0 < larger - size <= spare and lower < loss
        ]
        if gains:
            heapq.heappush(steps, min(gains))

    for part in options:
        offer(part)
    while steps:
        _, part, at = heapq.heappop(steps)
        cost = options[part][listed[part][at]][0] - options[part][listed[part][chosen[part]]][0]
        if cost <= spare:
            chosen[part], spare = at, spare - cost
        offer(part)
    return {part: listed[part][at] for part, at in chosen.items()}


def choose_sparingly(
    options: Mapping[Part, Options[Choice]],
    spare: int,
    is_dear: Callable[[Choice], bool],
    allowed: Callable[[dict[Part, Choice]], bool],
) -> dict[Part, Choice]:
    """The same, with the least surcharge on dear choices that makes the result `allowed`."""

    def at(price: float) -> dict[Part, Choice]:
        charged = {
            part: {c: (size, loss + price * is_dear(c)) for c, (size, loss) in each.items()}
            for part, each in options.items()
        }
        return choose_widths(charged, spare)

    if allowed(best := at(0.0)):
        return best
    high = max(loss for each in options.values() for _, loss in each.values())
    low, best = high * 1e-9, at(high)
    for _ in range(_PRICE_STEPS):
        price = (low * high) ** 0.5
        if allowed(chosen := at(price)):
            high, best = price, chosen
        else:
            low = price
    return best
