"""What a tool says. Stdout is data; notices and progress go to stderr.

Library code calls `note`, `warn` and `track`. Under a command line they print; in anyone else's
program they log to the `corefit` logger and draw nothing.
"""

import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

from manifest_common.disk.sizes import format_size
from manifest_common.manifest import Check, Manifest, plain

T = TypeVar("T")
Bar = Callable[[Iterable[Any], str, float | None], Iterable[Any]]

_BESIDE = {
    "top1": ", top-1 {:.1%}",
    "probability_lost": ", {:.1%} of the probability cut",
    "bits_per_byte": ", {:.3f} bits per byte",
    "reference_bits_per_byte": " (original {:.3f})",
}

_printing = False
_bar: Bar | None = None


@contextmanager
def on_stderr(bar: Bar | None) -> Iterator[None]:
    """Print notices for the length of a command, and draw progress with `bar` on a terminal."""
    global _printing, _bar
    before = _printing, _bar
    _printing, _bar = True, bar if sys.stderr.isatty() else None
    try:
        yield
    finally:
        _printing, _bar = before


def in_command() -> bool:
    """Whether one of our command lines is running, and so the process is ours alone."""
    return _printing


def note(message: str) -> None:
    _say(logging.INFO, "", message)


def warn(message: str) -> None:
    _say(logging.WARNING, "warning: ", message)


def _say(level: int, prefix: str, message: str) -> None:
    if _printing:
        write_line(prefix + "\n".join(map(printable, message.splitlines())), sys.stderr)
    else:
        logging.getLogger("corefit").log(level, "%s", message)


def write_line(text: str, stream: TextIO) -> None:
    """Print to a reader who may have left. The command goes on, to its checks and its exit code."""
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        discard(stream)


def discard(stream: TextIO) -> None:
    """Send a stream nowhere from now on. Python flushes it once more at exit."""
    sink = os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, stream.fileno())
    os.close(sink)


def track(items: Iterable[T], description: str, total: float | None = None) -> Iterable[T]:
    """Iterate with a progress bar, when a command line is running on a terminal."""
    return _bar(items, description, total) if _bar else items


def printable(text: object) -> str:
    """Escape control characters, so that a name from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:.5g}"
    return "-" if value is None else printable(value)


def format_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> str:
    """Aligned columns of plain text. A column whose cells all start with a digit aligns right."""
    body = [[format_value(cell) for cell in row] for row in rows]
    lines = [list(header), *body] if header else body
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    right = [
        bool(header) and all(row[i].lstrip("-")[:1] in "0123456789" for row in body)
        for i in range(len(widths))
    ]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if numeric else cell.ljust(width)
            for cell, width, numeric in zip(line, widths, right, strict=True)
        ).rstrip()
        for line in lines
    )


def format_check(check: Check) -> str:
    return f"{format_value(check.value)} (limit {format_value(check.limit)})"


def format_total(total: Mapping[str, Any] | None) -> str:
    """A manifest's `results.total` as one line. It names the original, but not where it is kept."""
    if not total or total.get("skipped"):
        reason = total["skipped"] if total else "this step did not measure it"
        return f"unknown: {printable(reason)}"
    against = total.get("against") or {}
    name = against.get("hub_id") or Path(against.get("path") or "the original").name
    line = f"{_figures(total)} against {name}"
    if total.get("worst") and len(total.get("kinds") or ()) > 1:
        line = f"worst on {total['worst']}: {line}"
    if counts := total.get("calls") or total.get("entities"):
        things = "tool calls" if total.get("calls") else "entities"
        kept = f"keeps {counts.get('kept')} of {counts.get('made')} {things}"
        line = f"{kept if counts.get('made') else f'no {things} to count'}; {line}"
    measured = [f"{format_value(total['tokens'])} tokens"] if total.get("tokens") else []
    measured += [total["data"]] if total.get("data") else []
    measured += [f"{kind} not measured" for kind in total.get("left_out") or ()]
    return printable(f"{line} ({', '.join(measured)})" if measured else line)


def _figures(measured: Mapping[str, Any]) -> str:
    key, name, digits = ("kl", "KL", 3) if "kl" in measured else ("cosine", "cosine", 5)
    value, stderr = measured.get(key), measured.get("stderr")
    if value is None or not math.isfinite(value):
        return f"{name} not finite"
    text = f"{name} {value:.{digits}g}" + ("" if stderr is None else f" ± {stderr:.2g}")
    if key == "kl" and measured.get("cosine") is not None:  # an encoder with a head has both
        text += f", cosine {measured['cosine']:.5g}"
    for field, words in _BESIDE.items():
        text += "" if measured.get(field) is None else words.format(measured[field])
    return text


def total_rows(total: Mapping[str, Any] | None) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [("total", format_total(total))]
    if total and len(kinds := total.get("kinds") or {}) > 1:
        each = (f"{kind}: {_figures(figures or {})}" for kind, figures in kinds.items())
        rows.append(("total by kind", "; ".join(each)))
    return rows


def print_report(data: object, readable: Callable[[], str], as_json: bool = False) -> None:
    """Print `readable()` on a terminal, and `data` as one JSON line elsewhere or on request."""
    if as_json or not sys.stdout.isatty():
        write_line(json.dumps(plain(data), allow_nan=False), sys.stdout)
    else:
        write_line(readable(), sys.stdout)


def print_manifest(
    manifest: Manifest, summary: Mapping[str, object] | None = None, as_json: bool = False
) -> None:
    """Report a written artifact. A terminal gets its total, path, size, `summary` and checks."""

    def readable() -> str:
        output = manifest.output
        rows = total_rows(manifest.results["total"]) if "total" in manifest.results else []
        rows.append(("wrote", f"{output.path} ({format_size(output.bytes)})"))
        rows += (summary or {}).items()
        rows += [(f"check {c.name}", f"passed: {format_check(c)}") for c in manifest.checks]
        return format_table(rows)

    print_report(manifest.to_json(), readable, as_json)
