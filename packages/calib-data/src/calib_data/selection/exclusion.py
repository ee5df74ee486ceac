"""`--exclude`: recognise records that an evaluation set also holds."""

import dataclasses
import hashlib
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from calib_data.options import Options
from calib_data.selection.scanning import read_entries
from calib_data.selection.searching import Splitter
from calib_data.tally import Tally
from ckpt_run.model.searching import Prompts
from ckpt_run.records import chats
from ckpt_run.records.chats import Chat
from ckpt_run.records.recognition import Content, Record
from ckpt_run.records.token_ids import IdArray, ReadyIds
from ckpt_run.sources.beir import open_sources
from manifest_common import ToolError
from manifest_common.artifacts import inputs
from manifest_common.disk.files import StrPath
from manifest_common.manifest import Input
from manifest_common.terminal import console

# A shared line shorter than this is a greeting or a heading, not a leak.
_LINE_CHARS = 50


def ids_digest(ids: IdArray) -> bytes:
    return hashlib.sha256(ids.tobytes()).digest()[:16]


class Exclusions:
    """Holds digests only, so that a large evaluation set costs little memory."""

    def __init__(
        self, options: Options, *, can_chat: bool, vocab_size: int, searches: bool = False
    ) -> None:
        """With `searches`, an excluded query and each of its passages count by themselves."""
        self._splitter = Splitter("embedder", Prompts(), Prompts(), False) if searches else None
        self._digests: set[bytes] = set()
        self._vocab_size, self.holds_ids = vocab_size, False
        self.applied: set[str] = set()
        self.inputs = [self._add_file(spec, options, can_chat) for spec in options.exclude]
        # A template's fixed lines are in every record on both sides.
        self._digests -= _digests(map(_folded, (options.template or "").split("\n")))

    def has_record(self, record: Record) -> bool:
        if not self._digests:
            return False
        # An excluded text may be just one cell of a template, or half of a pair.
        parts = (*(record.content if isinstance(record.content, tuple) else ()), *record.parts)
        found = {record.digest} | _marks(record) | _digests(map(_folded, parts))
        return not self._digests.isdisjoint(found)

    def has_ids(self, ids: IdArray) -> bool:
        return bool(self._digests) and ids_digest(ids) in self._digests

    def _add_file(self, spec: StrPath, options: Options, can_chat: bool) -> Input:
        """Read it as the sources are read or, failing that, as it describes itself."""
        plain = Options(
            encoding=options.encoding,
            text_unit=options.text_unit,
            config=options.config,
            split=options.split,
            skip_invalid=options.skip_invalid,
            ignore_column=options.ignore_column,
        )
        alike = dataclasses.replace(
            plain, text_column=options.text_column, template=options.template
        )
        try:
            return self._read(spec, alike, can_chat)
        except ToolError:
            # A pipe cannot be read again.
            if inputs.is_stdin(spec) or Path(spec).is_fifo() or (alike == plain and can_chat):
                raise
        return self._read(spec, plain, can_chat=True)

    def _read(self, spec: StrPath, options: Options, can_chat: bool) -> Input:
        source, tally = open_sources([spec], options)[0], Tally(options.skip_invalid)
        splitter = None if options.text_column or options.template else self._splitter
        for entry in read_entries(
            [source],
            options,
            tally,
            can_chat=can_chat,
            vocab_size=self._vocab_size,
            splitter=splitter,
        ):
            self._digests.update(_marks(entry.record))
            self.holds_ids |= isinstance(entry.record.content, ReadyIds)
        self.applied |= tally.applied & {"encoding", "text_unit", "config", "split"}
        self.applied |= {name for name in tally.applied if name.startswith("ignore_column")}
        if tally.dropped.total() == tally.read.total():
            problem = tally.first_invalid or f"{spec} holds only blank rows"
            raise ToolError(f"--exclude found nothing to keep out: {problem}")
        if tally.first_invalid:
            console.warn(f"--exclude: {tally.account()}; the first is {tally.first_invalid}")
        described = source.describe("excluded")
        # Packed or cut rows no longer equal their records, but their manifest lists those.
        if described.manifest:
            self._digests.update(map(bytes.fromhex, described.manifest.results.get("records", ())))
        return described


def subjects(record: Record) -> set[bytes]:
    """What a record is known by, ignoring case and spacing: its text, or its opening question."""
    if record.subjects is not None:
        return record.subjects
    content = record.content
    if isinstance(content, ReadyIds):
        return {ids_digest(content.ids)}
    texts = _texts(content)
    wholes = texts[:1] if isinstance(content, Chat) else ["\n".join(texts)]
    question = record.parts if record.joined or "text_fallback" in record.notes else ()
    return _digests(map(_folded, (*wholes, *question)))


def _marks(record: Record) -> set[bytes]:
    """Its subjects, and each of its long lines."""
    lines = (_folded(line) for text in _texts(record.content) for line in text.split("\n"))
    return subjects(record) | _digests(line for line in lines if len(line) >= _LINE_CHARS)


def _texts(content: Content) -> list[str]:
    if isinstance(content, Chat):
        return chats.spoken(content)
    if isinstance(content, ReadyIds):
        return []
    return [content] if isinstance(content, str) else list(content)


def _digests(passages: Iterable[str]) -> set[bytes]:
    return {hashlib.sha256(p.encode(errors="replace")).digest()[:16] for p in passages if p}


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
