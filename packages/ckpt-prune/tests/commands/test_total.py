"""The loss against the first model of the chain, against figures from transformers alone."""

import prune_models as models
import pytest
import torch
from prune_files import run

from ckpt_prune import Selection, prune
from ckpt_run import compare_checkpoints


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder with a model, rows to calibrate on, and rows of other tokens to measure on."""
    folder = tmp_path_factory.mktemp("total")
    model = models.build("mistral", num_hidden_layers=4)
    model.lm_head.weight *= 20
    for layer in models.layers_of(model):
        layer.mlp.down_proj.weight *= 3
    model.save_pretrained(folder / "in")
    models.save_tokenizer(folder / "in")
    ids = torch.randint(3, 45, (18, 16), generator=torch.Generator().manual_seed(0))
    models.write_rows(folder / "calib", ids[:12].tolist())
    models.write_rows(folder / "held-out", ids[5:12:6].tolist())
    models.write_rows(folder / "data", (ids[12:] + 45).tolist())
    return folder, model, ids[12:] + 45


def true_kl(model, folder, ids):
    p, q = (m(input_ids=ids).logits.log_softmax(-1) for m in (model, models.load(folder)))
    return float((p.exp() * (p - q)).sum(-1).mean())


def test_total_counts_an_earlier_cut_by_position(work, tmp_path):
    folder, model, ids = work
    first = prune(folder / "in", tmp_path / "a", Selection(layers=3), max_total_kl="none")
    assert "total" not in first.results
    rows = {"calib": folder / "calib", "samples": 0, "data": folder / "data"}
    second = prune(tmp_path / "a", tmp_path / "b", Selection(drop=1), max_total_kl="none", **rows)
    total = second.results["total"]
    assert total["against"]["sha256"] == first.inputs[0].sha256
    assert total["kinds"]["data"]["kl"] == pytest.approx(
        true_kl(model, tmp_path / "b", ids), rel=1e-3
    )
    own = compare_checkpoints(tmp_path / "a", tmp_path / "b", folder / "held-out")
    assert second.results["fidelity"]["kl"] == own.kl


def test_default_limit_stops_a_bad_cut(work, tmp_path, capsys):
    folder = work[0]
    cut = ("prune", folder / "in", "--layers", 1, "--calib", folder / "calib", "--samples", 0)
    assert "total" in run(capsys, *cut, "-o", tmp_path / "a").error(3)
    assert (tmp_path / "a.rejected").is_dir() and not (tmp_path / "a").exists()
    total = run(capsys, *cut, "--max-total-kl", "none", "-o", tmp_path / "b").json["results"][
        "total"
    ]
    assert total["kl"] > 0.5 and total["data"] == "built-in text"
    unchecked = run(capsys, *cut, "--no-verify", "-o", tmp_path / "c").json
    assert "--no-verify" in unchecked["results"]["total"]["skipped"]


def test_cut_by_position_is_measured_on_request(work, tmp_path, capsys):
    folder, model, ids = work
    cut = ("prune", folder / "in", "--layers", 3, "--data", folder / "data", "-o", tmp_path / "a")
    assert "total" in run(capsys, *cut, "--max-total-kl", 1e-6).error(3)
    assert "does not apply" in run(capsys, *cut, "--min-total-cosine", 0.5).error(2)
    done = run(capsys, *cut, "--max-total-kl", 1000)
    assert done.json["results"]["total"]["kl"] == pytest.approx(
        true_kl(model, tmp_path / "a", ids), rel=1e-3
    )
    assert "not measured" not in done.err


def test_limit_that_cannot_be_checked_is_an_error(tmp_path, capsys):
    models.save(tmp_path / "in", "llama")
    done = run(
        capsys, "prune", tmp_path / "in", "--layers", 7, "--max-total-kl", 1, "-o", tmp_path / "a"
    )
    assert "cannot be measured" in done.error()


def test_keeping_every_layer_is_measured_too(work, tmp_path):
    folder = work[0]
    kept = prune(
        folder / "in",
        tmp_path / "a",
        Selection(layers=4),
        calib=folder / "calib",
        samples=0,
        max_kl=1e-6,
    )
    assert {"kl", "total_kl"} <= {check.name for check in kept.checks}
    assert kept.results["total"]["kl"] < 1e-6


@pytest.mark.parametrize("family", ["gemma3", "bert"])
def test_text_part_and_encoder(work, family, tmp_path):
    model = models.build(family)
    (model.bert if family == "bert" else model).save_pretrained(tmp_path / "in")
    limits = {"max_total_kl": "none", "min_total_cosine": "none"}
    cut = prune(
        tmp_path / "in", tmp_path / "out", Selection(layers=7), data=work[0] / "data", **limits
    )
    total, ids = cut.results["total"], work[2]
    if family == "bert":
        both = (
            model.bert,
            models.tf.AutoModel.from_pretrained(tmp_path / "out").requires_grad_(False),
        )
        cosine = torch.cosine_similarity(*(m(ids)[0].mean(1) for m in both)).mean()
        assert total["cosine"] == pytest.approx(float(cosine), abs=1e-4)
    else:
        assert total["kl"] == pytest.approx(true_kl(model, tmp_path / "out", ids), rel=1e-2)
