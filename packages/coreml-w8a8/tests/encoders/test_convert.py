"""`convert`, against transformers on tiny seeded encoders."""

import io
import json
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from w8a8_encoders import checkpoint, edit, edit_tensors, sentence_transformer
from w8a8_models import write_rows

from coreml_export_llm.network.graph import Graph
from coreml_run import Model, open_package, run_row
from coreml_w8a8 import convert, quantize
from manifest_common import CheckFailed, ToolError

FAMILIES = ["bert", "distilbert", "roberta", "xlm-roberta", "mpnet"]


@pytest.mark.parametrize("task", ["classify", "classify-tokens", "embed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_row_gives_what_transformers_gives_for_the_bare_one(tmp_path, out, family, task):
    model = checkpoint(tmp_path / "model", family, task)
    manifest = convert(tmp_path / "model", out, seq_len=12)
    assert manifest.options["task"] == task and manifest.checks[0].passed

    row = {"input_ids": [5, 9, 70, 3, 44, 8, 21], "attention_mask": [1] * 7}
    if family == "bert":
        row["token_type_ids"] = [0, 0, 0, 0, 1, 1, 1]
    with torch.no_grad():
        expected = model(**{name: torch.tensor([values]) for name, values in row.items()})[0][0]
    expected = expected.mean(0) if task == "embed" else expected
    np.testing.assert_allclose(run_row(Model(out), row), expected, atol=0.03)

    package = open_package(out)
    function = package.function()
    assert {n: (f.dtype, f.shape) for n, f in function.inputs.items()} == dict.fromkeys(
        row, ("int32", (1, 12))
    )
    assert list(function.outputs) == ["embedding" if task == "embed" else "logits"]
    labels = json.loads(package.metadata.get("corefit.labels", "null"))
    assert labels == (None if task == "embed" else ["no", "peut-être", "yes"])


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda x: x[0]),
        ({"pooling_mode": "max"}, lambda x: x.amax(0)),
        ({"pooling_mode_lasttoken": True}, lambda x: x[3]),
        ({"pooling_mode": "weightedmean"}, lambda x: torch.tensor([0.1, 0.2, 0.3, 0.4]) @ x),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(0) / 2),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True},
            lambda x: torch.cat([x[0], x.mean(0)]),
        ),
    ],
)
def test_pooling_follows_the_sentence_transformers_config(tmp_path, out, config, pool):
    model = checkpoint(tmp_path / "model")
    sentence_transformer(tmp_path / "model", config)
    convert(tmp_path / "model", out)
    with torch.no_grad():
        expected = pool(model(torch.tensor([[5, 9, 70, 3]]))[0][0])
    np.testing.assert_allclose(run_row(Model(out), [5, 9, 70, 3]), expected, atol=0.03)


def test_dense_and_normalize_survive_a_norm_whose_square_overflows_float16(tmp_path, out):
    model = checkpoint(folder := tmp_path / "model")
    weight, config = torch.randn(16, 48) * 2000, {"activation_function": "torch.nn.Identity"}
    dense = ("Dense", config, {"linear.weight": weight})
    sentence_transformer(
        folder, {"pooling_mode_mean_tokens": True}, dense, ("Normalize", None, None)
    )
    convert(folder, out)
    with torch.no_grad():
        expected = weight @ model(torch.tensor([[5, 9]]))[0][0].mean(0)
    np.testing.assert_allclose(run_row(Model(out), [5, 9]), expected / expected.norm(), atol=0.005)


@pytest.mark.parametrize(
    ("labels", "check"), [({0: "score"}, "cosine"), ({0: "no", 1: "yes"}, "kl")]
)
def test_the_check_catches_a_package_that_ignores_its_mask(
    tmp_path, out, monkeypatch, labels, check
):
    checkpoint(tmp_path / "model", task="classify", id2label=labels)
    limit = {"max_kl": 1e-4} if check == "kl" else {}
    convert(tmp_path / "model", out, **limit)
    monkeypatch.setattr("coreml_w8a8.encoders.tokens._MASKED", 0.0)
    with pytest.raises(CheckFailed, match=check):
        convert(tmp_path / "model", out, **limit, force=True)


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"model_type": "llama"}, {}, "'llama' is not a supported encoder"),
        ({"hidden_act": "mish"}, {}, "hidden_act='mish'"),
        ({"position_embedding_type": "relative_key"}, {}, "relative_key"),
        ({"architectures": ["BertForMaskedLM"]}, {}, "--task embed"),
        ({}, {"task": "classify"}, "classifier.weight.* missing"),
        ({"intermediate_size": 32}, {}, "dense.bias has the shape .64., but config.json"),
        ({"num_hidden_layers": 1}, {"task": "embed"}, "layer.1.* no place"),
        ({"num_hidden_layers": 3}, {}, "layer.2.* missing"),
        ({"is_causal": True}, {}, "is_causal=True"),
        ({"initializer_range": -1.0}, {}, "initializer_range=-1.0"),
        ({"model_type": "roberta", "pad_token_id": None}, {}, "pad_token_id=None"),
        ({"auto_map": {"AutoModel": "own.Model"}}, {}, "auto_map"),
        ({}, {"verify": False, "min_cosine": 0.9}, "--min-cosine has no effect"),
        ({}, {"verify": False, "min_total_cosine": 0.9}, "--min-total-cosine has no effect"),
        ({}, {"min_cosine": 2}, "from -1 to 1"),
        ({}, {"seq_len": 21}, "between 2 and 20"),
        ({}, {"seq_len": [8, 21]}, "between 2 and 20"),
        ({}, {"seq_len": "8,,16"}, "as in 32,64,128"),
        ({}, {"seq_len": range(2, 200)}, "Core ML takes 128"),
        ({}, {"max_kl": 0.1}, "--max-kl applies to no output"),
    ],
)
def test_refusals(tmp_path, out, changes, options, words):
    checkpoint(tmp_path / "model")
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ToolError, match=words):
        convert(tmp_path / "model", out, **options)
    assert not out.exists()


