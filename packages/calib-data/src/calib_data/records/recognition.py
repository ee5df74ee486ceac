"""Recognise what a row holds: text, a sentence pair, a chat or token ids."""

import dataclasses
import functools
import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calib_data.options import Options
from calib_data.records import chats, columns
from calib_data.records.chats import Chat
from calib_data.records.token_ids import ReadyIds, ready_ids
from calib_data.tally import BadRow

Content = str | tuple[str, str] | Chat | ReadyIds

_CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_TEXT_COLUMNS = (
    "text", "content", "sentence", "document", "article", "body", "query", "question", "prompt",
    "utterance",
)  # fmt: skip
_PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
)
_EXCHANGES = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
)
_BESIDE_EXCHANGE = ("input", "context", "system", "system_prompt", "tools", "text")
# A table holds a list as text. A transcript may start with a bracket too, as in "[Amy]: Hi".
_HOLDS_LIST = re.compile(r"""\s*\[\s*[]{"']""")
_HOLDS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
KNOWN_COLUMNS = frozenset(
    ("input_ids", *_CHAT_COLUMNS, *_TEXT_COLUMNS, *(pair[0] for pair in _PAIRS + _EXCHANGES))
)


@dataclass(slots=True)
class Record:
    content: Content
    digest: bytes  # of the content alone, so the same record in any file format has the same one
    size: int  # in bytes
    notes: tuple[str, ...] = ()  # how it was changed, as counted in the manifest
    parts: tuple[str, ...] = ()  # the cells or the question that its text was made from


class Parser:
    """Turns the rows of one file into records."""

    def __init__(
        self, options: Options, *, can_chat: bool, vocab_size: int, head: Sequence[Any]
    ) -> None:
        self._options, self._can_chat, self._vocab_size = options, can_chat, vocab_size
        self._template = columns.Template(options.template) if options.template else None
        named = options.text_column or options.template
        self._guessed = None if named else _guess_column(head)
        self._columns = (self._guessed,) if self._guessed else options.text_column
        self._head = head

    def remarks(self) -> Iterator[str]:
        """What the file's first rows show that a user may not expect."""
        if self._guessed:
            yield f"the text is taken from {self._guessed!r}"
        elif self._columns or self._template:
            fits = self._template and set(self._template.columns) == {"text"}
            if not fits and any(isinstance(row, str) for row in self._head):
                flag = "--template" if self._template else "--text-column"
                yield f"read as plain text, so {flag} does not apply; --format csv reads a table"
        elif unused := _unused_prose(self._head):
            yield f"the text in {unused} is not used; --text-column or --template can take it"

    def parse(self, row: Any) -> list[Record]:
        """No records for a blank row, and several for a batch of ids."""
        if isinstance(row, BadRow):
            raise row
        if isinstance(row, str):
            # A template written for another source's columns leaves plain lines alone.
            if self._template and set(self._template.columns) == {"text"}:
                return self._filled(self._template, {"text": row})
            return self._text(row)
        if isinstance(row, Mapping):
            return self._mapping(row)
        return self._value(row, {})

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
        if self._columns:
            values = [columns.lookup(row, name) for name in self._columns]
            if len(values) == 2:
                return self._pair(*values)
            if columns.fold(self._columns[0]) == "input_ids":
                return self._read_ids(folded, "input_ids")
            if isinstance(values[0], str) and _HOLDS_MESSAGES.match(values[0]):
                return self._chat(values[0], folded)
            return self._value(values[0], folded)
        # In a table of mixed rows, the columns that a row does not use are null or empty.
        used = tuple(name for name, value in folded.items() if not _is_blank(value))
        if layout := _layout(used) or _layout(tuple(folded)):
            read, names = layout
            return [] if set(names).isdisjoint(used) else read(self, folded, *names)
        raise BadRow(
            f"found no text column among {columns.listing(row)}; "
            "name one with --text-column, or combine some with --template '{a} {b[0].c}'"
        )

    def _filled(self, template: columns.Template, row: Mapping[Any, Any]) -> list[Record]:
        text, cells = template.fill(row)
        return [dataclasses.replace(record, parts=cells) for record in self._text(text)]

    def _text(self, value: Any) -> list[Record]:
        if not (text := self._string(value)):
            return []
        if self._options.as_chat:
            return [_record(Chat([{"role": "user", "content": text}]))]
        return [_record(text)]

    def _string(self, value: Any) -> str:
        if columns.is_missing(value):
            return ""
        if not isinstance(value, str):
            raise BadRow(f"expected text, found {value!r:.40}; --template takes any value")
        if self._options.clean:
            return unicodedata.normalize("NFC", value).replace("\xa0", " ").strip()
        return "" if value.isspace() else value

    def _pair(self, first: Any, second: Any) -> list[Record]:
        pair = self._string(first), self._string(second)
        if self._options.as_chat or not all(pair):
            return self._text("\n\n".join(filter(None, pair)))
        return [_record(pair)]

    def _ids(self, ids: Any, row: Mapping[str, Any]) -> list[Record]:
        mask, types = row.get("attention_mask"), row.get("token_type_ids")
        found = ready_ids(ids, mask, types, self._vocab_size)
        return [_record(ready) for ready in found if ready.ids.size]

    def _chat(self, turns: Any, row: Mapping[str, Any], plain: str = "") -> list[Record]:
        system = row.get("system") or row.get("system_prompt")
        chat = chats.normalise(turns, system=system, tools=row.get("tools"))
        if not any(message["content"] or "tool_calls" in message for message in chat.messages):
            return []
        if self._can_chat:
            return [_record(chat)]
        if text := self._string(row.get("text")) or self._string(plain):
            record = _record(text, ("text_fallback",))
            return [dataclasses.replace(record, parts=tuple(chats.spoken(chat)[:1]))]
        raise BadRow(
            "this is a chat, the tokenizer has no chat template and the row has no 'text'; "
            "use the model's instruct tokenizer, --chat-template or --template"
        )

    def _read_ids(self, row: Mapping[str, Any], name: str) -> list[Record]:
        return [] if _is_blank(row[name]) else self._ids(row[name], row)

    def _read_chat(self, row: Mapping[str, Any], name: str) -> list[Record]:
        value = row[name]
        if isinstance(value, str) and not _HOLDS_LIST.match(value):
            return self._text(value)  # a transcript
        return self._chat(value, row)

    def _read_text(self, row: Mapping[str, Any], name: str) -> list[Record]:
        value = row[name]
        if isinstance(value, list) and value and chats.is_message(value[0]):
            return self._chat(value, row)
        return self._text(value)

    def _read_pair(self, row: Mapping[str, Any], first: str, second: str) -> list[Record]:
        return self._pair(row[first], row[second])

    def _read_exchange(self, row: Mapping[str, Any], ask: str, reply: str) -> list[Record]:
        prompt, answer = row[ask], row[reply]
        if not isinstance(answer, list) or not all(map(chats.is_message, answer)):
            answer = (
                [{"role": "assistant", "content": text}]
                if (text := self._string(columns.as_text(answer)))
                else []
            )
        if isinstance(prompt, list):
            return self._chat([*prompt, *answer], row)
        context = columns.as_text(row.get("input")) or columns.as_text(row.get("context"))
        asked = "\n\n".join(filter(None, (self._string(prompt), self._string(context))))
        if not asked:
            return []
        turns = [{"role": "user", "content": asked}, *answer]
        # A completion continues its prompt, so it brings its own leading space or none.
        joint = "" if reply == "completion" else "\n\n"
        return self._chat(turns, row, joint.join(columns.as_text(t.get("content")) for t in turns))


