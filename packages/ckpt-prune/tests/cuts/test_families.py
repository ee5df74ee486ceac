"""Every family against transformers: the output is the original with those layers skipped."""

import json

import prune_models as models
import pytest
import torch
from prune_files import config_of, edit_config

from ckpt_prune import Selection, measure, prune, validate
from manifest_common import ToolError

DROPPED = (1, 4, 5)


@pytest.mark.parametrize("family", models.TEXT)
def test_cut_matches_skipped_layers_and_can_be_cut_again(family, tmp_path):
    original = models.save(tmp_path / "in", family, shard_size="60KB")
    assert measure(tmp_path / "in").text.parameters == pytest.approx(
        original.num_parameters(), abs=20 * (family == "deepseek_v3")
    )  # DeepSeek V3 stores each router's bias, which transformers counts as a buffer.
    prune(tmp_path / "in", tmp_path / "a", Selection(drop_layers=DROPPED), max_shard_size="40KB")
    models.assert_is_cut_of(tmp_path / "a", original, DROPPED)
    prune(tmp_path / "a", tmp_path / "b", Selection(layers=3))
    models.assert_is_cut_of(tmp_path / "b", original, (*DROPPED, 6, 7))


@pytest.mark.parametrize(
    ("family", "older_fields"),
    [
        ("gemma2", {}),
        ("gemma3_text", {"sliding_window_pattern": 3}),
        ("qwen2", {}),
        ("qwen3_5_text", {"full_attention_interval": 4}),
        ("smollm3", {}),
    ],
)
def test_schedule_that_the_config_leaves_implicit(family, older_fields, tmp_path):
    original = models.save(tmp_path / "in", family)
    implicit = ("layer_types", "no_rope_layers", "_sliding_window_pattern")
    edit_config(tmp_path / "in", without=implicit, **older_fields)
    prune(tmp_path / "in", tmp_path / "out", Selection(drop_layers=[0]))
    models.assert_is_cut_of(tmp_path / "out", original, [0])


@pytest.mark.parametrize(
    ("family", "settings", "dropped"),
    [
        ("lfm2", {"full_attn_idxs": [2, 5, 7]}, (1, 2)),
        ("granite_swa", {"sliding_window": 4, "layer_rope_theta": [1e4, 0, 1e3, 1e2] * 2}, (0, 3)),
        ("llama", {"per_layer_config": {"5": {"intermediate_size": 48}}}, (0, 3)),
        ("diffllama", {}, (6, 7)),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, (6, 7)),
        ("gpt_neo", {"attention_types": [[["global", "local"], 4]], "window_size": 4}, (2,)),
        (
            "jamba",
            {"attn_layer_period": 4, "attn_layer_offset": 2, "num_experts": 2},
            (0, 1, 2, 3),
        ),
    ],
)
def test_other_ways_of_tying_a_config_to_layers(family, settings, dropped, tmp_path):
    original = models.save(tmp_path / "in", family, **settings)
    prune(tmp_path / "in", tmp_path / "out", Selection(drop_layers=dropped))
    models.assert_is_cut_of(tmp_path / "out", original, dropped)


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4"])
def test_per_layer_embeddings_lose_the_slices_of_dropped_layers(family, tmp_path):
    settings = models.GEMMA4 if family == "gemma4_text" else {}
    original = models.save(tmp_path / "in", family, **settings)
    manifest = prune(tmp_path / "in", tmp_path / "a", Selection(drop_layers=DROPPED))
    pruned = models.assert_is_cut_of(tmp_path / "a", original, DROPPED)
    assert type(pruned).__name__ == "Gemma4ForCausalLM"
    assert manifest.results["text_after"]["parameters"] == pruned.num_parameters()
    prune(tmp_path / "a", tmp_path / "b", Selection(layers=3))
    models.assert_is_cut_of(tmp_path / "b", original, (*DROPPED, 6, 7))

    name = "model.embed_tokens_per_layer.weight"
    models.edit_tensors(tmp_path / "a", lambda t: t.update({name: t[name].to(torch.int8)}))
    with pytest.raises(ToolError, match="prune the unquantized model"):
        prune(tmp_path / "a", tmp_path / "c", Selection(layers=3))


def with_extras(folder):
    extra = {"mtp.layers.0.mlp.up_proj.weight": torch.ones(4, 4), "mtp.fc.weight": torch.ones(2)}
    models.edit_tensors(folder, lambda tensors: tensors.update(extra))
    edit_config(folder, text_config=config_of(folder)["text_config"] | {"mtp_num_hidden_layers": 1})
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))


