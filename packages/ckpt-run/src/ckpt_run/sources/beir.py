"""BEIR's corpus, queries and judgments, read as one source of queries with their passages."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ckpt_run.records import columns
from ckpt_run.records.errors import BadRow
from ckpt_run.records.options import ReadOptions
from ckpt_run.records.recognition import NumberedRows
from ckpt_run.records.search import grade_column, relevance_of, titled
from ckpt_run.sources.resolving import OpenSource, Part, format_of, open_source
from manifest_common import ToolError
from manifest_common.disk.files import StrPath, absolute
from manifest_common.disk.hashing import hash_file, tree_digest
from manifest_common.manifest import SUFFIX, Input
from manifest_common.terminal.console import note, warn

T = TypeVar("T")

_IDS = ("_id", "id", "docid", "doc_id", "pid", "qid", "query_id")
_BARE_JUDGMENT = re.compile(r"([^\t]+\t){2,3}-?[\d.]+|(\S+ +){3}-?\d+")
_QUERY_IDS = ("query-id", "query_id", "qid")
_PASSAGE_IDS = ("corpus-id", "corpus_id", "doc_id", "docid", "pid")


def open_sources(
    given: Sequence[StrPath | Iterable[Any]], options: ReadOptions
) -> list[OpenSource]:
    """A source for each of those given, or one for all if they are BEIR's three files."""
    paths = [Path(each) for each in given if isinstance(each, str | os.PathLike)]
    if len(given) == len(paths) == 3 and all(path.is_file() for path in paths):
        corpus, queries = (_named(paths, name) for name in ("corpus", "queries"))
        qrels = next(path for path in paths if path not in (corpus, queries))
        if corpus and queries and (options.search or "qrels" in f"{qrels.parent.name}{qrels.name}"):
            return [_Beir(corpus, queries, qrels, options)]
    return [_folder(each, options) or open_source(each, options) for each in given]


def is_beir(folder: Path) -> bool:
    return all(_member(folder, name) for name in ("corpus", "queries"))


def _folder(given: StrPath | Iterable[Any], options: ReadOptions) -> OpenSource | None:
    if not (isinstance(given, str | os.PathLike) and given and is_beir(folder := Path(given))):
        return None
    corpus, queries = _member(folder, "corpus"), _member(folder, "queries")
    qrels = _named(_data_files(folder), "qrels")
    splits = {_stem(path): path for path in _data_files(folder / "qrels")}
    if not (corpus and queries and (qrels or splits or options.search)):
        return None
    if not qrels:
        usual = ("test", "dev", "train") if options.search else ("train", "dev", "test")
        wanted = [options.split] if options.split else usual
        if not (qrels := next(filter(None, map(splits.get, wanted)), None)):
            others = f"; pass --split {' or '.join(splits)}" if splits else ""
            raise ToolError(f"{folder} has no judgments in qrels/{wanted[0]}.tsv{others}")
        if len(splits) > 1 and not options.split:
            note(f"the judgments are those of qrels/{qrels.name}")
    source = _Beir(corpus, queries, qrels, options)
    source.path, source.name = folder, absolute(folder).name
    if qrels.parent != folder:
        source.applied.add("split")
    return source


def _data_files(folder: Path) -> list[Path]:
    found = sorted(folder.glob("*"))
    return [p for p in found if p.is_file() and format_of(p) and not p.name.endswith(SUFFIX)]


def _member(folder: Path, name: str) -> Path | None:
    """Such as `corpus.jsonl` or, as the Hub keeps it, the one file in `corpus/`."""
    within = _data_files(folder / name)
    return _named(_data_files(folder), name) or (within[0] if len(within) == 1 else None)


def _stem(path: Path) -> str:
    return path.name.lower().partition(".")[0].removesuffix("-00000-of-00001")


def _named(paths: Iterable[Path], stem: str) -> Path | None:
    return next((path for path in paths if _stem(path) == stem), None)