def residual_model(folder, width):
    """The model, and what its modules make of the mean of the tokens."""
    model = checkpoint(folder)
    weight, skip, (bias, gain) = (
        torch.randn(width, 48) / 7,
        torch.randn(width, 48) / 7,
        torch.randn(2, width),
    )
    tensors = {"linear.weight": weight, "linear.bias": bias}
    tensors |= {"residual.weight": skip} if width != 48 else {}
    sentence_transformer(
        folder,
        {"pooling_mode": "mean"},
        ("Dense", {"in_features": 48, "out_features": width, "use_residual": True}, tensors),
        ("Dropout", {"dropout": 0.5}, None),
        ("LayerNorm", {"dimension": width}, {"norm.weight": gain, "norm.bias": bias.clone()}),
        ("Normalize", {}, None),
    )
    edit(folder / "config_sentence_transformers.json", truncate_dim=12)

    def modules(x):
        x = (weight @ x + bias).tanh() + (x if width == 48 else skip @ x)
        x = (x - x.mean()) / x.std(correction=0) * gain + bias
        return (x / x.norm())[:12]

    return model, modules


@pytest.mark.parametrize("width", [48, 16])
def test_residuals_norms_and_truncation_are_applied(tmp_path, out, width):
    model, modules = residual_model(tmp_path / "model", width)
    convert(tmp_path / "model", out)
    with torch.no_grad():
        expected = modules(model(torch.tensor([[5, 9, 70]]))[0][0].mean(0))
    np.testing.assert_allclose(run_row(Model(out), [5, 9, 70]), expected, atol=0.005)


def test_the_check_disagrees_with_a_conversion_that_misreads_a_module(tmp_path, out, monkeypatch):
    residual_model(tmp_path / "model", 48)
    monkeypatch.setattr("ckpt_run.model.pooling.Pooling.modes", ["cls"])
    with pytest.raises(CheckFailed, match="cosine"):
        convert(tmp_path / "model", out)


def test_the_length_and_text_settings_follow_the_model(tmp_path, out):
    checkpoint(folder := tmp_path / "model", max_position_embeddings=4096)
    assert convert(folder, out, verify=False).options["seq_len"] == 512
    sentence_transformer(folder, {})
    with pytest.raises(ToolError, match="max_seq_length of 4,096"):
        convert(folder, out, force=True)
    edit(folder / "sentence_bert_config.json", max_seq_length=24, do_lower_case=True)
    edit(
        folder / "config_sentence_transformers.json", prompts={"q": "Q: "}, default_prompt_name="q"
    )
    convert(folder, out, force=True)
    package = open_package(out)
    assert package.function().inputs["input_ids"].shape == (1, 24)
    assert (package.metadata["corefit.prompt"], package.metadata["corefit.lower_case"]) == (
        "Q: ",
        "true",
    )


def test_a_trained_head_is_converted_or_named(tmp_path, out):
    checkpoint(folder := tmp_path / "model", task="classify")
    sentence_transformer(folder, {})
    assert convert(folder, out).options["task"] == "classify"
    with pytest.raises(ToolError, match=r"head is for --task classify$"):
        convert(folder, out, task="classify-tokens")
    edit(folder / "config.json", architectures=["TicketRouter"])
    with pytest.raises(ToolError, match=r"classifier.\w+, a trained head"):
        convert(folder, out, force=True)
    for task, width in (("classify", 3), ("embed", 48)):
        convert(folder, out, task=task, force=True)
        assert run_row(Model(out), [5, 9]).shape == (width,)


