"""Files that say by their columns what they judge: queries with passages, or tagged words."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ckpt_run.records import columns, labels, search, words
from ckpt_run.records.errors import BadRow
from ckpt_run.records.options import ReadOptions
from ckpt_run.records.recognition import Parser, parser_for
from ckpt_run.sources.beir import is_beir, open_sources
from ckpt_run.sources.resolving import format_of, open_source
from manifest_common import Row, ToolError
from manifest_common.artifacts import inputs
from manifest_common.errors import InputError
from manifest_common.manifest import Input
from manifest_common.terminal.console import note


class TaskFile:
    """Its records as the rows that `calib-data build` would label, but with no ids."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.name, self._options = str(path), options
        (self._source,) = open_sources([path], options)
        self.source, self.is_search = Input("evaluation"), options.search

    def __iter__(self) -> Iterator[Row]:
        for part in self._source.parts():
            parser, rows = parser_for(part.rows, self._options, can_chat=False, vocab_size=0)
            for line, row in rows:
                try:
                    yield from self._rows(parser, row)
                except BadRow as problem:
                    flags = " (an option of `calib-data build`)" if "--" in str(problem) else ""
                    raise InputError(f"{part.where(line)}: {problem}{flags}") from None
            for remark in parser.remarks:
                note(f"{self.name}: {remark}")

    def _rows(self, parser: Parser, row: Any) -> Iterator[Row]:
        if column := self._options.label_column:
            if records := parser.parse(row):
                found = labels.labelled_fields(row, column, records)
                texts = (found["text"],) if "text" in found else ()
                yield Row([], [], None, found["label"], texts, found.get("label_number"))
        elif each := parser.as_search(row):
            for passage, relevance in each.passages:
                label = search.SearchLabel(
                    role="passage", query=each.query, relevance=relevance, prompt=None
                )
                yield Row([], [], None, label, (passage,))


def open_task_file(spec: object) -> TaskFile | None:
    """None for a pipe, for rows of ids, and for anything else, which is another reader's."""
    if not isinstance(spec, str | os.PathLike) or inputs.is_stdin(spec):
        return None
    path = inputs.resolve_path(spec)
    if is_beir(path):
        return TaskFile(path, ReadOptions(search=True))
    row = _first_row(path)
    if "input_ids" in row:
        return None
    tags = [name for known in words.TAGS for name in row if name.replace(" ", "_") == known]
    if tags and row.keys() & words.WORDS:
        return TaskFile(path, ReadOptions(label_column=tags[0]))
    if search.find_columns(row, asked=False, grades=None):
        return TaskFile(path, ReadOptions(search=True))
    if path.is_file() and format_of(path) in ("csv", "tsv", "parquet", "arrow"):
        raise InputError(
            f"{path} is a table, with {columns.listing(row) if row else 'no rows'}. Only one with "
            "`query` and `positive`, or `tokens` and `ner_tags`, is read as it is; of another, "
            "make rows with `calib-data build`"
        )
    return None


def _first_row(path: Path) -> dict[str, Any]:
    kind = format_of(path) if path.is_file() else None
    if kind in (None, "text", "npz") and not (path / "state.json").is_file():
        return {}
    try:
        parts = open_source(path, ReadOptions()).parts()
        row = next((row for part in parts for _, row in part.rows), None)
    except ToolError:
        if path.suffix == ".jsonl":  # as rows, it gets a message that suits rows
            return {}
        raise
    return {columns.fold(name): row[name] for name in row} if isinstance(row, Mapping) else {}
