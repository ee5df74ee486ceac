"""One pass over the sources, giving each record with where it came from."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calib_data.options import Options
from calib_data.selection.searching import Labelled, Splitter
from calib_data.tally import Tally, counted
from calib_data.tokens.encoding import Encoded
from ckpt_run.records import columns, labels, recognition
from ckpt_run.records.errors import BadRow
from ckpt_run.records.recognition import Record
from ckpt_run.records.token_ids import ReadyIds
from ckpt_run.row_marks import MARKS, REARRANGED, marks_of
from ckpt_run.sources.resolving import OpenSource, Part
from manifest_common import ToolError
from manifest_common.artifacts import inputs
from manifest_common.manifest import find_manifest


@dataclass(slots=True, eq=False)
class Entry:
    """A record on its way through selection."""

    record: Record
    source: int
    part: Part
    line: int
    stratum: str
    position: int  # among all records of all sources
    labelled: dict[str, Any] | None = None  # its label and its text, if asked for
    key: bytes = b""  # its place in the seeded order
    encoded: Encoded | BadRow | None = None

    @property
    def tokens(self) -> Encoded:
        assert isinstance(self.encoded, Encoded), "only admitted records have tokens"
        return self.encoded

    @property
    def where(self) -> str:
        return self.part.where(self.line)


def repeats_freely(entry: Entry, options: Options) -> bool:
    """A repeated line of a packed file, such as a closing brace, is text and no duplicate."""
    return entry.record.line is not None and options.text_unit != "file"


def _labelled(records: list[Record], row: Any, options: Options) -> list[Labelled]:
    if not (options.label_column and records):
        return [(record, None) for record in records]
    fields = labels.labelled_fields(row, options.label_column, records, options.label_names)
    return [(records[0], fields)]


def read_entries(
    sources: Sequence[OpenSource],
    options: Options,
    tally: Tally,
    *,
    can_chat: bool,
    vocab_size: int,
    splitter: Splitter | None = None,
) -> Iterator[Entry]:
    position, stratify = itertools.count(), tuple(options.stratify)
    for index, source in enumerate(sources):
        if source.passed_over:
            files = counted(len(source.passed_over), "file")
            tally.warn(
                f"{source.name}: passed over {files} of other kinds, "
                f"such as {source.passed_over[0]}"
            )
        left, has_ids = options.max_records, False
        for part in source.parts():
            parser, rows = recognition.parser_for(
                itertools.islice(part.rows, left),
                options,
                can_chat=can_chat,
                vocab_size=vocab_size,
            )
            for line, row in rows:
                if left is not None:
                    left -= 1
                try:
                    search = parser.as_search(row) if splitter else None
                    if splitter and search:
                        found = splitter.records(search)
                        if len(found) > 1:
                            tally.marks.add(REARRANGED)
                    else:
                        found = _labelled(parser.parse(row), row, options)
                    stratum = columns.stratum_of(row, stratify) if stratify and found else ""
                    recognition.utf8(stratum)
                except BadRow as problem:
                    tally.read[index] += 1
                    tally.invalid(part.where(line), problem)
                    continue
                except RecursionError:
                    raise ToolError(f"{part.where(line)} is nested too deeply") from None
                if found and isinstance(found[0][0].content, ReadyIds):
                    has_ids = True
                    if isinstance(row, Mapping):
                        tally.marks.update(mark for mark in MARKS if row.get(mark) is True)
                tally.read[index] += len(found) or 1
                if not found:
                    tally.dropped["empty"] += 1
                for record, labelled in found:
                    yield Entry(record, index, part, line, stratum, next(position), labelled)
            for remark in parser.remarks:
                tally.note(f"{source.name}: {remark}")
            tally.applied |= parser.applied | source.applied
            if left == 0:
                break
        if not tally.read[index]:
            raise ToolError(f"{source.path or source.name} holds no records")
        # Rows that are built from rows lack what those lacked.
        if has_ids and source.path and find_manifest(source.path):
            tally.marks |= marks_of(inputs.describe("source", source.path))