def test_a_head_in_a_file_of_its_own_is_dropped_only_on_request(tmp_path, out):
    checkpoint(folder := tmp_path / "model")
    save_file({"weight": torch.ones(2, 48)}, folder / "head.safetensors")
    with pytest.raises(ToolError, match=r"head\.safetensors"):
        convert(folder, out)
    assert convert(folder, out, task="embed").checks[0].passed


def test_harmless_differences_in_the_files_give_the_same_package(tmp_path, out):
    checkpoint(folder := tmp_path / "model")
    expected = convert(folder, tmp_path / "plain.mlpackage").output.sha256
    spare = {
        "bert.embeddings.position_ids": torch.arange(20)[None],
        "cls.predictions.bias": torch.ones(80),
    }
    edit_tensors(
        folder,
        lambda old: (
            spare | {f"bert.{n.replace('Norm.weight', 'Norm.gamma')}": t for n, t in old.items()}
        ),
    )
    edit(config := folder / "config.json", return_dict=False)
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert convert(folder, out).output.sha256 == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda old: {f"module.{n}": t for n, t in old.items()}, "prefix module"),
        (lambda old: old | {f"bert.{n}": t for n, t in old.items()}, "twice"),
    ],
)
def test_tensors_under_other_names_are_refused(tmp_path, out, change, words):
    checkpoint(tmp_path / "model")
    edit_tensors(tmp_path / "model", change)
    with pytest.raises(ToolError, match=words):
        convert(tmp_path / "model", out)


@pytest.mark.parametrize(
    ("problem", "check"), [("multi_label_classification", "kl"), ("regression", "cosine")]
)
def test_a_shift_of_all_logits_fails_where_no_softmax_follows(
    tmp_path, out, monkeypatch, problem, check
):
    checkpoint(tmp_path / "model", task="classify", problem_type=problem)
    convert(tmp_path / "model", out)
    assert open_package(out).metadata["corefit.problem_type"] == problem
    product = Graph.product

    def shifted(g, x, weight, name, bias):
        return product(g, x, weight, name, bias + 1 if name == "classifier" else bias)

    monkeypatch.setattr(Graph, "product", shifted)
    with pytest.raises(CheckFailed, match=f"failed: {check}"):
        convert(tmp_path / "model", out, force=True)


def test_a_weight_file_of_any_name_gives_the_same_package(tmp_path, out):
    checkpoint(folder := tmp_path / "model")
    expected = convert(folder, tmp_path / "whole.mlpackage").output.sha256
    renamed = (folder / "model.safetensors").rename(folder / "final.safetensors")
    assert convert(renamed, out).output.sha256 == expected


def test_unknown_pooling_is_refused(tmp_path, out):
    checkpoint(tmp_path / "model")
    sentence_transformer(tmp_path / "model", {"pooling_mode": "median"})
    with pytest.raises(ToolError, match="median"):
        convert(tmp_path / "model", out)


@pytest.mark.parametrize("module", ["transformers", "coreml_export_llm"])
def test_a_missing_extra_is_named(command, out, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    assert command("convert", "model", "-o", out).refused("[convert]")


def test_convert_is_reproducible_and_pipes_into_quantize(command, tmp_path, out, monkeypatch):
    checkpoint(tmp_path / "model", "roberta", "classify")
    rows = write_rows(
        tmp_path / "rows.jsonl", np.random.default_rng(0).integers(3, 80, (20, 9)).tolist()
    )
    first, second = (
        command("convert", tmp_path / "model", "--data", rows, "-o", tmp_path / f"{name}.mlpackage")
        for name in "ab"
    )
    assert first.json["output"]["sha256"] == second.json["output"]["sha256"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(first.out.encode())))
    manifest = command("quantize", "-", "--calib", rows, "-o", out).json
    assert manifest["inputs"][0]["manifest"]["options"]["task"] == "classify"
    assert manifest["checks"][0]["name"] == "kl"
    assert "corefit.labels" in open_package(out).metadata


@pytest.mark.hub
def test_minilm_keeps_its_embeddings(tmp_path, out):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    converted = convert(name, tmp_path / "fp16.mlpackage", seq_len=16)
    assert converted.results["total"]["cosine"] > 0.9999
    assert converted.results["normalize"] and converted.results["fidelity"]["cosine"] > 0.9999
    things = ("card", "refund", "train ticket", "garden hose", "password", "violin", "visa", "dog")
    forms = ("Where is my {}?", "I lost the {} yesterday.", "How much does a {} cost in Spain")
    texts = [form.format(thing) for form in forms for thing in things]
    ids = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    results = quantize(converted.output.path, out, write_rows(tmp_path / "rows.jsonl", ids)).results
    assert results["fidelity"]["cosine"] >= 0.997 and results["int8_share"] >= 0.9
    assert results["size"]["bytes"] < 25 * 2**20
