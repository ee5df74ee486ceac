"""Reading calibration rows: JSON Lines of `input_ids`, `attention_mask` and perhaps a label."""

import hashlib
import io
import json
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import IO, Any, cast, overload

from manifest_common.artifacts.inputs import (
    NOTHING_UPSTREAM,
    describe,
    is_stdin,
    resolve_path,
    stdin_bytes,
    upstream_output,
)
from manifest_common.disk.files import StrPath, refuse_lfs_pointer
from manifest_common.errors import ToolError
from manifest_common.manifest import Input

KIND = "calibration-rows"
TEXT_KEYS = ("text", "text_pair")
ANSWER_SPANS = "answer_spans"
OWN_ROWS = "own-rows"  # the role of rows that a step had its model write
MAX_ROW_BYTES = 64 * 2**20

_HOW_TO_MAKE = "make rows with `calib-data build`"


@dataclass(frozen=True, slots=True)
class Row:
    input_ids: list[int]
    attention_mask: list[int]
    token_type_ids: list[int] | None = None
    label: Any = None
    """The right answer, as the file has it: a class name or number, a list of them, or a score."""
    texts: tuple[str, ...] = ()
    """The text or the pair behind the ids, uncut and with no prompt, if the file has it."""
    label_number: Any = None
    """The number, or the numbers, of a label that its source file named."""
    answers: tuple[tuple[int, int], ...] = ()
    """Where each of a chat's answers starts and stops, counted in real tokens. One that reaches
    past the row's end was cut."""

    def unpadded(self) -> "Row":
        """The real tokens alone, for a consumer that pads to its own shape."""
        if all(self.attention_mask):
            return self
        real = [index for index, keep in enumerate(self.attention_mask) if keep]
        types = self.token_type_ids and [self.token_type_ids[index] for index in real]
        ids = [self.input_ids[index] for index in real]
        return replace(self, input_ids=ids, attention_mask=[1] * len(ids), token_type_ids=types)


class Rows(Sequence[Row]):
    """Validated rows, read from disk on each access so that memory does not grow with them.

    `source` records them for a manifest; `path` is None if they came through a pipe.
    `labelled` counts the rows that have a label. `fingerprint` is their tokenizer's, if known.
    """

    def __init__(self, file: IO[bytes], name: str, source: Input) -> None:
        self._file = text = open_json_lines(file, name)
        weakref.finalize(self, text.close)
        self.name = name
        self.source = source
        self.path = source.path
        made = source.manifest.results.get("tokenizer") if source.manifest else None
        self.fingerprint: str | None = made.get("fingerprint") if isinstance(made, dict) else None
        self._offsets: list[int] = []
        self._largest = (-1, 0)  # id, and the line that has it
        self.labelled = 0
        self.true_keys: set[str] = set()  # those that are `true` in any row, such as `sampled`
        start = 0
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES + 1), ""), 1):
            if line.strip():
                row, record = _parse_row(line, f"{name}, line {number}")
                self.true_keys.update(key for key, value in record.items() if value is True)
                self._offsets.append(start)
                self.labelled += row.label is not None
                if max(row.input_ids) > self._largest[0]:
                    self._largest = (max(row.input_ids), number)
            start = text.tell()
        if not self._offsets:
            raise ToolError(f"{name} holds no rows; {_HOW_TO_MAKE}")

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        self._file.seek(self._offsets[index])
        return _parse_row(self._file.readline(), self.name)[0]

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def require_model(self, vocab_size: int | None, fingerprint: str | None = None) -> None:
        """Refuse rows made for another model. What is not known (None) is not checked."""
        advice = "rebuild them with `calib-data build --tokenizer` set to this model"
        if fingerprint and self.fingerprint and fingerprint != self.fingerprint:
            raise ToolError(f"the rows in {self.name} come from another tokenizer; {advice}")
        largest, number = self._largest
        if vocab_size is not None and largest >= vocab_size:
            raise ToolError(
                f"{self.name}, line {number}: token id {largest} is past the model's vocabulary "
                f"of {vocab_size:,}; {advice}"
            )


