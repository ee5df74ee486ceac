"""Steps that calibrate a causal model have it write rows, beside any that they are given."""

import json
import shutil
from dataclasses import replace

import export_models as models
import pytest
import torch
import transformers
from ckpt_models import token_ids, write_rows

import ckpt_prune
import ckpt_run
import coreml_w8a8
import torchao_ckpt
from coreml_export_llm import ExportOptions, export
from manifest_common import ToolError, UsageError, open_checkpoint

UNCHECKED = ExportOptions(interface="logits", context=16, verify=False, compile=False)
MINMAX = coreml_w8a8.Policy(recipe="minmax")


@pytest.fixture
def model(tmp_path):
    made = models.make_model(num_hidden_layers=3, max_position_embeddings=24, vocab_size=1610)
    for projection in (made.model.layers[1].self_attn.o_proj, made.model.layers[1].mlp.down_proj):
        projection.weight.data *= 0.01  # the layer to drop
    return models.save(made, tmp_path / "m")


def roles(manifest):
    return [item.role for item in manifest.inputs]


def test_prune_and_score(model, tmp_path):
    assert [layer.rank for layer in ckpt_prune.score(model).layers].index(1) == 1
    made = ckpt_prune.prune(model, tmp_path / "p", ckpt_prune.Selection(drop=1), max_kl=0.01)
    assert roles(made) == ["model", "own-rows"] and made.results["total"]["kl"] < 0.01
    by_position = ckpt_prune.prune(model, tmp_path / "q", ckpt_prune.Selection(layers=2))
    assert roles(by_position) == ["model"]


def prune(model, out, **flags):
    made = ckpt_prune.prune(model, out, ckpt_prune.Selection(drop=1), verify=False, **flags)
    return made, made.results["scoring"]["fit_tokens"]


def int4(model, out, samples, **flags):
    recipe = torchao_ckpt.Recipe("int4-weight-only", samples=samples)
    made = torchao_ckpt.quantize_checkpoint(model, out, recipe, max_total_kl="none", **flags)
    return made, made.output.sha256


def exported_int4(model, out, **flags):
    made = export(model, out, replace(UNCHECKED, weights="int4"), **flags)
    (weights,) = out.rglob("weight.bin")
    return made, weights.read_bytes()


def w8a8(model, out, **flags):
    export(model, out.with_suffix(".half"), UNCHECKED)
    made = coreml_w8a8.quantize(out.with_suffix(".half"), out, policy=MINMAX, verify=False, **flags)
    return made, made.results["calibration"]["samples"]


@pytest.mark.parametrize("step", [prune, int4, exported_int4, w8a8])
def test_calib_adds_to_the_own_rows_and_no_samples_leaves_them_out(model, tmp_path, step):
    rows = write_rows(tmp_path / "rows.jsonl", token_ids(6, 12))
    both, with_own = step(model, tmp_path / "both", calib=rows, samples=2)
    alone, without = step(model, tmp_path / "alone", calib=rows, samples=0)
    own, only_own = step(model, tmp_path / "own", samples=2)
    assert roles(both) == ["model", "calibration", "own-rows"]
    assert roles(alone) == ["model", "calibration"] and roles(own) == ["model", "own-rows"]
    assert len({with_own, without, only_own}) == 3
    with pytest.raises(UsageError, match="--samples 0 leaves no rows"):
        step(model, tmp_path / "none", samples=0)


