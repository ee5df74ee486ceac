"""The command that starts the workers and prints the totals."""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from coreml_run.conformance.results import Journal
from coreml_run.conformance.summary import Summary

UNFINISHED = 3
_RESULTS = (
    "folder for each case's result (.conformance); a later run skips those cases, unless the "
    "code, the libraries or the settings have changed"
)
_WORKERS = "processes of one thread each (one for each core, up to 8)"
_SAMPLE = (
    "draw this many cases from each test and precision, and one more for any op or mode that the "
    "draw missed; a case that asserts a time is left out"
)
_PYTEST = (
    *("-m", "pytest", "-p", "coreml_run.conformance.plugin", "-q", "--tb=no", "--assert=plain"),
    *("-p", "no:cacheprovider", "-p", "no:warnings", "--noconftest", "--disable-plugin-autoload"),
)


class WorkerError(Exception):
    """A worker could not run its cases."""


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m coreml_run.conformance",
        description="Run the op tests that coremltools installs against coreml-run.",
        epilog="Exits with 0 if they pass, 1 if not, and 3 if time ran out: run it again to go on.",
    )
    add = parser.add_argument
    add("tests", nargs="*", help="folders or files of the suite, such as iOS17/test_conv.py")
    add("-k", dest="keyword", default="", help="only the cases that match, as in pytest")
    add("--results", type=Path, default=Path(".conformance"), help=_RESULTS)
    add("--workers", type=_positive, default=min(os.cpu_count() or 1, 8), help=_WORKERS)
    add("--seconds", type=_positive, help="stop after this long")
    add("--failed", action="store_true", help="run only what failed or has not run, after a fix")
    add("--sample", type=_positive, help=_SAMPLE)
    add("--seed", type=int, default=0, help="seeds the sample and the tests' data")
    add("--device", default="cpu", help="cpu, cuda or mps")
    add("--all-opsets", action="store_true", help="also run each test on every later op set")
    add("--wrong-op", metavar="OP", help="spoil this op's results, to see the run fail")
    return parser.parse_args(argv)


def _suite() -> Path:
    for name in "pytest", "scipy", "coremltools":
        if importlib.util.find_spec(name) is None:
            raise WorkerError(f"the op tests need {name}: pip install {name}")
    coremltools = importlib.util.find_spec("coremltools")
    assert coremltools is not None and coremltools.origin is not None
    return Path(coremltools.origin).parent / "converters" / "mil" / "mil" / "ops" / "tests"


def run(options: argparse.Namespace) -> Summary:
    """Run the selected cases that have no result yet."""
    suite = _suite()
    settings = [f"--seed={options.seed}", f"--device={options.device}"]
    if options.all_opsets:
        settings.append("--all-opsets")
    if options.wrong_op:
        settings.append(f"--wrong-op={options.wrong_op}")
    journal = Journal(options.results.resolve())
    journal.begin(" ".join(settings), keep=options.failed)
    if options.failed:
        journal.forget_failures()

    command = [sys.executable, *_PYTEST, f"--rootdir={suite}", "-c", os.devnull, *settings]
    command += [f"--journal={journal.folder}", f"--workers={options.workers}"]
    if options.sample:
        command.append(f"--sample={options.sample}")
    if options.seconds:
        command.append(f"--stop-at={time.time() + options.seconds}")
    command += ["-k", options.keyword, *(str(suite / name) for name in options.tests or ["."])]
    _run_workers(command, options.workers)

    results, selected = journal.read(), journal.selected()
    done = [results[case] for case in selected if case in results]
    whole = not (options.tests or options.keyword or options.sample)
    return Summary(done, len(selected) - len(done), whole, options.wrong_op)


def _run_workers(command: list[str], count: int) -> None:
    with ExitStack() as stack:
        # Each conversion leaves a package in the temporary folder.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        environment |= {"TMPDIR": str(scratch), "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        workers = {}
        for index in range(count):
            log = scratch / f"worker-{index}.log"
            workers[log] = worker = subprocess.Popen(
                [*command, f"--worker={index}"],
                env=environment,
                stdout=stack.enter_context(log.open("wb")),
                stderr=subprocess.STDOUT,
            )
            stack.enter_context(worker)
            stack.callback(worker.terminate)
        for log, worker in workers.items():
            # To pytest, 1 means that cases failed, and 5 that none were left.
            status, output = worker.wait(), log.read_text(errors="replace").strip()
            if status not in (0, 1, 5) or output.startswith("Traceback"):
                raise WorkerError(f"a worker ended with status {status}:\n{output[-2000:]}")


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    try:
        summary = run(options)
    except (WorkerError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. Run it again to go on.", file=sys.stderr)
        return 130
    print(summary.text())
    if summary.problems():
        return 1
    return UNFINISHED if summary.pending else 0
