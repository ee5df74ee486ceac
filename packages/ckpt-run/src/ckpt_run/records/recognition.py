"""Recognise what a row holds: text, a sentence pair, a chat or token ids."""

import dataclasses
import functools
import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt_run.records import chats, columns, layouts, words
from ckpt_run.records.chats import Chat
from ckpt_run.records.errors import BadRow
from ckpt_run.records.layouts import Layout
from ckpt_run.records.options import ReadOptions
from ckpt_run.records.search import Search, SearchReader
from ckpt_run.records.token_ids import ReadyIds, ready_ids
from manifest_common.artifacts.rows import ANSWER_SPANS

Content = str | tuple[str, str] | Chat | ReadyIds
# Each row comes with its line number. One that cannot be parsed comes as a BadRow.
NumberedRows = Iterator[tuple[int, Any]]

MAX_RECORD_CHARS = 64 << 20
_HEAD_ROWS = 32  # looked at before a file's text column is chosen
# A table holds a list as text. A transcript may start with a bracket too, as in "[Amy]: Hi".
_HOLDS_LIST = re.compile(r"""\s*\[\s*[]{"']""")
_HOLDS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


class Line(NamedTuple):
    """A line or paragraph of a text file that will be packed, with the line breaks after it."""

    text: str
    ending: str
    continues: bool  # it is not the file's first


@dataclass(slots=True)
class Record:
    content: Content
    digest: bytes  # of the content alone, so the same record in any file format has the same one
    size: int  # in bytes
    notes: tuple[str, ...] = ()  # how it was changed, as counted in the manifest
    parts: tuple[str, ...] = ()  # the cells or the question that its text was made from
    line: Line | None = None
    joined: bool = False  # from several columns, so a pair needs a gap if the tokenizer has none
    subjects: set[bytes] | None = None  # kept in place of a long record's content
    words: tuple[str, ...] = ()  # of a sentence whose label is a tag for each
    prompt: str | None = None  # in place of the model's default one


