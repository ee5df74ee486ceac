"""The loss against the original model, through `convert` and `quantize`."""

import shutil
import sys

import numpy as np
import pytest
import torch
import w8a8_models as models
from w8a8_encoders import checkpoint, edit_tensors, letter_tokenizer, sentence_transformer

from coreml_run import Model, run_row
from coreml_w8a8 import Policy, convert, quantize
from manifest_common import CheckFailed, Output, ToolError, open_checkpoint

WEIGHTS_ONLY = Policy("weights-only")


def original(tmp_path, **options):
    model = checkpoint(tmp_path / "model", max_position_embeddings=64, **options)
    letter_tokenizer(tmp_path / "model")
    return model


def changed(tmp_path, change):
    """A copy of the original with other tensors, as an earlier step would publish it."""
    with Output(tmp_path / "changed", "checkpoint", folder=lambda _: True) as out:
        shutil.copytree(tmp_path / "model", out.staging, dirs_exist_ok=True)
        edit_tensors(out.staging, change)
        out.publish("manifest-common", inputs=[open_checkpoint(tmp_path / "model").describe()])
    return out.path


def test_the_total_is_against_the_original_with_the_pooling_of_convert(command, tmp_path, out):
    model, key = original(tmp_path), "encoder.layer.1.output.dense.weight"
    folder = changed(tmp_path, lambda old: old | {key: old[key] * 0.8})
    sentence_transformer(folder, {"pooling_mode": "cls"})
    convert(folder, half := tmp_path / "half.mlpackage")
    rows = np.random.default_rng(0).integers(5, 60, (8, 9)).tolist()
    data, report = models.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "report.html"
    args = ("--recipe", "weights-only", "--data", data, "--report", report)
    results = command("quantize", half, "-o", out, *args).json["results"]

    got = torch.tensor(np.stack([run_row(Model(out), row) for row in rows]))
    with torch.no_grad():
        loss = 1 - torch.cosine_similarity(got, model(torch.tensor(rows))[0][:, 0]).mean().item()
    assert 1 - results["total"]["cosine"] == pytest.approx(loss, rel=0.01)
    assert loss > 5 * (1 - results["fidelity"]["cosine"])
    assert "against model" in report.read_text("utf-8")


def test_a_bad_total_stops_both_commands_and_names_the_step(command, tmp_path, out):
    original(tmp_path)
    key = "encoder.layer.1.output.LayerNorm.weight"
    folder = changed(tmp_path, lambda old: old | {key: old[key].flip(0) - 1})
    half = tmp_path / "half.mlpackage"
    assert command("convert", folder, "-o", half).refused("total_cosine", "(changed)", code=3)
    assert command("convert", folder, "-o", half, "--min-total-cosine", "none").code == 0
    run = command("quantize", half, "--recipe", "weights-only", "-o", out)
    assert run.refused("total_cosine", "(changed)", code=3) and not out.exists()


@pytest.mark.parametrize(
    "head", [{"id2label": {0: "score"}}, {"problem_type": "regression"}], ids=["one", "three"]
)
def test_a_regression_head_can_fail(tmp_path, out, head):
    original(tmp_path, task="classify", **head)
    assert convert(tmp_path / "model", out).results["total"]["cosine"] > 0.999
    folder = changed(tmp_path, lambda old: old | {"classifier.bias": old["classifier.bias"] + 0.5})
    with pytest.raises(CheckFailed, match="failed: total_cosine"):
        convert(folder, out, force=True)


def test_calibration_rows_are_not_what_the_total_is_measured_on(tmp_path, out):
    original(tmp_path, task="classify")
    convert(tmp_path / "model", half := tmp_path / "half.mlpackage", verify=False)
    rows = models.write_rows(tmp_path / "rows.jsonl", [[2, 5 + i, 9, 3] for i in range(10)])
    total = quantize(half, out, rows, Policy("minmax", max_kl=1)).results["total"]
    assert set(total["kinds"]) == {"prose", "code"} and total["tokens"] >= 2000 and total["kl"] > 0


def test_narrow_calibration_is_blamed_and_not_the_step_before_it(tmp_path, out):
    original(tmp_path)
    convert(tmp_path / "model", half := tmp_path / "half.mlpackage")
    rows = models.write_rows(tmp_path / "rows.jsonl", [[2, 5 + i % 2] * (1 + i) for i in range(6)])
    with pytest.raises(CheckFailed) as failure:
        quantize(half, out, rows, Policy("minmax"), min_total_cosine=0.99999)
    assert failure.value.manifest.results["total"]["lost_most"] == "coreml-w8a8 quantize"


def test_a_lone_install_skips_the_total_and_names_the_extra(tmp_path, out, monkeypatch):
    original(tmp_path)
    made = convert(tmp_path / "model", tmp_path / "half.mlpackage", verify=False)
    assert "--no-verify" in made.results["total"]["skipped"]
    monkeypatch.setitem(sys.modules, "transformers", None)
    total = quantize(made.output.path, out, policy=WEIGHTS_ONLY).results["total"]
    assert "coreml-w8a8[convert]" in total["skipped"]


@pytest.mark.parametrize(("name", "reason"), [("encoder", "no manifest"), ("convnet", "no tokens")])
def test_an_unknown_total_is_an_error_only_under_a_limit(request, out, name, reason):
    source = request.getfixturevalue(name)
    with pytest.raises(ToolError, match="cannot be measured"):
        quantize(source, out, policy=WEIGHTS_ONLY, max_total_kl=0.1)
    assert reason in quantize(source, out, policy=WEIGHTS_ONLY).results["total"]["skipped"]
