"""GPTQ, and running it block by block on each kind of model."""

import json

import pytest
import torch
from ckpt_models import FAMILIES, save_tiny, token_ids, write_rows
from safetensors.torch import save_file
from torchao_models import from_pretrained, outputs, read_file

import torchao_ckpt
from ckpt_run.rounding import calibration
from ckpt_run.running.loading import StreamedModel
from manifest_common import ToolError
from torchao_ckpt import Recipe, quantize_checkpoint

INT4 = Recipe("int4-weight-only", group_size=32)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gpt2", "t5"}))
def test_each_block_calibrates_on_what_the_real_model_feeds_it(family, tmp_path, monkeypatch):
    source = save_tiny(tmp_path / "source", family)
    ids = token_ids(6, 12)
    uneven = [row[: 12 - 3 * (i % 2)] for i, row in enumerate(ids.tolist())]
    rows = write_rows(tmp_path / "rows.jsonl", uneven)
    hessians, solve = {}, calibration._solve

    def spy(weights, hessian, group_size):
        hessians.update(dict.fromkeys(weights, hessian.clone()))
        return solve(weights, hessian, group_size)

    monkeypatch.setattr(calibration, "_solve", spy)
    monkeypatch.setattr("ckpt_run.rounding.feedback._STRIP_ROWS", 48)
    results = quantize_checkpoint(source, tmp_path / "out", INT4, calib=rows).results
    assert results["quantization"]["algorithm"] == "gptq"
    towers = {name.split(".")[1] for name in results["uncalibrated"]}
    assert towers == ({"visual"} if "multimodal" in family else set())

    # The last block's linears saw the quantized first block, and their own block unquantized.
    model = torchao_ckpt.load(tmp_path / "out", dtype="float32")
    exact = from_pretrained(source, type(model)).float()
    last = {name.removesuffix(".weight"): h for name, h in hessians.items() if ".1." in name}
    assert len(last) >= 4
    seen = {}
    for path in last:
        linear = model.get_submodule(path)
        linear.weight = exact.get_submodule(path).weight
        linear.register_forward_pre_hook(
            lambda _, args, path=path: seen.setdefault(path, []).append(args[0].flatten(0, -2))
        )
    with torch.no_grad():
        for row in uneven:
            model(torch.tensor([row]))
    for path, hessian in last.items():
        inputs = torch.cat(seen[path])
        assert (hessian - inputs.T @ inputs).norm() < 1e-4 * hessian.norm(), path


def test_calibration_beats_rounding_on_unseen_rows(llama, rows, tmp_path):
    unseen = write_rows(tmp_path / "unseen.jsonl", token_ids(8, 32, seed=9))
    rounded, calibrated = (
        quantize_checkpoint(llama, tmp_path / name, INT4, calib=calib, eval_data=unseen).results
        for name, calib in (("rtn", None), ("gptq", rows))
    )
    assert calibrated["fidelity"]["kl"] < 0.8 * rounded["fidelity"]["kl"]
    assert calibrated["bytes"] == rounded["bytes"]


def test_one_block_is_in_memory_at_a_time(rows, tmp_path, monkeypatch):
    source = save_tiny(tmp_path / "source", "qwen2", num_hidden_layers=4)
    held, load = set(), StreamedModel.load

    def spy(self, path):
        module = load(self, path)
        real = (name for name, p in self.model.named_parameters() if not p.isnan().any())
        held.add(frozenset(".".join(name.split(".")[:3]) for name in real))
        return module

    monkeypatch.setattr(StreamedModel, "load", spy)
    quantize_checkpoint(source, tmp_path / "out", INT4, calib=rows)
    assert held == {frozenset({"model.norm.weight", f"model.layers.{i}"}) for i in range(4)}


def test_padding_does_not_change_the_result(llama, tmp_path):
    ids = token_ids(4, 10).tolist()
    padded = [{"input_ids": [0, 0, *row], "attention_mask": [0, 0] + [1] * 10} for row in ids]
    (tmp_path / "padded.jsonl").write_text("\n".join(map(json.dumps, padded)))
    first, second = (
        quantize_checkpoint(llama, tmp_path / rows.stem, INT4, calib=rows).output.sha256
        for rows in (write_rows(tmp_path / "plain.jsonl", ids), tmp_path / "padded.jsonl")
    )
    assert first == second


def test_a_tied_table_stored_under_the_heads_name(llama, rows, tmp_path):
    source = save_tiny(tmp_path / "source")
    tensors, metadata = read_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, source / "model.safetensors", metadata)
    recipe = Recipe("int4-weight-only", embeddings="int8")
    quantize_checkpoint(source, tmp_path / "odd", recipe, calib=rows)
    quantize_checkpoint(llama, tmp_path / "usual", recipe, calib=rows)
    assert torch.equal(*(outputs(torchao_ckpt.load(tmp_path / name)) for name in ("odd", "usual")))


def test_a_head_outside_the_blocks_is_rounded_and_reported(rows, tmp_path):
    recipe = Recipe("int4-weight-only", profile="all-linear")
    source = save_tiny(tmp_path / "source", "qwen2")
    manifest = quantize_checkpoint(source, tmp_path / "out", recipe, calib=rows)
    assert manifest.results["uncalibrated"] == ["lm_head.weight"]


@pytest.mark.parametrize(
    ("family", "row", "words"),
    [
        ("llama", [1, 500], "past the model's vocabulary"),
        ("llama", [1] * 65, "64 positions"),
        ("t5", [1, 2], "token ids alone"),
    ],
)
def test_rows_that_cannot_be_run_are_refused(family, row, words, tmp_path):
    source, rows = save_tiny(tmp_path / "source", family), write_rows(tmp_path / "r.jsonl", [row])
    with pytest.raises(ToolError, match=words):
        quantize_checkpoint(source, tmp_path / "out", INT4, calib=rows)
    assert not (tmp_path / "out").exists()
