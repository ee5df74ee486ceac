"""Telling texts from other data, and keeping them until they are answered."""

from __future__ import annotations

import hashlib
import json
import pickle
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from ckpt_run.records.options import ReadOptions
from ckpt_run.sources.resolving import OpenSource, SpooledPipe, open_source
from ckpt_run.sources.texts import TextRecord
from coreml_run.feeding import images
from manifest_common.artifacts import inputs
from manifest_common.artifacts.rows import Rows, read_row_stream
from manifest_common.disk.files import StrPath
from manifest_common.errors import InputError, UsageError
from manifest_common.manifest import Input

_ARRAYS = (".npz", ".npy", *images.SUFFIXES, *images.UNREADABLE)


def open_texts(
    spec: StrPath, tensors: Collection[str], options: ReadOptions
) -> OpenSource | Rows | None:
    """None for a file of ids or of the inputs named `tensors`. A pipe of ids gives its rows."""
    path = None if inputs.is_stdin(spec) else inputs.resolve_path(spec)
    name = str(path or "stdin")
    asked = bool(options.format or options.text_column or options.template)
    if path and (path.is_dir() or path.suffix.lower() in _ARRAYS):
        if asked:
            raise UsageError(f"--format and --text-column are for text, which {name} is not")
        return None
    if path and path.is_file():
        source = open_source(path, options)
        return source if asked or not _holds_ids(_first_row(source), tensors) else None

    with path.open("rb") if path else nullcontext(inputs.stdin_bytes()) as pipe:
        piped = SpooledPipe(pipe, name, options)
    with piped.open() as copy:
        if not any(chunk.strip() for chunk in iter(lambda: copy.read(1 << 16), b"")):
            raise InputError(inputs.NOTHING_UPSTREAM)
    first = _first_row(piped)
    is_manifest = isinstance(first, Mapping) and first.keys() >= {"schema", "tool", "output"}
    if is_manifest or (_holds_ids(first, tensors) and not asked):
        with piped.open() as copy:
            return read_row_stream(copy, name, "evaluation")
    return piped


def _first_row(source: OpenSource) -> Any:
    rows = (row for part in source.parts() for _, row in part.rows)
    return next((row for row in rows if not isinstance(row, str) or row.strip()), None)


def _holds_ids(row: Any, tensors: Collection[str]) -> bool:
    return isinstance(row, Mapping) and not row.keys().isdisjoint(("input_ids", *tensors))


def given_texts(texts: Sequence[str | Sequence[str]]) -> tuple[list[TextRecord], Input]:
    """The records of `--text`, and their entry in a manifest."""
    records = []
    for given in texts:
        parts = tuple(given) if isinstance(given, list | tuple) else (given,)
        if len(parts) not in (1, 2) or not all(isinstance(part, str | None) for part in parts):
            raise InputError(f"--text: expected a text or a pair of texts, found {given!r:.40}")
        parts = tuple(part or "" for part in parts)
        try:
            "".join(parts).encode()
        except UnicodeEncodeError:
            raise InputError("--text is not valid Unicode; give it as UTF-8") from None
        pair = parts if len(parts) == 2 else ()
        records.append(TextRecord(" with ".join(map(_short, parts)), None, parts, pair))
    digest = hashlib.sha256(json.dumps([record.texts for record in records]).encode())
    return records, Input("evaluation", sha256=digest.hexdigest())


def _short(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:37] + "...")


class SpooledRecords(Iterable[TextRecord]):
    """Records that were read once, in a file with no name, so memory does not grow with them."""

    def __init__(self, records: Iterable[TextRecord]) -> None:
        self._file, self.count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for record in records:
            pickle.dump(record, self._file)
            self.count += 1

    def __iter__(self) -> Iterator[TextRecord]:
        position = 0
        for _ in range(self.count):
            self._file.seek(position)
            record = pickle.load(self._file)
            position = self._file.tell()
            yield record
