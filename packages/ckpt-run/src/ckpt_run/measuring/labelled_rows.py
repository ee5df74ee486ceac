"""Labelled rows hold their text, so they can be written again in another tokenizer's ids."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckpt_run.measuring.task_files import TaskFile
from manifest_common.artifacts.rows import TEXT_KEYS, Row, Rows
from manifest_common.errors import InputError
from manifest_common.manifest import Input
from manifest_common.terminal.console import note

if TYPE_CHECKING:
    from ckpt_run.tokenizer.texts import TextEncoder


Labelled = Rows | TaskFile


def has_labels(rows: Labelled | None) -> bool:
    return isinstance(rows, TaskFile) or bool(rows and rows.labelled)


def has_texts(rows: Rows) -> bool:
    return rows.labelled == len(rows) and all(row.texts for row in rows)


def own_rows(
    rows: Rows, fingerprint: str | None, encoder: Callable[[], TextEncoder], length: int
) -> Rows:
    """Labelled rows of another tokenizer are made again from their text. Others stay."""
    if not fingerprint or fingerprint == rows.fingerprint or not has_texts(rows):
        return rows
    try:
        own = encoder()
    except InputError:
        return rows  # the model's own check of them names the fix
    if not rows.fingerprint and all(_wrote(own, row.unpadded()) for row in rows):
        rows.fingerprint = fingerprint
        return rows
    note(f"the text of {rows.name} is tokenized again for {own.tokenizer.source.name}")
    return from_texts(rows, own, length)


def _wrote(encoder: TextEncoder, row: Row) -> bool:
    room = max(len(row.input_ids), encoder.tokenizer.pair.size + 2)
    return encoder.row(row.texts, room).input_ids == row.input_ids


def from_texts(rows: Rows, encoder: TextEncoder, length: int) -> Rows:
    length = built_length(rows, length)

    def again(given: Row) -> Row:
        labels = {"label": given.label, "label_number": given.label_number}
        return replace(encoder.row(given.texts, length), texts=given.texts, **labels)

    return tokenized(map(again, rows), rows, encoder)


def built_length(rows: Labelled, length: int) -> int:
    """No more than the rows' `--seq-len`."""
    built = rows.source.manifest.results.get("seq_len") if rows.source.manifest else None
    return min(length, built) if isinstance(built, int) else length


def tokenized(rows: Iterable[Row], origin: Labelled, encoder: TextEncoder) -> Rows:
    """Rows that `encoder` has made of the text in `origin`, kept in a file."""

    def record(row: Row) -> dict[str, Any]:
        ids = {"input_ids": row.input_ids, "token_type_ids": row.token_type_ids}
        labels = {"label": row.label, "label_number": row.label_number}
        return ids | labels | dict(zip(TEXT_KEYS, row.texts, strict=False))

    made = spooled_rows(map(record, rows), origin.name, origin.source)
    made.fingerprint = encoder.tokenizer.fingerprint
    return made


def spooled_rows(records: Iterable[Mapping[str, Any]], name: str, source: Input) -> Rows:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.writelines(json.dumps(record).encode() + b"\n" for record in records)
    return Rows(file, name, source)
