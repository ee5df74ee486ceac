"""Cases that are known not to pass, each with its reason. Any other failure fails the run."""

from __future__ import annotations

import re
from dataclasses import dataclass

from coreml_run.conformance.results import Outcome, Result

# Ops that Apple's tests cannot vouch for. The package's own tests cover them.
NOT_RUN = {
    "ceil",
    "classify",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "non_maximum_suppression",  # unless TensorFlow is installed
}
NOT_NOTICED = {"list_length", "make_list"}  # they run, but no compared value depends on them


@dataclass(frozen=True)
class Known:
    outcome: Outcome
    """`broken` cases are excluded from the pass rate; `failed` ones count against it."""
    case: str
    detail: str
    reason: str
    """`case` and `detail` are patterns that the case's name and its error must contain."""


KNOWN = [
    Known(
        "failed",
        r"^iOS15/.*TestCropResize::test_builder_to_backend_smoke",
        r"3\.5 \(DESIRED\)",
        "crop_resize is expected to return the whole image for a box that lies outside it",
    ),
    Known(
        "failed",
        r"^iOS1[67]/.*TestCropResize::",
        r"7\.899000\d* \(DESIRED\)",
        "the expected value 7.9 is written as 7.899",
    ),
    Known(
        "failed",
        r"LocalResponseNorm::test_builder_to_backend_smoke",
        r"4\.995317\d* \(DESIRED\)",
        "the expected values leave out the neighbouring channels that MIL's formula sums",
    ),
    Known(
        "failed",
        r"^iOS15/.*TestResample::",
        r"^AssertionError:$",
        "the test wants two casts in the graph, which only a float16 conversion has",
    ),
    Known(
        "failed",
        r"TestUpsampleBilinear::test_builder_to_backend_stress.*-False-False\]",
        r"Mismatched elements: \d+ / 800 ",  # the one output size that is not a whole number
        "the reference keeps a fractional scale that MIL defines as recomputed",
    ),
    Known(
        "failed",
        r"TestScatter(Nd)?::test_builder_to_backend_programmatic.*-div\]",
        r"atol=0\.5 inf location mismatch",
        "repeated division gives an expected value too large for float16",
    ),
    Known(
        "broken",
        r"TestPReLU::",
        r"rank 3 or rank 5 input is only supported",
        "coremltools refuses prelu of rank 3 or 5 with unequal slopes",
    ),
    Known(
        "broken",
        r"TestSliceUpdate::test_builder_eval_scalar_corner_cases",
        r"rank-0 'update' is not supported",
        "coremltools refuses slice_update with a scalar update",
    ),
    Known(
        "broken",
        r"::test_efficient_type_inference$",
        r"^AssertionError:$",
        "the test gives coremltools 10 ms, which a busy machine exceeds",
    ),
]


def explain(result: Result) -> Known | None:
    for known in KNOWN:
        if (
            known.outcome == result.outcome
            and re.search(known.case, result.case)
            and re.search(known.detail, result.detail)
        ):
            return known
    return None
