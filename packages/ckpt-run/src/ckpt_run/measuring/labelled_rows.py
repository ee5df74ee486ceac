"""Labelled rows hold their text, so they can be written again in another tokenizer's ids."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from manifest_common.artifacts.rows import TEXT_KEYS, Row, Rows
from manifest_common.errors import InputError
from manifest_common.manifest import Input
from manifest_common.terminal.console import note

if TYPE_CHECKING:
    from ckpt_run.tokenizer.texts import TextEncoder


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


def from_texts(rows: Rows, encoder: TextEncoder, length: int, apart: bool = False) -> Rows:
    """No longer than `length` or the rows' `--seq-len`. `apart` makes two rows of a pair."""
    built = rows.source.manifest.results.get("seq_len") if rows.source.manifest else None
    length = min(length, built) if isinstance(built, int) else length

    def record(texts: tuple[str, ...], given: Row) -> dict[str, Any]:
        row = encoder.row(texts, length)
        ids = {"input_ids": row.input_ids, "token_type_ids": row.token_type_ids}
        labels = {"label": given.label, "label_number": given.label_number}
        return ids | labels | dict(zip(TEXT_KEYS, texts, strict=False))

    if apart:
        records = (record((text,), row) for row in rows for text in row.texts)
    else:
        records = (record(row.texts, row) for row in rows)
    made = spooled_rows(records, rows.name, rows.source)
    made.fingerprint = encoder.tokenizer.fingerprint
    return made


def spooled_rows(records: Iterable[Mapping[str, Any]], name: str, source: Input) -> Rows:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.writelines(json.dumps(record).encode() + b"\n" for record in records)
    return Rows(file, name, source)
