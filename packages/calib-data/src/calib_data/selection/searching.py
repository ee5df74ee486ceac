"""Queries and their passages as the records that an embedder or a reranker reads."""

from collections.abc import Iterator
from typing import Any

from calib_data.options import Options
from ckpt_run.model.searching import Prompts, Searcher, search_prompts, searcher_of
from ckpt_run.records.recognition import Record, record_of
from ckpt_run.records.search import Search, SearchLabel
from manifest_common.artifacts.rows import TEXT_KEYS
from manifest_common.model.source import ModelSource

Labelled = tuple[Record, dict[str, Any] | None]


class Splitter:
    """A reranker reads a query with each passage. An embedder reads each text by itself."""

    def __init__(self, searcher: Searcher, given: Prompts, saved: Prompts, labelled: bool) -> None:
        self._searcher, self._labelled = searcher, labelled
        self._given, self._prompts = given, given.over(saved)
        self._queries: set[str] = set()  # labelled rows may repeat, and these have no need to

    def records(self, search: Search) -> list[Labelled]:
        found = self._pairs(search) if self._searcher == "reranker" else self._apart(search)
        return [
            (record, _fields(record, label) if self._labelled else None) for record, label in found
        ]

    def _pairs(self, search: Search) -> Iterator[tuple[Record, SearchLabel]]:
        query = search.query
        for passage, relevance in search.passages:
            record = record_of((query, passage) if query else passage)
            record.parts, record.joined = (query,), bool(query)
            role: Any = "pair" if query else "passage"
            yield record, SearchLabel(role=role, query=query, relevance=relevance, prompt=None)

    def _apart(self, search: Search) -> Iterator[tuple[Record, SearchLabel]]:
        query = search.query
        if query and query not in self._queries:
            if self._labelled:
                self._queries.add(query)
            record = record_of(query)
            record.prompt = self._prompts.query or ""
            yield (
                record,
                SearchLabel(role="query", query=query, relevance=0.0, prompt=self._given.query),
            )
        for passage, relevance in search.passages:
            record = record_of(passage)
            record.prompt = self._prompts.passage or ""
            yield (
                record,
                SearchLabel(
                    role="passage", query=query, relevance=relevance, prompt=self._given.passage
                ),
            )


def _fields(record: Record, label: SearchLabel) -> dict[str, Any]:
    texts = record.content if isinstance(record.content, tuple) else (record.content,)
    return {"label": label, **dict(zip(TEXT_KEYS, texts, strict=False))}


def splitter_for(model: ModelSource, options: Options) -> Splitter | None:
    """Without --search, only for a model that searches, and columns that the user has not named."""
    given, searcher = Prompts(options.query_prompt, options.passage_prompt), searcher_of(model)
    if searcher == "reranker":
        options.refuse("query_prompt", "passage_prompt", because="is for an embedder")
    elif options.search or given != Prompts():
        searcher = "embedder"
    chosen = options.changed("text_column", "template", "label_column", "as_chat")
    if searcher is None or (chosen and not options.search):
        return None
    return Splitter(searcher, given, search_prompts(model), options.search)
