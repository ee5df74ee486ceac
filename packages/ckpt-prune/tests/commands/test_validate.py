"""Each way a checkpoint can be wrong gets its own message, from validate and from prune."""

import json

import pytest
from prune_files import LLAMA, llama_shapes, run, write_checkpoint

from ckpt_prune import validate


def prefixed(prefix):
    return {prefix + name: shape for name, shape in llama_shapes().items()}


def without(*parts):
    return {k: v for k, v in llama_shapes().items() if not any(part in k for part in parts)}


@pytest.mark.parametrize(
    ("config", "shapes", "message"),
    [
        ({"num_hidden_layers": 8}, None, "says 8 layers"),
        ({"num_hidden_layers": 4}, None, "says 4 layers"),
        ({"num_hidden_layers": "6"}, None, "must be a whole number"),
        ({}, without(".2.", ".3."), "no tensors for 2-3"),
        ({"layer_types": ["full_attention"] * 8}, None, "layer_types has 8 entries for 6"),
        ({"layer_types": "full_attention"}, None, "must be a list of names"),
        ({"layer_types": ["linear_attention"] * 6}, None, "calls layer 0 linear_attention"),
        ({"no_rope_layers": [1, 0]}, None, "no_rope_layers has 2 entries"),
        ({"mlp_only_layers": [6]}, None, "mlp_only_layers names layer 6"),
        ({"model_type": "mixtral"}, None, "layer 0 has no experts"),
        ({"intermediate_size": 16}, None, "[12, 8], and the config calls for [16, 8]"),
        ({"num_key_value_heads": 2}, None, "k_proj.weight has shape [4, 8]"),
        ({"vocab_size": 51}, None, "embed_tokens.weight has shape [50, 8]"),
        ({}, without("4.mlp.up_proj"), "model.layers.4.mlp.up_proj.weight is missing"),
        ({}, without("k_proj"), "k_proj.weight is missing, as in all"),
        ({"attention_bias": True}, None, "q_proj.bias is missing"),
        ({"mlp_bias": True}, None, "gate_proj.bias is missing"),
        (
            {"num_hidden_layers": None, "model_type": "new"},
            None,
            "does not state num_hidden",
        ),
        ({"model_type": None}, None, "no model_type"),
        ({"hidden_size": "8"}, None, "hidden_size in config.json must be a whole number"),
        ({}, llama_shapes() | {"model.norm.weight": (3,)}, "model.norm.weight has shape [3]"),
        ({}, llama_shapes() | {"model.layers.2.x.weight": (3,)}, "2.x.weight is extra"),
        ({}, without("model.norm"), "final norm is missing"),
        ({}, without("embed_tokens"), "token embeddings are missing"),
        ({}, without("lm_head"), "lm_head is missing"),
        ({"tie_word_embeddings": None}, without("lm_head"), "lm_head is missing"),
        ({"tie_word_embeddings": True}, llama_shapes() | {"lm_head.weight": (9, 8)}, "differ"),
        ({"model_type": "qwen3"}, None, "q_norm.weight is missing"),
        ({"model_type": "granite"}, without("5.mlp.up"), "5.mlp.up_proj.weight is missing"),
        ({"model_type": "homemade"}, without("2.mlp.up"), "2.mlp.up_proj.weight is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, None, "the head of Llama"),
        ({}, prefixed("backbone."), "prefix backbone."),
        ({"model_type": "granite"}, prefixed("_orig_mod."), "prefix _orig_mod."),
        ({"model_type": "granite"}, prefixed("module."), "prefix module."),
        ({"model_type": "granite"}, prefixed("base_model.model."), "prefix base_model.model."),
        ({}, without("layers"), "no numbered text layers"),
        ({}, llama_shapes() | {"model.layers.999999999.x": (1,)}, "takes 1 to 10,000"),
    ],
)
def test_config_against_tensors(config, shapes, message, tmp_path, capsys):
    model = write_checkpoint(tmp_path / "in", LLAMA | config, shapes)
    assert message in run(capsys, "validate", model).error()
    assert message in run(capsys, "prune", model, "--layers", 2, "-o", tmp_path / "out").error()


@pytest.mark.parametrize(("family", "head"), [("rwkv", "head"), ("git", "output")])
def test_a_head_under_a_name_of_its_family(family, head, tmp_path):
    config = LLAMA | {"model_type": family}
    shapes = without("lm_head")
    assert not validate(write_checkpoint(tmp_path / "lacks", config, shapes)).valid
    shapes[f"{head}.weight"] = (50, 8)
    assert validate(write_checkpoint(tmp_path / "has", config, shapes)).valid


def rewrite_header(shard, change):
    data = shard.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    shard.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def overlap(header):
    entry = list(header.values())[2]
    entry["data_offsets"] = [offset - 2 for offset in entry["data_offsets"]]


def rename_one(header):
    header["stray.weight"] = header.pop(list(header)[1])


@pytest.mark.parametrize("command", ["measure", "validate"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: f.write_bytes(f.read_bytes()[:-10]), "is truncated: it has"),
        (lambda f: f.write_bytes(f.read_bytes()[:40]), "truncated inside its header"),
        (lambda f: f.write_bytes((2**40).to_bytes(8, "little") + b"{}"), "oversized header"),
        (lambda f: rewrite_header(f, overlap), "overlap"),
        (lambda f: rewrite_header(f, rename_one), "the index does not list"),
        (lambda f: f.unlink(), "is missing"),
        (lambda f: f.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
    ],
)
def test_damaged_shard(command, damage, message, tmp_path, capsys):
    shard = sorted(write_checkpoint(tmp_path, shard_bytes=3000).glob("*.safetensors"))[1]
    damage(shard)
    error = run(capsys, command, tmp_path).error()
    assert message in error and shard.name in error


def test_class_of_the_users_own_may_have_any_prefix(tmp_path, capsys):
    write_checkpoint(tmp_path, LLAMA | {"architectures": ["Ranker"]}, prefixed("backbone."))
    assert run(capsys, "validate", tmp_path).json["valid"]


def test_interval(tmp_path, capsys):
    model = write_checkpoint(tmp_path)
    report = run(capsys, "validate", model, "--min-params", 3784, "--max-params", 3784).json
    assert (report["valid"], report["layers"], report["parameters"]) == (True, 6, 3784)
    assert "max_params" in run(capsys, "validate", model, "--max-params", 3783).error(3)
    assert "min_params" in run(capsys, "validate", model, "--min-params", 3785).error(3)


def test_every_problem_is_reported(tmp_path, capsys):
    model = write_checkpoint(tmp_path, shapes=without("lm_head", "model.norm"))
    done = run(capsys, "validate", model)
    assert len(json.loads(done.out)["problems"]) == 2 and "1 more" in done.error()
