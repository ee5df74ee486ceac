"""torchao-ckpt's encoders in coreml-w8a8: carried exactly, and within the budget."""

import numpy as np
import pytest
import torch
from w8a8_encoders import checkpoint, edit, letter_tokenizer, sentence_transformer
from w8a8_models import write_rows

from coreml_run import Model, inspect_package, open_package, read_bundle, run_row
from coreml_w8a8 import convert, quantize
from manifest_common import Row, ToolError
from manifest_common.disk.hashing import folder_bytes
from torchao_ckpt import Recipe, dequantize_checkpoint, plan_quantization, quantize_checkpoint
from torchao_ckpt.streaming.budget import Budget

ENGINE = "neural-engine"
IDS = [2, 9, 50, 13, 44, 8, 21, 3]
SIZES = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 2600, "num_hidden_layers": 2}
LONG = {"max_position_embeddings": 514}
DENSE = ("Dense", {"bias": False}, {"linear.weight": torch.randn(2048, 64).half() / 8})


@pytest.fixture(scope="module")
def calib(tmp_path_factory):
    rows = np.random.default_rng(0).integers(5, 60, (8, 12)).tolist()
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)


@pytest.fixture
def quickly(monkeypatch):
    """With no total, and one built-in row."""
    monkeypatch.setattr("torchao_ckpt.commands.preparing.Job.measures_total", lambda *_: False)
    rows = [Row(IDS, [1] * len(IDS))]
    monkeypatch.setattr("ckpt_run.sampling.written_rows.written_rows", lambda *_, **__: rows)


def make(folder, family, task, **changes):
    checkpoint(folder, family, task, **SIZES | LONG | changes)
    letter_tokenizer(folder)
    edit(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    if task == "embed":
        sentence_transformer(folder, {}, DENSE)
    return folder


@pytest.mark.parametrize(
    ("family", "task", "kind", "target", "changes"),
    [
        ("albert", "answer", "palette", ENGINE, {"num_hidden_layers": 12}),
        ("bert", "embed", "palette", ENGINE, {}),
        ("camembert", "classify", "blockwise", "gpu", {}),
        ("deberta-v3", "classify-tokens", "palette", ENGINE, {"position_buckets": 256}),
        ("electra", "classify", "palette", "gpu", {}),
        ("gemma3_text", "embed", "palette", ENGINE, {}),
        ("modernbert", "classify", "palette", ENGINE, {}),
        ("modernbert", "classify-tokens", "blockwise", "gpu", {}),
        ("mpnet", "embed", "palette", ENGINE, {}),
        ("nomic_bert", "embed", "blockwise", "gpu", {}),
        ("qwen3", "embed", "blockwise", "gpu", {}),
    ],
)
def test_the_bundle_is_the_checkpoint_and_fits_the_budget(
    tmp_path, monkeypatch, quickly, calib, family, task, kind, target, changes
):
    # The checkpoint's own folder is bounded too, and would hide a bundle that is underestimated.
    monkeypatch.setattr(Budget, "size", lambda self, plan: self.bundle.of(plan))
    model, recipe = make(tmp_path / "m", family, task, **changes), Recipe(kind, target=target)
    budget = plan_quantization(model, recipe, max_bytes=10**8).smallest_bytes + 30_000
    small, flags = tmp_path / "small", {"calib": calib, "max_bytes": budget, "verify": False}
    quantize_checkpoint(model, small, recipe, **flags)
    convert(small, bundle := tmp_path / "bundle", target=target, verify=False)
    slack = 60_000 * (1 + (SIZES | changes)["num_hidden_layers"])
    assert budget - slack < folder_bytes(bundle) <= budget
    assert read_bundle(bundle).metadata["weights"] == kind
    if target == ENGINE:
        broken = inspect_package(bundle, target=ENGINE).violations
        assert {each.op for each in broken} == set(open_package(bundle).function().outputs)

    dequantize_checkpoint(small, tmp_path / "plain")
    convert(tmp_path / "plain", half := tmp_path / "half.mlpackage", seq_len=8, verify=False)
    expected, found = (run_row(Model(path), IDS) for path in (half, bundle))
    np.testing.assert_allclose(found, expected, atol=0.03)


def test_a_deberta_with_a_convolution_is_refused(tmp_path, quickly):
    model = make(tmp_path / "m", "deberta-v2", "classify")
    with pytest.raises(ToolError, match="does not run its layers one after another"):
        quantize_checkpoint(model, tmp_path / "q", Recipe("palette", bits=4))
    assert not (tmp_path / "q").exists()


def test_the_total_is_against_the_original_at_the_length_of_the_budget(tmp_path, calib):
    model, recipe = make(tmp_path / "m", "bert", "embed"), Recipe("palette", bits=4, target=ENGINE)
    made = quantize_checkpoint(model, tmp_path / "q", recipe, calib=calib, context=16)
    found = convert(tmp_path / "q", tmp_path / "bundle")
    assert found.options["target"] == ENGINE
    assert made.results["calibration_tokens"] > 1000  # the built-in text joins the rows
    assert found.options["seq_len"] == 16 and found.results["minimum_os"] == "iOS18"
    lost, own = (1 - found.results[key]["cosine"] for key in ("total", "fidelity"))
    assert own < 1e-4 < lost / 10
    assert lost > 1 - made.results["total"]["cosine"]  # which pooled longer texts
    with pytest.raises(ToolError, match="already quantized"):
        quantize(tmp_path / "bundle", tmp_path / "w8a8", calib)


@pytest.mark.parametrize(
    ("recipe", "weights", "system"),
    [
        (Recipe("int8-weight-only", embeddings="int8"), "int8", "iOS17"),
        (Recipe("int4-weight-only"), "int4", "iOS18"),
        (Recipe("float8-weight-only"), "fp16", "iOS17"),
    ],
)
def test_torchaos_own_types_are_converted_too(tmp_path, recipe, weights, system):
    quantize_checkpoint(make(tmp_path / "m", "modernbert", "classify"), tmp_path / "q", recipe)
    flags = {"seq_len": 8, "max_total_kl": "none"}
    results = convert(tmp_path / "q", tmp_path / "q.mlpackage", **flags).results
    assert (results["weights"], results["minimum_os"]) == (weights, system)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (Recipe("int4-weight-only"), "int4 in groups is a format for the GPU; use --target gpu"),
        (Recipe("palette", bits=3), "palettes were made for the GPU"),
        (Recipe("int8-dynamic"), "also quantizes activations"),
    ],
)
def test_what_the_engine_cannot_run_is_refused(tmp_path, quickly, recipe, words):
    quantize_checkpoint(make(tmp_path / "m", "bert", "embed"), tmp_path / "q", recipe)
    with pytest.raises(ToolError, match=words):
        convert(tmp_path / "q", tmp_path / "bundle", target=ENGINE)