def read_rows(spec: StrPath, role: str = "calibration") -> Rows:
    """Open and validate a file of rows. `-` takes rows, or the manifest of a file of rows."""
    if is_stdin(spec):
        return read_row_stream(stdin_bytes(), "stdin", role)
    path = resolve_path(spec)
    if path.is_dir():
        raise ToolError(f"{path} is a folder, not a file of rows; {_HOW_TO_MAKE}")
    if not path.is_file():  # a named pipe, as from the shell's <(...)
        with path.open("rb") as stream:
            return read_row_stream(stream, str(path), role)
    source = describe(role, path)
    return Rows(path.open("rb"), str(path), source)


def read_row_stream(stream: IO[bytes], name: str, role: str) -> Rows:
    """Rows that can be read only once, or the manifest of a file of them."""
    spool = tempfile.SpooledTemporaryFile(max_size=8 * 2**20)  # noqa: SIM115
    shutil.copyfileobj(stream, spool)
    spool.seek(0)
    start = spool.read(4096).lstrip()
    spool.seek(0)
    if not start or start.startswith(b'{"schema"'):
        with spool:
            if not start:
                raise ToolError(NOTHING_UPSTREAM)
            return read_rows(upstream_output(spool.read()), role)
    digest = hashlib.file_digest(spool, "sha256")
    return Rows(spool, name, Input(role, sha256=digest.hexdigest()))


def open_json_lines(file: IO[bytes], name: str) -> IO[str]:
    """A seekable file as text, in any encoding that `json.loads` takes."""
    file.seek(0)
    start = file.read(64)
    file.seek(0)
    refuse_lfs_pointer(start, name)
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        file.close()
        raise ToolError(f"{name} is an archive, and rows must be plain JSON Lines; {_HOW_TO_MAKE}")
    return io.TextIOWrapper(file, json.detect_encoding(start), "replace", newline="\n")


def _parse_row(line: str, where: str) -> tuple[Row, dict[str, Any]]:
    if len(line) > MAX_ROW_BYTES:
        raise ToolError(f"{where} is longer than the {MAX_ROW_BYTES >> 20} MiB limit for a row")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise ToolError(f"{where} is not one JSON object; {_HOW_TO_MAKE}") from None
    if not isinstance(record, dict) or record.get("input_ids") is None:
        raise ToolError(f"{where} has no `input_ids`; {_HOW_TO_MAKE}")
    ids = _integers(record, "input_ids", 2**31 - 1, where) or []
    mask = _integers(record, "attention_mask", 1, where)
    types = _integers(record, "token_type_ids", 2**31 - 1, where)
    for key, values in (("attention_mask", mask), ("token_type_ids", types)):
        if values is not None and len(values) != len(ids):
            raise ToolError(f"{where}: `{key}` has {len(values)} values for {len(ids)} ids")
    texts = tuple(takewhile(lambda text: isinstance(text, str), map(record.get, TEXT_KEYS)))
    label, number = record.get("label"), record.get("label_number")
    mask, answers = mask or [1] * len(ids), answer_spans(record.get(ANSWER_SPANS), where)
    row = Row(ids, mask, types, label, cast(tuple[str, ...], texts), number, answers)
    if not any(row.attention_mask):
        raise ToolError(f"{where} has no real tokens; remove the row")
    return row, record


def answer_spans(value: Any, where: str) -> tuple[tuple[int, int], ...]:
    """`Row.answers` from a row's key. Empty spans only make all rows' lists one length."""
    value = [] if value is None else value
    if isinstance(value, list) and all(isinstance(s, list) and len(s) == 2 for s in value):
        spans = tuple((start, stop) for start, stop in value if start != stop)
        edges = [0, *(edge for span in spans for edge in span)]
        if set(map(type, edges)) == {int} and edges == sorted(edges):
            return spans
    raise ToolError(f"{where}: `{ANSWER_SPANS}` must be a list of [start, stop] pairs, in order")


def _integers(record: dict[str, Any], key: str, largest: int, where: str) -> list[int] | None:
    values = record.get(key)
    if values is None:
        return None
    if (
        not isinstance(values, list)
        or not set(map(type, values)) <= {int}
        or min(values, default=0) < 0
        or max(values, default=0) > largest
    ):
        raise ToolError(f"{where}: `{key}` must be a flat list of integers from 0 to {largest:,}")
    return values