class Parser:
    """Turns the rows of one file into records."""

    def __init__(
        self, options: ReadOptions, *, can_chat: bool, vocab_size: int, head: Sequence[Any]
    ) -> None:
        self._options, self._can_chat, self._vocab_size = options, can_chat, vocab_size
        self._template = columns.Template(options.template) if options.template else None
        self._ignored = frozenset(map(columns.fold, options.ignore_column))
        self._label = options.label_column and columns.fold(options.label_column)
        self._tagged = words.names_tags(self._label)
        self._layouts = layouts.Layouts(head, options.stratify)
        self.applied: set[str] = set()  # the options that have met a row they are for
        self.remarks: dict[str, None] = {}  # what a user may not expect
        self._searches = SearchReader(options, self._layouts, self.remarks)

    def parse(self, row: Any) -> list[Record]:
        """No records for a blank row, and several for a batch of ids or for candidate answers."""
        if isinstance(row, BadRow):
            raise row
        if isinstance(row, Line):
            found = self._plain(row.text)
            for record in found:
                record.line = row if isinstance(record.content, str) else None
            return found
        if isinstance(row, str):
            return self._plain(row)
        if isinstance(row, Mapping):
            return self._mapping(row)
        return self._value(row, {})

    def as_search(self, row: Any) -> Search | None:
        """The row as a query with its passages. Under --search, any other row is a bad one."""
        if isinstance(row, BadRow):
            raise row
        if not self._options.search and not isinstance(row, Mapping):
            return None
        if isinstance(row, list | tuple):
            row = {str(number): cell for number, cell in enumerate(row, 1)}
        if self._options.text_column:
            self.applied.add("text_column")
        named = row if isinstance(row, Mapping) else {}
        folded = dict(zip(_folded(tuple(named)), named.values(), strict=True))
        return self._searches.read(self._kept(folded), self._string)

    def _kept(self, folded: dict[str, Any]) -> dict[str, Any]:
        for name in self._ignored.intersection(folded) if self._ignored else ():
            self.applied.add(f"ignore_column {name}")
            del folded[name]
        return folded

    def _words(self, cell: Any) -> list[Record] | None:
        tagged = self._tagged or self._label in words.TAGS
        if (found := words.words_in(cell, tagged)) is None:
            return None
        records = self._text(words.sentence(found))
        if records and tagged:
            text = records[0].content
            if not isinstance(text, str) or text.count(" ") + 1 != sum(map(bool, found)):
                raise BadRow("--clean or --as-chat changes these words, which have a tag each")
            records[0].words = tuple(found)
        return records

    def _plain(self, text: str) -> list[Record]:
        # A template written for another source's columns leaves plain lines alone.
        if self._template and set(self._template.columns) == {"text"}:
            return self._filled(self._template, {"text": text})
        if self._template or self._options.text_column:
            flag = "--template" if self._template else "--text-column"
            self.remarks[f"read as plain text, so {flag} does not apply"] = None
        return self._text(text)

    def _value(self, value: Any, row: Mapping[str, Any]) -> list[Record]:
        """A row or a named column, recognised by its shape."""
        if columns.is_missing(value) or isinstance(value, str):
            return self._text(value)
        if hasattr(value, "tolist"):
            value = value.tolist()
        if not isinstance(value, list | tuple):
            raise BadRow(f"expected text, a conversation or token ids, found {value!r:.40}")
        if value and isinstance(value[0], Mapping):
            return self._chat(value, row)
        if value and isinstance(value[0], str):
            if len(value) != 2:
                raise BadRow(
                    f"a list of {len(value)} strings is not a pair; join them with --template"
                )
            return self._pair(*value)
        return self._ids(value, row)

    def _mapping(self, row: Mapping[Any, Any]) -> list[Record]:
        if self._template:
            return self._filled(self._template, row)
        folded = dict(zip(_folded(tuple(row)), row.values(), strict=True))
        if named := self._options.text_column:
            self.applied.add("text_column")
            values = [columns.lookup(row, name) for name in named]
            if len(values) == 2:
                return self._pair(*values)
            if columns.fold(named[0]) == "input_ids":
                return self._ids(values[0], folded)
            is_split = self._tagged or columns.fold(named[0]) in words.WORDS
            if is_split and (records := self._words(values[0])) is not None:
                return records
            if isinstance(values[0], str) and _HOLDS_MESSAGES.match(values[0]):
                return self._chat(values[0], folded)
            return self._value(values[0], folded)
        folded = self._kept(folded)
        if self._label:
            folded.pop(self._label, None)
        for name in words.WORDS:
            is_text = name in folded and (self._tagged or layouts.KNOWN_COLUMNS.isdisjoint(folded))
            if is_text and (records := self._words(folded[name])) is not None:
                return records
        used = tuple(name for name, value in folded.items() if not _is_blank(value))
        layout = self._layouts.of(folded, used)
        return self._read(layout, folded) if layout else []

    def _filled(self, template: columns.Template, row: Mapping[Any, Any]) -> list[Record]:
        self.applied.add("template")
        text, cells = template.fill(row)
        return [dataclasses.replace(record, parts=cells) for record in self._text(text)]

    def _text(self, value: Any) -> list[Record]:
        if not (text := self._string(value)):
            return []
        if self._options.as_chat:
            self.applied |= {"as_chat", "chat_template"}
            return [record_of(Chat([{"role": "user", "content": text}]))]
        return [record_of(text)]

    def _string(self, value: Any) -> str:
        if columns.is_missing(value):
            return ""
        if not isinstance(value, str):
            raise BadRow(f"expected text, found {value!r:.40}; --template takes any value")
        if self._options.clean:
            self.applied.add("clean")
            return unicodedata.normalize("NFC", value).replace("\xa0", " ").strip()
        return "" if value.isspace() else value

    def _pair(self, first: Any, second: Any) -> list[Record]:
        pair = self._string(first), self._string(second)
        if self._options.as_chat or not all(pair):
            return self._text("\n\n".join(filter(None, pair)))
        return [record_of(pair)]

    def _ids(self, ids: Any, row: Mapping[str, Any]) -> list[Record]:
        if _is_blank(ids):
            return []
        mask, types = row.get("attention_mask"), row.get("token_type_ids")
        found = ready_ids(ids, mask, types, self._vocab_size, row.get(ANSWER_SPANS))
        return [record_of(ready) for ready in found if ready.ids.size]

    def _chat(
        self,
        turns: Any,
        row: Mapping[str, Any],
        beside: Sequence[str] = (),
        joint: str | None = None,
    ) -> list[Record]:
        """With no template, the turns are joined by `joint`, if there is one."""
        system = row.get("system") or row.get("system_prompt")
        chat = chats.normalise(turns, system=system, tools=row.get("tools"))
        said, whole = chats.spoken(chat), row.get("text")
        for name in beside:
            if name == "tools":
                continue
            text = _cell_text(row[name])
            # A `text` beside a chat is usually the same chat, as some template writes it.
            if name == "text" and (any(s in text for s in said) or layouts.count_words(text) < 4):
                continue
            if not any(text.strip() in chats.text_of(message) for message in chat.messages):
                chats.add_text(chat, "assistant" if name in layouts.ANSWERS else "user", text)
                whole = None if name == "text" else whole
        if not any(map(chats.has_content, chat.messages)):
            return []
        if self._can_chat:
            self.applied |= {"as_chat", "chat_template"}
            if self._options.clean:
                chats.rewrite(chat, self._string)
            return [record_of(chat)]
        plain = "" if joint is None else chats.joined(chat, joint)
        if text := self._string(whole) or self._string(plain):
            record = record_of(text, ("text_fallback",))
            return [dataclasses.replace(record, parts=tuple(said[:1]))]
        raise BadRow(
            "this is a chat, the tokenizer has no chat template and the row has no 'text'; "
            "use the model's instruct tokenizer, --chat-template or --template"
        )

    def _read(self, layout: Layout, row: Mapping[str, Any]) -> list[Record]:
        kind, names, beside = layout.kind, layout.names, layout.beside
        value = row.get(names[0])
        if kind == "ids":
            return self._ids(value, row)
        if kind in ("exchange", "preference"):
            return [r for reply in names[1:] for r in self._exchange(row, names[0], reply, beside)]
        if kind == "chat" and not (isinstance(value, str) and not _HOLDS_LIST.match(value)):
            return self._chat(value, row, beside)
        if isinstance(value, list) and value and chats.is_message(value[0]):
            return self._chat(value, row, beside)
        if layout.guessed or beside:
            self.remarks[f"the text is taken from {columns.listing((*names, *beside))}"] = None
        if beside or (layout.guessed and not isinstance(value, str)):
            return self._texts(layout, row)
        return self._pair(value, row[names[1]]) if kind == "pair" else self._text(value)

    def _texts(self, layout: Layout, row: Mapping[str, Any]) -> list[Record]:
        """Several texts: a heading goes above the body, and two bodies make a pair."""
        read = _cell_text if layout.guessed else self._string
        cells = {name: read(row[name]) for name in layout.names}
        for name in layout.beside:
            text = _cell_text(row[name])
            if text not in cells.values():
                cells[name] = text
        if layout.kind == "pair":
            names = [name for name in cells if cells[name]]
        else:  # in the row's order, with a question first
            names = [name for name in row if cells.get(name)]
            names.sort(key=lambda name: name not in layouts.ASKS)
        above = [cells[name] for name in names if name in layouts.HEADINGS]
        bodies = [cells[name] for name in names if name not in layouts.HEADINGS]
        first = bodies.pop(0) if len(bodies) > 1 else ""
        found = self._pair(first, "\n\n".join(above + bodies))
        for record in found:
            record.parts = tuple(cells[name] for name in layout.names)
            record.joined = layout.kind != "pair"
        return found

    def _exchange(
        self, row: Mapping[str, Any], ask: str, reply: str, beside: Sequence[str]
    ) -> list[Record]:
        prompt, answer = _turns(row.get(ask)), _turns(row[reply])
        plain = not prompt and not answer
        if not answer and (text := self._string(columns.as_text(row[reply]))):
            answer = [{"role": "assistant", "content": text}]
        if not prompt:
            more = (columns.as_text(row.get(n)) for n in ("input", "context") if n != ask)
            texts = map(self._string, (row.get(ask), *more))
            if asked := "\n\n".join(filter(None, texts)):
                prompt = [*chats.history(row.get("history")), {"role": "user", "content": asked}]
                beside = [name for name in beside if name != "history"]
            elif plain and not beside:  # such as a whole transcript
                return self._text(columns.as_text(row[reply]))
            beside = [name for name in beside if name not in ("input", "context")]
        if answer and prompt and chats.repeats_prompt(prompt, answer):
            prompt = []
        # A completion continues its prompt, so it brings its own leading space or none.
        joint = "" if reply == "completion" else "\n\n"
        return self._chat([*prompt, *answer], row, beside, joint if plain else None)


