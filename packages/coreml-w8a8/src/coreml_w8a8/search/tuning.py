"""Apply concessions until the fidelity limit holds with room to spare.

The estimated harm orders the concessions, and a few trials of real packages find where to stop.

Trials run on up to a quarter of the calibration samples, with ranges from the others. The first two
decide whether bias correction helps. Where the aim is out of reach or dear, the search asks that
again, and looks for where the limit starts to hold. The winner is saved with all samples' ranges.
"""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from coreml_w8a8.search.concessions import Concession, Selection, cost, select, total_harm
from coreml_w8a8.search.smoothing import Choice

# The part of the limit that a trial may use. Much of the loss comes from rare tokens, which a few
# samples mostly lack, so their mean and their standard error both tend to be too low.
AIM = 2 / 3
# The most int8 work that the aim is worth, beside a trial that keeps the limit. Chance alone can
# put a trial that gives up half of it just inside the aim.
_MOST_FOR_AIM = 0.2
_STANDARD_ERRORS = 1.5
_CLOSE_ENOUGH = 0.93 * AIM
_MOST_STEPS = 5
_MOST_HALVINGS = 3
_SMALL_PRICE = 0.05
_NOISE = 1.05
_TINY = 1e-12


@dataclass(frozen=True)
class Trial:
    counts: Mapping[str, int]
    corrected_biases: bool
    strain: float
    """The loss, with its margin for chance, as a multiple of what the limit allows."""


@dataclass(frozen=True)
class Tuned:
    selection: Selection
    correct_biases: bool = False
    trials: tuple[Trial, ...] = ()


def with_margin(strains: Sequence[float], weights: Sequence[int]) -> float:
    """The weighted mean over samples, plus a margin for having so few of them."""
    if not all(map(math.isfinite, strains)):
        return math.inf
    error = statistics.stdev(strains) / len(strains) ** 0.5 if len(strains) > 1 else 0.0
    return statistics.fmean(strains, weights) + _STANDARD_ERRORS * error


def tune(
    choices: Sequence[Choice],
    concessions: Sequence[Concession],
    allowed: float,
    measure: Callable[[Sequence[Concession], bool], float],
    least: int = 0,
) -> Tuned:
    """`measure(concessions, correct_biases)` builds a package and returns its strain.

    `allowed` is the loss that makes a strain of 1. The first `least` concessions are always made.
    """
    trials: list[Trial] = []
    strains: dict[bool, dict[int, float]] = {False: {}, True: {}}  # by correction, then by count

    def attempt(count: int, correct: bool) -> float:
        if count not in strains[correct]:
            strains[correct][count] = strain = measure(concessions[:count], correct)
            trials.append(Trial(select(choices, concessions[:count]).counts(), correct, strain))
        return strains[correct][count]

    unit = max(allowed, _TINY)
    removed = [0.0, *accumulate(concession.gain / unit for concession in concessions)]
    paid = [0.0, *accumulate(concession.price for concession in concessions)]

    def search(correct: bool) -> bool:
        """Whether it meets the aim at a fair price."""
        known = strains[correct]
        for left in reversed(range(_MOST_STEPS)):
            if (count := _next_count(known, removed, least, last_chance=not left)) is None:
                break
            attempt(count, correct)
        return any(known[count] <= AIM and paid[count] <= _MOST_FOR_AIM for count in known)

    # Start where the estimates alone would pass. They leave out the rounding of the weights.
    excess = sum(map(total_harm, choices)) / unit - AIM
    start = min(bisect_left(removed, excess, lo=least), len(concessions))
    correct = attempt(start, False) > attempt(start, True)
    aimed = search(correct)
    if not aimed:
        # Larger errors may have hidden the biases' part in the first two trials.
        best = min(strains[correct], key=strains[correct].__getitem__)
        if attempt(best, not correct) * _NOISE < strains[correct][best]:
            correct = not correct
            aimed = search(correct)
    if not aimed:
        # What suits the dear trials may not suit the cheapest.
        if attempt(least, correct) > 1:
            attempt(least, not correct)
        for _ in range(_MOST_HALVINGS):
            if (count := _nearer_the_limit(_lowest(strains), paid)) is None:
                break
            attempt(count, correct)

    lowest = _lowest(strains)
    count = _winner(lowest, paid)
    correct = strains[False].get(count) != lowest[count]
    return Tuned(select(choices, concessions[:count]), correct, tuple(trials))


def _lowest(strains: Mapping[bool, Mapping[int, float]]) -> dict[int, float]:
    """The better strain of each count that was tried."""
    counts = strains[False].keys() | strains[True].keys()
    return {n: min(known.get(n, math.inf) for known in strains.values()) for n in counts}


def _nearer_the_limit(strains: Mapping[int, float], paid: Sequence[float]) -> int | None:
    """Halfway in price between the first trial that keeps the limit and the one before it."""
    passing = min((count for count, strain in strains.items() if strain <= 1), default=0)
    failing = max((count for count in strains if count < passing), default=passing)
    if passing - failing < 2 or paid[passing] - paid[failing] <= _SMALL_PRICE:
        return None
    return bisect_left(paid, (paid[failing] + paid[passing]) / 2, failing + 1, passing - 1)


def _winner(strains: Mapping[int, float], paid: Sequence[float]) -> int:
    def within(most: float) -> list[int]:
        return [count for count in sorted(strains) if strains[count] <= most]

    aimed, passed = within(AIM), within(1)
    if aimed and paid[aimed[0]] - paid[passed[0]] <= _MOST_FOR_AIM:
        return aimed[0]
    if passed:  # The aim is out of reach or too dear, so more room must be worth its price.
        return min(passed, key=lambda count: cost(strains[count] + _TINY, paid[count]))
    return within(min(strains.values()) * _NOISE)[0]


def _next_count(
    strains: Mapping[int, float], removed: Sequence[float], least: int, last_chance: bool
) -> int | None:
    """Where a straight line of strain against removed harm meets the aim; None when done."""
    most = len(removed) - 1
    passing = min((count for count, strain in strains.items() if strain <= AIM), default=most + 1)
    failing = max((count for count in strains if count < passing), default=least - 1)
    if failing + 1 == passing or strains.get(passing, 0.0) >= _CLOSE_ENOUGH:
        return None
    if passing > most and last_chance:
        return most
    # Through the trials on either side, or the last two on one side, or one and the estimates.
    nearest = sorted(strains, key=lambda count: max(failing - count, count - passing))
    first, run, fall = nearest[0], 1.0, 1.0
    if len(nearest) > 1:
        second = nearest[1]
        run, fall = removed[second] - removed[first], strains[first] - strains[second]
    if not (0 < run * fall < math.inf and math.isfinite(strains[first])):
        return (failing + passing) // 2
    needed = removed[first] + (strains[first] - (AIM + _CLOSE_ENOUGH) / 2) * run / fall
    return min(max(bisect_left(removed, needed), failing + 1), passing - 1)
