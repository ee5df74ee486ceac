"""Layer lists and counts as people type them: read right, or refused as bad usage."""

import re
from contextlib import suppress
from fractions import Fraction

from hypothesis import example, given, settings
from hypothesis import strategies as st

from ckpt_prune.layer_lists import MAX_LAYERS, format_layers, parse_layers
from ckpt_prune.options import parse_count
from manifest_common import UsageError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@seeded
@given(st.sets(st.integers(0, 40), min_size=1))
def test_round_trip(layers):
    assert parse_layers(format_layers(layers)) == tuple(sorted(layers))


@seeded
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 5)), min_size=1))
def test_ranges_may_overlap_and_come_in_any_order(ranges):
    text = ", ".join(f"{first} - {first + more}" for first, more in ranges)
    expected = [i for i in range(50) if any(0 <= i - first <= more for first, more in ranges)]
    assert list(parse_layers(text)) == expected


@seeded
@given(st.text("0123456789-,._ kMB\n٣²\u212a", max_size=14))
@example("1.5 k")
@example("1,000")
def test_any_text_is_read_or_refused(text):
    with suppress(UsageError):
        assert all(0 <= layer < MAX_LAYERS for layer in parse_layers(text))
    with suppress(UsageError):
        count = parse_count(text)
        number = re.sub(r"[,_\s]", "", text).lower()
        assert count == Fraction(number.replace("k", "e3").replace("m", "e6").replace("b", "e9"))
