"""A query with its passages: a pair, a triplet, or a list with the relevance of each."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from ckpt_run.records import columns
from ckpt_run.records.errors import BadRow
from ckpt_run.records.layouts import ANSWERS, Layouts
from ckpt_run.records.options import ReadOptions

QUERIES = ("query", "question", "anchor")
_PASSAGES = (
    "passage", "passages", "document", "documents", "doc", "docs", "context", "contexts",
    "candidates", "answer",
)  # fmt: skip
# These names say nothing of search, so they count only where it is asked for.
_PLAIN_QUERIES = ("sentence1", "question1", "text", "1")
_PLAIN_PASSAGES = ("sentence2", "question2", "text_pair", "text", "content", "2")
_GRADES = (
    "relevance", "relevant", "is_relevant", "rel", "is_selected", "is_duplicate", "label", "labels",
    "grade", "rating", "score", "scores",
)  # fmt: skip
_SUCH = r"([_ ]?(passage|document|doc|ctx|context|text)s?)?([_ ]?\d+)?"
_POSITIVE = re.compile(rf"(pos|positives?|relevant(?=_[a-z])){_SUCH}")
_NEGATIVE = re.compile(rf"(hard[_ ]?)?(neg|negatives?){_SUCH}")
_ROW_NUMBER = re.compile(r"1?|.*(id|idx|index|index_level_\d+__)|unnamed.*")
_TOP_GRADE = 5
_TRUTHS = {"false": 0.0, "no": 0.0, "true": 1.0, "yes": 1.0}


class SearchLabel(TypedDict):
    """The `label` of a row that is a query, a passage, or both as a reranker's pair."""

    role: Literal["query", "passage", "pair"]
    query: str  # empty for a passage that is judged for none
    relevance: float
    prompt: str | None  # only one that the user gave


@dataclass(frozen=True)
class Search:
    query: str
    passages: list[tuple[str, float]]
    """Each with its relevance, which is above 0 if it answers the query."""


@dataclass(frozen=True)
class SearchColumns:
    query: str
    passages: dict[str, float | None]
    """The relevance of each column's passages, or None where `grades` has it."""
    grades: str | None = None
    title: str | None = None

    @property
    def names(self) -> list[str]:
        return [self.query, *self.passages, *filter(None, (self.grades, self.title))]

    def read(self, row: Mapping[str, Any], as_text: Callable[[Any], str]) -> Search:
        found: list[tuple[str, float]] = []
        for name, relevance in self.passages.items():
            items = _items(columns.lookup(row, name))
            grades = self._grades(row, items) if relevance is None else [relevance] * len(items)
            for item, grade in zip(items, grades, strict=True):
                title, text = row.get(self.title or ""), item
                if isinstance(item, Mapping):
                    title, text = item.get("title"), _text_of(item)
                if text := titled(as_text(title), as_text(text)):
                    found.append((text, grade))
        query = as_text(columns.lookup(row, self.query))
        if not query and any(grade for _, grade in found):
            raise BadRow(f"the query in {self.query!r} is blank")
        return Search(query, found)

    def _grades(self, row: Mapping[str, Any], items: list[Any]) -> list[float]:
        if self.grades is None:
            return [_own_grade(item) for item in items]
        cell = columns.lookup(row, self.grades)
        given = [cell] if (listed := columns.as_list(cell)) is None else listed
        if items and len(given) != len(items):
            raise BadRow(f"{len(given):,} values in {self.grades!r} for {len(items):,} passages")
        return list(map(relevance_of, given[: len(items)]))


class SearchReader:
    """Reads the rows of one file. Unless --search asks for it, a row in doubt is left to others."""

    def __init__(self, options: ReadOptions, layouts: Layouts, remarks: dict[str, None]) -> None:
        self._options, self._layouts, self._remarks = options, layouts, remarks
        self._known: dict[tuple[str, ...], SearchColumns | None] = {}

    def read(self, row: Mapping[str, Any], as_text: Callable[[Any], str]) -> Search | None:
        if (key := tuple(row)) not in self._known:
            if len(self._known) > 1024:
                self._known.clear()
            self._known[key] = self._columns(row)
        found = self._known[key]
        if not self._options.search:
            with suppress(BadRow):
                if found and (search := found.read(row, as_text)).passages:
                    return search
            return None
        if found is None:
            raise BadRow(
                "--search reads `query` with `positive` and perhaps `negative`, or BEIR's files, "
                f"and this row has {columns.listing(row)}; name others with "
                "--text-column QUERY,PASSAGE"
            )
        return found.read(row, as_text)

    def _columns(self, row: Mapping[str, Any]) -> SearchColumns | None:
        asked, grades = self._options.search, self._options.label_column
        if named := self._options.text_column:
            chosen = SearchColumns(named[0], {named[1]: None}, grades or grade_column(row))
            return _with_no_unread_grades(chosen, row)
        if (found := find_columns(row, asked, grades)) is None:
            return None
        others = self._layouts.other_texts(row, found.names)
        if not asked and (others or "answer" in found.passages):  # that may well be a chat
            return None
        if unknown := [name for name in others if name not in ANSWERS]:
            raise BadRow(
                f"the column {unknown[0]!r} holds text too; leave it out with --ignore-column"
            )
        if others or found.grades:
            self._remarks[f"the search is read from {columns.listing(found.names)}"] = None
        return _with_no_unread_grades(found, row) if asked else found


