"""Configs in the spellings that are published, and the switches that a family's sizes differ in."""

import json

import export_calls as calls
import export_models as models
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from coreml_export_llm.source.architecture import read_architecture
from manifest_common import ToolError

OLD = {"rope_parameters": ...}  # an ellipsis removes a key
HUNYUAN_ROPE = {"type": "dynamic", "alpha": 1e3, "factor": 1.0, "beta_fast": 32, "mscale": 1.0}
LLAMA3 = {**models.YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WIDE_GEMMA = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
NO_EXTRAS = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}

# family, fields to build it with, and the changes to its saved config
CASES = [
    (
        "lfm2",
        {},
        {
            **OLD,
            "rope_theta": 300.0,
            "layer_types": ...,
            "intermediate_size": ...,
            "block_ff_dim": 130,
            "tie_word_embeddings": ...,
            "tie_embedding": True,
            "block_use_swiglu": True,
        },
    ),
    ("lfm2", {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}, {}),
    ("olmo3", {}, {**OLD, "rope_theta": 300.0, "rope_scaling": models.YARN}),
    ("olmo3", {"num_hidden_layers": 4, "layer_types": None}, {"layer_types": ...}),
    ("ministral3", {"sliding_window": 9}, OLD),
    ("ernie4.5", {"use_bias": False}, {**OLD, "tie_word_embeddings": ...}),
    ("hunyuan", {}, {**OLD, "rope_scaling": HUNYUAN_ROPE, "use_qk_norm": True, "use_cla": False}),
    ("exaone4", {}, {"sliding_window_pattern": "LG"}),
    (
        "exaone4",
        {"layer_types": ["full_attention"] * 2, "sliding_window": None},
        {**OLD, "rope_scaling": LLAMA3, "sliding_window_pattern": None},
    ),
    ("granite4", {}, {"layer_types": ["attention"] * 2, "position_embedding_type": "nope"}),
    ("gemma4", {}, {**OLD, "per_layer_config": ..., "global_head_dim": 40}),
    (
        "gemma4",
        {**WIDE_GEMMA, **NO_EXTRAS, "use_bidirectional_attention": "vision"},
        {**WIDE_GEMMA, "per_layer_config": ..., "global_head_dim": 40},
    ),
]


def assert_as_transformers(folder, output):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    ids = models.tokens(48)
    got = calls.stateful(calls.exported(folder, output), ids, [30, 1, 17])
    assert models.kl(models.expected(model, ids), got).mean() < 2e-4


@pytest.mark.parametrize(("name", "fields", "changes"), CASES, ids=[case[0] for case in CASES])
def test_a_config_is_read_as_transformers_reads_it(name, fields, changes, tmp_path):
    folder = models.save(models.make_model(name, **fields), tmp_path / "m")
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
    assert_as_transformers(folder, tmp_path / "b")


def test_a_rope_parameter_that_transformers_ignores_in_a_layer_types_set():
    config = models.make_config("olmo3", rope_scaling=models.YARN | {"truncate": False})
    with pytest.raises(ToolError, match="'truncate' must be true for OLMo 3"):
        read_architecture(config.to_dict())


def test_gemma4_as_published_holds_keys_for_the_layers_that_share_theirs(tmp_path):
    folder = models.save(models.make_model("gemma4"), tmp_path / "m")
    idle = {f"model.layers.2.self_attn.{m}_proj.weight": torch.ones(32, 64) for m in "kv"}
    idle["model.layers.2.self_attn.k_norm.weight"] = torch.ones(16)
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    save_file(tensors | idle, folder / "model.safetensors", {"format": "pt"})
    assert_as_transformers(folder, tmp_path / "b")
