"""The record of a conformance run, kept on disk case by case so that a run can resume."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Literal

Outcome = Literal[
    "passed",  # a prediction was compared, and agreed
    "close",  # a mixed case missed the float32 tolerance, but only by float16 rounding
    "failed",  # it failed once it had reached this runtime
    "refused",  # the runtime raised the error that the case wants
    "no prediction",  # it tests only the converter
    "skipped",
    "broken",  # it failed before it reached this runtime
]


@dataclass(frozen=True)
class Result:
    case: str
    outcome: Outcome
    precision: str
    """`fp16`, `fp32`, or `mixed`: held to the float32 tolerance, but with float16 tensors."""
    detail: str = ""
    apple_xfail: bool = False
    """Apple expects its own runtime to fail this case."""
    ops: list[str] = field(default_factory=list)
    caught: list[str] = field(default_factory=list)
    """Ops whose deliberately wrong version made this case's comparison fail."""


class Journal:
    """A folder with the selected cases, and a file of results for each worker."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._logs = "results-*.jsonl"

    def begin(self, settings: str, keep: bool) -> None:
        """Forget the results of other code or settings, unless told to keep them."""
        self.folder.mkdir(parents=True, exist_ok=True)
        stamp, current = self.folder / "fingerprint.txt", _fingerprint(settings)
        if not keep and not (stamp.exists() and stamp.read_text() == current):
            for log in self.folder.glob(self._logs):
                log.unlink()
        # Kept results may be another version's, so a later run must not take them for its own.
        stamp.write_text("" if keep else current)
        self.select([])

    def select(self, cases: list[str]) -> None:
        (self.folder / "selected.json").write_text(json.dumps(cases))

    def selected(self) -> list[str]:
        return list(json.loads((self.folder / "selected.json").read_text()))

    def append(self, worker: int, result: Result) -> None:
        # The line break comes first, so that a line cut short by a kill spoils no other.
        with (self.folder / self._logs.replace("*", str(worker))).open("a") as log:
            log.write("\n" + json.dumps(asdict(result)))

    def read(self) -> dict[str, Result]:
        results = {}
        for log in sorted(self.folder.glob(self._logs)):
            for line in log.read_text().splitlines():
                try:
                    result = Result(**json.loads(line))
                except json.JSONDecodeError:
                    continue
                results[result.case] = result
        return results

    def forget_failures(self) -> None:
        kept = [r for r in self.read().values() if r.outcome not in ("failed", "broken")]
        for log in self.folder.glob(self._logs):
            log.unlink()
        for result in kept:
            self.append(0, result)


def _fingerprint(settings: str) -> str:
    digest = hashlib.sha256(settings.encode())
    for library in "coremltools", "torch", "numpy":
        digest.update(version(library).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
