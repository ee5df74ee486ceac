"""The int8 work that a harmful site can give up, in the order of the most gain for the least."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from coreml_run.mlpackage.graph import Op
from coreml_w8a8.planning.placement import Site
from coreml_w8a8.search.smoothing import Choice

# A layer without a pair on its output may still run in int8, and one with a float16 input cannot.
# So the pair is worth only this part of the layer's share.
_OUTPUT_WORTH = 0.125
# A hundredth of the work is worth a tenth of the loss, until that is small beside the limit.
_LOSS_FOR_WORK, _NEGLIGIBLE = 10, 0.1


@dataclass(frozen=True)
class Concession:
    kind: Literal["rotate", "unpair", "drop"]
    """Rotate the input, take the pair off one layer's output, or leave the input in float16."""
    site: Site
    gain: float
    """The estimated harm that it removes, after the concessions before it."""
    price: float
    """The part of the int8 work that it gives up."""
    layer: Op | None = None


@dataclass(frozen=True)
class Selection:
    """The sites that are quantized, and those left in float16."""

    choices: Sequence[Choice] = ()
    dropped: Sequence[Choice] = ()

    def counts(self) -> dict[str, int]:
        return {
            "float16_inputs": len(self.dropped),
            "rotated_inputs": sum(bool(choice.rotation) for choice in self.choices),
            "output_pairs": sum(len(choice.outputs) for choice in self.choices),
        }


def total_harm(choice: Choice) -> float:
    return sum(max(each.harm or 0.0, 0.0) for each in (choice, *choice.outputs.values()))


def select(choices: Sequence[Choice], concessions: Sequence[Concession]) -> Selection:
    by_site = defaultdict(list)
    for concession in concessions:
        by_site[concession.site].append(concession)
    kept, dropped = [], []
    for choice in choices:
        if any(concession.kind == "drop" for concession in by_site[choice.site]):
            dropped.append(choice)
            continue
        for concession in by_site[choice.site]:
            choice = _after(choice, concession)
        kept.append(choice)
    return Selection(kept, dropped)


def rank_concessions(
    choices: Sequence[Choice], shares: Mapping[Op, float], floor: float
) -> list[Concession]:
    """Only as many as keep the int8 share at `floor`. `shares` has each layer's part of it."""

    def share_of(choice: Choice) -> float:
        return sum(shares[op] for op in choice.site.layers)

    # A pair before an add or a head costs no share, but it is not free to lose either.
    typical = statistics.median([share for c in choices if (share := share_of(c))] or [1.0])

    def offers(choice: Choice) -> Iterator[Concession]:
        site, share = choice.site, share_of(choice) or typical
        yield Concession("drop", site, total_harm(choice), share * (1 - choice.overhead))
        for op, output in choice.outputs.items():
            price = _OUTPUT_WORTH * (shares[op] or typical)
            yield Concession("unpair", site, output.harm or 0.0, price, op)
        if choice.rotated:
            gain = (choice.harm or 0.0) - (choice.rotated.harm or 0.0)
            yield Concession("rotate", site, gain, share * choice.rotated.overhead)

    current = {choice.site: choice for choice in choices}
    waiting = {choice.site: list(offers(choice)) for choice in choices}
    int8, work = sum(map(share_of, choices)), 1.0
    ranked = []
    while offered := [offer for each in waiting.values() for offer in each]:
        concession = max(offered, key=lambda offer: offer.gain / offer.price)
        site, before = concession.site, current[concession.site]
        after, share = _after(before, concession), share_of(before)
        lost = share if concession.kind == "drop" else 0.0
        added = share * (after.overhead - before.overhead) - lost * before.overhead
        if (lost or added) and (int8 - lost) / (work + added) < floor - 1e-9:
            waiting[site].remove(concession)
            continue
        ranked.append(concession)
        int8, work = int8 - lost, work + added
        current[site] = after
        waiting[site] = [] if concession.kind == "drop" else list(offers(after))
    return ranked


def count_bargains(
    choices: Sequence[Choice], concessions: Sequence[Concession], allowed: float
) -> int:
    """How many of the ranked concessions are worth their price even if the limit holds without.

    A few places cause most of the loss, and mostly on rare tokens, which trials tend to lack.
    Only shares of the harm count here, so estimates that are all too high do not matter.
    """
    harm, paid = sum(map(total_harm, choices)), 0.0
    floor = max(_NEGLIGIBLE * allowed, 1e-12)
    costs = [cost(harm + floor, paid)]
    for concession in concessions:
        harm, paid = max(harm - concession.gain, 0.0), paid + concession.price
        costs.append(cost(harm + floor, paid))
    return costs.index(min(costs))


def cost(loss: float, paid: float) -> float:
    """A loss and the prices paid to get it, on one scale."""
    return math.log(loss) + _LOSS_FOR_WORK * paid


def _after(choice: Choice, concession: Concession) -> Choice:
    if concession.kind == "rotate" and choice.rotated:
        return replace(choice.rotated, outputs=choice.outputs)
    outputs = {op: output for op, output in choice.outputs.items() if op is not concession.layer}
    return replace(choice, outputs=outputs)
