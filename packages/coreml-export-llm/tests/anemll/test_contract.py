"""An anemll bundle under a client of its own, against transformers."""

import json
import re

import export_models as models
import numpy as np
import pytest
import torch
import transformers
from export_client import Client
from export_tiers import coarse, light_palettes, palettized

import coreml_run
from ckpt_run.tokenizer.chat import load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_export_llm import ExportOptions, export
from coreml_export_llm.bundle.anemll import named
from coreml_run.engine import planner
from coreml_run.engine.opdef import OpDef
from coreml_run.engine.ops import OPS
from coreml_run.mlpackage import limits
from coreml_run.mlpackage.parts import Meta
from manifest_common import ToolError
from manifest_common.model.source import locate_model

REFUSED = {"qwen3.5": "running state", "lfm2": "running state", "gemma4": "ids in every layer"}


def exported(source, output, **options):
    options = {"context": 128, "verify": False, "compile": False, **options}
    return export(source, output, ExportOptions("anemll", **options)).output.path


def assert_matches(client, model, ids, prompt, limit=1e-3):
    logits = client.logits(ids, prompt)[:, : models.VOCAB]
    assert models.kl(models.expected(model, ids)[prompt - 1 :], logits).max() < limit


def assert_keeps_the_rules(bundle):
    assert coreml_run.inspect_package(bundle, target="neural-engine").violations == []


@pytest.fixture(scope="module")
def bundle(llama, tmp_path_factory):
    return exported(llama, tmp_path_factory.mktemp("anemll") / "out", chunks=2)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_family_matches_transformers_or_is_refused_by_name(family, tmp_path):
    model = models.make_model(family)
    source = models.save(model, tmp_path / "tiny")
    if family in REFUSED:
        with pytest.raises(ToolError, match=rf"{model.config.model_type}.*{REFUSED[family]}"):
            exported(source, tmp_path / "out")
        return
    out = exported(source, tmp_path / "out", chunks=2)
    assert_matches(Client(out), model, models.tokens(73), 70)
    assert_keeps_the_rules(out)


def test_a_chunk_reads_keys_that_an_earlier_chunk_wrote(tmp_path):
    model = models.make_model("gemma4", hidden_size_per_layer_input=0)
    source = models.save(model, tmp_path / "tiny")
    out = exported(source, tmp_path / "out", chunks=model.config.num_hidden_layers)
    assert_matches(Client(out), model, models.tokens(23), 20)


def test_a_large_key_bias_needs_no_float32(tmp_path):
    model = models.make_model("qwen2")
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.bias[7] = 300
    out = exported(models.save(model, tmp_path / "tiny"), tmp_path / "out", context=64)
    assert_matches(Client(out), model, models.tokens(23), 20, 5e-3)
    assert_keeps_the_rules(out)


def test_the_files_are_those_that_the_clients_look_for(bundle):
    client, text = Client(bundle), (bundle / "meta.yaml").read_text()
    assert {path.name for path in bundle.iterdir()} >= {
        *(path.name for path in client.paths),
        *("tokenizer.json", "tokenizer_config.json", "config.json", "chat_template.jinja"),
    }
    compiled = [client.paths[at].with_suffix(".mlmodelc").name for at in (0, 1, -1)]
    assert [client.given[key] for key in ("embeddings", "ffn", "lm_head")] == compiled
    assert client.given["prefill_dynamic_slice"] is True
    assert client.meta["model_info"]["version"] == "0.3.4"
    assert all(re.fullmatch(r"(  )*\w+:( [\w.]+)?", line) for line in text.splitlines())
    assert client.embeddings.function.inputs["input_ids"].shapes == ((1, 1), (1, 64))
    functions = [chunk.function for chunks in client.chunks.values() for chunk in chunks]
    states = {(name, state.shape) for f in functions for name, state in f.states.items()}
    assert states == {("model_model_kv_cache_0", (4, 2, 128, 32))}
    assert "xcrun coremlc compile" in (bundle / "README.md").read_text()


def test_a_chunks_functions_share_every_blob(bundle):
    package = coreml_run.open_package(Client(bundle).paths[1])
    infer, prefill = (
        {constant.blob for constant in package.function(name).constants.values()}
        for name in ("infer", "prefill")
    )
    assert infer == prefill and len(infer) > 7


