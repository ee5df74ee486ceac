import pytest

from coreml_w8a8.search.smoothing import Choice
from coreml_w8a8.search.tuning import drop_order, tune, with_margin

CHOICES = [Choice(site, None, None, harm=0.8**site) for site in range(40)]
SHARES = dict.fromkeys(range(40), 1 / 40)


def run(strain_of, floor=0.5):
    def measure(kept, correct_biases):
        return strain_of(sum(choice.harm for choice in kept)) * (1.1 if correct_biases else 1)

    return tune(CHOICES, drop_order(CHOICES, SHARES, floor), measure)


@pytest.mark.parametrize(("base", "slope"), [(0, 0.1), (0, 1), (0.3, 1), (0.6, 3), (0.1, 8)])
def test_it_stops_near_the_fewest_inputs_that_suffice(base, slope):
    tuned = run(lambda harm: base + slope * harm)
    strains = [base + slope * sum(c.harm for c in CHOICES[count:]) for count in range(21)]
    fewest = next(count for count, strain in enumerate(strains) if strain <= 1)
    assert fewest <= len(tuned.dropped) <= fewest + 1
    assert tuned.dropped == CHOICES[: len(tuned.dropped)] and not tuned.correct_biases


def test_it_stops_at_the_least_share():
    assert len(run(lambda harm: 2 + 100 * harm, floor=0.9).dropped) == 4


def test_share_is_not_given_up_for_nothing():
    assert run(lambda harm: 1.1 + harm / 1000).dropped == []


def test_a_broken_first_candidate_does_not_stop_the_search():
    tuned = run(lambda harm: float("inf") if harm > 4.5 else 0.5)
    assert 1 <= len(tuned.dropped) <= 10


def test_the_margin_grows_with_the_spread_of_the_samples():
    assert with_margin([0.5] * 4, [1] * 4) == 0.5
    assert with_margin([0, 0, 0, 2], [1] * 4) == pytest.approx(0.5 + 1.5 * 0.5)
    assert with_margin([0.5, float("inf")], [1, 1]) == float("inf")


def test_an_input_that_costs_no_share_can_always_go():
    assert drop_order(CHOICES[:2], {0: 1.0, 1: 0.0}, floor=1) == [CHOICES[1]]
