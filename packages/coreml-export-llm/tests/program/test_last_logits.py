"""`--logits last`: what the package gives, and that the check still sees every token."""

import json
from pathlib import Path

import export_calls as calls
import export_models as models
import numpy as np
import pytest

import coreml_run
from coreml_export_llm import Sampling, generate
from coreml_export_llm.network.sequence import Cached

LAST = ("--logits", "last", "--context", 48)


@pytest.mark.parametrize("name", ["gemma4", "lfm2"])
def test_each_call_gives_its_last_tokens_logits(name, tmp_path):
    model, ids = models.make_model(name), models.tokens(48)
    package = calls.exported(models.save(model, tmp_path / "m"), tmp_path / "b", logits="last")
    assert package.function.outputs["logits"].shape == (1, 1, models.VOCAB)
    got = calls.stateful(package, ids, [11, 1, 35, 1])
    assert models.kl(models.expected(model, ids)[[10, 11, 46, 47]], got).max() < 1e-3
    assert json.loads((tmp_path / "b/metadata.json").read_text())["logits"] == "last"


@pytest.mark.parametrize("widened", [True, False], ids=["torch", "as on Apple's runtime"])
def test_the_check_and_the_total_are_those_of_all_logits(run, llama, monkeypatch, widened):
    Path("rows.jsonl").write_text(json.dumps({"input_ids": models.tokens(12)}))
    rows = ("--data", "rows.jsonl")
    every = run("export", llama, "-o", "a", "--context", 12, *rows).json["results"]
    if not widened:
        monkeypatch.setattr("coreml_run.engine.backends.for_every_token", lambda package: package)
    last = run("export", llama, "-o", "b", *LAST, "--context", 12, *rows).json["results"]
    pairs = [(last["total"], every["total"])] + [
        (last["fidelity"]["phases"][name], phase)
        for name, phase in every["fidelity"]["phases"].items()
    ]
    for ours, theirs in pairs:
        assert ours["tokens"] == theirs["tokens"]
        assert ours["kl"] == pytest.approx(theirs["kl"], abs=1e-5)


def test_picking_another_token_fails_the_check(run, llama, monkeypatch):
    def first(self, x):
        return self.g.gather(name="last_position", x=x, indices=np.zeros(1, np.int32), axis=1)

    monkeypatch.setattr(Cached, "last", first)
    assert run("export", llama, "-o", "b", *LAST).code == 3


def test_it_generates_and_compares_like_all_logits(llama, llama_bundle, tmp_path):
    calls.exported(llama, tmp_path / "b", logits="last")
    texts = ["".join(generate(b, "Hi there", Sampling(8))) for b in (llama_bundle, tmp_path / "b")]
    assert texts[0] == texts[1] != ""
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"input_ids": models.tokens(30), "attention_mask": [1] * 30}))
    compared = coreml_run.compare(llama_bundle, tmp_path / "b", data=rows)
    assert compared.outputs["logits"]["kl"] < 1e-6 and compared.divergence is None


@pytest.mark.parametrize("interface", ["logits", "swift-transformers"])
def test_other_interfaces_refuse_it(run, llama, interface):
    done = run("export", llama, "-o", "b", *LAST, "--interface", interface)
    done.refused("--logits last", "stateful", code=2)