@pytest.mark.parametrize("habits", [{}, {"filler": 2**31 - 1, "slack": 1}, {"filler": -(2**31)}])
def test_prompts_of_any_length_on_one_used_state(bundle, llama_model, habits):
    client = Client(bundle, **habits)
    for seed, (length, prompt) in enumerate([(128, 127), (66, 64), (67, 65), (3, 1), (12, 9)]):
        assert_matches(client, llama_model, models.tokens(length, seed), prompt)


def test_a_row_of_zeros_survives_a_device_that_flushes_subnormals(tmp_path, monkeypatch):
    model = models.make_model("qwen3")
    with torch.no_grad():
        model.get_input_embeddings().weight[0] = 0  # the id that pads
        model.get_input_embeddings().weight[3:] /= 128  # beside these, the epsilon counts
    out = exported(models.save(model, tmp_path / "tiny"), tmp_path / "out")

    def layer_norm(x: torch.Tensor, axes: list[int], gamma: torch.Tensor, epsilon: float):
        return torch.layer_norm(x, x.shape[-1:], gamma, None, epsilon * (epsilon >= 2**-14))

    monkeypatch.setitem(OPS, "layer_norm", OpDef(layer_norm))
    assert_matches(Client(out), model, models.tokens(12), 9)


def test_large_activations_are_rescaled_across_chunks(tmp_path):
    model = models.make_model()
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight *= 2**12
    source = models.save(model, tmp_path / "tiny")
    manifest = export(
        source, tmp_path / "out", ExportOptions("anemll", 64, chunks=2, compile=False)
    )
    checks = {check.name: check.value for check in manifest.checks}
    assert manifest.results["activations"]["peak"] > 2**14 > checks["product_peak"] > 2**11


@pytest.mark.parametrize("module", ["self_attn.v_proj", "mlp.up_proj", "self_attn.q_proj"])
def test_a_product_that_only_the_engine_overflows_is_refused_with_no_check(tmp_path, module):
    model = models.make_model(attention_bias=True, mlp_bias=True)
    with torch.no_grad():
        # Queries of 20,000 fit, and their scores do not.
        size = 20_000 if "q_proj" in module else 40_000
        model.model.layers[1].get_submodule(module).bias[:16] = size
    with pytest.raises(ToolError, match=r"layer 1 computes .* end at 32,752"):
        exported(models.save(model, tmp_path / "tiny"), tmp_path / "out", context=64)


@pytest.mark.parametrize("weights", ["fp16", "int8"])
def test_a_wide_head_has_equal_parts_whose_padding_never_wins(tmp_path, monkeypatch, weights):
    monkeypatch.setattr(limits, "MAX_WIDTH", 100)
    model = models.make_model("gemma2", vocab_size=models.VOCAB + 3)
    out = exported(models.save(model, tmp_path / "tiny"), tmp_path / "out", weights=weights)
    ids = models.tokens(8)
    logits = Client(out).logits(ids, 5)
    assert logits.shape[1] == 4 * 104 and logits[:, models.VOCAB + 3 :].max() < -1e4
    expected = models.expected(model, ids)
    assert models.kl(expected[4:], logits[:, : models.VOCAB + 3]).mean() < 0.02
    whole = coreml_run.Session(coreml_run.load(out)).feed(ids)
    assert models.kl(expected, whole).mean() < 0.02


@pytest.mark.parametrize(
    ("family", "table"), [("llama", "mixing"), ("gpt2", "columns"), ("qwen2", "mixing")]
)
def test_palettes_are_carried_over_with_head_parts_that_cut_their_tiers(
    tmp_path, monkeypatch, family, table
):
    monkeypatch.setattr(limits, "MAX_WIDTH", 80)
    model, _ = palettized(tmp_path / "m", family, table, free=False, engine=True)
    client = Client(out := exported(tmp_path / "m", tmp_path / "out", context=64))
    assert client.given["lut_lmhead"] == 4 and client.given["split_lm_head"] == 5
    assert_matches(client, model, models.tokens(12), 9, 5e-3)
    assert_keeps_the_rules(out)


