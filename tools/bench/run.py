"""Measure the targets, and write the tables of docs/benchmarks.md and the chart."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import chart
import page
from harness import Bench, Case, Skipped
from results import Point, Result

from manifest_common.terminal.console import format_table

# Those with the longest cases come first, so that the lanes end together.
PACKAGES = (
    *("torchao-ckpt", "coreml-export-llm", "coreml-w8a8", "ckpt-prune", "coreml-to-coreai"),
    *("ckpt-run", "coreml-run", "calib-data", "manifest-common"),
)
_CHARTED = "torchao-ckpt"  # its cases give the chart's points
_LANES = 2
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_QUIET = {"TQDM_DISABLE": "1", "TRANSFORMERS_VERBOSITY": "error"}


def cases_of(package: str) -> dict[str, Case]:
    return import_module(f"bench_{package.replace('-', '_')}").CASES


@dataclass(frozen=True)
class Job:
    package: str
    name: str

    @property
    def case(self) -> Case:
        return cases_of(self.package)[self.name]

    def mark(self, shared: Path) -> Path:
        return shared / f"{self.package}-{self.name}.done"

    def run(self, data: Path, shared: Path) -> tuple[list[Result | Point], float]:
        self.mark(shared).unlink(missing_ok=True)
        start = time.perf_counter()
        with tempfile.TemporaryDirectory(dir=shared) as work:
            return list(self.case.run(Bench(data, Path(work), shared))), time.perf_counter() - start


def record(job: Job, found: Sequence[Result | Point]) -> None:
    text, order = page.PAGE.read_text("utf-8"), list(cases_of(job.package))
    tables = {job.package: Result} | ({page.POINTS: Point} if job.package == _CHARTED else {})
    for heading, kind in tables.items():
        rows = [each.cells() for each in found if isinstance(each, kind)]
        text = page.with_rows(text, heading, job.name, rows, order)
    page.PAGE.write_text(text, "utf-8")


@contextmanager
def _workers(count: int, environment: dict[str, str]) -> Iterator[ProcessPoolExecutor]:
    with patch.dict(os.environ, environment):
        pool = ProcessPoolExecutor(count, get_context("spawn"))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def run_jobs(jobs: Sequence[Job], data: Path, shared: Path) -> list[Job]:
    """Each case's rows are written as it ends. Returns those that failed or missed a target."""
    settings, failed = _QUIET | {"COREFIT_CACHE": str(shared / "cache")}, []
    for alone, count, threads in ((True, 1, {}), (False, _LANES, _ONE_THREAD)):
        with _workers(count, settings | threads) as pool:
            chosen = (job for job in jobs if job.case.alone == alone)
            running = {pool.submit(job.run, data, shared): job for job in chosen}
            for future in as_completed(running):
                job = running[future]
                print(f"\n{job.package} {job.name}: ", end="")
                try:
                    found, seconds = future.result()
                except Skipped as reason:
                    print(f"skipped, since {reason}", flush=True)
                    continue
                except BrokenProcessPool:
                    sys.exit("error: a worker was killed; with --work, a second run goes on")
                except Exception:  # One case's failure must not cost the others.
                    print(f"FAILED\n{traceback.format_exc()}", flush=True)
                    record(job, [])
                    failed.append(job)
                    continue
                print(f"{seconds:.0f} s")
                for each in found:
                    print(format_table([[*each.cells(), each.detail]]), flush=True)
                record(job, found)
                if all(each.met for each in found):
                    job.mark(shared).touch()
                else:
                    failed.append(job)
    return failed


def choose(packages: Sequence[str], only: Sequence[str], long: bool) -> list[Job]:
    jobs = [Job(package, name) for package in packages or PACKAGES for name in cases_of(package)]
    if only:
        return [job for job in jobs if job.name in only]
    return [job for job in jobs if job.case.headline != long]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", metavar="PACKAGE", help="run only its cases")
    parser.add_argument("--data", type=Path, required=True, help="folder of public data sets")
    parser.add_argument("--set", choices=("headline", "long"), default="headline")
    parser.add_argument("--only", action="append", default=[], metavar="CASE", help="of either set")
    parser.add_argument("--work", type=Path, help="keep models here, and skip cases that passed")
    options = parser.parse_args()
    if unknown := set(options.packages) - set(PACKAGES):
        parser.error(f"no package is named {min(unknown)}")
    jobs = choose(options.packages, options.only, options.set == "long")
    if unknown := set(options.only) - {job.name for job in jobs}:
        parser.error(f"no case is named {min(unknown)}; docs/benchmarks.md lists them")

    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        shared = (options.work or Path(scratch)).resolve()
        shared.mkdir(parents=True, exist_ok=True)
        jobs = [job for job in jobs if options.only or not job.mark(shared).exists()]
        failed = run_jobs(jobs, options.data.resolve(), shared)
    chart.draw(page.read_table(page.PAGE.read_text("utf-8"), page.POINTS))
    print(f"\n{len(jobs)} cases in {(time.perf_counter() - start) / 60:.1f} minutes")
    if failed:
        names = ", ".join(f"{job.package} {job.name}" for job in failed)
        sys.exit(f"error: failed or missed a target: {names}")


if __name__ == "__main__":
    main()
