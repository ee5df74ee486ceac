"""A checkpoint with a cut vocabulary goes through every later tool, and keeps its total."""

import io
import json
import shutil
from importlib import import_module

import numpy as np
import prune_tokenizers as made
import pytest
import torch
import transformers

import calib_data
import ckpt_prune
import coreml_run
from manifest_common import Output, ToolError

KEPT = made.texts(made.LATIN, 60, words=slice(20))


@pytest.fixture
def tool(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line):
        name, *args = line.split()
        capsys.readouterr()
        code = import_module(f"{name.replace('-', '_')}.cli").main(args)
        out, err = capsys.readouterr()
        assert code == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize("way", ["file", "file without a manifest", "older file", "pipe"])
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"samples": 9}, "--samples all"),
        ({"min_length": 9}, "--min-length"),
        ({"seq_len": 6}, "--pack --keep-tail"),
    ],
)
def test_rows_that_are_not_the_whole_text_are_refused(tmp_path, monkeypatch, way, options, advice):
    made.save_model(tmp_path / "in", made.train("wordpiece"), "bert")
    keep = tmp_path / "rows.jsonl"
    manifest = calib_data.build([*KEPT, " ".join(KEPT[:2])], tmp_path / "in", keep, **options)
    if way == "file without a manifest":
        keep = shutil.copy(keep, tmp_path / "copy.jsonl")
    elif way == "older file":
        results = {key: value for key, value in manifest.results.items() if key != "marks"}
        with Output(keep := tmp_path / "older.jsonl", manifest.kind) as out:
            made.save_rows(out.staging, made.train("wordpiece"), KEPT[:1])
            out.publish("calib-data", options=manifest.options, results=results)
    elif way == "pipe":
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(keep.read_bytes())))
        keep = "-"
    with pytest.raises(ToolError, match=advice):
        ckpt_prune.vocab(tmp_path / "in", tmp_path / "cut", keep)
    assert not list(tmp_path.glob("cut*"))


@pytest.mark.parametrize("kind", made.KINDS)
def test_packing_keeps_every_token_of_texts_that_outrun_the_model(tool, tmp_path, kind):
    before, texts = made.train(kind), [" ".join(KEPT), *made.texts(made.GREEK, 1)]
    made.save_model(tmp_path / "in", before, "llama")
    calib_data.build(texts, "in", "rows.jsonl", samples="all", pack=True, keep_tail=True)
    tool("ckpt-prune vocab in --keep rows.jsonl -o cut")
    after = made.tokenizer_of(tmp_path / "cut")
    assert all(after.encode(text).tokens == before.encode(text).tokens for text in texts)


def test_a_language_model(tool, tmp_path):
    tokenizer = made.train("byte-level")
    made.save_model(tmp_path / "in", tokenizer, "llama")
    made.save_rows(tmp_path / "rows", tokenizer, KEPT)
    tool("ckpt-prune vocab in --keep rows -o cut")
    quantized = tool("torchao-ckpt quantize cut -o int8 --max-total-kl 0.1")["results"]["total"]
    exported = tool("coreml-export-llm export int8 --context 32 -o bundle")["results"]["total"]
    compared = tool("coreml-run compare in bundle")["total"]
    assert {total["worst"] for total in (quantized, exported, compared)} == {"held-out"}
    assert 0 < quantized["kl"] < 0.01 and exported["kl"] < 0.01
    assert compared["kl"] == pytest.approx(exported["kl"], rel=0.5)
    fetched = coreml_run.open_package("bundle").metadata["co.huggingface.exporters.name"]
    assert fetched == "in-with-a-cut-vocabulary"


@torch.no_grad()
def test_text_that_a_cut_splits_further_counts_against_it(tool, tmp_path):
    before, texts = made.train("byte-level"), [text[:10] for text in made.texts(made.GREEK, 4)]
    made.save_model(tmp_path / "in", before, "llama", tie_word_embeddings=False)
    made.save_rows(tmp_path / "rows", before, KEPT)
    tool("ckpt-prune vocab in --keep rows -o cut")
    made.save_rows(tmp_path / "greek", before, texts)
    found = tool("ckpt-run compare in cut --data greek")

    def nats(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = made.tokenizer_of(tmp_path / name)
        rows = [torch.tensor([tokenizer.encode(text).ids]) for text in texts]
        counts = [ids.shape[1] - 1 for ids in rows]
        losses = [model(ids, labels=ids).loss.item() for ids in rows]
        return np.dot(losses, counts), sum(counts)

    (theirs, tokens), (ours, _) = nats("in"), nats("cut")
    assert found["kl"] == pytest.approx((ours - theirs) / tokens, rel=1e-3)
    assert found["kl"] > 0.5 > found["kl_over_kept"]
    ratio = found["bits_per_byte"] / found["reference_bits_per_byte"]
    assert ratio == pytest.approx(ours / theirs, rel=1e-3)
    assert found["top1"] < 1 and 0 < found["probability_lost"] < 1


def test_an_encoder_whose_checkpoint_is_then_deleted(tool, tmp_path):
    tokenizer = made.train("unigram")
    made.save_model(tmp_path / "in", tokenizer, "bert", lambda model: model.bert, hidden_size=64)
    made.save_rows(tmp_path / "rows", tokenizer, KEPT)
    tool("ckpt-prune vocab in --keep rows -o cut")
    made.save_rows(tmp_path / "calib", made.tokenizer_of(tmp_path / "cut"), KEPT)
    expected = tool("ckpt-run compare in cut")["cosine"]
    total = tool("coreml-w8a8 convert cut --seq-len 64 -o half")["results"]["total"]
    assert total["cosine"] == pytest.approx(expected, abs=1e-3)
    shutil.rmtree(tmp_path / "cut")
    total = tool("coreml-w8a8 quantize half --calib calib -o small")["results"]["total"]
    assert total["data"] == "held-out rows" and total["kinds"]["prose"]["cosine"] < total["cosine"]
