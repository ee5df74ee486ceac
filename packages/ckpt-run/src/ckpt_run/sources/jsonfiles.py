"""Read JSON Lines and JSON arrays as streams, with the line of each record."""

import json
import re
from typing import Any

import orjson

from ckpt_run.records.chats import is_message
from ckpt_run.records.columns import fold
from ckpt_run.records.errors import BadRow
from ckpt_run.records.layouts import KNOWN_COLUMNS
from ckpt_run.records.recognition import NumberedRows
from ckpt_run.sources.textfiles import TextFile
from manifest_common import ToolError

_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "train")
_NOT_SPACE = re.compile(r"\S")


def parse_json(text: str) -> Any:
    """Return the value, or a BadRow that says what is wrong with it."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # The standard parser also takes the NaN that Python and pandas write.
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        return BadRow(_problem(error))
    except (RecursionError, ValueError):
        return BadRow("the JSON is nested too deeply or holds an oversized number")


def _problem(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if after.startswith("```"):
        return "not JSON: remove the Markdown code fence"
    if after.startswith(("//", "/*", "#")):
        return "not JSON: remove the comment"
    if after == "," or (before.endswith(",") and after.startswith(("]", "}"))):
        return "not JSON: remove the trailing comma"
    if not after:
        return "the JSON is cut short"
    return f"not JSON: {error.msg.removesuffix(' at').lower()} at {after[:20]!r}"


def _parses(line: str) -> bool:
    return not isinstance(parse_json(line), BadRow)


def looks_like_json(file: TextFile, *, sure: bool) -> bool:
    """With `sure`, for a file named as text, its first lines must be whole JSON objects."""
    if sure:
        lines = file.first_lines(3)
        return bool(lines) and all(isinstance(parse_json(line), dict) for line in lines)
    # A code fence or a comment above it is then refused by name.
    start = re.sub(r"\A\s*(```|//).*\n", "", file.head)
    return bool(re.match(r'\s*(\{\s*["}]|\[\s*([\[{"]|-?\d+\s*,))', start))


def read_json(file: TextFile, *, lines_expected: bool) -> NumberedRows:
    """Go by the content: `.json` files often hold JSON Lines, and the other way round."""
    first = file.first_lines(2)
    if not _is_json_lines(first, lines_expected):
        yield from _Document(file).records()
        return
    lines = enumerate(file.lines(), 1)
    rows = ((number, parse_json(line)) for number, line in lines if line and not line.isspace())
    if len(first) == 1:  # it may be a whole document on one line
        rows = ((number, item) for number, row in rows for item in _unwrapped(row))
    yield from rows


def _is_json_lines(first: list[str], expected: bool) -> bool:
    if not first:
        return True
    opening = first[0].strip()
    if len(first) == 1:
        return expected and (not opening.startswith("[") or _is_pair(parse_json(opening)))
    if _parses(opening):
        return True
    return opening != "{" and not opening.startswith("[") and (expected or _parses(first[1]))


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and [type(item) for item in value] == [str, str]


class _Document:
    """Decode one array item at a time. ijson does that too, but cannot name a line."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._chunks = file, file.chunks()
        self._text, self._at, self._line, self._passed = "", 0, 1, 0
        self._decode = json.JSONDecoder().raw_decode

    def records(self) -> NumberedRows:
        while opening := self._peek():
            if opening == "[":
                yield from self._array()
            else:
                line, value = self._value()
                yield from ((line, item) for item in _unwrapped(value))

    def _array(self) -> NumberedRows:
        start, before, items = self._line, self._passed, self._items()
        for line, first in items:
            # An array of ids or of messages is one record, not many.
            if isinstance(first, int) or is_message(first):
                whole = [first]
                for _, item in items:
                    self._file.check_size(self._passed - before, start)
                    whole.append(item)
                yield start, whole
            else:
                yield line, first
                yield from items

    def _items(self) -> NumberedRows:
        self._at += 1
        while self._peek() != "]":
            yield self._value()
            following = self._peek()
            if following == ",":
                self._at += 1
            elif following != "]":
                problem = "a comma is missing" if following else "the JSON is cut short"
                raise ToolError(f"{self._file.name} line {self._line}: {problem}")
        self._at += 1

    def _value(self) -> tuple[int, Any]:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if near_end and self._refill():
                    continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                raise ToolError(f"{self._file.name} line {line}: {_problem(error)}") from None
            except (RecursionError, ValueError):
                raise ToolError(
                    f"{self._file.name} line {self._line}: "
                    "the JSON is nested too deeply or holds an oversized number"
                ) from None
            # A number at the end of the buffer may go on in the next chunk.
            if end < len(self._text) or not self._refill():
                line = self._line
                self._advance(end)
                return line, value

    def _peek(self) -> str:
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._refill():
                return ""
        self._advance(found.start())
        return found.group()

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at, self._passed = to, self._passed + to - self._at

    def _refill(self) -> bool:
        self._file.check_size(len(self._text) - self._at, self._line)
        chunk = next(self._chunks, "")
        if chunk:
            self._text, self._at = self._text[self._at :] + chunk, 0
        return bool(chunk)


def _unwrapped(value: Any) -> list[Any]:
    """The records of `{"data": [...]}`, or the value as the only record."""
    if isinstance(value, dict) and KNOWN_COLUMNS.isdisjoint(map(fold, value)):
        for key in _WRAPPER_KEYS:
            items = value.get(key)
            if isinstance(items, list) and items and isinstance(items[0], dict | str):
                return [items] if is_message(items[0]) else items
    return [value]