def _with_no_unread_grades(found: SearchColumns, row: Mapping[str, Any]) -> SearchColumns:
    """Or all passages would count as relevant, and any ranking of them as perfect."""
    if found.grades is None and None in found.passages.values():
        for name, cell in row.items():
            if name not in found.names and _may_be_grades(name, cell):
                raise BadRow(
                    f"the column {name!r} may say which passages are relevant; name it with "
                    "--label-column if it has a number for each, or leave it out with "
                    "--ignore-column"
                )
    return found


def _may_be_grades(name: str, cell: Any) -> bool:
    if (listed := columns.as_list(cell)) is not None:
        return bool(listed) and not math.isnan(_number(listed[0]))
    return not _ROW_NUMBER.fullmatch(name) and abs(_number(cell)) <= _TOP_GRADE


def find_columns(row: Mapping[str, Any], asked: bool, grades: str | None) -> SearchColumns | None:
    """`row` has folded names. `asked` is --search, and `grades` is the column that it names."""
    query = _first(row, QUERIES + _PLAIN_QUERIES if asked else QUERIES)
    rest = [name for name in row if name != query]
    passages: dict[str, float | None] = {n: 1.0 for n in rest if _POSITIVE.fullmatch(n)}
    title = None
    if passages:
        if grades:  # as in triplets with a teacher's margin, which says nothing of relevance
            raise BadRow("positive and negative passages need no --label-column")
    elif name := _first(rest, _PASSAGES + _PLAIN_PASSAGES if asked else _PASSAGES):
        passages, grades = {name: None}, grades or grade_column(row)
        title = "title" if "title" in row else None
    if query is None or not passages:
        return None
    passages |= {name: 0.0 for name in rest if _NEGATIVE.fullmatch(name)}
    if query == "1" and "3" in row and not grades:  # a table with no header, or a bare list
        if math.isnan(_number(row["3"])):
            passages |= {name: 0.0 for name in rest if name.isdecimal() and name != "2"}
        else:
            grades = "3"
    return SearchColumns(query, passages, grades, title)


def grade_column(row: Mapping[str, Any]) -> str | None:
    return _first(row, _GRADES)


def titled(title: str, text: str) -> str:
    """As BEIR joins them."""
    return f"{title} {text}" if title and text else title or text


def relevance_of(value: Any) -> float:
    if not math.isfinite(number := _number(value)):
        raise BadRow(f"a passage's relevance is a number, such as 1 or 0, not {value!r:.40}")
    return max(number, 0.0)


def _number(value: Any) -> float:
    try:
        return float(_TRUTHS.get(columns.fold(value), value))
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _first(present: Any, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in present), None)


def _items(cell: Any) -> list[Any]:
    if isinstance(cell, Mapping) and (texts := columns.as_list(_text_of(cell))) is not None:
        # The datasets library turns a list of objects into an object of lists, as in MS MARCO.
        lists = {key: columns.as_list(values) or [] for key, values in cell.items()}
        whole = {key: values for key, values in lists.items() if len(values) == len(texts)}
        return [dict(zip(whole, each, strict=True)) for each in zip(*whole.values(), strict=True)]
    items = columns.as_list(cell)
    is_prose = isinstance(cell, str) and not all(isinstance(x, str | dict) for x in items or ())
    if items is None or is_prose:  # such as "[1]"
        return [] if columns.is_missing(cell) or cell == "" else [cell]
    return items


def _text_of(passage: Mapping[str, Any]) -> Any:
    if name := _first(passage, ("text", "passage_text", "content", *_PASSAGES)):
        return passage[name]
    raise BadRow(f"a passage has no 'text', but {columns.listing(passage)}")


def _own_grade(item: Any) -> float:
    name = grade_column(item) if isinstance(item, Mapping) else None
    return relevance_of(item[name]) if name else 1.0
