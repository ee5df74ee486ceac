"""Checkpoints as they come: what is accepted, and what is refused by name."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import export_models as models
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from coreml_export_llm.source import families
from coreml_export_llm.source.family import COMMON_FIELDS, NEUTRAL_VALUES
from manifest_common.disk.hashing import hash_path

QUICK = ("--context", 16, "--no-verify")
GEMMA4 = {"model_type": "gemma4_text", "rope_parameters": None}


def edit_tensors(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors) or tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_type": "mixtral"}, ["'mixtral'", "llama"]),
        ({"model_type": "qwen3_5_moe", "text_config": {}}, ["qwen3_5_moe"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["LlamaForSequenceClassification"]),
        ({"hidden_act": "xielu"}, ["xielu"]),
        ({"rope_interleaved": True}, ["rope_interleaved"]),
        ({"sliding_window": 8}, ["sliding_window", "Llama"]),
        ({"use_bidirectional_attention": True}, ["use_bidirectional_attention"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, ["partial_rotary_factor"]),
        ({"rope_scaling": {"type": "axial"}}, ["axial"]),
        ({"rope_scaling": {"type": "linear"}}, ["factor"]),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, ["not valid"]),
        ({"rope_scaling": {"type": "yarn", "llama_4_scaling_beta": 0.1}}, ["llama_4_scaling_beta"]),
        ({"rope_scaling": "linear"}, ["rope_scaling"]),
        ({"layer_types": ["mamba", "full_attention"]}, ["layer_types"]),
        ({"layer_types": 3}, ["layer_types"]),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, ["layer_types", "2 layers"]),
        ({"model_type": "qwen2", "max_window_layers": None}, ["max_window_layers"]),
        ({"model_type": "qwen3_5_text"}, ["no attention layer"]),
        ({"model_type": "granitemoehybrid"}, ["layer_types", "Mamba"]),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]}, ["Mamba"]),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2}, ["experts"]),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, ["enable_moe_block"]),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, ["bidirectional"]),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, ["coreml-w8a8"]),
        ({**GEMMA4, "num_kv_shared_layers": 1}, ["num_kv_shared_layers", "layer 1"]),
        ({**GEMMA4, "per_layer_config": {"1": {"skip": ["mlp"]}}}, ["skip", "per_layer_config"]),
        ({**GEMMA4, "per_layer_config": {"2": {}}}, ["per_layer_config"]),
        ({**GEMMA4, "vocab_size_per_layer_input": 300}, ["vocab_size_per_layer_input"]),
        ({"model_type": "olmo3"}, ["rope_parameters", "sliding_attention"]),
        ({"model_type": "olmo2", "clip_qkv": 8.0}, ["clip_qkv"]),
        ({"model_type": "hunyuan_v1_dense", "use_cla": True}, ["use_cla"]),
        ({"model_type": "hunyuan_v1_dense", "use_qk_norm": False}, ["use_qk_norm"]),
        ({"model_type": "lfm2", "block_use_swiglu": False}, ["block_use_swiglu"]),
        ({"model_type": "lfm2", "layer_types": ["sliding_attention"] * 2}, ["layer_types"]),
        ({"model_type": "lfm2", "full_attn_idxs": [1], "conv_L_cache": 1}, ["conv_L_cache"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers"]),
        ({"hidden_size": "64"}, ["hidden_size"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads"]),
        ({"num_hidden_layers": 3}, ["lacks", "model.layers.2."]),
        ({"intermediate_size": 128}, ["gate_proj", "[96, 64]", "[128, 64]"]),
        ({"tie_word_embeddings": False}, ["lacks", "lm_head.weight"]),
        ({"attention_bias": True}, ["lacks", "_proj.bias"]),
    ],
)
def test_a_config_that_cannot_be_honoured(run, editable, fields, words):
    models.edit_config(editable, **fields)
    run("export", editable, "-o", "b").refused(*words)
    assert not Path("b").exists()


# Fields of transformers' config classes that play no part in inference on text.
INERT = {
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("initializer_range", "use_cache", "attention_dropout", "pretraining_tp", "resid_pdrop"),
    *("embd_pdrop", "attn_pdrop", "reorder_and_upcast_attn", "summary_type", "summary_use_proj"),
    *("summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
    "eod_token_id",
}
# Fields that size only experts and Mamba layers, which are refused.
REFUSED_PARTS = re.compile("mamba_|time_step_|router_|moe_|_experts")


@pytest.mark.parametrize("model_type", families.FAMILIES)
def test_the_table_knows_each_of_transformers_fields_and_defaults(model_type):
    family = families.FAMILIES[model_type]
    ours = {family.aliases.get(k, k): v for k, v in (COMMON_FIELDS | family.fields).items()}
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type]):
        if field.name in ours:
            assert ours[field.name] == field.default, field.name
        elif field.name not in family.aliases:  # Granite 4's intermediate_size is its experts'
            known = {*family.fixed, *NEUTRAL_VALUES, *INERT, *inherited}
            assert field.name in known or REFUSED_PARTS.search(field.name), field.name


@pytest.mark.parametrize(
    ("flags", "code", "word"),
    [
        (["--context", 257], 1, "max_position_embeddings"),
        (["--context", 1], 2, "--context"),
        (["--group-size", 32], 2, "int4"),
        (["--name", "../x"], 2, "--name"),
        (["--max-kl", "nan"], 2, "--max-kl"),
        (["--no-verify", "--max-kl", 1], 2, "--no-verify"),
        (["--no-verify", "--data", "rows"], 2, "--no-verify"),
        (["--no-verify", "--backend", "coreml"], 2, "--no-verify"),
        (["--max-total-kl", "few"], 2, "--max-total-kl"),
        (["--model-id", ""], 2, "--model-id"),
        (["--embedding-weights", "int4", "--group-size", 48], 1, "the table"),
        (["--compute-units", "cpu-only"], 2, "--backend"),
        (["-o", "b.zip"], 2, "folder"),
    ],
)
def test_options_that_make_no_sense(run, llama, flags, code, word):
    run("export", llama, "-o", "b", *flags).refused(word, code=code)


@pytest.mark.parametrize("value", [torch.nan, 1e5])
def test_weights_that_float16_cannot_hold(run, editable, value):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(editable, lambda tensors: tensors[name].__setitem__((3, 3), value))
    run("export", editable, "-o", "b").refused(name, "float16")


def test_missing_or_damaged_side_files(run, editable):
    (editable / "tokenizer.json").write_text("{}")
    run("export", editable, "-o", "b").refused("cannot load the tokenizer")
    (editable / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    run("export", editable, "-o", "b").refused("git lfs pull")
    (editable / "tokenizer.json").unlink()
    run("export", editable, "-o", "b").refused("no tokenizer.json")
    (editable / "config.json").unlink()
    run("export", editable, "-o", "b").refused("no config.json")


def test_files_saved_on_windows_give_the_same_package(run, editable):
    run("export", editable, "-o", "a", *QUICK)
    for name, encoding in [("config.json", "utf-16"), ("tokenizer.json", "utf-8-sig")]:
        text = (editable / name).read_text("utf-8")
        (editable / name).write_text(text, encoding, newline="\r\n")
    run("export", editable / "model.safetensors", "-o", "b", "--context", 16)
    assert hash_path(Path("a/tiny.mlpackage")) == hash_path(Path("b/tiny.mlpackage"))


@pytest.mark.parametrize(("factor", "matrices"), [(1, 15), (0.5, 16)])
def test_a_stored_copy_of_a_tied_head_is_dropped_only_if_equal(run, editable, factor, matrices):
    edit_tensors(
        editable, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] * factor}
    )
    results = run("export", editable, "-o", "b", "--context", 16).json["results"]
    assert results["matrices"] == {"fp16": matrices}


def test_tensors_that_the_config_leaves_out_are_refused(run, editable):
    models.edit_config(editable, num_hidden_layers=1)
    run("export", editable, "-o", "b", *QUICK).refused("model.layers.1.")


@pytest.mark.parametrize(
    "name", ["score.weight", "lm_head.bias", "model.layers.1.self_attn.q_proj.bias", "norm.weight"]
)
def test_a_tensor_that_the_package_would_lack_is_refused(run, editable, name):
    edit_tensors(editable, lambda tensors: tensors | {name: torch.ones(64)})
    run("export", editable, "-o", "b", *QUICK).refused(name)


def test_a_wrappers_prefix_is_named(run, editable):
    edit_tensors(editable, lambda tensors: {f"_orig_mod.{k}": v for k, v in tensors.items()})
    run("export", editable, "-o", "b", *QUICK).refused("prefix _orig_mod.")


def test_a_tied_table_stored_as_the_head_and_return_dict_false(run, editable):
    edit_tensors(
        editable, lambda t: {k.replace("model.embed_tokens", "lm_head"): v for k, v in t.items()}
    )
    models.edit_config(editable, return_dict=False)
    results = run("export", editable, "-o", "b", "--context", 48).json["results"]
    assert results["matrices"] == {"fp16": 15} and results["fidelity"]["kl"] < 2e-4


def test_the_weights_that_the_config_names_are_exported_and_no_adapter_is_left_out(run, editable):
    run("export", editable, "-o", "a", *QUICK)
    shutil.copy(editable / "model.safetensors", editable / "tuned.safetensors")
    edit_tensors(editable, lambda tensors: {k: 2 * v for k, v in tensors.items()})
    models.edit_config(editable, transformers_weights="tuned.safetensors")
    run("export", editable, "-o", "b", *QUICK)
    assert hash_path(Path("a/tiny.mlpackage")) == hash_path(Path("b/tiny.mlpackage"))
    (editable / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    run("export", editable, "-o", "c", *QUICK).refused("adapter")


def test_gpt2_as_published_has_no_prefix_and_no_tokenizer_json(run, tmp_path):
    folder = models.save(models.make_model("gpt2"), tmp_path / "m")
    buffer = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    edit_tensors(
        folder, lambda t: {k.removeprefix("transformer."): v for k, v in t.items()} | buffer
    )
    (folder / "tokenizer.json").unlink()
    models.tokenizer().model.save(str(folder))
    models.edit_config(folder, tokenizer_class="GPT2Tokenizer")
    settings = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    done = run("export", folder, "-o", "b", "--context", 16)
    assert done.json["results"]["fidelity"]["kl"] < 2e-4 and "warning" not in done.err
    assert run("generate", "b", "Hi", "--max-new-tokens", 2).code == 0


def test_gemma3_config_as_transformers_4_saved_it(run, tmp_path):
    folder = models.save(models.make_model("gemma3"), tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    config |= {"sliding_window_pattern": 2, "rope_theta": 300.0, "rope_local_base_freq": 20.0}
    config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    (folder / "config.json").write_text(json.dumps(config))
    assert (
        run("export", folder, "-o", "b", "--context", 32).json["results"]["fidelity"]["kl"] < 2e-4
    )
