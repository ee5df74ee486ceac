"""Reading texts, one record at a time: lines, JSON Lines, or the columns of a table."""

from __future__ import annotations

import csv
import hashlib
import json
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, get_args

from coreml_run.feeding import images
from manifest_common.artifacts import inputs
from manifest_common.artifacts.rows import MAX_ROW_BYTES, TEXT_KEYS, Rows, read_row_stream
from manifest_common.disk.files import StrPath, refuse_lfs_pointer
from manifest_common.disk.hashing import hash_file
from manifest_common.errors import InputError, UsageError
from manifest_common.manifest import Input

Format = Literal["lines", "jsonl", "csv", "tsv"]

_ENDINGS = {".txt": "lines", ".text": "lines", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_ENDINGS |= {".csv": "csv", ".tsv": "tsv"}
_ARRAYS = (".npz", ".npy", *images.SUFFIXES, *images.UNREADABLE)
# Without --text-column, the first of these that a record has in full.
_COLUMNS = (
    TEXT_KEYS,
    ("question", "context"),
    ("query", "passage"),
    ("query", "document"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("text",),
    ("sentence",),
)
_QUOTED = re.compile(r'"([^"]|"")*"')
_KINDS = "give a .txt file with a text on each line, .jsonl, .csv or .tsv"


class Record(NamedTuple):
    line: int | None
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Texts:
    """Records that were all checked, and are read again when they are wanted."""

    name: str
    source: Input
    read: Callable[[], Iterator[Record]]

    def where(self, record: Record) -> str:
        if record.line:
            return f"{self.name}, line {record.line}"
        return " with ".join(map(_short, record.texts))


def given_texts(texts: Sequence[str | Sequence[str]]) -> Texts:
    records = [Record(None, _texts_of(text, (), "--text")) for text in texts]
    digest = hashlib.sha256(json.dumps(records).encode()).hexdigest()
    return Texts("--text", Input("evaluation", sha256=digest), lambda: iter(records))


def open_texts(
    spec: StrPath, tensors: Collection[str], kind: Format | None, columns: Sequence[str]
) -> Texts | Rows | None:
    """None for a file of ids or of the inputs named `tensors`. A pipe of ids gives its rows."""
    if kind not in (None, *get_args(Format)):
        raise UsageError(f"--format is one of {', '.join(get_args(Format))}, not {kind!r}")
    path = None if inputs.is_stdin(spec) else inputs.resolve_path(spec)
    name, ending = str(path or "stdin"), path.suffix.lower() if path else ""
    asked = bool(kind or columns)
    if path and (path.is_dir() or ending in _ARRAYS):
        if asked:
            raise UsageError(f"--format and --text-column are for text, which {name} is not")
        return None
    if path and path.is_file():
        if _holds_ids(_first_line(path), tensors) and not asked:
            return None
        if ending and not (kind or ending in _ENDINGS):
            raise InputError(f"{name}: {ending} files are not read; {_KINDS}, or name its --format")
        source = inputs.describe("evaluation", path)
        return _texts(path, name, source, kind or _ENDINGS.get(ending), columns)

    spool = tempfile.NamedTemporaryFile()  # noqa: SIM115
    with path.open("rb") if path else nullcontext(inputs.stdin_bytes()) as piped:
        shutil.copyfileobj(piped, spool)
    spool.seek(0)
    first = _first_line(copy := Path(spool.name))
    if not first or first.startswith('{"schema"') or (_holds_ids(first, tensors) and not asked):
        with spool:
            return read_row_stream(spool, name, "evaluation")
    texts = _texts(copy, name, Input("evaluation", sha256=hash_file(copy).sha256), kind, columns)
    weakref.finalize(texts.read, spool.close)
    return texts


def _holds_ids(line: str, tensors: Collection[str]) -> bool:
    record = _json(line)
    return isinstance(record, dict) and not record.keys().isdisjoint(("input_ids", *tensors))


def _texts(path: Path, name: str, source: Input, kind: str | None, columns: Sequence[str]) -> Texts:
    found = kind or _kind_of(_first_line(path), name, columns)
    if columns and found == "lines":
        raise UsageError(f"{name} has no columns for --text-column; name its --format")
    return Texts(name, source, lambda: _records(_lines(path, name), name, found, columns))


def _kind_of(line: str, name: str, columns: Sequence[str]) -> str:
    """JSON, or a table's header, must not be answered as if it were a text."""
    if re.match(r'\{|\[\s*(\{|"|$)', line):
        return "jsonl"
    cells = [cell.strip('"').casefold() for cell in re.split(r"[,;\t|]", line)]
    is_header = any(set(names) <= set(cells) for names in _COLUMNS)
    if is_header and len(cells) == 1 and not columns:  # either guess could shift every answer
        raise UsageError(
            f"{name} starts with {line!r}, which may be a header or a text; "
            "give --format csv or --format lines"
        )
    return "csv" if columns or is_header else "lines"


def _decoded(path: Path, errors: str) -> IO[str]:
    with path.open("rb") as file:
        start = file.read(64)
    refuse_lfs_pointer(start, path)
    return path.open(encoding=json.detect_encoding(start), errors=errors)


def _first_line(path: Path) -> str:
    with _decoded(path, "replace") as text:
        return next(filter(str.strip, iter(lambda: text.readline(MAX_ROW_BYTES), "")), "").strip()


def _lines(path: Path, name: str) -> Iterator[str]:
    # Bytes that cannot be decoded stay as surrogates, so that their line can be named.
    with _decoded(path, "surrogateescape") as text:
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES + 1), ""), 1):
                if len(line) > MAX_ROW_BYTES:
                    raise InputError(f"{name}, line {number} is over {MAX_ROW_BYTES >> 20} MiB")
                if "\0" in line:
                    raise InputError(
                        f"{name}, line {number} has a NUL, as in a binary or compressed file; "
                        f"{_KINDS}"
                    )
                # Files joined with `cat` keep their byte-order marks.
                yield _checked(line, f"{name}, line {number}").removeprefix("\ufeff")
        except UnicodeError as error:
            raise InputError(f"{name} cannot be decoded ({error}); save it as UTF-8") from None


