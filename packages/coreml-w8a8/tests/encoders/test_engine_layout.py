"""`--target neural-engine`: the same results in a graph that keeps the rules, also as W8A8."""

import numpy as np
import pytest
import torch
from w8a8_encoders import checkpoint, sentence_transformer
from w8a8_models import write_rows

from coreml_run import Model, cosine, inspect_package, open_package, run_row
from coreml_w8a8 import Policy, convert, quantize
from manifest_common import CheckFailed, ToolError

IDS = [5, 9, 70, 3, 44, 8, 21, 60, 17, 33, 2]
ENGINE = {"target": "neural-engine"}
MODULES = [("Dense", {}, {"linear.weight": torch.eye(48).flip(0)}), ("Normalize", None, None)]


def broken(package):
    return {each.op for each in inspect_package(package, **ENGINE).violations}


@pytest.mark.parametrize(
    ("family", "task", "lengths"),
    [
        ("albert", "answer", 16),
        ("camembert", "classify", "8,16"),
        ("deberta-v2", "classify-tokens", 16),
        ("deberta-v3", "classify", "8,16"),
        ("distilbert", "answer", "8,16"),
        ("electra", "classify-tokens", "8,16"),
        ("modernbert", "classify", 16),
        ("mpnet", "classify", 16),
        ("nomic_bert", "classify-tokens", "8,16"),
    ],
)
def test_only_the_outputs_casts_break_a_rule(tmp_path, out, family, task, lengths):
    model = checkpoint(tmp_path / "model", family, task)
    convert(tmp_path / "model", out, seq_len=lengths, verify=False, **ENGINE)
    with torch.no_grad():
        expected = model(torch.tensor([IDS]))
    padded = {"input_ids": [IDS + [7] * 5], "attention_mask": [[1] * 11 + [0] * 5]}
    inputs = {name: [[0] * 16] for name in open_package(out).function().inputs} | padded
    found = Model(out).predict(inputs)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name][0, : values.shape[1]], values[0], atol=0.03)
    assert broken(out) == set(expected)


@pytest.mark.parametrize(
    ("family", "lengths", "pooling"),
    [("qwen3", "8,16", "lasttoken"), ("gemma3_text", 16, "mean"), ("bert", "8,16", "max")],
)
def test_an_embedder_passes_its_checks(tmp_path, out, family, lengths, pooling):
    checkpoint(folder := tmp_path / "model", family)
    sentence_transformer(folder, {"pooling_mode": pooling}, *MODULES)
    manifest = convert(folder, out, seq_len=lengths, **ENGINE)
    assert {"cosine", "rule_violations"} <= {check.name for check in manifest.checks}
    assert broken(out) == {"embedding"}


def test_a_broken_rule_fails_the_conversion(tmp_path, out, monkeypatch):
    checkpoint(folder := tmp_path / "model", num_hidden_layers=1)
    monkeypatch.setattr("coreml_export_llm.network.graph._SMALLEST_FP16", 1e-7)
    monkeypatch.setattr("coreml_export_llm.program.engine_graph.SMALLEST_NORMAL", 1e-7)
    with pytest.raises(CheckFailed, match="rule_violations"):
        convert(folder, out, seq_len=8, **ENGINE)


def test_a_norm_without_bias_takes_a_row_whose_peak_is_negative(tmp_path, out):
    model = checkpoint(folder := tmp_path / "model", "modernbert")
    model.layers[0].mlp.Wo.bias.data[3] = -8000
    model.save_pretrained(folder)
    convert(folder, out, seq_len=16, verify=False, **ENGINE)
    expected = model(torch.tensor([IDS]))[0][0].mean(0).detach()
    np.testing.assert_allclose(run_row(Model(out), IDS), expected, atol=0.02, rtol=0.005)


def test_a_product_past_the_engines_range_is_refused(tmp_path, out):
    model = checkpoint(folder := tmp_path / "model")
    model.encoder.layer[1].intermediate.dense.bias.data[0] = 40000
    model.save_pretrained(folder)
    with pytest.raises(ToolError, match=r"intermediate\.dense computes .* --target gpu"):
        convert(folder, out, verify=False, **ENGINE)


@pytest.mark.parametrize("family", ["albert", "deberta-v3", "modernbert"])
def test_quantize_keeps_the_layout_and_chooses_as_for_the_gpu(tmp_path, caplog, family):
    caplog.set_level("INFO", "corefit")
    checkpoint(folder := tmp_path / "model", family, hidden_size=64, intermediate_size=128)
    random = np.random.default_rng(0)
    rows = [random.integers(3, 80, 5 + index % 8).tolist() for index in range(16)]
    calib, found = write_rows(tmp_path / "rows.jsonl", rows), {}
    for target in ("gpu", "neural-engine"):
        half, small = (tmp_path / f"{target}-{bits}.mlpackage" for bits in (16, 8))
        convert(folder, half, seq_len=12, target=target, verify=False)
        policy = Policy(min_cosine=0.9999, min_int8_share=0.8, output_pairs="none")
        found[target] = quantize(half, small, calib, policy, verify=False).results
        assert ("--target neural-engine" in caplog.text) == (target == "gpu")
        caplog.clear()
    assert broken(small) == {"embedding"}
    assert found[target]["rotated_inputs"] or family != "modernbert"
    ours, theirs = ({i["readers"]: i for i in found[t]["inputs"]} for t in (target, "gpu"))
    for name, site in theirs.items():
        alike = ours[name].get("rotation") == site.get("rotation")
        for measure in ("minmax_harm", "harm") if alike else ("minmax_harm",):
            assert ours[name][measure] == pytest.approx(site[measure], rel=0.2)
        if "folded" in site and "folded" in ours[name]:
            assert ours[name]["folded"] == site["folded"]
    before, after = (run_row(Model(package), rows[7]) for package in (half, small))
    assert cosine(before, after) > 0.9995
