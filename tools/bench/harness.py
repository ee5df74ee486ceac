"""What the benchmarks share: the evaluation protocols, process measurement and the result table.

A benchmark is a table of cases. Each case takes a `Bench` and yields `Result`s:

    def speed(bench: Bench) -> Iterator[Result]:
        ours, theirs = measure([...]), measure([...])
        yield Result("time / baseline", ours.seconds / theirs.seconds, at_most=0.25)

    if __name__ == "__main__":
        main({"speed": speed})
"""

import argparse
import csv
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manifest_common.model.source import locate_model
from manifest_common.terminal.console import format_table, format_value

LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MIB = 2**20


@dataclass(frozen=True)
class Bench:
    """`data` holds the public data sets. `work` is scratch space, which a run's cases share."""

    data: Path
    work: Path

    def file(self, name: str) -> Path:
        if not (self.data / name).is_file():
            sys.exit(
                f"error: {self.data / name} is missing; docs/benchmarks.md lists the data sets"
            )
        return self.data / name

    def lm_windows(self, split: str, count: int, length: int = 128) -> list[list[int]]:
        """LM protocol: evenly spaced windows of WikiText-2 `valid` (calibration) or `test`."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(locate_model(LM).folder / "tokenizer.json"))
        ids = tokenizer.encode(self.file(f"wikitext2-raw-{split}.txt").read_text("utf-8")).ids
        windows = [ids[i : i + length] for i in range(0, len(ids) - length + 1, length)]
        return windows[:: len(windows) // count][:count]

    def lm_rows(self, split: str, count: int, length: int = 128) -> Path:
        """The same windows as a file of calibration rows."""
        path = self.work / f"wikitext-{split}-{count}x{length}.jsonl"
        return path if path.exists() else write_rows(path, self.lm_windows(split, count, length))

    def only_lm_rows(self, count: int) -> tuple[object, ...]:
        """The flags that calibrate on windows of `valid`, without the model's own rows."""
        return "--calib", self.lm_rows("valid", count), "--samples", 0

    def chats(self) -> list[list[int]]:
        """Chat protocol: the last 16 conversations that open differently, cut to 192 tokens."""
        from transformers import PreTrainedTokenizerFast

        tokenizer = PreTrainedTokenizerFast.from_pretrained(locate_model(LM).folder)
        chats: dict[str, Any] = {}
        with self.file("oasst-en-chat.jsonl").open(encoding="utf-8") as file:
            for messages in (json.loads(line)["messages"] for line in file):
                chats.setdefault(messages[0]["content"], messages)
        rows = (tokenizer.apply_chat_template(chat)["input_ids"] for chat in chats.values())
        return [row[:192] for row in rows if len(row) >= 192][-16:]

    def banking_queries(self, split: str) -> list[str]:
        """Encoder protocol: 256 evenly spaced `train` queries, or every sixth `test` query."""
        with self.file(f"banking77-{split}.csv").open(encoding="utf-8", newline="") as file:
            texts = [row["text"] for row in csv.DictReader(file)]
        return texts[::6] if split == "test" else texts[:: len(texts) // 256][:256]


def write_rows(path: Path, rows: Iterable[Sequence[int]]) -> Path:
    lines = (json.dumps({"input_ids": list(r), "attention_mask": [1] * len(r)}) for r in rows)
    path.write_text("".join(line + "\n" for line in lines))
    return path


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    stdout: str


# A child's peak memory starts from its parent's, so a small fresh process does the spawning.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(time.perf_counter() - start, usage.ru_maxrss, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def measure(command: Sequence[object]) -> Run:
    """Run a command that must succeed; return its wall time, peak resident memory and stdout."""
    with tempfile.NamedTemporaryFile("r") as report:
        launch = [sys.executable, "-S", "-c", _LAUNCHER, report.name, *map(str, command)]
        done = subprocess.run(launch, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"error: {command[0]} exited with {done.returncode}:\n{done.stderr[-3000:]}")
        seconds, peak = report.read().split()
    return Run(float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024), done.stdout)


def best_times(*calls: Callable[[], object], repeats: int = 3) -> list[float]:
    """The fastest of `repeats` runs of each call, taken in turns so that drift hits all alike."""
    best = [float("inf")] * len(calls)
    for _ in range(repeats):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


@dataclass(frozen=True)
class Result:
    """One figure. Without a bound it is only reported. `detail` gives the raw numbers behind it."""

    name: str
    value: float
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""

    @property
    def met(self) -> bool:
        return (self.at_most is None or self.value <= self.at_most) and (
            self.at_least is None or self.value >= self.at_least
        )

    def cells(self) -> tuple[object, ...]:
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        target = ", ".join(f"{sign} {format_value(b)}" for sign, b in bounds if b is not None)
        verdict = ("met" if self.met else "MISSED") if target else ""
        return self.name, self.value, target, verdict, self.detail


Case = Callable[[Bench], Iterable[Result]]


def _run_case(name: str, case: Case, bench: Bench) -> bool:
    start = time.perf_counter()
    try:
        results = list(case(bench))
    except SystemExit as failure:  # One command's failure must not cost the later cases.
        print(f"\n{name}: FAILED\n{failure}", flush=True)
        return False
    header = (f"{name} ({time.perf_counter() - start:.0f} s)", "value", "target", "", "detail")
    print("\n" + format_table((result.cells() for result in results), header), flush=True)
    return all(result.met for result in results)


def main(cases: Mapping[str, Case]) -> None:
    """Run the cases and print their figures. Exits with 3 if one fails or misses a target."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder of public data sets")
    parser.add_argument("--only", action="append", choices=cases, help="run just this case")
    parser.add_argument("--work", type=Path, help="keep scratch files here between runs")
    options = parser.parse_args()
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.data, options.work or Path(scratch))
        bench.work.mkdir(parents=True, exist_ok=True)
        passed = [_run_case(name, cases[name], bench) for name in options.only or cases]
    sys.exit(0 if all(passed) else 3)
