"""Cases that are known not to pass, each with its reason. Any other failure fails the run."""

from __future__ import annotations

import re
from dataclasses import dataclass

from coreml_run.conformance.results import Outcome, Result


@dataclass(frozen=True)
class Known:
    outcome: Outcome
    """`broken` cases are excluded from the pass rate; `failed` ones count against it."""
    case: str
    detail: str
    reason: str
    """`case` and `detail` are patterns that the case's name and its error must contain."""


KNOWN: list[Known] = []


def explain(result: Result) -> Known | None:
    for known in KNOWN:
        if (
            known.outcome == result.outcome
            and re.search(known.case, result.case)
            and re.search(known.detail, result.detail)
        ):
            return known
    return None