@pytest.mark.parametrize(
    ("family", "model_type", "architecture", "tied"),
    [
        ("qwen3_5", "qwen3_5_text", "Qwen3_5ForCausalLM", True),
        ("qwen3_5_moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", False),
        ("gemma3", "gemma3_text", "Gemma3ForCausalLM", True),
        ("llava", "llama", "LlamaForCausalLM", False),
    ],
)
def test_multimodal_becomes_a_text_model(family, model_type, architecture, tied, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    original = models.save(source, family)
    with_extras(source)
    manifest = prune(source, out, Selection(layers=4))
    pruned = models.assert_is_cut_of(out, original, range(4, 8))
    config, names = config_of(out), set(models.tensors_of(out))
    assert (config["model_type"], config["architectures"]) == (model_type, [architecture])
    assert type(pruned).__name__ == architecture
    assert not [key for key in config if "vision" in key or "mtp" in key or "image" in key]
    assert {".".join(name.split(".")[:2]) for name in names} - {"lm_head.weight"} == {
        "model.embed_tokens",
        "model.layers",
        "model.norm",
    }
    assert ("lm_head.weight" in names) != tied == config["tie_word_embeddings"]
    assert manifest.results["removed"] == ["vision", "mtp"]
    assert manifest.results["text_after"]["parameters"] == pruned.num_parameters()
    assert not (out / "preprocessor_config.json").exists()
    assert (out / "chat_template.jinja").read_text() == "{{ messages }}"


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_keep_vision(family, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    original = models.save(source, family)
    with_extras(source)
    prune(source, out, Selection(drop_layers=DROPPED), keep_vision=True)
    assert type(models.assert_is_cut_of(out, original, DROPPED)) is type(original)
    before, after = models.tensors_of(source), models.tensors_of(out)
    vision = [name for name in before if "vis" in name or "projector" in name]
    assert vision and all(torch.equal(before[name], after[name]) for name in vision)
    assert (out / "preprocessor_config.json").exists()


@pytest.mark.parametrize("family", ["qwen3_5", "llava"])
def test_text_model_keeps_trained_heads_and_their_labels(family, tmp_path):
    models.save(tmp_path / "in", family)
    names = ("v_head.summary", "custom_text_proj", "score", "reward.layers.7", "model.value_head")
    heads = {f"{name}.weight": torch.full((2, 32), float(i)) for i, name in enumerate(names)}
    models.edit_tensors(
        tmp_path / "in", lambda t: t.update(heads, **{"aligner.weight": torch.ones(2)})
    )
    edit_config(tmp_path / "in", id2label={"0": "bad", "1": "good"})
    prune(tmp_path / "in", tmp_path / "out", Selection(layers=4))
    after = models.tensors_of(tmp_path / "out")
    assert all(torch.equal(after[name], head) for name, head in heads.items())
    assert "aligner.weight" not in after
    assert config_of(tmp_path / "out")["id2label"] == {"0": "bad", "1": "good"}


def test_fused_experts(tmp_path):
    original = models.build("qwen3_5_moe")
    original.save_pretrained(tmp_path / "in", save_original_format=False)
    prune(tmp_path / "in", tmp_path / "out", Selection(drop_layers=DROPPED))
    assert "model.layers.0.mlp.experts.gate_up_proj" in models.tensors_of(tmp_path / "out")
    models.assert_is_cut_of(tmp_path / "out", original, DROPPED)


def test_gemma3_config_as_published_relies_on_defaults_and_the_outer_config(tmp_path):
    original = models.save(tmp_path / "in", "gemma3")
    text = models.GEMMA | {"model_type": "gemma3_text"}
    edit_config(tmp_path / "in", ["tie_word_embeddings"], text_config=text, eos_token_id=[2, 9])
    prune(tmp_path / "in", tmp_path / "out", Selection(drop_layers=[0, 1]))
    assert models.assert_is_cut_of(tmp_path / "out", original, [0, 1]).config.eos_token_id == [2, 9]


def test_deepseek_mtp_layer_numbered_after_the_last_is_not_a_layer(tmp_path):
    original = models.save(tmp_path / "in", "deepseek_v3")
    mtp = {"model.layers.8.eh_proj.weight": torch.ones(32, 64)}
    models.edit_tensors(tmp_path / "in", lambda tensors: tensors.update(mtp))
    edit_config(tmp_path / "in", num_nextn_predict_layers=1)
    assert measure(tmp_path / "in").parts["mtp"].parameters == 32 * 64
    prune(tmp_path / "in", tmp_path / "out", Selection(drop_layers=[0]))
    assert models.assert_is_cut_of(tmp_path / "out", original, [0]).config.num_mtp_layers == 0


def test_gpt2_as_published_has_bare_keys_and_stored_masks(tmp_path):
    original = models.save(tmp_path / "in", "gpt2")

    def as_published(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors.update({f"h.{i}.attn.bias": torch.ones(1, 1, 64, 64) for i in range(8)})

    models.edit_tensors(tmp_path / "in", as_published)
    assert validate(tmp_path / "in").parameters == original.num_parameters()
    prune(tmp_path / "in", tmp_path / "out", Selection(drop_layers=DROPPED))
    models.assert_is_cut_of(tmp_path / "out", original, DROPPED)


def test_tied_head_that_is_also_stored_counts_once(tmp_path):
    original = models.save(tmp_path, "llama")
    head = {"lm_head.weight": original.lm_head.weight.clone()}
    models.edit_tensors(tmp_path, lambda tensors: tensors.update(head))
    found = measure(tmp_path)
    assert found.text.parameters == original.num_parameters()
    assert found.parts["head"].bytes == 4 * 96 * 32
    models.edit_tensors(tmp_path, lambda tensors: tensors["lm_head.weight"].mul_(2))
    assert measure(tmp_path).text.parameters == models.load(tmp_path).num_parameters()
    assert not measure(tmp_path).tied_head


def test_wrapper_without_a_known_text_model_points_to_keep_vision(tmp_path):
    models.save(tmp_path / "in", "llava", text_config=models.GQA | {"model_type": "olmo"})
    with pytest.raises(ToolError, match="--keep-vision"):
        prune(tmp_path / "in", tmp_path / "out", Selection(layers=4))
