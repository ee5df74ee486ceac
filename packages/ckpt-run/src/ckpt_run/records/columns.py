"""Find a value in a row by column name or by a path such as `instances[0].input`."""

import ast
import functools
import json
import math
import re
import string
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ckpt_run.records.errors import BadRow
from manifest_common import UsageError

_ITEM = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|-?\d[\d.]*+|True|False"""
_PYTHON_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM}),?\s*+)*\]")


def fold(name: object) -> str:
    """Column names match whatever their case and the spaces around them."""
    return str(name).strip().casefold()


@functools.lru_cache(maxsize=256)
def steps(path: str) -> tuple[str, ...]:
    return tuple(step for step in re.split(r"[.\[\]]", path) if step)


def lookup(row: Any, path: str) -> Any:
    """A name applied to a list is applied to each item: `messages.role` gives every role."""
    if not isinstance(row, Mapping):
        raise BadRow(f"no column {path!r}: this row has no columns")
    if path in row:
        return row[path]
    # A column's own name may hold a dot, as in a flattened CSV export.
    for route in ((path,), steps(path)):
        try:
            return _follow(row, route)
        except LookupError:
            continue
    raise BadRow(f"no column {path!r}; the row has {listing(row)}")


def _follow(value: Any, route: tuple[str, ...]) -> Any:
    for at, step in enumerate(route):
        if isinstance(value, Mapping):
            value = (
                value[step] if step in value else {fold(k): v for k, v in value.items()}[fold(step)]
            )
        elif not isinstance(value, list | tuple):
            raise LookupError(step)
        elif re.fullmatch(r"-?\d+", step):
            value = value[int(step)]
        else:
            return [_follow(item, route[at:]) for item in value]
    return value


def listing(row: Iterable[Any]) -> str:
    names = [repr(str(name)[:40]) for name in row]
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "") or "no columns"


def is_missing(value: Any) -> bool:
    """pandas writes a missing cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, list | tuple | Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def as_list(value: Any) -> list[Any] | None:
    """A list, or a table's cell that spells one: as JSON, as Python, or as numpy with no commas."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str) or not (text := value.strip()).startswith("["):
        return None
    with suppress(ValueError, RecursionError):
        return list(json.loads(text))
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        if _PYTHON_LIST.fullmatch(text):
            return list(ast.literal_eval(f"[{','.join(re.findall(_ITEM, text))}]"))
    if re.match(r"""\[['"\u2018\u2019\u201c]""", text) and text.endswith("]"):
        raise BadRow(f"the list {text!r:.40} is damaged; write it as JSON")
    return None


def stratum_of(row: Any, paths: tuple[str, ...]) -> str:
    return " | ".join(_label(lookup(row, path)) for path in paths)


def _label(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | set):
        return "+".join(sorted({_label(item) for item in value})) or "(none)"
    return as_text(value).strip() or "(none)"


class Template:
    """`--template`. Unlike `str.format`, a field reaches columns only, never attributes."""

    def __init__(self, text: str) -> None:
        try:
            parsed = list(string.Formatter().parse(text))
        except ValueError as error:
            raise UsageError(f"--template: {error}; write a literal brace twice") from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
            raise UsageError(
                "--template fields are plain column names, as in '{question} {answer}'"
            )
        self._parts = [(literal, name) for literal, name, _, _ in parsed]
        self.columns = [name for _, name in self._parts if name]
        if not self.columns:
            raise UsageError("--template names no column; write it as '{question} {answer}'")

    def fill(self, row: Any) -> tuple[str, tuple[str, ...]]:
        """The text, which is empty when every field is blank, and the fields' values."""
        values = {name: as_text(lookup(row, name)) for name in self.columns}
        if not any(value.strip() for value in values.values()):
            return "", ()
        text = "".join(literal + (values[name] if name else "") for literal, name in self._parts)
        return text, tuple(values.values())
