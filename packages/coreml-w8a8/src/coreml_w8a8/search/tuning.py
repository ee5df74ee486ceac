"""Leave the most harmful inputs in float16 until the fidelity limit holds.

The estimated harm orders the sites, and a few trials of real packages find where to stop.
"""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from coreml_w8a8.planning.placement import Site
from coreml_w8a8.search.smoothing import Choice

# Trials use few samples, so they must beat the limit by this many standard errors.
_MARGIN = 1.5
_CLOSE_ENOUGH = 0.93
_MAX_TRIALS = 7
_NOISE = 1.05


@dataclass(frozen=True)
class Trial:
    float16_inputs: int
    corrected_biases: bool
    strain: float
    """The loss, with its margin for chance, as a multiple of what the limit allows."""


@dataclass(frozen=True)
class Tuned:
    choices: list[Choice]
    dropped: list[Choice]
    correct_biases: bool = False
    trials: tuple[Trial, ...] = ()


def with_margin(strains: Sequence[float], weights: Sequence[int]) -> float:
    """The weighted mean over samples, plus a margin for having so few of them."""
    if not all(map(math.isfinite, strains)):
        return math.inf
    error = statistics.stdev(strains) / len(strains) ** 0.5 if len(strains) > 1 else 0.0
    return statistics.fmean(strains, weights) + _MARGIN * error


def drop_order(
    choices: Sequence[Choice], shares: Mapping[Site, float], floor: float
) -> list[Choice]:
    """Most harm per multiply-add first, and only as many as the share can afford."""
    # A pair before an add or a head costs no share, but it is not free to lose either.
    typical = statistics.median([share for share in shares.values() if share] or [1.0])
    ranked = sorted(choices, key=lambda c: -(c.harm or 0.0) / (shares[c.site] or typical))
    order, left = [], sum(shares.values())
    for choice in ranked:
        share = shares[choice.site]
        if not share or left - share >= floor - 1e-9:
            order.append(choice)
            left -= share
    return order


def tune(
    choices: Sequence[Choice],
    order: Sequence[Choice],
    measure: Callable[[list[Choice], bool], float],
) -> Tuned:
    """`measure(choices, correct_biases)` builds a package and returns its strain."""
    trials: list[Trial] = []

    def without(count: int) -> list[Choice]:
        gone = {choice.site for choice in order[:count]}
        return [choice for choice in choices if choice.site not in gone]

    def attempt(count: int, correct: bool) -> float:
        trials.append(Trial(count, correct, measure(without(count), correct)))
        return trials[-1].strain

    plain, corrected = attempt(0, False), attempt(0, True)
    correct = corrected < plain
    strains = {0: min(plain, corrected)}
    removed = [0.0, *accumulate(choice.harm or 0.0 for choice in order)]
    total = sum(choice.harm or 0.0 for choice in choices)
    while len(trials) < _MAX_TRIALS:
        last_chance = len(trials) == _MAX_TRIALS - 1
        count = _next_count(strains, removed, total, last_chance)
        if count is None:
            break
        strains[count] = attempt(count, correct)

    # Where the limit is out of reach, give up no more share than measurably helps.
    best = min(strains.values())
    good_enough = 1 if best <= 1 else best * _NOISE
    count = min(count for count, strain in strains.items() if strain <= good_enough)
    return Tuned(without(count), list(order[:count]), correct, tuple(trials))


def _next_count(
    strains: Mapping[int, float], removed: Sequence[float], total: float, last_chance: bool
) -> int | None:
    """Where a straight line of strain against removed harm meets the limit; None when done."""
    most = len(removed) - 1
    passing = min((count for count, strain in strains.items() if strain <= 1), default=None)
    if passing is not None and (passing == 0 or strains[passing] >= _CLOSE_ENOUGH):
        return None
    failing = max(count for count in strains if passing is None or count < passing)
    highest = most if passing is None else passing - 1
    if failing >= highest:
        return None
    if passing is None and last_chance:
        return most
    if passing is not None:
        other = (removed[passing], strains[passing])
    elif failing:
        before = max(count for count in strains if count < failing)
        other = (removed[before], strains[before])
    else:
        other = (total, 0.0)
    run, fall = other[0] - removed[failing], strains[failing] - other[1]
    if not 0 < run * fall < math.inf:
        return (failing + highest + 1) // 2
    goal = (1 + _CLOSE_ENOUGH) / 2
    needed = removed[failing] + (strains[failing] - goal) * run / fall
    return min(max(bisect_left(removed, needed), failing + 1), highest)
