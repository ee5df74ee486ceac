"""A sentence that comes split into words, as a tagger's data does, and the tag of each word."""

import re
from typing import Any

from ckpt_run.records import columns
from ckpt_run.records.errors import BadRow

WORDS = ("tokens", "words")
TAGS = ("ner_tags", "ner", "ner_labels", "tags", "labels")


def words_in(cell: Any, tagged: bool) -> list[str] | None:
    """None for a cell that holds something else. Beside tags, spaces alone may set words apart."""
    items = columns.as_list(cell)
    if items is None:
        return cell.split() if tagged and isinstance(cell, str) else None
    if any(isinstance(item, list | dict) for item in items) or set(map(type, items)) == {int}:
        return None
    # A row's text is its words with a space between them, so a word must hold none.
    return [re.sub(r"\s+", "\xa0", columns.as_text(item).strip()) for item in items]


def sentence(words: list[str]) -> str:
    return " ".join(filter(None, words))


def tags_of(cell: Any, words: tuple[str, ...]) -> list[Any]:
    """One for each word of the `sentence`."""
    tags = columns.as_list(cell)
    if tags is None:
        tags = columns.as_text(cell).split()
    tags = [int(tag) if isinstance(tag, str) and tag.isdecimal() else tag for tag in tags]
    if len(tags) != len(words):
        raise BadRow(f"{len(tags):,} tags for {len(words):,} words")
    return [tag for tag, word in zip(tags, words, strict=True) if word]


def names_tags(column: str | None) -> bool:
    """Whether a label's column can only be meant for words. `tags` may be a text's topics."""
    name = columns.fold(column).replace(" ", "_")
    return name in TAGS[:3] or name.endswith("_tags")
