"""The text or the pair of each record of a source, for a model that answers every one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ckpt_run.records import columns, layouts
from ckpt_run.records.errors import BadRow
from ckpt_run.records.options import ReadOptions
from ckpt_run.records.recognition import Parser, parser_for, utf8
from ckpt_run.sources.resolving import OpenSource
from manifest_common.errors import InputError
from manifest_common.terminal.console import note

_ANY_ID = 2**31
_PAIRS = (*layouts.PAIRS, ("question", "context"), ("query", "passage"), ("query", "document"))


@dataclass(frozen=True)
class TextRecord:
    where: str
    line: int | None
    texts: tuple[str, ...]
    """One or two, as `calib-data` tokenizes them. A blank record has the empty text."""
    pair: tuple[str, ...] = ()
    """The two cells, blank or not, of a record that is a pair by its shape or column names."""
    joined: bool = False
    """Whether `texts` were put together from several cells."""


def read_texts(
    sources: Sequence[OpenSource], options: ReadOptions, can_chat: bool, limit: int | None = None
) -> Iterator[TextRecord]:
    """`can_chat` says that the model has a chat template, so that an exchange is no plain text."""
    count, applied, remarks = 0, set[str](), []
    for source in sources:
        for part in source.parts():
            wanted = islice(part.rows, None if limit is None else limit - count)
            parser, rows = parser_for(wanted, options, can_chat=can_chat, vocab_size=_ANY_ID)
            for line, row in rows:
                where = f"{part.name}, {part.unit} {line}"
                try:
                    texts, joined = _texts(parser, row)
                    pair = _pair(row, options)
                except BadRow as problem:
                    raise InputError(f"{where}: {problem}") from None
                except RecursionError:
                    raise InputError(f"{where} is nested too deeply") from None
                count += 1
                yield TextRecord(where, line, texts, pair, joined)
            applied |= parser.applied | source.applied
            remarks += [f"{source.name}: {remark}" for remark in parser.remarks]
    if count:
        options.require_applied(applied)
    for remark in remarks:
        note(remark)


def _texts(parser: Parser, row: Any) -> tuple[tuple[str, ...], bool]:
    records = parser.parse(row)
    if not records:
        return ("",), False
    record = records[0]
    if len(records) > 1 or not isinstance(record.content, str | tuple):
        raise BadRow(
            "this row holds a chat, token ids or several candidates, not one text or pair; "
            "name the text with --text-column"
        )
    if "text_fallback" in record.notes:
        parser.remarks["each question is read with its answer; --text-column picks one"] = None
    texts = (record.content,) if isinstance(record.content, str) else record.content
    return texts, record.joined


def _pair(row: Any, options: ReadOptions) -> tuple[str, ...]:
    cells: list[Any] = []
    if isinstance(row, list):
        cells = row
    elif isinstance(row, Mapping) and options.text_column:
        cells = [columns.lookup(row, name) for name in options.text_column]
    elif isinstance(row, Mapping) and not options.template:
        present = set(map(columns.fold, row)) - set(map(columns.fold, options.ignore_column))
        names = next((names for names in _PAIRS if present.issuperset(names)), ())
        cells = [columns.lookup(row, name) for name in names]
    if len(cells) != 2:
        return ()
    pair = tuple(map(columns.as_text, cells))
    utf8("".join(pair))
    return pair
