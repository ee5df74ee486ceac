"""`--label-column`: a record's right answer, and the text that goes with it."""

import json
import math
from collections.abc import Sequence
from typing import Any

from ckpt_run.records import columns
from ckpt_run.records.errors import BadRow
from ckpt_run.records.recognition import Record, utf8
from manifest_common.artifacts.rows import TEXT_KEYS, label_from_cell


def labelled_fields(row: Any, column: str, records: Sequence[Record]) -> dict[str, Any]:
    """What a labelled row holds beside its ids. With the text, any tokenizer can be judged."""
    if len(records) > 1:
        raise BadRow("this row gives several records and one label; name one with --text-column")
    value = columns.lookup(row, column)
    value = value.tolist() if hasattr(value, "tolist") else value
    label = label_from_cell(value) if isinstance(value, str) else value
    if columns.is_missing(label) or label == "":
        raise BadRow(f"the label in {column!r} is blank")
    if not all(map(_is_plain, label if isinstance(label, list | tuple) else [label])):
        raise BadRow(f"a label is a name, a number or a list of them, not {value!r:.40}")
    utf8(json.dumps(label, ensure_ascii=False))
    content = records[0].content
    texts = [content] if isinstance(content, str) else content if type(content) is tuple else ()
    return {"label": label, **dict(zip(TEXT_KEYS, texts, strict=False))}


def _is_plain(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**63)
