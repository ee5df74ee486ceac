"""Read CSV and TSV as spreadsheets save them: find the separator and the header row."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from calib_data.records.columns import fold
from calib_data.sources.textfiles import MAX_RECORD_CHARS, NumberedRows, TextFile
from calib_data.tally import BadRow
from manifest_common import ToolError

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 60


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    recognised: bool  # it names a column that we know or that the user asked for
    agreement: float  # the share of the rows below it that have its width


def looks_like_table(file: TextFile, known: Collection[str]) -> bool:
    header = _find_header(file, ",", known)
    if header is None or not header.recognised or header.line > 1:
        return False
    short_names = all(len(name.split()) <= 3 for name in header.names)
    return short_names and len(header.names) > 1 and header.agreement > 0.8


def read_table(file: TextFile, separator: str, known: Collection[str]) -> NumberedRows:
    header = _find_header(file, separator, known)
    if header is None:
        return
    sentences = (len(n.split()) > 4 or re.search(r"\w \w.*[.?!]$", n) for n in header.names)
    if not header.recognised and any(sentences):
        raise ToolError(
            f"{file.name} line {header.line}: this is data, not a header row; "
            "add a first line that names the columns, or pass --format text"
        )
    names = [name.strip() for name in header.names]
    for name, count in Counter(map(fold, names)).items():
        if count > 1 and name in known:
            raise ToolError(f"{file.name} line {header.line}: two columns are named {name!r}")
    spaced = len(names) > 1 and all(name.startswith(" ") for name in header.names[1:] if name)
    lines = itertools.islice(file.lines(), header.line - 1, None)
    # Most TSV is written with no quoting at all, and a quote in it is only a quote.
    literal = header.separator == "\t" and _has_bare_quotes(file.head)
    rows = _split(lines, header.separator, spaced=spaced, literal=literal)
    next(rows)
    for offset, cells in rows:
        number = header.line + offset
        if isinstance(cells, BadRow):
            yield number, cells
        elif any(cell.strip() for cell in cells):
            yield number, _named(names, cells, header.separator)


def _named(names: list[str], cells: list[str], separator: str) -> dict[str, str] | BadRow:
    if cells[0].startswith("```") and len(cells) == 1 and len(cells[0]) < 8:
        return BadRow("remove the Markdown code fence")
    if any(cell.strip() for cell in cells[len(names) :]):
        return BadRow(
            f"{len(cells)} fields under a header of {len(names)}; "
            f"put text that holds {separator!r} in double quotes"
        )
    if any(names[len(cells) :]):
        return BadRow(f"only {len(cells)} of the header's {len(names)} fields")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _split(
    lines: Iterable[str], separator: str, *, spaced: bool = False, literal: bool = False
) -> Iterator[tuple[int, list[str] | BadRow]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=separator,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        strict=True,  # or an unclosed quote swallows the rows after it
    )
    while True:
        offset = reader.line_num
        try:
            yield offset, next(reader)
        except StopIteration:
            return
        except csv.Error:
            problem = "a double quote is not closed, or not doubled inside a quoted field"
            span = reader.line_num - offset
            yield offset, BadRow(problem + (f"; it runs over {span:,} lines" if span > 1 else ""))


def _has_bare_quotes(head: str) -> bool:
    """A writer that quotes fields leaves no quote outside them."""
    rest = re.sub(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*(?:"(?![^\t\n])|(?<!\n)\Z)', "", head)
    return '"' in rest


def _find_header(file: TextFile, preferred: str, known: Collection[str]) -> _Header | None:
    sample = file.head.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    separators = preferred + _SEPARATORS.replace(preferred, "")
    if declared := re.fullmatch(r'"?sep=(.)"?', sample[0]):  # Excel's own hint
        separators, sample[0] = declared[1], ""
    found = [header for s in separators if (header := _header_under(s, sample, known))]
    return max(
        found,
        key=lambda h: (h.recognised, len(h.names) > 1 and h.agreement > 0.6),
        default=None,
    )


def _header_under(separator: str, sample: list[str], known: Collection[str]) -> _Header | None:
    rows = [
        (offset + 1, cells)
        for offset, cells in _split(sample, separator)
        if isinstance(cells, list) and any(cell.strip() for cell in cells)
    ]
    if not rows:
        return None
    width, count = Counter(len(cells) for _, cells in rows).most_common(1)[0]
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual = Counter(filled).most_common(1)[0][0]
    agreement = count / len(rows)
    # Titles and export notes sit above the header, and fill fewer cells than the table does.
    first_full = next(at for at, cells in enumerate(filled) if cells >= usual)
    named = [
        at
        for at, (_, cells) in enumerate(rows[:15])
        if any(fold(cell).strip('"') in known for cell in cells)
    ]
    # Far below the first full row, a known name is a value: a label called "question", say.
    near = [at for at in named if at <= first_full or _is_set_apart(rows, at, known)]
    at = next((at for at in near if filled[at] >= usual), near[0] if near else first_full)
    line, names = rows[at]
    return _Header(line, names, separator, bool(near), agreement if len(names) == width else 0.0)


def _is_set_apart(rows: list[tuple[int, list[str]]], at: int, known: Collection[str]) -> bool:
    """Whether a row reads as a header under notes: short names, and sentences below a known one."""
    cells = rows[at][1]
    if any(len(cell.split()) > 3 for cell in cells):
        return False
    below = [later for _, later in rows[at + 1 :] if len(later) == len(cells)]
    return any(
        2 * sum(len(later[column].split()) > 1 for later in below) > len(below)
        for column, cell in enumerate(cells)
        if fold(cell) in known
    )
