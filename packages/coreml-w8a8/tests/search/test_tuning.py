import pytest

from coreml_w8a8.planning.placement import Site
from coreml_w8a8.search.concessions import count_bargains, rank_concessions, select, total_harm
from coreml_w8a8.search.smoothing import Choice
from coreml_w8a8.search.tuning import AIM, tune, with_margin


def choice(layer, harm, **more):
    return Choice(Site(str(layer), (layer,), (layer,), 1, False), None, None, harm=harm, **more)


def rotatable(layer, harm, rotated_harm, overhead=0.1, **more):
    plain = choice(layer, harm)
    rotated = Choice(plain.site, None, None, harm=rotated_harm, rotation=64, overhead=overhead)
    return Choice(plain.site, None, None, harm=harm, rotated=rotated, **more)


CHOICES = [choice(layer, 0.8**layer) for layer in range(40)]
SHARES = dict.fromkeys(range(40), 1 / 40)


def search(strain_of, allowed, floor=0.5):
    def measure(concessions, correct_biases):
        harm = sum(map(total_harm, select(CHOICES, concessions).choices))
        return strain_of(harm, correct_biases)

    return tune(CHOICES, rank_concessions(CHOICES, SHARES, floor), allowed, measure)


def run(strain_of, floor=0.5, allowed=1):
    tuned = search(lambda harm, correct: strain_of(harm) * (1.1 if correct else 1), allowed, floor)
    assert not tuned.correct_biases
    return tuned.selection.dropped


@pytest.mark.parametrize("allowed", [0.2, 1, 100], ids=["too high", "right", "too low"])
@pytest.mark.parametrize(("base", "slope"), [(0, 0.1), (0, 1), (0.3, 1), (0.4, 3), (0.1, 8)])
def test_it_stops_near_the_fewest_inputs_that_leave_room_whatever_the_estimates(
    base, slope, allowed
):
    dropped = run(lambda harm: base + slope * harm, allowed=allowed)
    strains = [base + slope * sum(c.harm for c in CHOICES[count:]) for count in range(21)]
    fewest = next(count for count, strain in enumerate(strains) if strain <= AIM)
    assert fewest <= len(dropped) <= fewest + 1 and dropped == CHOICES[: len(dropped)]


def test_a_trial_just_inside_the_limit_is_not_enough():
    assert run(lambda harm: 0.98 * harm / 5, allowed=100)


def test_it_stops_at_the_least_share():
    assert len(run(lambda harm: 2 + 100 * harm, floor=0.9)) == 4


@pytest.mark.parametrize("base", [0.9, 1.1])
def test_share_is_not_given_up_for_nothing(base):
    assert run(lambda harm: base + harm / 1000) == []


def test_half_the_share_is_not_given_up_for_a_little_more_room():
    assert run(lambda harm: 0.7 + harm / 25) == []
    assert 0 < len(run(lambda harm: 0.7 + harm / 10)) < 20  # the limit needs some, and not all


@pytest.mark.parametrize("allowed", [0.2, 1, 100])
def test_nor_for_a_trial_that_chance_puts_just_inside_the_aim(allowed):
    assert run(lambda harm: 0.66 if harm < 0.06 else 0.88, allowed=allowed) == []


@pytest.mark.parametrize("allowed", [0.1, 1, 100])
@pytest.mark.parametrize("last", [0.66, 0.88])
def test_nor_when_one_concession_keeps_the_limit(allowed, last):
    dropped = run(lambda h: 1.2 if h > 4.5 else last if h < 0.06 else 0.88, allowed=allowed)
    assert 1 <= len(dropped) <= 3


@pytest.mark.parametrize("uncorrected", [0.8, 0.605], ids=["misses the aim", "meets it dearly"])
def test_a_bias_correction_that_larger_errors_hid_is_found(uncorrected):
    tuned = search(lambda harm, correct: harm + (0.1 if correct and harm < 2 else uncorrected), 100)
    assert tuned.correct_biases and 10 <= len(tuned.selection.dropped) <= 11


def test_a_correction_that_helps_only_the_dearest_trial_costs_no_share():
    def strain_of(harm, correct):
        return (0.75 if correct else 0.8) if harm < 0.06 else (1.05 if correct else 0.9)

    tuned = search(strain_of, 100)
    assert not tuned.correct_biases and tuned.selection.dropped == []


def test_the_cheapest_package_gets_both_bias_settings_before_share_is_given_up():
    def strain_of(harm, correct):
        return (0.4 if correct else 0.2) if harm < 0.1 else (0.95 if correct else 1.05)

    tuned = search(strain_of, 1)
    assert tuned.correct_biases and tuned.selection.dropped == []


def test_a_broken_first_candidate_does_not_stop_the_search():
    assert 1 <= len(run(lambda harm: float("inf") if harm > 4.5 else 0.5, allowed=100)) <= 10


def test_the_margin_grows_with_the_spread_of_the_samples():
    assert with_margin([0.5] * 4, [1] * 4) == 0.5
    assert with_margin([0, 0, 0, 2], [1] * 4) == pytest.approx(0.5 + 1.5 * 0.5)
    assert with_margin([0.5, float("inf")], [1, 1]) == float("inf")


def test_an_input_that_costs_no_share_can_always_go():
    (concession,) = rank_concessions(CHOICES[:2], {0: 1.0, 1: 0.0}, floor=1)
    assert (concession.kind, concession.site) == ("drop", CHOICES[1].site)


def test_cheap_concessions_come_before_float16():
    site = rotatable(0, 1.0, 0.1, outputs={0: choice(0, 0.5)})
    concessions = rank_concessions([site], {0: 1.0}, floor=0)
    assert [concession.kind for concession in concessions] == ["rotate", "unpair", "drop"]
    assert [concession.gain for concession in concessions] == pytest.approx([0.9, 0.5, 0.1])
    assert select([site], concessions[:1]).choices[0].outputs == site.outputs
    assert select([site], concessions).dropped == [site]


@pytest.mark.parametrize(("allowed", "rotated"), [(0.1, 2), (10, 2), (1e4, 0)])
def test_a_few_places_with_most_of_the_harm_are_mended_though_trials_pass(allowed, rotated):
    sites = [rotatable(layer, 10.0 if layer < 2 else 0.1, 0.09) for layer in range(20)]
    concessions = rank_concessions(sites, dict.fromkeys(range(20), 1 / 20), floor=0.5)
    least = count_bargains(sites, concessions, allowed)
    counts = tune(sites, concessions, allowed, lambda *_: 0.1, least).selection.counts()
    assert counts == {"float16_inputs": 0, "rotated_inputs": rotated, "output_pairs": 0}


def test_rotations_count_against_the_least_share():
    sites = [rotatable(layer, 1.0, 0.0, overhead=0.2) for layer in range(4)]
    concessions = rank_concessions(sites, dict.fromkeys(range(4), 0.25), floor=0.9)
    assert [concession.kind for concession in concessions] == [
        "rotate"
    ] * 2  # 1 / 1.15 would be too little