class _Beir(OpenSource):
    """The judgments and their queries are held in memory, and the corpus passes once."""

    def __init__(self, corpus: Path, queries: Path, qrels: Path, options: ReadOptions) -> None:
        super().__init__()
        options.refuse(
            "text_column", "label_column", "format", because="does not apply to BEIR's files"
        )
        self.name, self._options = corpus.name, replace(options, split=None)
        self._corpus, self._queries, self._qrels = corpus, queries, qrels

    @property
    def paths(self) -> list[Path]:
        return [self._corpus, self._queries, self._qrels]

    def describe(self, role: str) -> Input:
        digests = {str(number): hash_file(path) for number, path in enumerate(self.paths)}
        return Input(role, sha256=tree_digest(digests).sha256)

    def parts(self) -> Iterator[Part]:
        judged = self._judgments()
        for part in self._parts_of(self._corpus):
            yield Part(part.name, part.unit, self._joined(part.rows, judged))

    def _parts_of(self, path: Path) -> Iterator[Part]:
        source = open_source(path, self._options)
        if path == self._qrels and format_of(path) in ("tsv", "text", None):
            # A table's reader cannot tell ids from a header, and might drop the first judgment.
            lines = open_source(path, replace(self._options, format="text"))
            first = next((row for part in lines.parts() for _, row in part.rows), "")
            source = lines if _BARE_JUDGMENT.fullmatch(str(first).strip()) else source
        yield from source.parts()
        self.applied |= source.applied

    def _judgments(self) -> dict[str, list[tuple[str, float]]]:
        """For a passage's id, the text of each query and its relevance to that."""
        grades = dict(self._each(self._qrels, _judgment))
        asked = {query for query, _ in grades}
        queries = {key: text for key, text in self._each(self._queries, _entry) if key in asked}
        self._require_most(asked - queries.keys(), len(asked), "queries", self._queries)
        judged = defaultdict(list)
        for (query, passage), grade in grades.items():
            if queries.get(query):
                judged[passage].append((queries[query], grade))
        return dict(judged)

    def _each(self, path: Path, read: Callable[[Any], T]) -> Iterator[T]:
        for part in self._parts_of(path):
            for line, row in part.rows:
                try:
                    yield read(row)
                except BadRow as problem:
                    raise ToolError(f"{part.where(line)}: {problem}") from None

    def _joined(
        self, rows: NumberedRows, judged: dict[str, list[tuple[str, float]]]
    ) -> NumberedRows:
        missing = set(judged)
        for line, row in rows:
            try:
                key, text = _entry(row)
            except BadRow as problem:
                yield line, problem
                continue
            missing.discard(key)
            for query, grade in judged.get(key) or [("", 0.0)]:
                yield line, {"query": query, "passage": {"text": text, "relevance": grade}}
        self._require_most(missing, len(judged), "passages", self._corpus)

    def _require_most(self, missing: set[str], total: int, kind: str, path: Path) -> None:
        """Some of BEIR's own sets lack a few."""
        if not total:
            raise ToolError(f"{self._qrels} holds no judgments")
        if not missing:
            return
        problem = (
            f"{path} lacks {len(missing):,} of the {total:,} {kind} that {self._qrels.name} "
            f"judges, such as {min(missing)!r:.40}"
        )
        if 2 * len(missing) > total:
            raise ToolError(f"{problem}; are these the files of one set?")
        warn(f"{problem}; they are left out")


def _fields(row: Any) -> dict[str, Any]:
    if isinstance(row, BadRow):
        raise row
    cells = row.split("\t" if "\t" in row else None) if isinstance(row, str) else row
    if isinstance(cells, list):
        return {str(number): cell for number, cell in enumerate(cells, 1)}
    if not isinstance(cells, Mapping):
        raise BadRow(f"expected columns, found {row!r:.40}")
    return {columns.fold(name).replace(" ", "-"): cell for name, cell in cells.items()}


def _cell(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    if name := next((name for name in names if name in row), None):
        return row[name]
    raise BadRow(f"no column {names[0]!r}; the row has {columns.listing(row)}")


def _id(value: Any) -> str:
    """One file may have as a number, even as 7.0, what another has as text."""
    text = str(value).strip()
    return text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text


def _entry(row: Any) -> tuple[str, str]:
    fields = _fields(row)
    text = columns.as_text(_cell(fields, ("text", "query", "contents", "2")))
    return _id(_cell(fields, (*_IDS, "1"))), titled(columns.as_text(fields.get("title")), text)


def _judgment(row: Any) -> tuple[tuple[str, str], float]:
    """TREC's form has no header, and a column to ignore after the query's."""
    fields = _fields(row)
    passage, grade = ("3", "4") if "4" in fields else ("2", "3")
    ids = _id(_cell(fields, (*_QUERY_IDS, "1"))), _id(_cell(fields, (*_PASSAGE_IDS, passage)))
    if len(fields) == 2:  # only the relevant passages are listed
        return ids, 1.0
    return ids, relevance_of(_cell(fields, (grade_column(fields) or "score", grade)))
