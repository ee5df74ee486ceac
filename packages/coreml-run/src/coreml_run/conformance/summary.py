"""Totals of a conformance run, and whether they meet the bar."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from coreml_run.conformance.known import NOT_NOTICED, NOT_RUN, explain
from coreml_run.conformance.results import Outcome, Result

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
    whole: bool = False
    """The whole suite was selected, so the pass rate and the coverage of ops mean something."""
    wrong_op: str | None = None

    def counts(self) -> dict[str, Counter[Outcome]]:
        """Cases that reached a prediction, by precision, less those Apple expects to fail."""
        counts: dict[str, Counter[Outcome]] = defaultdict(Counter)
        for result in self.results:
            if result.outcome in ("passed", "close", "failed") and not result.apple_xfail:
                counts[result.precision][result.outcome] += 1
        return dict(sorted(counts.items()))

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
        if not self.counts():
            problems.append("no case compared a prediction")
        if self.wrong_op and not problems:
            problems.append(f"no selected case noticed that {self.wrong_op} was wrong")
        if self.whole:
            problems += self._shortfalls()
        return problems

    def unproven_ops(self) -> list[str]:
        from coreml_run.engine.ops import OPS

        return sorted(set(OPS) - self.ops_caught() - NOT_RUN - NOT_NOTICED)

    def _shortfalls(self) -> list[str]:
        found = [
            f"only {count['passed']} of {count.total()} {precision} cases pass"
            for precision, count in self.counts().items()
            if precision != "mixed" and count["passed"] < MIN_PASS_RATE * count.total()
        ]
        if unproven := self.unproven_ops():
            found.append(f"no case fails when these ops are made wrong: {', '.join(unproven)}")
        return found

    def text(self) -> str:
        lines = [f"{len(self.results):,} cases run, {self.pending:,} pending", "", "Compared"]
        for precision, count in self.counts().items():
            passed, total = count["passed"], count.total()
            lines.append(f"{passed:7,} of {total:,} {precision} cases pass ({passed / total:.2%})")
            if count["close"]:
                lines[-1] += f"; {count['close']:,} more are within float16 rounding"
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
        return "Skipped", re.sub(r"^Skipped: | for \(.*", "", result.detail)
    if result.outcome in _UNCOUNTED:
        return "Not counted", _UNCOUNTED[result.outcome]
    known = explain(result)
    reason = known.reason if known else "unexplained"
    if result.outcome == "broken":
        return "Excluded: fails before any prediction", reason
    if result.apple_xfail:
        heading = "Not counted: Apple marks the case as failing on its own runtime"
        return heading, f"fails here: {reason}" if result.outcome == "failed" else "agrees here"
    return ("Counted as failed", reason) if result.outcome == "failed" else ("", "")