def test_own_rows_are_added_by_default_if_the_model_can_write_them(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", token_ids(6, 12))
    assert prune(model, tmp_path / "a", calib=rows)[1] == 5 * 12 + 72 * 24
    for file in model.glob("tokenizer*"):
        file.unlink()
    assert prune(model, tmp_path / "b", calib=rows)[1] == 5 * 12
    with pytest.raises(UsageError, match=r"leave out --samples.*no tokenizer"):
        prune(model, tmp_path / "c", calib=rows, samples=2)


def test_only_given_rows_are_held_out_and_none_of_them_is_fitted_on(model, tmp_path):
    rows = tmp_path / "rows.jsonl"
    ckpt_run.sample(model, rows, samples=6, seq_len=24)  # what the step itself will write
    scoring = prune(model, tmp_path / "p", calib=rows, samples=6)[0].results["scoring"]
    assert (scoring["fit_tokens"], scoring["held_out_tokens"]) == (5 * 24, 24)

    ckpt_run.sample(model, rows, samples=6, seq_len=16, force=True)
    export(model, tmp_path / "half", UNCHECKED)
    lenient = replace(MINMAX, max_kl=100)
    flags = {"samples": 6, "max_total_kl": "none"}
    results = coreml_w8a8.quantize(
        tmp_path / "half", tmp_path / "w", rows, lenient, **flags
    ).results
    assert (results["calibration"]["samples"], results["evaluation"]["samples"]) == (5, 1)


def test_an_encoder_still_needs_rows(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 9}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path / "e")
    with pytest.raises(UsageError, match=r"give --calib.*only a causal"):
        ckpt_prune.score(tmp_path / "e")
    with pytest.raises(UsageError, match=r"give --calib.*only a causal"):
        ckpt_prune.prune(tmp_path / "e", tmp_path / "p", ckpt_prune.Selection(drop=1))


def test_w8a8_asks_the_nearest_checkpoint_that_is_left(model, tmp_path):
    ckpt_prune.prune(model, tmp_path / "p", ckpt_prune.Selection(layers=2))
    export(tmp_path / "p", tmp_path / "b", UNCHECKED)
    hashes = set()
    for gone in (tmp_path / "p", model):
        made = coreml_w8a8.quantize(
            tmp_path / "b", tmp_path / "w", None, MINMAX, samples=4, verify=False, force=True
        )
        assert roles(made) == ["model", "own-rows"]
        assert made.results["calibration"]["tokens"] == 16 * made.results["calibration"]["samples"]
        hashes.add(made.inputs[1].sha256)
        shutil.rmtree(gone)
    assert len(hashes) == 2
    with pytest.raises(UsageError, match=r"give --calib.*cannot be opened"):
        coreml_w8a8.quantize(tmp_path / "b", tmp_path / "x", max_total_kl="none")


def test_a_palette_checkpoint_is_cut_by_position_and_its_package_refused_by_w8a8(model, tmp_path):
    recipe = torchao_ckpt.Recipe("palette", samples=4)
    smallest = torchao_ckpt.plan_quantization(model, recipe, max_bytes="1GB").smallest_bytes
    asked = {"max_bytes": smallest + 100_000, "max_total_kl": "none"}  # the table gets tiers
    torchao_ckpt.quantize_checkpoint(model, tmp_path / "q", recipe, **asked)
    parts = {name.rpartition("_")[2] for name in open_checkpoint(tmp_path / "q").tensors}
    assert parts >= {"qdata1", "palette", "scale1", "columns", "mixing", "order"}
    made = ckpt_prune.prune(tmp_path / "q", tmp_path / "p", ckpt_prune.Selection(drop_layers=[0]))
    whole, cut = (torchao_ckpt.load(tmp_path / name, dtype=torch.float32) for name in "qp")
    del whole.model.layers[0]
    ids = models.tokens(20)
    torch.testing.assert_close(models.expected(cut, ids), models.expected(whole, ids))
    plain = ckpt_prune.prune(model, tmp_path / "plain", ckpt_prune.Selection(drop_layers=[0]))
    assert made.results["text_after"]["parameters"] == plain.results["text_after"]["parameters"]
    info = json.loads(open_checkpoint(tmp_path / "p").metadata["torchao_ckpt_json"])
    assert info["quantized_modules"] == 1 + 2 * 7

    export(tmp_path / "p", tmp_path / "b", UNCHECKED)
    with pytest.raises(ToolError, match="palette weights"):
        coreml_w8a8.quantize(tmp_path / "b", tmp_path / "w")
