"""Ranking passages for queries, and the measures of a ranking, as trec_eval defines them."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ckpt_run.measuring.task_metrics import unit_vectors
from ckpt_run.metrics import Array

DEPTH = 10
_RECALL_DEPTHS = (1, 5, DEPTH)
_QUERY_BLOCK, _PASSAGE_BLOCK = 512, 2048
_K1, _B = 0.9, 0.4  # BM25's, as BEIR's baseline sets them
# In scripts that put no space between words, each character counts as one.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+")


def _distances(queries: Array, passages: Array, order: int) -> Array:
    return np.array([np.linalg.norm(passages - query, order, axis=1) for query in queries])


SIMILARITIES: dict[str, Callable[[Array, Array], Array]] = {
    "cosine": lambda a, b: np.nan_to_num(unit_vectors(a)) @ np.nan_to_num(unit_vectors(b)).T,
    "dot": lambda a, b: a @ b.T,
    "euclidean": lambda a, b: -_distances(a, b, 2),
    "manhattan": lambda a, b: -_distances(a, b, 1),
}
"""Each gives a [queries, passages] matrix, in which higher is closer."""


def nearest(queries: Array, passages: Array, similarity: str, count: int) -> Array:
    """Each query's best passages, best first; of equals, the first. -1 fills a short list.

    A vector that is not finite finds nothing, and is never found.
    """
    scores = np.full((len(queries), count), -np.inf)
    found = np.full(scores.shape, -1)
    for start in range(0, len(passages), _PASSAGE_BLOCK):
        block = np.asarray(passages[start : start + _PASSAGE_BLOCK])
        for first in range(0, len(queries), _QUERY_BLOCK):
            some = slice(first, first + _QUERY_BLOCK)
            with np.errstate(all="ignore"):
                similar = SIMILARITIES[similarity](queries[some], block)
            similar[~np.isfinite(queries[some]).all(1)] = -np.inf
            similar[:, ~np.isfinite(block).all(1)] = -np.inf
            for row in np.flatnonzero(similar.max(1) > scores[some, -1]):
                at = first + row
                closer = np.flatnonzero(similar[row] > scores[at, -1])
                joined = np.concatenate([scores[at], similar[row, closer]])
                best = _highest(joined, count)
                scores[at], found[at] = joined[best], np.append(found[at], start + closer)[best]
    return found


def _highest(scores: Array, count: int) -> Array:
    least = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    among = np.flatnonzero(scores >= least)
    return among[np.argsort(-scores[among], kind="stable")[:count]]


def by_keywords(queries: Sequence[str], passages: Iterable[str], count: int) -> Iterator[list[int]]:
    """Each query's best passages by BM25. Only the queries' own words are indexed."""
    asked = [_WORD.findall(query.casefold()) for query in queries]
    wanted = {word for words in asked for word in words}
    postings: dict[str, array[int]] = defaultdict(lambda: array("i"))  # passage, count, passage...
    lengths = array("i")
    for number, passage in enumerate(passages):
        counts = Counter(_WORD.findall(passage.casefold()))
        lengths.append(counts.total())
        for word in wanted.intersection(counts):
            postings[word].extend((number, counts[word]))
    damping = _K1 * (1 - _B + _B * np.array(lengths) / (np.mean(lengths) or 1))
    for words in asked:
        scores = np.zeros(len(lengths))
        for word in words:
            having, times = np.asarray(postings[word]).reshape(-1, 2).T
            rarity = np.log1p((len(lengths) - len(having) + 0.5) / (len(having) + 0.5))
            scores[having] += rarity * times / (times + damping[having])
        yield _highest(scores, count).tolist()


def measures(ranked: Sequence[int], judged: Mapping[int, float]) -> dict[str, float]:
    """Of one query, nDCG first. A passage's gain is its relevance."""
    gains = [judged.get(passage, 0.0) for passage in ranked[:DEPTH]]
    relevant = sorted(filter(None, judged.values()), reverse=True)
    hits = [rank for rank, gain in enumerate(gains, 1) if gain]
    return {
        f"ndcg@{DEPTH}": _discounted(gains) / _discounted(relevant[:DEPTH]),
        f"mrr@{DEPTH}": 1 / hits[0] if hits else 0.0,
        **{f"recall@{k}": sum(rank <= k for rank in hits) / len(relevant) for k in _RECALL_DEPTHS},
    }


def _discounted(gains: Sequence[float]) -> float:
    return float(np.sum(gains / np.log2(np.arange(len(gains)) + 2)))