_Layout = tuple[Callable[..., list[Record]], tuple[str, ...]]

# The first layout whose columns are all present wins.
_LAYOUTS: list[_Layout] = [
    (Parser._read_ids, ("input_ids",)),
    *((Parser._read_chat, (name,)) for name in _CHAT_COLUMNS),
    *((Parser._read_exchange, names) for names in _EXCHANGES),
    *((Parser._read_pair, names) for names in _PAIRS),
    *((Parser._read_text, (name,)) for name in _TEXT_COLUMNS),
]


@functools.lru_cache(maxsize=256)
def _layout(names: tuple[str, ...]) -> _Layout | None:
    return next((layout for layout in _LAYOUTS if set(layout[1]) <= set(names)), None)


@functools.lru_cache(maxsize=256)
def _folded(names: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(map(columns.fold, names))


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return columns.is_missing(value) or (isinstance(value, list) and not value)


def _guess_column(head: Sequence[Any]) -> str | None:
    """The one column that holds prose, in a file whose column names say nothing."""
    rows = [row for row in head if isinstance(row, Mapping)]
    if not rows or any(_layout(_folded(tuple(row))) for row in rows):
        return None
    prose = [n for n in rows[0] if 2 * sum(_is_prose(row.get(n)) for row in rows) > len(rows)]
    if len(prose) == 1 and isinstance(rows[0][prose[0]], str):
        return str(prose[0])
    return None


def _unused_prose(head: Sequence[Any]) -> str:
    """Columns with more text than those that are read, such as a passage beside its question."""
    rows = [{columns.fold(k): v for k, v in r.items()} for r in head if isinstance(r, Mapping)]
    read, others = 0, Counter[str]()
    for row in rows:
        layout = _layout(tuple(name for name, value in row.items() if not _is_blank(value)))
        if layout is None or layout[0] in (Parser._read_ids, Parser._read_chat):
            continue
        beside = _BESIDE_EXCHANGE if layout[0] is Parser._read_exchange else ()
        for name, value in row.items():
            if name in (*layout[1], *beside):
                read += len(columns.as_text(value))
            elif _is_prose(value):
                others[name] += len(columns.as_text(value))
    return ", ".join(repr(name) for name, size in others.items() if size > read)


def _is_prose(value: Any, depth: int = 0) -> bool:
    if isinstance(value, str):
        return bool(re.search(r"[^\W\d] +\w|[^\x00-\u024f]{4}", value))
    if depth < 4 and isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return any(_is_prose(item, depth + 1) for item in items)
    return False


def _record(content: Content, notes: tuple[str, ...] = ()) -> Record:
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
