"""An embedder or a reranker, judged on finding the passages that answer each query.

An embedder reads each distinct text once. Texts and vectors wait in temporary files, and are
searched a block at a time. A passage with the query's own text does not count unless it is judged,
and equal scores go by a hash of the passage.
"""

from __future__ import annotations

import hashlib
import json
import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt_run.measuring import ranking
from ckpt_run.measuring.labelled_rows import Labelled, built_length, tokenized
from ckpt_run.measuring.task_metrics import Grader, LeadingMetric, Reading, TaskMetric, share_right
from ckpt_run.metrics import Array
from ckpt_run.model.searching import Prompts, SearchSettings
from manifest_common import Row
from manifest_common.artifacts.rows import Rows
from manifest_common.errors import InputError
from manifest_common.terminal.console import note, warn

if TYPE_CHECKING:
    from ckpt_run.tokenizer.texts import TextEncoder

_RIVALS = 20  # passages that keywords find for a query, where it does not meet them all
_MANY_ROWS = 20_000


@dataclass(frozen=True)
class SearchMetric(LeadingMetric):
    """`rows` counts queries. `passages` counts those that an embedder searches, or the pairs that
    a reranker scores. `prompts` are an embedder's."""

    passages: int
    prompts: Prompts | None

    def counted(self) -> str:
        ranked = "passages" if self.prompts else "pairs"
        return f"{self.rows:,} queries, {self.passages:,} {ranked}"

    def table_rows(self) -> list[tuple[str, object]]:
        rows = super().table_rows()
        if self.prompts and (self.prompts.query or self.prompts.passage):
            rows.append(("prompts", f"{self.prompts.query!r} and {self.prompts.passage!r}"))
        return rows


def is_search(rows: Labelled) -> bool:
    return isinstance(rows[0].label, Mapping) if isinstance(rows, Rows) else rows.is_search


