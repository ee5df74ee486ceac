"""`--label-column`: a record's right answer, and the text that goes with it."""

import json
import math
from collections.abc import Sequence
from typing import Any

from ckpt_run.records import columns, words
from ckpt_run.records.errors import BadRow
from ckpt_run.records.recognition import Record, utf8
from manifest_common.artifacts.rows import TEXT_KEYS

NO_LABEL = -1  # as the datasets library writes it


class ClassNumber(int):
    """A label in a file that names its classes."""

    names: Sequence[Any]

    def __new__(cls, number: int, names: Sequence[Any]) -> "ClassNumber":
        self = super().__new__(cls, number)
        self.names = names
        return self

    @property
    def name(self) -> str:
        if self == NO_LABEL:
            raise BadRow(f"the class {NO_LABEL} stands for no label")
        if not 0 <= self < len(self.names):
            raise BadRow(f"the label {self} is none of the file's {len(self.names):,} classes")
        return str(self.names[self])


def label_from_cell(cell: str) -> Any:
    """A table's label as JSON would have had it. `007` and `1.10` stay names."""
    text = cell.strip()
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_number = type(value) in (int, float) and repr(value) == text and abs(value) < 2**63
    return value if is_number or isinstance(value, list) else text


def labelled_fields(
    row: Any, column: str, records: Sequence[Record], names: Sequence[str] = ()
) -> dict[str, Any]:
    """What a labelled row holds beside its ids. With the text, any tokenizer can be judged.

    `names` are those of the class numbers.
    """
    if len(records) > 1:
        raise BadRow("this row gives several records and one label; name one with --text-column")
    value = columns.lookup(row, column)
    value = value.tolist() if hasattr(value, "tolist") else value
    if records[0].words:
        value = words.tags_of(value, records[0].words)
    label = label_from_cell(value) if isinstance(value, str) else value
    if columns.is_missing(label) or label == "":
        raise BadRow(f"the label in {column!r} is blank")
    if not all(map(_is_plain, label if isinstance(label, list | tuple) else [label])):
        raise BadRow(f"a label is a name, a number or a list of them, not {value!r:.40}")
    fields = _label_fields(_named(label, names) if names else label)
    utf8(json.dumps(fields["label"], ensure_ascii=False))
    content = records[0].content
    if isinstance(content, str):
        return fields | {TEXT_KEYS[0]: content}
    if isinstance(content, tuple):
        return fields | dict(zip(TEXT_KEYS, content, strict=True))
    return fields


def _named(label: Any, names: Sequence[str]) -> Any:
    if isinstance(label, list):
        return [_named(each, names) for each in label]
    if isinstance(label, str) or label != int(label):
        raise BadRow(f"--label-names is for class numbers, and this label is {label!r:.40}")
    return ClassNumber(int(label), names)


def _label_fields(label: Any) -> dict[str, Any]:
    """A class goes by its name. Its number is kept for a model that has other names or none."""
    if isinstance(label, ClassNumber):
        return {"label": label.name, "label_number": int(label)}
    if isinstance(label, list) and label and all(isinstance(each, ClassNumber) for each in label):
        return {"label": [each.name for each in label], "label_number": list(map(int, label))}
    return {"label": label}


def _is_plain(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**63)
