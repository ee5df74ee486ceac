"""Queries with their passages, and words with their tags, in the shapes that data sets have."""

import json

import pytest
from calib_fixtures import decoded, jsonl, write, write_bert

from calib_data import build, prepare
from manifest_common import ToolError

JUDGED = [("lost", "my card", 1.0), ("lost", "a b", 0.0)]
SHAPES = {
    "triplet": [{"Anchor": "lost", "positive": "my card", "negative": "a b"}],
    "lists": [{"query": "lost", "pos": ["my card"], "neg": ["a b"], "neg_scores": [0.5]}],
    "numbered": [{"query": "lost", "answer": "my card", "negative_1": "a b", "negative_2": None}],
    "bare": [["lost", "my card", "a b"]],
    "labelled": [
        {"query": "lost", "passage": "my card", "label": True},
        {"query": "lost", "passage": "a b", "label": "0"},
    ],
    "tevatron": [
        {
            "query": "lost",
            "positive_passages": [{"docid": "7", "title": "my", "text": "card"}],
            "negative_passages": [{"docid": "8", "title": "", "text": "a b"}],
        }
    ],
    "ms marco": [
        {
            "answers": ["a card that is lost"],
            "passages": {"is_selected": [1, 0], "passage_text": ["my card", "a b"]},
            "query": "lost",
        }
    ],
    "cells": [{"query": "lost", "passages": "['my card'\n 'a b']", "scores": "[1 0]"}],
}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = write_bert(tmp_path_factory.mktemp("embedder"))
    write(folder / "modules.json", '[{"type": "sentence_transformers.models.Pooling", "path": ""}]')
    write(folder / "config_sentence_transformers.json", '{"prompts": {"query": "q "}}')
    return folder


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = write_bert(tmp_path_factory.mktemp("reranker"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
    return write(folder / "config.json", json.dumps(config)).parent


def judged(rows):
    texts = [(row["label"], row.get("text_pair", row["text"])) for row in rows]
    return [(of["query"], text, of["relevance"]) for of, text in texts if of["role"] != "query"]


def shown(rows):
    return [text.removeprefix("[CLS] ").removesuffix(" [SEP]") for text in decoded(rows)]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_judgments(embedder, reranker, shape):
    rows = prepare(SHAPES[shape], embedder, search=True, passage_prompt="p ")
    assert judged(rows) == JUDGED and shown(rows) == ["q lost", "p my card", "p a b"]
    rows = prepare(SHAPES[shape], reranker, search=True)
    assert judged(rows) == JUDGED and shown(rows) == ["lost [SEP] my card", "lost [SEP] a b"]


def test_calibration_rows_are_what_the_model_reads_and_hold_no_text(embedder, reranker, tmp_path):
    rows = prepare(SHAPES["triplet"], embedder)
    assert shown(rows) == ["q lost", "my card", "a b"] and "text" not in rows[0]
    assert len(prepare(SHAPES["triplet"], reranker)) == 2
    assert shown(prepare(["my card"], embedder, query_prompt="e ")) == ["e my card"]
    test = write(tmp_path / "test.jsonl", jsonl([{"query": "lost", "positive": "a b"}]))
    assert shown(prepare(SHAPES["triplet"], embedder, exclude=test)) == ["my card"]


@pytest.mark.parametrize(
    "qrels", ["query-id\tcorpus-id\tscore\nq\t1\t2\n", "q 0 1 2\n", "q\t1\t2\n"]
)
def test_beir_as_a_folder_or_as_three_files(embedder, tmp_path, qrels):
    (folder := tmp_path / "set" / "qrels").mkdir(parents=True)
    corpus = [{"_id": 1, "title": "my", "text": "card"}, {"_id": 2, "title": "", "text": "a b"}]
    files = [
        write(folder / "dev.tsv", qrels),
        write(folder.with_name("corpus.jsonl"), jsonl(corpus)),
        write(folder.with_name("queries.jsonl"), jsonl([{"_id": "q", "text": "lost"}])),
    ]
    for data in (folder.parent, files):
        rows = prepare(data, embedder, search=True)
        assert judged(rows) == [("lost", "my card", 2), ("", "a b", 0)]
    with pytest.raises(ToolError, match="pass --split dev"):
        prepare(folder.parent, embedder, search=True, split="train")
    with pytest.raises(ToolError, match="input"):
        build(files, embedder, files[2], search=True, force=True)


def test_beir_as_the_hub_keeps_it_and_without_scores(embedder, tmp_path):
    tables = {
        "corpus": [{"_id": "1", "text": "my card"}, {"_id": "2", "text": "a b"}],
        "queries": [{"_id": "q", "text": "lost"}],
        "qrels": [{"query-id": "q", "corpus-id": "1"}],
    }
    for name, rows in tables.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name / "train-00000-of-00001.jsonl", jsonl(rows))
    rows = prepare(tmp_path, embedder, search=True)
    assert judged(rows) == [("lost", "my card", 1), ("", "a b", 0)]


def test_a_column_that_may_hold_the_relevance_is_named_or_left_out(embedder):
    data = [{"idx": 1, "year": 1999, "query": "lost", "passage": "a b", "gold": 0}]
    assert judged(prepare(data, embedder, search=True, label_column="gold")) == [JUDGED[1]]
    assert judged(prepare(data, embedder, search=True, ignore_column="gold"))[0][2] == 1


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"text": "lost"}, {}, "this row has 'text'"),
        ({"query": "a", "passage": "b", "label": "high"}, {}, "relevance is a number"),
        ({"query": "a", "docs": ["b", "c"], "labels": [1]}, {}, "1 values in 'labels' for 2"),
        ({"query": " ", "positive": "b"}, {}, "the query in 'query' is blank"),
        ({"query": "a", "positive": 7}, {}, "expected text"),
        ({"query": "a", "positive": "b", "wrong": "this one is not right"}, {}, "'wrong' holds"),
        ({"id": 0, "query": "a", "passage": "b", "gold": "0"}, {}, "'gold' may say which"),
        ({"query": "a", "docs": ["b", "c"], "right_ids": [1]}, {}, "'right_ids' may say which"),
        ({"q": "a", "p": "b", "ok": True}, {"text_column": "q,p"}, "'ok' may say which"),
        ({"query": "a", "positive": "b"}, {"samples": 1}, "give --samples to compare"),
    ],
)
def test_what_is_no_search_is_refused(embedder, row, options, message):
    with pytest.raises(ToolError, match=message):
        prepare([row], embedder, search=True, **options)


def test_words_keep_their_tags(bert):
    data = [{"tokens": ["my", " ", "lost card"], "pos_tags": [4, 5, 6], "ner_tags": [0, 0, 1]}]
    assert shown(prepare(data, bert)) == ["my lost card"]
    (row,) = prepare(data, bert, label_column="ner_tags", label_names="O,B-X")
    assert (row["text"], row["label"], row["label_number"]) == (
        "my lost\xa0card",
        ["O", "B-X"],
        [0, 1],
    )
    with pytest.raises(ToolError, match="the label 1 is none of"):
        prepare(data, bert, label_column="ner_tags", label_names="O")
