"""Read CSV and TSV as spreadsheets save them: find the separator and the header row."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ckpt_run.records.columns import fold
from ckpt_run.records.errors import BadRow
from ckpt_run.records.layouts import count_words, is_column_name, is_prose
from ckpt_run.records.recognition import MAX_RECORD_CHARS, NumberedRows
from ckpt_run.sources.textfiles import TextFile
from manifest_common import ToolError

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 60
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    recognised: bool  # it names a column that we know or that the user asked for
    agreement: float  # the share of the rows below it that have its width
    below: list[list[str]]  # those rows


def looks_like_table(file: TextFile, known: Collection[str], *, sure: bool) -> bool:
    """With `sure`, for a file named as text, a known header must lead rows of its width."""
    header = _find_header(file, ",", known)
    if header is None:
        return False
    names = [name for name in header.names if name.strip()]
    if len(header.names) < 2 or any(len(name.split()) > 3 for name in names):
        return False
    if header.recognised and header.line == 1 and header.agreement > 0.8:
        return True
    usual = [name for name in names if is_column_name(name) and len(name.split()) == 1]
    if sure or len(usual) < 2:
        return False
    return len(usual) == len(names) or header.agreement > 0.8


def read_table(
    file: TextFile, separator: str, known: Collection[str], keep_blanks: bool
) -> NumberedRows:
    """A lone column's blank cell is saved as an empty line, which `keep_blanks` takes as a row."""
    header = _find_header(file, separator, known)
    if header is None:
        return
    names, start, width = [name.strip() for name in header.names], header.line, len(header.names)
    is_data = _is_data(header, f"{file.name} line {header.line}", known)
    if is_data:
        names, start = [str(number + 1) for number in range(width)], 1
    for name, count in Counter(map(fold, names)).items():
        if count > 1 and name in known:
            raise ToolError(f"{file.name} line {header.line}: two columns are named {name!r}")
    spaced = width > 1 and all(name.startswith(" ") for name in header.names[1:] if name)
    # Most TSV is written with no quoting at all, and a quote in it is only a quote.
    literal = header.separator == "\t" and (
        _has_bare_quotes(file) or _has_stray_quotes(file.head, header)
    )
    lines = itertools.islice(file.lines(), start - 1, None)
    rows = _split(lines, header.separator, spaced=spaced, literal=literal, file=file, first=start)
    if not is_data:
        next(rows)
    keys = _distinct(names)
    blanks_from = None
    for offset, cells in rows:
        written_blank = keep_blanks and width == 1 and cells == [""]  # as a pair of quotes
        if isinstance(cells, list) and not written_blank and not any(map(str.strip, cells)):
            blanks_from = blanks_from or start + offset
            continue
        if blanks_from and keep_blanks and width == 1:
            yield from ((line, {keys[0]: ""}) for line in range(blanks_from, start + offset))
        blanks_from = None
        if isinstance(cells, BadRow):
            yield start + offset, cells
        elif _joins_rows(cells, header):
            problem = "a double quote joins this row to the next ones; quote the cell and double it"
            yield start + offset, BadRow(problem)
        elif is_data or cells != header.names:
            yield start + offset, _named(names, keys, cells, header.separator)


def _is_data(header: _Header, where: str, known: Collection[str]) -> bool:
    """Whether the table has no header row. If that cannot be told, it is an error."""
    names = [name.strip() for name in header.names]
    if names == [str(at) for at in range(len(names))]:  # pandas numbers unnamed columns
        return False
    below = [cells for cells in header.below if cells != header.names]
    columns = [[cells[at].strip() for cells in below] for at in range(len(names))]
    like_below = unlike_below = wordy = False
    for name, column in zip(names, columns, strict=True):
        if not name or not column:
            continue
        numbers = all(_NUMBER.fullmatch(cell) for cell in column if cell) and any(column)
        prose = 2 * sum(map(is_prose, column)) > len(column)
        is_number = bool(_NUMBER.fullmatch(name))
        like_below |= name in column or (numbers and is_number)
        unlike_below |= numbers and not is_number
        if prose and fold(name) not in known and not is_column_name(name):
            shortest = min(map(count_words, column))
            wordy |= count_words(name) >= (2 if shortest <= 2 else 3)
    named = header.recognised or any(map(is_column_name, names))
    sure = header.recognised or any(is_column_name(name) and " " not in name for name in names)
    if like_below and not unlike_below and (wordy or not sure):
        return True
    sentences = any(len(n.split()) > 4 or re.search(r"\w \w.*[.?!]$", n) for n in names)
    if not header.recognised and not unlike_below and (sentences or (wordy and not named)):
        raise ToolError(
            f"{where}: this looks like data, not a header row; add a first line that names the "
            "columns, name the text's column with --text-column, or pass --format text"
        )
    return False


