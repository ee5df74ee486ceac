"""The pytest plugin of one worker: it picks the cases, seeds them and records how each ended."""

from __future__ import annotations

import gc
import random
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Generator
from pathlib import Path

import numpy as np
import pytest
import torch

from coreml_run.conformance.bridge import Bridge, Trace
from coreml_run.conformance.results import Journal, Outcome, Result
from coreml_run.engine.ops import OPS

# How many passing cases a worker reruns with an op made wrong before it gives up on that op.
_ATTEMPTS = 40


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("coreml-run conformance")
    group.addoption("--journal", type=Path, required=True, help="folder for the results")
    group.addoption("--worker", type=int, default=0)
    group.addoption("--workers", type=int, default=1)
    group.addoption("--stop-at", type=float, default=float("inf"), help="seconds since the epoch")
    group.addoption("--sample", type=int, help="cases to draw from each test")
    group.addoption("--seed", type=int, default=0)
    group.addoption("--device", default="cpu")
    group.addoption("--wrong-op", help="an op to spoil")
    group.addoption("--all-opsets", action="store_true")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.wrong_op not in (None, *OPS):
        raise pytest.UsageError(f"--wrong-op: there is no op named {config.option.wrong_op!r}")
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    config.pluginmanager.register(Worker(config, patch))


class Worker:
    def __init__(self, config: pytest.Config, patch: pytest.MonkeyPatch) -> None:
        self._options = config.option
        self._journal = Journal(self._options.journal)
        self._done = self._journal.read()
        self._bridge = Bridge(patch, self._options.device, self._options.all_opsets)
        self._caught = {op for result in self._done.values() for op in result.caught}
        self._attempts: Counter[str] = Counter()
        self._apple_xfail = False
        self._patch = patch

    def pytest_sessionstart(self) -> None:
        # Cases that Apple's runtime fails still run, and are counted apart.
        self._options.runxfail = True
        self._patch.setattr(pytest, "xfail", self._note_xfail)

    def _note_xfail(self, reason: str = "") -> None:
        self._apple_xfail = True

    def _seed(self, name: str) -> None:
        """Tests draw from the global generators. This makes the draws independent of order."""
        seed = zlib.crc32(f"{self._options.seed} {name}".encode())
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._seed(collector.nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        options = self._options
        if options.sample is not None:
            items[:] = _sample(items, options.sample, options.seed)
        if options.worker == 0:
            self._journal.select([item.nodeid for item in items])
        share = items[options.worker :: options.workers]
        items[:] = [item for item in share if item.nodeid not in self._done]
        gc.freeze()  # or every full collection walks all the cases

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if time.time() >= self._options.stop_at:
            return True  # handled, so pytest leaves it for the next run
        self._bridge.trace = Trace(self._options.wrong_op)
        self._apple_xfail = item.get_closest_marker("xfail") is not None
        self._seed(item.nodeid)
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "call" or (call.when == "setup" and not report.passed):
            trace = self._bridge.trace
            outcome, precision = _outcome(report, trace), _precision(item)
            if precision == "fp32" and trace.uses_half:
                precision = "mixed"
                lenient = Trace(trace.wrong_op, allow_half=True)
                if outcome == "failed" and self._rerun(item, lenient) is None:
                    outcome = "close"
            error = call.excinfo.value if call.excinfo else None
            detail = f"{type(error).__name__}: {error}" if report.failed else str(error or "")
            result = Result(
                item.nodeid,
                outcome,
                precision,
                " ".join(detail.split())[:400],
                self._apple_xfail,
                sorted(trace.ops),
                self._catch_wrong_ops(item, trace.ops) if outcome == "passed" else [],
            )
            self._journal.append(self._options.worker, result)
        return report

    def _catch_wrong_ops(self, item: pytest.Item, ops: set[str]) -> list[str]:
        """Rerun a passing case with each of its ops made wrong, to prove that it can fail."""
        if _precision(item) == "fp16":  # its tolerance is too wide to notice
            return []
        caught = []
        for op in sorted(ops - self._caught):
            self._attempts[op] += 1
            if self._attempts[op] <= _ATTEMPTS and self._notices(item, op):
                caught.append(op)
        self._caught.update(caught)
        return caught

    def _notices(self, item: pytest.Item, wrong_op: str) -> bool:
        trace = Trace(wrong_op)
        # A crash would say nothing about the comparison.
        return isinstance(self._rerun(item, trace), AssertionError) and trace.compared

    def _rerun(self, item: pytest.Item, trace: Trace) -> BaseException | None:
        """Run a case again on the same data, and give its error."""
        self._bridge.trace = trace
        self._seed(item.nodeid)
        try:
            item.runtest()
        except (Exception, pytest.fail.Exception) as error:
            return error
        return None


def _outcome(report: pytest.TestReport, trace: Trace) -> Outcome:
    if report.skipped:
        return "skipped"
    if report.failed:
        return "failed" if trace.reached else "broken"
    if trace.compared:
        return "passed"
    return "refused" if trace.reached and not trace.predicted else "no prediction"


def _parameters(item: pytest.Item) -> dict[str, object]:
    return dict(item.callspec.params) if hasattr(item, "callspec") else {}


def _precision(item: pytest.Item) -> str:
    """A case with no backend parameter sets a tolerance of its own, and counts as float32."""
    return str(getattr(_parameters(item).get("backend"), "precision", "fp32"))


def _is_timed(item: pytest.Item) -> bool:
    """Whether a case reads the clock, and so fails on a busy machine."""
    return isinstance(item, pytest.Function) and "time" in item.function.__code__.co_names


def _sample(items: list[pytest.Item], count: int, seed: int) -> list[pytest.Item]:
    """`count` cases of each test at each precision, so that rare ops are not drowned out."""
    groups = defaultdict(list)
    for item in items:
        if not _is_timed(item):
            test = item.nodeid.partition("[")[0]
            groups[f"{test} {_precision(item)}"].append(item)
    chosen = []
    for name, group in groups.items():
        random.Random(f"{seed} {name}").shuffle(group)
        seen: set[str] = set()
        for position, item in enumerate(group):
            # A string parameter names an op or a mode, and each of those gets a case.
            names = {value for value in _parameters(item).values() if isinstance(value, str)}
            if position < count or names - seen:
                chosen.append(item)
                seen |= names
    return chosen