class _Corpus:
    """Distinct texts, kept in a file. Each is known by a hash, whose order also breaks ties: by
    the data's order, a model that scores all alike would rank the relevant passage first."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[int, int] = {}

    @staticmethod
    def key(text: str) -> int:
        return int.from_bytes(hashlib.blake2b(json.dumps(text).encode(), digest_size=8).digest())

    def add(self, text: str) -> int:
        if (key := self.key(text)) not in self._places:
            self._places[key] = self._file.tell()
            self._file.write(json.dumps(text).encode() + b"\n")
        return key

    def text(self, key: int) -> str:
        self._file.seek(self._places[key])
        return str(json.loads(self._file.readline()))

    def all_keys(self) -> list[int]:
        return sorted(self._places)


class Searches:
    """The first `count` queries that have a relevant passage, and all passages."""

    def __init__(self, rows: Labelled, count: int | None) -> None:
        self._rows, self._corpus = rows, _Corpus()
        judged: dict[str, dict[int, float]] = {}
        prompts: dict[str, str | None] = {}
        for number, row in enumerate(rows, 1):
            label = _checked(row, f"{rows.name}, row {number}")
            if prompts.setdefault(label["role"], label["prompt"]) != label["prompt"]:
                raise InputError(f"{rows.name}, row {number}: its prompt is not the earlier rows'")
            if label["role"] == "query":
                continue
            key = self._corpus.add(row.texts[-1])
            if label["query"]:
                own = judged.setdefault(label["query"], {})
                own[key] = max(own.get(key, 0.0), label["relevance"])
        self._prompts = Prompts(prompts.get("query"), prompts.get("passage"))
        self._keys = self._corpus.all_keys()

        answered = [(query, own) for query, own in judged.items() if any(own.values())]
        if not any(len(own) < len(self._keys) or len({*own.values()}) > 1 for _, own in answered):
            raise InputError(
                f"{rows.name} needs a query with a relevant passage, and a passage that is less so"
            )
        if unanswered := len(judged) - len(answered):
            note(f"{unanswered:,} of {len(judged):,} queries are left out: no passage is relevant")
        self._judged, self._sampled = dict(answered[:count]), count is not None

    def for_embedder(self, models: Sequence[SearchSettings], given: Prompts) -> Grader:
        """Every query searches all passages. A sample searches those judged for it, and rivals."""
        queries, keys = list(self._judged), self._keys
        if self._sampled:
            keys = sorted(set().union(*self._judged.values(), *self._rivals(queries)))
        prompts, similarity = _prompts_for(given.over(self._prompts), models), models[0].similarity
        if similarity not in ranking.SIMILARITIES:
            raise InputError(f"the model has the unknown similarity {similarity!r}")
        self._note_size(len(queries) + len(keys))

        def texts() -> Iterator[tuple[list[str], str | None]]:
            yield from (([query], prompts.query) for query in queries)
            yield from (([self._corpus.text(key)], prompts.passage) for key in keys)

        def rank(vectors: Array) -> Iterator[list[int]]:
            asking, passages = vectors[: len(queries)], vectors[len(queries) :]
            found = ranking.nearest(asking, passages, similarity, ranking.DEPTH + 1)
            for query, numbers in zip(queries, found, strict=True):
                yield self._without_itself(query, (keys[at] for at in numbers if at >= 0))

        return Grader(
            lambda a, b: self._metric(rank(a), rank(b), len(keys), prompts),
            lambda encoder, length: self._reading(texts(), encoder, length),
        )

    def for_reranker(self) -> Grader:
        """A query ranks its own passages, and rivals too if all of those are relevant."""
        lists = {query: set(own) for query, own in self._judged.items()}
        lacking = [query for query, own in self._judged.items() if all(own.values())]
        for query, rivals in zip(lacking, self._rivals(lacking), strict=True):
            lists[query].update(rivals)
        candidates = {query: sorted(keys) for query, keys in lists.items()}
        pairs = sum(map(len, candidates.values()))
        self._note_size(pairs)

        def texts() -> Iterator[tuple[list[str], str | None]]:
            for query, keys in candidates.items():
                yield from (([query, self._corpus.text(key)], None) for key in keys)

        def rank(outputs: Array) -> Iterator[list[int]]:
            each = iter(outputs[:, 0].tolist())
            for keys in candidates.values():
                scores = dict(zip(keys, islice(each, len(keys)), strict=True))
                finite = (key for key in keys if math.isfinite(scores[key]))
                yield sorted(finite, key=lambda key: -scores[key])

        return Grader(
            lambda a, b: self._metric(rank(a), rank(b), pairs, None),
            lambda encoder, length: self._reading(texts(), encoder, length),
        )

    def _rivals(self, queries: Sequence[str]) -> Iterator[list[int]]:
        """For each query, the passages not judged for it that share most of its rare words."""
        if not queries:
            return
        most = _RIVALS + 1 + max(len(self._judged[query]) for query in queries)
        found = ranking.by_keywords(queries, map(self._corpus.text, self._keys), most)
        for query, numbers in zip(queries, found, strict=True):
            keys = self._without_itself(query, (self._keys[at] for at in numbers))
            yield [key for key in keys if key not in self._judged[query]][:_RIVALS]

    def _without_itself(self, query: str, keys: Iterable[int]) -> list[int]:
        """Where queries are passages too, as Quora's are, finding oneself does not count."""
        itself = self._corpus.key(query)
        return [key for key in keys if key != itself or key in self._judged[query]]

    def _reading(
        self, texts: Iterable[tuple[list[str], str | None]], encoder: TextEncoder, length: int
    ) -> Reading:
        length = built_length(self._rows, length)
        rows = (encoder.encode(each, length, prompt).row for each, prompt in texts)
        return Reading(tokenized(rows, self._rows, encoder))

    def _note_size(self, rows: int) -> None:
        if rows > _MANY_ROWS and not self._sampled:
            note(f"each model has {rows:,} rows to read; --samples N judges on N queries")

    def _metric(
        self,
        reference: Iterable[list[int]],
        candidate: Iterable[list[int]],
        passages: int,
        prompts: Prompts | None,
    ) -> TaskMetric:
        sides = [
            list(map(ranking.measures, side, self._judged.values()))
            for side in (reference, candidate)
        ]
        first, *others = (
            share_right(name, *(np.array([each[name] for each in side]) for side in sides))
            for name in sides[0][0]
        )
        beside = {metric.name: metric for metric in others}
        return SearchMetric(**vars(first), others=beside, passages=passages, prompts=prompts)


def _prompts_for(given: Prompts, models: Sequence[SearchSettings]) -> Prompts:
    """One pair for both models, which is the candidate's own unless another is given."""
    reference, candidate = (model.prompts for model in models)
    empty = Prompts("", "")
    used = given.over(candidate).over(reference).over(empty)
    if candidate != Prompts() and used != candidate.over(empty):
        warn(f"the prompts are {used.query!r} and {used.passage!r}, which are not the model's own")
    elif used != candidate.over(empty):
        note(
            "the model's files lack these prompts; an app gets them if `coreml-w8a8 convert` has "
            "--query-prompt and --passage-prompt"
        )
    return used


def _checked(row: Row, where: str) -> Mapping[str, Any]:
    label = row.label
    if (
        isinstance(label, Mapping)
        and row.texts
        and label.get("role") in ("query", "passage", "pair")
        and isinstance(label.get("query"), str)
        and isinstance(label.get("prompt", 0), str | None)
        and isinstance(label.get("relevance"), int | float)
        and 0 <= label["relevance"] < math.inf
    ):
        return label
    raise InputError(
        f"{where} is no query or passage; build all rows with `calib-data build --search`"
    )
