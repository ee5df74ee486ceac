"""Exporting a palette checkpoint."""

import json

import export_calls as calls
import export_models as models
import numpy as np
import pytest
from export_palettes import palettized

import coreml_run
from coreml_export_llm import ExportOptions, export
from coreml_export_llm.network.decoder import decode, logits
from coreml_export_llm.network.measuring import NumpyGraph
from coreml_export_llm.network.modules import Decoder
from coreml_export_llm.network.rescaling import unscaled
from coreml_export_llm.network.sequence import Sequence
from coreml_export_llm.source.architecture import read_architecture
from coreml_export_llm.source.tensors import Tensors
from coreml_run.engine import model as engine
from coreml_run.engine import planner
from manifest_common import open_checkpoint

SIZES = [11, 14, 1, 1, 20, 1]


def assert_close(model, ids, found):
    divergence = models.kl(models.expected(model, ids), found)
    assert divergence.mean() < 2e-4 and divergence.max() < 5e-3, divergence


@pytest.mark.parametrize(("number", "family"), list(enumerate(models.FAMILIES)))
def test_every_family_matches_transformers(number, family, tmp_path):
    folder, ids = tmp_path / "m", models.tokens(48)
    model, _ = palettized(folder, family, ("mixing", "columns")[number % 2], free=number % 3 < 2)
    assert_close(model, ids, calls.stateful(calls.exported(folder, tmp_path / "b"), ids, SIZES))

    checkpoint = open_checkpoint(folder)
    arch = read_architecture(checkpoint.config)
    net = Decoder(NumpyGraph(), arch, Tensors(checkpoint, arch))
    measured = logits(net, decode(net, Sequence(net, np.array([ids]), len(ids)), unscaled(arch)))
    np.testing.assert_allclose(measured[0], models.expected(model, ids), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "llama-biased", "gpt2"])
def test_the_other_interfaces(family, tmp_path):
    folder, ids = tmp_path / "m", models.tokens(48)
    model, _ = palettized(folder, family)
    swift = calls.exported(folder, tmp_path / "s", interface="swift-transformers")
    assert_close(model, ids, calls.swift_transformers(swift, ids, SIZES))
    padded = calls.exported(folder, tmp_path / "l", interface="logits")
    assert_close(model, ids[:30], calls.padded(padded, ids[:30], 5))


def test_coremltools_reads_back_the_indices_and_palettes_each_stored_once(tmp_path):
    _, stored = palettized(tmp_path / "m")
    calls.exported(tmp_path / "m", tmp_path / "b")
    ct = coreml_run.import_coremltools()
    from coremltools.converters.mil.frontend.milproto.load import load

    package = tmp_path / "b/m.mlpackage"
    spec = ct.utils.load_spec(str(package))
    weights = package / "Data/com.apple.CoreML/weights"
    ops = load(spec, spec.specificationVersion, str(weights)).functions["main"].operations
    found = {op.name: op for op in ops if op.op_type.startswith("constexpr_")}
    for module, (parts, tiers) in stored.items():
        stem = module.removeprefix("model.").replace(".", "_") + "_weight"
        for number, indices in enumerate(tiers):
            op, end = found.pop(f"{stem}_tier{number}" if number else stem), number or ""
            if indices.dtype == np.int8:
                np.testing.assert_array_equal(op.data.val, indices)
                np.testing.assert_array_equal(op.scale.val[:, 0], parts[f"scale{end}"])
            else:
                assert op.op_type == "constexpr_lut_to_dense"
                np.testing.assert_array_equal(op.indices.val, indices)
                np.testing.assert_array_equal(op.lut.val[:, 0, :, 0], parts[f"palette{end}"])
            assert {child.op_type for child in op.outputs[0].child_ops} <= {"linear", "gather"}
    assert not found
    assert sum(op.op_type == "const" and op.outputs[0].shape == (64, 64) for op in ops) == 1 + sum(
        indices.shape == (64, 64) for _, tiers in stored.values() for indices in tiers
    )  # one mixing matrix serves the lookup and the head


def test_streamed_with_the_head_in_slabs(tmp_path, monkeypatch):
    model, _ = palettized(tmp_path / "m", "gemma2")
    calls.exported(tmp_path / "m", tmp_path / "b", interface="logits")
    monkeypatch.setattr(planner, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(planner, "_LARGE", 1024)
    monkeypatch.setattr(engine, "_SLAB_VALUES", 16 * models.VOCAB)
    package, ids = coreml_run.load(tmp_path / "b", stream=True), models.tokens(48)
    inputs = {"input_ids": np.array([ids], np.int32), "attention_mask": np.ones((1, 48), np.int32)}
    slabs = list(package.predict_slabs(inputs, None, "logits", slice(0, 48)))
    assert package.streams and len(slabs) == 3
    assert_close(model, ids, np.concatenate(slabs))


def test_the_check_passes_at_the_limit_of_float16_and_the_bundle_names_the_format(tmp_path):
    _, stored = palettized(tmp_path / "m")
    options = ExportOptions(context=48, compile=False)
    manifest = export(tmp_path / "m", tmp_path / "b", options)
    assert (manifest.options["weights"], manifest.options["max_kl"]) == ("palette", 0.005)
    assert manifest.results["matrices"] == {"palette": len(stored)}
    assert json.loads((tmp_path / "b/metadata.json").read_text())["weights"] == "palette"
    assert "Weights: palette" in (tmp_path / "b/README.md").read_text()


@pytest.mark.parametrize("flag", ["--weights", "--embedding-weights"])
def test_another_format_dequantizes_and_says_so(flag, run, tmp_path):
    (model, _), ids = palettized(tmp_path / "m", "gpt2"), models.tokens(48)
    done = run("export", "m", "-o", "b", flag, "fp16", "--context", 48, "--no-verify")
    assert "palette matrices are dequantized, then stored as fp16" in done.err
    assert_close(model, ids, calls.stateful(coreml_run.load(tmp_path / "b"), ids, SIZES))


@pytest.mark.parametrize("flag", ["--weights", "--embedding-weights"])
def test_export_makes_no_palettes_of_its_own(flag, run, llama):
    run("export", llama, "-o", "b", flag, "palette").refused(flag, "--type palette")
