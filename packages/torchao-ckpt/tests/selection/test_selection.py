"""Which layers are chosen, and whether the result loads into the classes that people use."""

import json

import pytest
import torch
import transformers
from ckpt_models import FAMILIES, save_tiny, tiny
from safetensors.torch import save_file
from torch import nn
from torchao_models import (
    SPEECH_CORE,
    Speech,
    from_pretrained,
    outputs,
    read_file,
    relative_error,
    speech,
)

import torchao_ckpt
from manifest_common import ToolError, UsageError
from torchao_ckpt import Recipe, SelectionError, plan_quantization, quantize_checkpoint


def chosen(source, **options):
    return {
        n.removesuffix(".weight") for n in plan_quantization(source, Recipe(**options)).quantized
    }


def skips(source, **options):
    return {s.name: s for s in plan_quantization(source, Recipe(**options)).selection.skipped}


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("INT8-Weight-Only", "int8-weight-only"),
        ("int8_dynamic_activation_int8_weight", "int8-dynamic"),
        ("Float8_Dynamic_Activation_Float8_Weight", "float8-dynamic"),
        (" int4_weight_only", "int4-weight-only"),
        ("float8_weight_only", "float8-weight-only"),
    ],
)
def test_type_names(given, name):
    assert Recipe(given).type == name


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gpt2", "t5", "mixtral"}))
def test_core_is_every_linear_in_the_blocks_and_loads(family, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path / "source")
    table = None if "gemma" in family else "int8"
    quantize_checkpoint(tmp_path / "source", tmp_path / "out", Recipe(embeddings=table))
    loaded = from_pretrained(tmp_path / "out", type(model))
    for path, module in loaded.named_modules():
        if isinstance(module, nn.Linear):
            in_block = any(step.isdigit() for step in path.split("."))
            expected = in_block or (bool(table) and module is loaded.get_output_embeddings())
            assert torchao_ckpt.is_quantized(module.state_dict()) == expected, path
    assert 0 < relative_error(outputs(loaded), outputs(model)) < 0.1
    assert torch.equal(outputs(torchao_ckpt.load(tmp_path / "out")), outputs(loaded))


def test_gemmas_scaled_table_is_quantized_only_where_it_loads_rightly(tmp_path):
    source = save_tiny(tmp_path / "source", "gemma3")
    with pytest.raises(SelectionError, match="embed_scale"):
        chosen(source, embeddings="int8")
    for name, table in (("with", "int8"), ("without", None)):
        quantize_checkpoint(source, tmp_path / name, Recipe("int4-weight-only", embeddings=table))
    first, second = (outputs(torchao_ckpt.load(tmp_path / name)) for name in ("with", "without"))
    assert 0 < relative_error(first, second) < 0.1


def test_an_encoder_decoder_with_one_table_under_four_names_loads(tmp_path):
    source = save_tiny(tmp_path / "source", "t5")
    manifest = quantize_checkpoint(source, tmp_path / "out", Recipe(embeddings="int8"))
    assert manifest.results["quantization"]["quantized_modules"] == 6 + 10 + 1
    ids = torch.tensor([[4, 5, 6]])
    ours, theirs = (
        from_pretrained(folder, transformers.AutoModelForSeq2SeqLM)(ids, decoder_input_ids=ids)[0]
        for folder in (tmp_path / "out", source)
    )
    assert 0 < relative_error(ours.detach(), theirs.detach()) < 0.1


