"""Rows say what they lack of the text, wherever they go."""

import json
from pathlib import Path

import pytest
from calib_fixtures import write

from calib_data import Source, build
from ckpt_run.row_marks import MARKS

LINES = ["alpha one", "beta two", "gamma three", "pi"]


def marks_in(path):
    rows = map(json.loads, Path(path).read_text().splitlines())
    (found,) = {" ".join(mark for mark in MARKS if row[mark]) for row in rows}
    return found


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "held.txt", "pi\n")


@pytest.mark.parametrize(
    ("records", "options", "expected"),
    [
        (LINES, {}, ""),
        (LINES, {"max_records": 5, "min_length": 2, "pad": True}, ""),
        ([f"line {number}" for number in range(257)], {}, "sampled"),
        (LINES, {"max_records": 3}, "sampled"),
        (LINES, {"holdout": 1, "samples": "all", "holdout_output": "held.jsonl"}, "sampled"),
        (["long " * 9], {"pack": True, "seq_len": 8, "samples": 1}, "sampled rearranged"),
        (LINES, {"exclude": "held.txt"}, "filtered"),
        ([*LINES, 1.5], {"skip_invalid": True}, "filtered"),
        (LINES, {"min_length": 3}, "filtered rearranged"),
        (LINES, {"seq_len": 11}, "truncated"),
        (["pi", "pie"], {"seq_len": 3, "samples": "all"}, "truncated rearranged"),
        (LINES, {"pack": True, "seq_len": 8}, "truncated rearranged"),
        (LINES, {"pack": True, "seq_len": 8, "keep_tail": True}, "rearranged"),
        ([*LINES, "pi"], {}, "rearranged"),
        ([*LINES, " "], {}, "rearranged"),
        (LINES, {"order": "ascending"}, "rearranged"),
    ],
)
def test_every_row_has_the_marks_of_its_set(llama, records, options, expected):
    build(records, llama, "rows.jsonl", **options)
    assert marks_in("rows.jsonl") == expected


@pytest.mark.parametrize("name", ["first.jsonl", "first.npz"])
def test_rows_built_from_rows_keep_their_marks(llama, name):
    build(LINES, llama, name, samples=3, seq_len=4)
    Path("first.jsonl.manifest.json").unlink(missing_ok=True)
    build(Source(name), llama, "second.jsonl", samples="all")
    assert marks_in("second.jsonl") == "sampled truncated"


def test_marked_rows_go_through_datasets_and_both_collators_to_a_model(llama):
    """llm-compressor batches rows with one of these two, and gives the model all that is left."""
    datasets, transformers = map(pytest.importorskip, ("datasets", "transformers"))
    build(LINES, llama, "whole.jsonl", seq_len=16, pad=True)
    build(LINES, llama, "sample.jsonl", seq_len=16, pad=True, samples=2)
    rows = datasets.Dataset.from_json(["whole.jsonl", "sample.jsonl"], cache_dir="cache")
    assert list(rows["sampled"]) == [False] * 4 + [True] * 2
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=258, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(llama, pad_token="</s>")
    padding = transformers.DataCollatorWithPadding(tokenizer)
    for collate in (transformers.default_data_collator, padding):
        assert model(**collate(list(rows))).logits.shape == (6, 16, 258)
