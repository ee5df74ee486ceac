"""Totals of a conformance run, and whether they meet the bar."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from coreml_run.conformance.known import explain
from coreml_run.conformance.results import Result

MIN_PASS_RATE = 0.99
_LISTED = 20
_UNCOUNTED = {
    "no prediction": "tests the converter, and compares no prediction",
    "refused": "wants an error from the runtime, and got it",
}


@dataclass(frozen=True)
class Summary:
    results: list[Result]
    pending: int

    def rates(self) -> dict[str, tuple[int, int]]:
        """(passed, reached a prediction) by precision, without what Apple's runtime fails."""
        counted = [r for r in self.results if r.outcome in ("passed", "failed")]
        counted = [r for r in counted if not r.apple_xfail]
        passed = Counter(r.precision for r in counted if r.outcome == "passed")
        totals = Counter(r.precision for r in counted)
        return {name: (passed[name], total) for name, total in sorted(totals.items())}

    def unexplained(self) -> list[Result]:
        return [r for r in self.results if r.outcome in ("failed", "broken") and not explain(r)]

    def ops_run(self) -> set[str]:
        return {op for r in self.results if r.outcome == "passed" for op in r.ops}

    def ops_caught(self) -> set[str]:
        return {op for r in self.results for op in r.caught}

    def problems(self) -> list[str]:
        """Why the run fails; empty if it does not."""
        problems = [f"{r.case}: {r.detail}" for r in self.unexplained()]
        if self.pending:
            return problems
        if not self.rates():
            problems.append("no case compared a prediction")
        return problems + [
            f"{precision}: only {passed} of {total} cases pass"
            for precision, (passed, total) in self.rates().items()
            if passed < MIN_PASS_RATE * total
        ]

    def text(self) -> str:
        lines = [f"{len(self.results):,} cases run, {self.pending:,} pending", "", "Compared"]
        for precision, (passed, total) in self.rates().items():
            lines.append(f"{passed:7,} of {total:,} pass at {precision} ({passed / total:.2%})")
        reasons = Counter(map(_reason, self.results))
        for heading in sorted({heading for heading, _ in reasons} - {""}):
            lines += ["", heading]
            lines += [f"{n:7,} {why}" for (h, why), n in reasons.most_common() if h == heading]
        run, caught = self.ops_run(), self.ops_caught()
        lines += ["", f"{len(run)} ops ran in a passing case; {len(caught)} fail when made wrong"]
        if run - caught:
            lines.append(f"Not noticed when made wrong: {', '.join(sorted(run - caught))}")
        if problems := self.problems():
            lines += ["", f"Problems: {len(problems):,}", *problems[:_LISTED]]
        return "\n".join(lines)


def _reason(result: Result) -> tuple[str, str]:
    """The heading and the line that a case is tallied under."""
    if result.outcome == "skipped":
        return "Skipped", re.sub(r"^Skipped: ", "", result.detail)
    if result.outcome in _UNCOUNTED:
        return "Not counted", _UNCOUNTED[result.outcome]
    known = explain(result)
    reason = known.reason if known else "unexplained"
    if result.outcome == "broken":
        return "Excluded: fails before any prediction", reason
    if result.apple_xfail:
        heading = "Not counted: Apple marks the case as failing on its own runtime"
        return heading, "passes here" if result.outcome == "passed" else f"fails here: {reason}"
    return ("Counted as failed", reason) if result.outcome == "failed" else ("", "")