def parser_for(
    rows: NumberedRows, options: ReadOptions, *, can_chat: bool, vocab_size: int
) -> tuple[Parser, NumberedRows]:
    """A parser that has seen the first rows of a file, and all of its rows again."""
    head = list(itertools.islice(rows, _HEAD_ROWS))
    seen = [row for _, row in head]
    parser = Parser(options, can_chat=can_chat, vocab_size=vocab_size, head=seen)
    return parser, itertools.chain(head, rows)


def _turns(value: Any) -> list[Any]:
    """The messages that a cell holds, if it does."""
    if hasattr(value, "tolist") or (isinstance(value, str) and _HOLDS_MESSAGES.match(value)):
        value = chats.from_cell(value)
    if chats.is_message(value):
        return [value]
    return value if isinstance(value, list) and any(map(chats.is_message, value)) else []


def _cell_text(value: Any) -> str:
    return "\n".join(dict.fromkeys(layouts.strings_in(value)))


@functools.lru_cache(maxsize=256)
def _folded(names: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(map(columns.fold, names))


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return columns.is_missing(value) or (isinstance(value, list) and not value)


def record_of(content: Content, notes: tuple[str, ...] = ()) -> Record:
    if isinstance(content, ReadyIds):
        data = b"\0ids" + content.ids.astype("<i4").tobytes()
    elif isinstance(content, str):
        data = utf8(content)
    else:
        parts = [content.messages, content.tools] if isinstance(content, Chat) else content
        try:
            data = utf8(
                "\0" + json.dumps(parts, ensure_ascii=False, sort_keys=True, default=_media)
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise BadRow(f"the conversation is not plain data: {error}") from None
    if len(content if isinstance(content, str) else data) > MAX_RECORD_CHARS:
        raise BadRow(f"one record is over {MAX_RECORD_CHARS:,} characters; split it")
    return Record(content, hashlib.sha256(data).digest()[:16], len(data), notes)


def _media(value: Any) -> str:
    """Stand in for an image or an array by its content, as its repr holds an address."""
    data = value.tobytes() if hasattr(value, "tobytes") else value
    if not isinstance(data, bytes):
        data = repr(value.tolist() if hasattr(value, "tolist") else value).encode()
    return hashlib.sha256(data).hexdigest()


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
    if 0xDC80 <= code <= 0xDCFF:
        raise BadRow(
            f"byte 0x{code - 0xDC00:02X} is not UTF-8 or the given encoding; name the file's "
            "--encoding (cp1252 for Western European text from Windows or Excel)"
        )
    raise BadRow(f"the text holds half of a surrogate pair (\\u{code:x})")
