"""What the benchmarks share: cases, the evaluation protocols, and measuring a process.

Each `bench_PACKAGE.py` has a table of cases, and `run.py` runs them:

    def speed(bench: Bench) -> Iterator[Result]:
        ours, theirs = measure([...]), measure([...])
        yield ratio("Time, over the usual route's", ours.seconds, theirs.seconds, "s", at_most=0.25)

    CASES = {"speed": Case(speed, alone=True)}
"""

import csv
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from results import Point, Result

from manifest_common.model.source import locate_model

LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MIB = 2**20


class Skipped(Exception):
    """The case needs something that this machine lacks. Its rows stay as they are."""


@cache
def _lm_ids(path: Path) -> list[int]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(locate_model(LM).folder / "tokenizer.json"))
    return tokenizer.encode(path.read_text("utf-8")).ids


@dataclass(frozen=True)
class Bench:
    """`data` holds the public data sets. `work` is one case's folder, and `shared` the run's."""

    data: Path
    work: Path
    shared: Path

    def file(self, name: str) -> Path:
        if not (path := self.data / name).is_file():
            raise FileNotFoundError(f"{path} is missing; docs/benchmarks.md lists the data sets")
        return path

    def require_disk(self, size: float) -> None:
        if shutil.disk_usage(self.work).free < size:
            raise Skipped(f"it needs {size / 1e9:.0f} GB free in {self.work}")

    def made(self, name: str, *command: object) -> Path:
        """The output of a tool's command, made once for all the cases that ask for this name."""
        with FileLock(self.shared / f"{name}.lock"):
            if not (path := self.shared / name).exists():
                measure([*command, "-o", path])
        return path

    def lm_windows(self, split: str, count: int, length: int = 128) -> list[list[int]]:
        """LM protocol: evenly spaced windows of WikiText-2 `valid` (calibration) or `test`."""
        ids = _lm_ids(self.file(f"wikitext2-raw-{split}.txt"))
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


@dataclass(frozen=True)
class Case:
    run: Callable[[Bench], Iterable[Result | Point]]
    headline: bool = False
    """In the set that runs by default, and not in the long one."""
    alone: bool = False
    """It is timed with every core. The others run two at a time, on one thread each."""


def write_rows(path: Path, rows: Iterable[Sequence[int]]) -> Path:
    lines = (json.dumps({"input_ids": list(r), "attention_mask": [1] * len(r)}) for r in rows)
    path.write_text("".join(line + "\n" for line in lines))
    return path


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    stdout: str

    @property
    def mib(self) -> float:
        return self.peak_bytes / MIB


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
            raise RuntimeError(
                f"{command[0]} exited with {done.returncode}:\n{done.stderr[-3000:]}"
            )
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
