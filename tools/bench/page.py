"""The tables of docs/benchmarks.md, whose first column names the case that a row is from."""

import re
from collections.abc import Sequence
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs/benchmarks.md"
POINTS = "Size against loss"
Rows = list[list[str]]


def _body(text: str, heading: str) -> re.Match[str]:
    """The rows of the first table under a heading, as group 1."""
    pattern = rf"(?m)^#+ {re.escape(heading)}\n(?:[^#\n].*\n|\n)*?\|[-|]+\|\n((?:\|.*\n)*)"
    if not (found := re.search(pattern, text)):
        raise LookupError(f"{PAGE.name} has no table under the heading {heading!r}")
    return found


def read_table(text: str, heading: str) -> dict[str, Rows]:
    cases: dict[str, Rows] = {}
    case = ""
    for line in _body(text, heading)[1].splitlines():
        first, *cells = (cell.strip() for cell in line.split("|")[1:-1])
        case = first.strip("`") or case
        cases.setdefault(case, []).append(cells)
    return cases


def with_rows(text: str, heading: str, case: str, rows: Rows, order: Sequence[str]) -> str:
    """The page with new rows for one case. Cases that are not in `order` no longer exist."""
    cases, lines = read_table(text, heading) | {case: rows}, []
    for name in order:
        for number, cells in enumerate(cases.get(name, ())):
            first = "" if number else f"`{name}`"
            padded = (f" {cell} " if cell else " " for cell in (first, *cells))
            lines.append(f"|{'|'.join(padded)}|\n")
    start, end = _body(text, heading).span(1)
    return text[:start] + "".join(lines) + text[end:]