def _records(
    lines: Iterator[str], name: str, kind: str, columns: Sequence[str]
) -> Iterator[Record]:
    if kind in ("csv", "tsv"):
        yield from _table(lines, name, kind, columns)
        return
    for number, line in enumerate(lines, 1):
        if kind == "lines":
            yield Record(number, (line.removesuffix("\n"),))
        elif line.strip():
            where = f"{name}, line {number}"
            if (value := _json(line)) is None:
                raise InputError(
                    f"{where} is not one JSON object; write one on each line, or give "
                    "--format lines for plain text"
                )
            yield Record(number, _texts_of(value, columns, where))


def _table(lines: Iterator[str], name: str, kind: str, columns: Sequence[str]) -> Iterator[Record]:
    number, header = next(((n, line) for n, line in enumerate(lines, 1) if line.strip()), (0, ""))
    if not header:
        return
    mark = "\t" if kind == "tsv" else max(",;\t|", key=header.count)
    style: dict[str, Any] = {"delimiter": mark, "skipinitialspace": f"{mark} " in header}
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    names = next(csv.reader([header], **style))
    chosen = _columns_among(names, columns, f"{name}, line {number} (which must be the header)")
    # Most TSV has no quoting, and a lone quote in it must not swallow the rows below.
    style["quoting"] = csv.QUOTE_NONE if mark == "\t" else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, strict=True, **style)
    line = number + 1
    try:
        for cells in reader:
            if mark == "\t":
                cells = [c[1:-1].replace('""', '"') if _QUOTED.fullmatch(c) else c for c in cells]
            if len(cells) == 1 < len(names) and not cells[0].strip():
                cells = []
            if cells and len(cells) != len(names):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(names)}")
            if cells or len(names) == 1:  # a lone column's blank cell is an empty line
                yield Record(line, tuple(cells[at] if cells else "" for at in chosen))
            line = number + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}: {error}; save it as CSV, with quotes around any cell that "
            "holds a separator, a quote or a line break"
        ) from None


def _columns_among(names: Sequence[str], asked: Sequence[str], where: str) -> list[int]:
    folded = [name.strip().casefold() for name in names]
    for wanted in [[name.strip().casefold() for name in asked]] if asked else _COLUMNS:
        if set(wanted) <= set(folded):
            if twice := [name for name in wanted if folded.count(name) > 1]:
                raise InputError(f"{where}: two columns are named {twice[0]!r}")
            return [folded.index(name) for name in wanted]
    missing = " and ".join(map(repr, asked or ["text"]))
    raise InputError(
        f"{where} has {', '.join(map(_short, names[:12])) or 'no columns'}, not {missing}; "
        "name the text's column, or a pair's two, with --text-column"
    )


def _texts_of(value: Any, columns: Sequence[str], where: str) -> tuple[str, ...]:
    if isinstance(value, dict):
        cells = list(value.values())
        value = [cells[at] for at in _columns_among(list(value), columns, where)]
    texts = value if isinstance(value, list | tuple) else [value]
    if len(texts) not in (1, 2) or not all(isinstance(text, str | None) for text in texts):
        raise InputError(f"{where}: expected a text or a pair of texts, found {value!r:.40}")
    return tuple(_checked(text or "", where) for text in texts)


def _checked(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} is not valid Unicode; save the text as UTF-8") from None
    return text


def _json(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _short(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:37] + "...")