@pytest.mark.parametrize(("family", "table"), [("llama-biased", "mixing"), ("gemma2", "columns")])
def test_one_palette_a_matrix_with_row_scales_and_a_grouped_rotation(
    tmp_path, monkeypatch, family, table
):
    monkeypatch.setattr(limits, "MAX_WIDTH", 80)
    model, _ = light_palettes(tmp_path / "m", family, table)
    client = Client(out := exported(tmp_path / "m", tmp_path / "out", context=64))
    assert_matches(client, model, models.tokens(12), 9, 5e-3)
    assert_keeps_the_rules(out)
    f = coreml_run.open_package(client.paths[1]).function("infer")
    palettes = [op for op in f.block.ops if op.type == "constexpr_lut_to_dense"]
    assert [f.type_of(op.input("lut")).shape[0] for op in palettes] == [1] * 14
    convolutions = [op for op in f.block.ops if op.type == "conv"]
    rotations = [op for op in convolutions if f.constants[op.input("groups")].array() > 1]
    assert (len(convolutions), len(rotations)) == (14 + 8, 8)
    kernels = {op.input("weight") for op in rotations}
    assert len(kernels) == len({f.type_of(op.input("x")).shape for op in rotations})


def test_coarse_int8_is_plain_int8_on_the_engine(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WIDTH", 80)
    model, _ = coarse(tmp_path / "m")
    out = exported(tmp_path / "m", tmp_path / "out", context=64)
    assert_matches(Client(out), model, models.tokens(12), 9, 5e-3)
    assert_keeps_the_rules(out)


@pytest.mark.parametrize("stream", [False, True])
def test_a_session_may_go_on_or_go_back_anywhere(bundle, llama_model, stream, monkeypatch):
    monkeypatch.setattr(planner, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(planner, "_LARGE", 2**10)
    session, ids = coreml_run.Session(coreml_run.load(bundle, stream=stream)), models.tokens(128)
    logits = [session.feed(ids[:10]), session.feed(ids[10:11]), session.feed(ids[11:70])]
    session.feed(models.tokens(30, seed=5))
    session.rewind(70)
    logits.append(session.feed(ids[70:]))
    assert models.kl(models.expected(llama_model, ids), np.concatenate(logits)).max() < 1e-3


def test_the_end_of_a_turn_is_the_token_at_which_clients_stop(editable, tmp_path):
    template = "\n{% for m in messages %}{{ eos_token }}{{ m.content }}<pad>{% endfor %}"
    models.edit_json(
        editable / "tokenizer_config.json",
        chat_template=template,
        tokenizer_class="TokenizersBackend",  # these two stop transformers 4
        extra_special_tokens=["<pad>"],
    )
    out = exported(editable, tmp_path / "out", context=64)
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == [0, 2]
    settings = json.loads((out / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert "extra_special_tokens" not in settings
    tokenizer = transformers.AutoTokenizer.from_pretrained(out, use_fast=False)
    assert tokenizer.eos_token_id == 0
    assert tokenizer("A cat").input_ids == models.tokenizer().encode("A cat").ids
    chat = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "\n</s>Hi<pad>"


def test_a_template_that_reads_typed_parts_takes_the_clients_text(editable, tmp_path):
    template = (
        "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}</s>{% endfor %}"
    )
    models.edit_json(editable / "tokenizer_config.json", chat_template=template)
    out = exported(editable, tmp_path / "out", context=64)
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "text", "text": "Yes"}]},
    ]
    text = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(chat, tokenize=False)
    assert text == "[user]Hi</s>[assistant]Yes</s>"
    assert load_template(ModelTokenizer(locate_model(out))).text(chat[:1]) == "[user]Hi</s>"


def test_the_config_is_json_that_swift_parses(editable, tmp_path):
    models.edit_config(editable, time_step_limit=[0.0, float("inf")])
    text = (exported(editable, tmp_path / "out", context=64) / "config.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail)["eos_token_id"] == 2


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("Qwen2.5-0.5B x", "qwen2_5_0_5b_x"),
        ("gemma3-1b", "model_gemma3_1b"),
        ("007", "model_007"),
        ("No", "model_no"),
        ("модель", "model"),
        ("my-chunk-1", "model"),
    ],
)
def test_a_prefix_is_one_that_no_client_misreads(name, prefix):
    assert named(Meta("", 64, 64, 1, 1), name).model_prefix == prefix