def test_a_multimodal_checkpoint_loads_as_its_text_model(tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3.5-multimodal")
    quantize_checkpoint(source, tmp_path / "out")
    model = from_pretrained(tmp_path / "out")
    assert type(model).__name__ == "Qwen3_5ForCausalLM"
    assert 0 < relative_error(outputs(model), outputs(from_pretrained(source))) < 0.1


def test_keys_without_the_loading_classs_prefix_load(tmp_path):
    source = save_tiny(tmp_path / "source")
    tensors, metadata = read_file(source / "model.safetensors")
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    save_file(bare, source / "model.safetensors", metadata)
    quantize_checkpoint(source, tmp_path / "out", Recipe(embeddings="int8"))
    for model in (from_pretrained(tmp_path / "out"), torchao_ckpt.load(tmp_path / "out")):
        assert 0 < relative_error(outputs(model), outputs(tiny())) < 0.1


def test_an_encoder_loads_under_a_task_head(tmp_path):
    quantize_checkpoint(save_tiny(tmp_path / "source", "bert"), tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert 0 < relative_error(outputs(model.bert), outputs(tiny("bert"))) < 0.1


def test_all_linear_takes_an_untied_head_and_lists_a_tied_one(llama, tmp_path):
    assert "lm_head" in chosen(save_tiny(tmp_path, "qwen2"), profile="all-linear")
    assert "lm_head" not in chosen(tmp_path)
    assert "tied" in skips(llama, profile="all-linear")["model.embed_tokens.weight"].reason


def test_include_adds_and_exclude_wins(tmp_path):
    source = save_tiny(tmp_path, "qwen2", num_hidden_layers=11)
    core = chosen(source)
    assert chosen(source, include=["lm_head"]) == core | {"lm_head"}
    assert chosen(source, include="lm_head", exclude="*head") == core
    assert core - chosen(source, exclude=["layers.1"]) == {n for n in core if ".layers.1." in n}
    assert len(core - chosen(source, exclude=["[qk]_proj", "layers.0.mlp"])) == 2 * 11 + 3
    with pytest.raises(SelectionError, match="'qproj' matches no layer"):
        chosen(source, exclude=["qproj"])
    with pytest.raises(SelectionError, match="nothing to quantize"):
        chosen(source, exclude=["layers"])


def test_conv1d_is_listed_with_its_size(tmp_path):
    source = save_tiny(tmp_path / "source", "gpt2")
    with pytest.raises(SelectionError, match=r"nothing to quantize.*Conv1D"):
        chosen(source)
    skip = skips(source, embeddings="int8")["transformer.h.0.attn.c_attn.weight"]
    assert ("Conv1D" in skip.reason, skip.bytes) == (True, 64 * 192 * 2)
    quantize_checkpoint(source, tmp_path / "out", Recipe(embeddings="int8"))
    assert (
        0 < relative_error(outputs(from_pretrained(tmp_path / "out")), outputs(tiny("gpt2"))) < 0.1
    )

    (source / "config.json").unlink()
    with pytest.raises(SelectionError, match="Conv1D"):
        chosen(source)


@pytest.mark.parametrize("one_key_each", [True, False])
def test_experts_that_load_fused_are_listed_and_still_load(one_key_each, tmp_path):
    model = tiny("mixtral")
    model.save_pretrained(tmp_path / "source", save_original_format=one_key_each)
    results = quantize_checkpoint(tmp_path / "source", tmp_path / "out").results
    experts = [skip for skip in results["skipped"] if "fused experts" in skip["reason"]]
    assert sum(skip["bytes"] for skip in experts) == 2 * 2 * 3 * 64 * 128 * 2
    assert results["quantization"]["quantized_modules"] == 8
    for loaded in (from_pretrained(tmp_path / "out"), torchao_ckpt.load(tmp_path / "out")):
        assert 0 < relative_error(outputs(loaded), outputs(model)) < 0.1


@pytest.mark.parametrize(("width", "group"), [(256, 128), (192, 64), (96, 32)])
def test_the_default_group_is_the_largest_that_divides(width, group, tmp_path):
    save_file(speech(width=width).state_dict(), tmp_path / "m.safetensors")
    plan = plan_quantization(tmp_path / "m.safetensors", Recipe("int4-weight-only"))
    assert plan.info.group_size == group


def test_a_group_that_does_not_fit_is_never_silent(llama, tmp_path):
    with pytest.raises(SelectionError, match=r"12 of 14 layers.*--group-size 64"):
        chosen(llama, type="int4-weight-only", group_size=128)
    odd = save_tiny(tmp_path, intermediate_size=72)
    name = "model.layers.0.mlp.down_proj.weight"
    assert "72" in skips(odd, type="int4-weight-only")[name].reason
    assert "multiples of 16" in skips(odd, type="float8-dynamic")[name].reason
    with pytest.raises(UsageError, match="32, 64, 128 or 256"):
        Recipe("int4-weight-only", group_size=48)


def test_a_bare_file_of_a_custom_model(tmp_path):
    source = tmp_path / "speech.safetensors"
    save_file(speech().state_dict(), source, {"config_json": "{}"})
    assert chosen(source) == set(SPEECH_CORE)
    others = {"out_proj", "text_encoder.blocks.0.attention_adaln"}
    assert chosen(source, profile="all-linear") == {*SPEECH_CORE, *others}
    assert chosen(source, embeddings="int8") == {*SPEECH_CORE, "text_encoder.text_embedding"}

    quantize_checkpoint(source, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    loaded = torchao_ckpt.load(tmp_path / "out", Speech())
    assert 0 < relative_error(outputs(loaded), outputs(speech())) < 0.03
    with pytest.raises(ToolError, match="pass your own"):
        torchao_ckpt.load(tmp_path / "out")


def test_an_unknown_model_type_goes_by_names_and_runs_no_code(tmp_path):
    source = save_tiny(tmp_path)
    known = chosen(source)
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "homemade", "auto_map": {"AutoConfig": "custom.Config"}}
    (source / "config.json").write_text(json.dumps(config))
    (source / "custom.py").write_text("raise SystemExit('the code ran')")
    assert chosen(source) == known


def test_a_config_that_disagrees_with_the_tensors_is_refused(tmp_path):
    source = save_tiny(tmp_path)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
    with pytest.raises(ToolError, match=r"config\.json implies"):
        chosen(source)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_gives_the_same_checkpoint(encoding, tmp_path):
    source = save_tiny(tmp_path / "source")
    clean = quantize_checkpoint(source, tmp_path / "clean")
    text = (source / "config.json").read_text()
    (source / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert quantize_checkpoint(source, tmp_path / "out").output.sha256 == clean.output.sha256


def test_a_linear_with_its_own_forward_is_taken_only_on_request():
    class Direct(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    model = speech()
    model.get_submodule("text_encoder.blocks.0").attn["wq"] = Direct(32, 32).bfloat16()
    assert torchao_ckpt.quantize_model(model) == SPEECH_CORE[1:]
    assert outputs(model).isfinite().all()
    assert torchao_ckpt.quantize_model(nn.Sequential(Direct(4, 4)), Recipe(include="0")) == ["0"]


def test_wavlms_attention_reads_its_weights_directly_and_is_skipped(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.WavLMConfig(num_hidden_layers=1, conv_dim=[8] * 7, **sizes)
    model, sound = transformers.WavLMModel(config).eval(), torch.randn(1, 2000)
    model.save_pretrained(tmp_path / "source")
    skipped = skips(tmp_path / "source")
    assert "directly" in skipped["encoder.layers.0.attention.q_proj.weight"].reason
    quantize_checkpoint(tmp_path / "source", tmp_path / "out")
    with torch.no_grad():
        ours = from_pretrained(tmp_path / "out", transformers.AutoModel)(sound)[0]
        assert 0 < relative_error(ours, model(sound)[0]) < 0.05


def test_a_causal_model_loads_without_its_head(llama, tmp_path):
    quantize_checkpoint(llama, tmp_path)
    bare = from_pretrained(tmp_path, transformers.AutoModel)
    assert torch.equal(outputs(bare), outputs(from_pretrained(tmp_path).model))


def test_float8_dynamic_leaves_the_one_shape_that_torchao_cannot_run(tmp_path):
    source = save_tiny(tmp_path / "source", hidden_size=128, intermediate_size=256, head_dim=32)
    manifest = quantize_checkpoint(source, tmp_path / "out", Recipe("float8-dynamic"))
    assert sum("128 x 128" in skip["reason"] for skip in manifest.results["skipped"]) == 4
    ours, theirs = (outputs(from_pretrained(folder)) for folder in (tmp_path / "out", source))
    assert 0 < relative_error(ours, theirs) < 0.15


def test_an_include_that_adds_nothing_is_refused(llama):
    with pytest.raises(SelectionError, match=r"adds no layer.*--embeddings int8"):
        plan_quantization(llama, Recipe(include=["embed_tokens"]))


def test_a_source_that_lacks_a_weight_is_refused(tmp_path):
    tensors, metadata = read_file(save_tiny(tmp_path) / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    with pytest.raises(ToolError, match=r"layers.1.mlp.up_proj.weight is missing"):
        plan_quantization(tmp_path)
