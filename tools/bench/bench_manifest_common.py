"""Start-up time of every tool, all of which start through manifest-common."""

from collections.abc import Iterator
from pathlib import Path

from harness import Bench, Result, main, measure

PACKAGES = Path(__file__).resolve().parents[2] / "packages"


def help_time(bench: Bench) -> Iterator[Result]:
    for tool in sorted(path.parent.name for path in PACKAGES.glob("*/pyproject.toml")):
        seconds = min(measure([tool, "--help"]).seconds for _ in range(5))
        yield Result(f"{tool} --help, seconds", seconds, at_most=0.3)


if __name__ == "__main__":
    main({"help": help_time})
