"""Steps that need rows for a causal model, and are given none, have the model write them."""

import json
import shutil

import export_models as models
import pytest
import torch
import transformers

import ckpt_prune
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


def test_an_encoder_still_needs_rows(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 9}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path / "e")
    with pytest.raises(UsageError, match="score needs --calib"):
        ckpt_prune.score(tmp_path / "e")
    with pytest.raises(UsageError, match="--drop needs --calib"):
        ckpt_prune.prune(tmp_path / "e", tmp_path / "p", ckpt_prune.Selection(drop=1))


def test_w8a8_asks_the_nearest_checkpoint_that_is_left(model, tmp_path):
    ckpt_prune.prune(model, tmp_path / "p", ckpt_prune.Selection(layers=2))
    export(tmp_path / "p", tmp_path / "b", UNCHECKED)
    hashes = set()
    for gone in (tmp_path / "p", model):
        made = coreml_w8a8.quantize(
            tmp_path / "b", tmp_path / "w", None, MINMAX, verify=False, force=True
        )
        assert roles(made) == ["model", "own-rows"]
        assert made.results["calibration"]["tokens"] == 16 * made.results["calibration"]["samples"]
        hashes.add(made.inputs[1].sha256)
        shutil.rmtree(gone)
    assert len(hashes) == 2
    with pytest.raises(UsageError, match=r"give --calib.*cannot be opened"):
        coreml_w8a8.quantize(tmp_path / "b", tmp_path / "x")


def test_a_palette_checkpoint_is_cut_by_position_and_its_package_refused_by_w8a8(model, tmp_path):
    recipe = torchao_ckpt.Recipe("palette", bits=4, samples=4)
    torchao_ckpt.quantize_checkpoint(model, tmp_path / "q", recipe, max_total_kl="none")
    parts = {name.rpartition("_")[2] for name in open_checkpoint(tmp_path / "q").tensors}
    assert parts >= {"qdata1", "palette1", "scale1", "columns", "mixing", "order"}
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
