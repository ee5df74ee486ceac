"""`convert`, against transformers on tiny seeded encoders."""

import io
import json
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from w8a8_models import write_rows

from coreml_run import Model, open_package, run_row
from coreml_w8a8 import convert, quantize
from manifest_common import CheckFailed, ToolError

FAMILIES = ["bert", "distilbert", "roberta", "xlm-roberta", "mpnet"]
CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "classify-tokens": "AutoModelForTokenClassification",
    "embed": "AutoModel",
}


def checkpoint(folder, family="bert", task="embed", **changes):
    sizes = {"vocab_size": 80, "max_position_embeddings": 20, "initializer_range": 0.15}
    if family == "distilbert":
        sizes |= {"dim": 48, "n_layers": 2, "n_heads": 4, "hidden_dim": 64}
    else:
        sizes |= {
            "hidden_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "intermediate_size": 64,
        }
    if "roberta" in family:
        sizes["type_vocab_size"] = 1
    labels = {"id2label": {0: "no", 1: "peut-être", 2: "yes"}}
    config = transformers.AutoConfig.for_model(family, **sizes | labels | changes)
    torch.manual_seed(0)
    model = getattr(transformers, CLASSES[task]).from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter += torch.randn_like(parameter) * 0.2
                if name.endswith("weight"):
                    parameter[5] *= 3
    model.save_pretrained(folder)
    return model


def sentence_transformer(folder, pooling, *more):
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{i}_{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize("task", CLASSES)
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
    sentence_transformer(folder, {"pooling_mode_mean_tokens": True}, "Dense", "Normalize")
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text('{"activation_function": "torch.nn.Identity"}')
    save_file(
        {"linear.weight": (weight := torch.randn(16, 48) * 2000)},
        folder / "2_Dense/model.safetensors",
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
    convert(tmp_path / "model", out, max_kl=1e-4, min_cosine=0.9995)
    monkeypatch.setattr("coreml_w8a8.encoders.program._MASKED", np.float16(0))
    with pytest.raises(CheckFailed, match=check):
        convert(tmp_path / "model", out, max_kl=1e-4, min_cosine=0.9995, force=True)


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"model_type": "llama"}, {}, "'llama' is not a supported encoder"),
        ({"hidden_act": "mish"}, {}, "hidden_act='mish'"),
        ({"position_embedding_type": "relative_key"}, {}, "relative_key"),
        ({"architectures": ["BertForMaskedLM"]}, {}, "--task embed"),
        ({}, {"task": "classify"}, "classifier.weight.* missing"),
        ({"intermediate_size": 32}, {}, "dense.bias has the shape .64., but config.json"),
        ({}, {"seq_len": 21}, "between 2 and 20"),
    ],
)
def test_refusals(tmp_path, out, changes, options, words):
    checkpoint(tmp_path / "model")
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ToolError, match=words):
        convert(tmp_path / "model", out, **options)
    assert not out.exists()


def test_a_weight_file_of_any_name_gives_the_same_package(tmp_path, out):
    checkpoint(folder := tmp_path / "model")
    expected = convert(folder, tmp_path / "whole.mlpackage").output.sha256
    renamed = (folder / "model.safetensors").rename(folder / "final.safetensors")
    assert convert(renamed, out).output.sha256 == expected


def test_unknown_pooling_is_refused(tmp_path, out):
    checkpoint(tmp_path / "model")
    sentence_transformer(tmp_path / "model", {"pooling_mode_lasttoken": True})
    with pytest.raises(ToolError, match="lasttoken"):
        convert(tmp_path / "model", out)


def test_a_missing_extra_is_named(command, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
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
    assert converted.results["normalize"] and converted.results["fidelity"]["cosine"] > 0.9999
    things = ("card", "refund", "train ticket", "garden hose", "password", "violin", "visa", "dog")
    forms = ("Where is my {}?", "I lost the {} yesterday.", "How much does a {} cost in Spain")
    texts = [form.format(thing) for form in forms for thing in things]
    ids = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    results = quantize(converted.output.path, out, write_rows(tmp_path / "rows.jsonl", ids)).results
    assert results["fidelity"]["cosine"] >= 0.997 and results["int8_share"] >= 0.9
    assert results["size"]["bytes"] < 25 * 2**20
