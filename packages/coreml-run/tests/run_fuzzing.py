"""What the property tests share. FUZZ_EXAMPLES=5000 runs them for longer, on fresh inputs."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SETTINGS = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 25)),
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(["a", "..", "\0", "\ud800", "x" * 300, 10**400]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ax", max_size=1), inner),
    max_leaves=6,
)


@st.composite
def damaged(draw, content):
    """The bytes with a few of them changed, and sometimes cut short."""
    changed, places = bytearray(content), st.integers(0, len(content) - 1)
    for place, byte in draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=3)):
        changed[place] = byte
    return bytes(changed[: draw(st.one_of(st.none(), st.none(), places))])
