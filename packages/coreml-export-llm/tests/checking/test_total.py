"""The total: a bundle against the model that its lineage began with."""

import json
import shutil
from pathlib import Path

import export_calls as calls
import export_models as models
import numpy as np
import pytest
import torch

import coreml_run
from ckpt_run.measuring.reference import Reference
from manifest_common import Output, Row, open_checkpoint, read_manifest

ROWS = [models.tokens(length, seed) for seed, length in enumerate((30, 70, 9, 80, 20))]


@pytest.fixture
def cut(llama, tmp_path):
    """An earlier step's output, which has lost one MLP, with the model that it holds."""
    model = models.make_model()
    model.model.layers[0].mlp.down_proj.weight.data.zero_()
    original = open_checkpoint(shutil.copytree(llama, tmp_path / "original")).describe()
    with Output(tmp_path / "cut", "checkpoint", folder=lambda _: True) as out:
        models.save(model, out.staging)
        out.publish("manifest-common", inputs=[original])
    return model


def write_rows(rows):
    Path("rows").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def headline(bundle):
    return Path(bundle, "README.md").read_text().partition("**Total loss:** ")[2].splitlines()[0]


def test_it_is_against_the_original_while_the_own_check_is_not(run, cut, llama_model, monkeypatch):
    monkeypatch.setattr("coreml_export_llm.source.samples.MAX_VERIFY_ROWS", 3)
    write_rows(ROWS)
    flags = ("--context", 72, "--data", "rows", "--max-total-kl", "none")
    results = run("export", "cut", "-o", "b", *flags).json["results"]
    pairs = ([models.expected(m, row[:72]) for m in (llama_model, cut)] for row in ROWS)
    wanted = np.concatenate([models.kl(a, b.numpy()) for a, b in pairs])
    total, own = results["total"], results["fidelity"]
    assert (total["kl"], total["tokens"]) == (pytest.approx(wanted.mean(), rel=0.01), len(wanted))
    assert own["kl"] < 1e-4 and sum(p["tokens"] for p in own["phases"].values()) == 30 + 70 + 72
    assert f"KL {total['kl']:.3g}" in headline("b") and "original" in headline("b")


def test_past_its_limit_the_step_that_lost_most_is_named(run, cut):
    done = run("export", "cut", "-o", "b", "--max-total-kl", 0.01)
    done.refused("total_kl", "manifest-common (cut)", "b.rejected", code=3)
    total = read_manifest("b.rejected").results["total"]
    assert total["kinds"].keys() == {"prose", "code", "chat"} and total["tokens"] >= 2000


def test_without_its_original_or_its_check_it_is_unknown(run, cut, llama):
    shutil.rmtree("original")
    run("export", "cut", "-o", "a").refused("--original", "--max-total-kl none")
    done = run("export", "cut", "-o", "a", "--context", 16, "--max-total-kl", "none")
    assert "skipped" in done.json["results"]["total"] and "the total is unknown" in done.err
    assert "unknown" in headline("a")
    run("export", "cut", "-o", "b", "--max-total-kl", 1).refused("cannot be measured")
    run("export", llama, "-o", "b", "--no-verify", "--max-total-kl", 1).refused("--no-verify")
    total = run("export", llama, "-o", "b", "--no-verify").json["results"]["total"]
    assert "--no-verify" in total["skipped"] and f"unknown: {total['skipped']}" in headline("b")


def test_rows_of_data_pass_each_side_once(run, llama, llama_model, monkeypatch):
    fed, referred = [], []
    slabs, outputs = coreml_run.Session.slabs, Reference.outputs
    monkeypatch.setattr(coreml_run.Session, "slabs", lambda s, x: fed.extend(x) or slabs(s, x))
    monkeypatch.setattr(Reference, "outputs", lambda s, x: referred.extend(x) or outputs(s, x))
    write_rows(ROWS)
    results = run("export", llama, "-o", "b", "--data", "rows", "--weights", "int8").json["results"]
    assert len(fed) == sum(map(len, ROWS)) and len(referred) == len(ROWS)
    package = coreml_run.load("b")
    each = [
        models.kl(models.expected(llama_model, row), calls.stateful(package, row, [len(row)]))
        for row in ROWS
    ]
    for figures in (results["total"], results["fidelity"]):
        assert figures["kl"] == pytest.approx(np.concatenate(each).mean(), rel=0.03)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("lfm2", {}),
        ("llama", {"logits": "last"}),
        ("llama", {"interface": "logits"}),
        ("llama", {"interface": "swift-transformers"}),
        ("llama", {"interface": "anemll"}),
    ],
)
def test_a_package_gives_the_answers_of_rows_that_share_a_prompt(family, options, tmp_path):
    model = models.make_model(family)
    source = models.save(model, tmp_path / "m")
    package = calls.exported(source, tmp_path / "b", context=64, **options)
    texts = [models.tokens(50) + models.tokens(12, seed) for seed in (1, 2, 3)]
    rows = [Row(ids, [1] * 62, answers=((53, 56), (58, 62))) for ids in texts]
    rows.append(Row(texts[0][:9], [1] * 9))
    places = [[52, 53, 54, 57, 58, 59, 60]] * 3 + [list(range(9))]
    pairs = zip(rows, places, strict=True)
    wanted = torch.cat([models.expected(model, row.input_ids)[at] for row, at in pairs])
    found = np.concatenate(list(coreml_run.package_outputs(package, steps=2)(rows)))
    assert models.kl(wanted, found).max() < 2e-3
