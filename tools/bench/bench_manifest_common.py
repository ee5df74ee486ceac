"""Start-up time of every tool, all of which start through manifest-common."""

from collections.abc import Iterator
from pathlib import Path

from harness import Bench, Case, measure
from results import Result

PACKAGES = Path(__file__).resolve().parents[2] / "packages"


def help_time(bench: Bench) -> Iterator[Result]:
    tools = [path.parent.name for path in PACKAGES.glob("*/pyproject.toml")]
    seconds = [min(measure([tool, "--help"]).seconds for _ in range(5)) for tool in tools]
    yield Result("Slowest `--help`", max(seconds), "s", at_most=0.3)


CASES = {"help": Case(help_time, headline=True, alone=True)}
