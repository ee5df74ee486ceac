"""A checkpoint with a cut vocabulary goes through every later tool, and keeps its total."""

import json
import shutil
from importlib import import_module

import prune_tokenizers as made
import pytest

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
