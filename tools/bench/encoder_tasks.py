"""A tagger's and a reranker's bundle at their jobs, against transformers called directly.

The scoring is written out here, so that it shares nothing with `coreml-run compare`.
"""

import csv
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from harness import Bench
from results import Result, figure

from coreml_run import load, run_row, token_layout

TAGGER = "dslim/bert-base-NER"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_CANDIDATES = 20


def entity_f1(bench: Bench, bundle: Path, sentences: int = 400) -> Iterator[Result]:
    """Against the original's own entities, on evenly spaced sentences of WikiText `test`."""
    lines = bench.file("wikitext2-raw-test.txt").read_text("utf-8").splitlines()
    prose = (line.strip() for line in lines if not line.startswith(" ="))
    texts = [text for line in prose for text in re.split(r"(?<= \.) ", line) if len(text) > 20]
    tokenizer = transformers.AutoTokenizer.from_pretrained(TAGGER)
    length, names = token_layout(bundle).context, _config(TAGGER).id2label
    chosen = _spaced(texts, sentences)
    rows = [tokenizer(text, truncation=True, max_length=length) for text in chosen]

    def entities(tags: list[list[int]]) -> set[tuple[int, int, int, str]]:
        found = set()
        for number, (row, classes) in enumerate(zip(rows, tags, strict=True)):
            words = row.word_ids()
            firsts = [words.index(word) for word in dict.fromkeys(words) if word is not None]
            found |= {(number, *span) for span in _chunks([names[classes[at]] for at in firsts])}
        return found

    def classes(logits: Any) -> list[int]:
        return logits.argmax(-1).tolist()

    kind, ours = transformers.AutoModelForTokenClassification, load(bundle)
    theirs = entities(_original(TAGGER, kind, rows, classes))
    found = entities([classes(run_row(ours, dict(row))) for row in rows])
    kept = len(theirs & found)
    detail = f"{kept} of {len(theirs)} entities kept, {len(found) - kept} others"
    f1 = 2 * kept / (len(theirs) + len(found))
    yield Result("Entity F1", f1, at_least=0.98, detail=detail)


def reranker_ndcg(bench: Bench, bundle: Path, queries: int = 154) -> Iterator[Result]:
    """Each `test` query of banking77 ranks the 20 of `train` that share most of its words."""
    lists = intent_lists(bench, queries)
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    length = token_layout(bundle).context
    rows = [
        tokenizer(each["query"], passage, truncation=True, max_length=length)
        for each in lists
        for passage in each["passages"]
    ]

    def ndcg(scores: Sequence[float]) -> Any:
        ranked = zip(lists, np.reshape(scores, (len(lists), -1)), strict=True)
        return np.array([_ndcg(each["labels"], own) for each, own in ranked])

    kind, ours = transformers.AutoModelForSequenceClassification, load(bundle)
    theirs = ndcg(_original(RERANKER, kind, rows, lambda logits: logits.item()))
    found = ndcg([run_row(ours, dict(row)).item() for row in rows])
    drop, error = 100 * (theirs - found).mean(), 100 * (theirs - found).std() / len(lists) ** 0.5
    was = figure(100 * theirs.mean())
    yield Result("Points of nDCG@10 lost", float(drop), at_most=1, baseline=was)
    yield Result("Their standard error", float(error))


def intent_lists(bench: Bench, queries: int) -> list[dict[str, Any]]:
    """A passage is relevant if it has the query's intent. `compare --data` reads these records."""

    def read(split: str) -> list[tuple[str, str, set[str]]]:
        with bench.file(f"banking77-{split}.csv").open(encoding="utf-8", newline="") as file:
            intents = {row["text"].strip(): row["category"] for row in csv.DictReader(file)}
        return [(text, i, set(re.findall(r"\w+", text.lower()))) for text, i in intents.items()]

    passages, lists = read("train"), []
    for query, intent, words in _spaced(read("test"), queries):
        shared = [-len(words & own) / len(words | own) for _, _, own in passages]
        nearest = [passages[at] for at in np.argsort(shared, kind="stable")[:_CANDIDATES]]
        if any(labels := [int(own == intent) for _, own, _ in nearest]):
            lists.append({"query": query, "passages": [p[0] for p in nearest], "labels": labels})
    return lists


def _spaced(items: list[Any], count: int) -> list[Any]:
    return items[:: len(items) // count][:count]


def _config(name: str) -> Any:
    return transformers.AutoConfig.from_pretrained(name)


@torch.no_grad()
def _original(name: str, kind: Any, rows: list[Any], keep: Callable[[Any], Any]) -> list[Any]:
    """What `keep` takes of each row's logits."""
    model = kind.from_pretrained(name).float()
    inputs = ({key: torch.tensor([ids]) for key, ids in row.items()} for row in rows)
    return [keep(model(**each).logits[0]) for each in inputs]


def _chunks(tags: list[str]) -> list[tuple[int, int, str]]:
    found: list[tuple[int, int, str]] = []
    for at, tag in enumerate(tags):
        if tag.startswith("I-") and found and found[-1][1:] == (at, tag[2:]):
            found[-1] = (found[-1][0], at + 1, tag[2:])
        elif tag != "O":
            found.append((at, at + 1, tag[2:]))
    return found


def _ndcg(labels: list[int], scores: Any) -> float:
    def gain(ordered: Sequence[int]) -> float:
        return sum(label / math.log2(rank + 2) for rank, label in enumerate(ordered[:10]))

    order = np.argsort(-scores, kind="stable")
    return gain([labels[at] for at in order]) / gain(sorted(labels, reverse=True))