def _distinct(names: list[str]) -> list[str]:
    """A column with no name, or with another's, goes by its number."""
    keys, seen = [], set()
    for number, name in enumerate(names, 1):
        keys.append(name if name and fold(name) not in seen else f"{name} {number}".strip())
        seen.add(fold(name))
    return keys


def _joins_rows(cells: Sequence[str], header: _Header) -> bool:
    """Whether a cell of several lines is really rows, between two stray quotes."""
    separator, width = header.separator, len(header.names)
    if width == 1 or "\n" not in (text := separator.join(cells)):
        return False
    rows = [line.split(separator) for line in text.split("\n") if line.strip()]
    if len(rows) == 1 or any(len(row) != width for row in rows):
        return False
    split = list(zip(*rows, strict=True))
    seen = [[cells[at] for cells in header.below] for at in range(width)]
    if separator == "\t":
        # Prose seldom holds tabs, so they are rows unless they put words among a column's numbers.
        return not any(
            usual and all(map(str.isdecimal, usual)) and any(map(str.isalpha, "".join(column)))
            for column, usual in zip(split, seen, strict=True)
        )
    # Prose holds commas, so there a column must also look like the table's.
    return any(
        all(cell.isdecimal() or cell in usual for cell in column)
        for column, usual in zip(split, seen, strict=True)
    )


def _has_stray_quotes(head: str, header: _Header) -> bool:
    rows = _split(head.split("\n"), header.separator) if '"' in head else ()
    return any(isinstance(cells, list) and _joins_rows(cells, header) for _, cells in rows)


def _named(
    names: list[str], keys: list[str], cells: list[str], separator: str
) -> dict[str, str] | BadRow:
    if cells[0].startswith("```") and len(cells) == 1 and len(cells[0]) < 8:
        return BadRow("remove the Markdown code fence")
    if any(cell.strip() for cell in cells[len(names) :]):
        return BadRow(
            f"{len(cells)} fields under a header of {len(names)}; "
            f"put text that holds {separator!r} in double quotes"
        )
    if any(names[len(cells) :]):
        return BadRow(f"only {len(cells)} of the header's {len(names)} fields")
    return {k: cell for k, name, cell in zip(keys, names, cells, strict=False) if name or cell}


def _split(
    lines: Iterable[str],
    separator: str,
    *,
    spaced: bool = False,
    literal: bool = False,
    file: TextFile | None = None,
    first: int = 1,
) -> Iterator[tuple[int, list[str] | BadRow]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    offset = size = 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line) + 1
            if file:
                file.check_size(size, first + offset)
            yield line + "\n"

    reader = csv.reader(
        measured(),
        delimiter=separator,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        strict=True,  # or an unclosed quote swallows the rows after it
    )
    while True:
        offset, size = reader.line_num, 0
        try:
            yield offset, next(reader)
        except StopIteration:
            return
        except csv.Error:
            problem = "a double quote is not closed, or not doubled inside a quoted field"
            span = reader.line_num - offset
            yield offset, BadRow(problem + (f"; it runs over {span:,} lines" if span > 1 else ""))


def _has_bare_quotes(file: TextFile) -> bool:
    """A writer that quotes fields leaves no quote outside them."""
    # The head of a longer file may end inside a field.
    cut_short = "" if file.head_is_whole else r"|\Z"
    rest = re.sub(rf'(?<![^\t\n])"[^"]*(?:""[^"]*)*(?:"(?![^\t\n]){cut_short})', "", file.head)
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
    below = [cells for _, cells in rows[at + 1 :] if len(cells) == len(names)]
    agreement = agreement if len(names) == width else 0.0
    return _Header(line, names, separator, bool(near), agreement, below)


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
