"""Exporting a checkpoint of tiered weights: palettes, blockwise and coarse int8."""

import json
from collections import Counter

import export_calls as calls
import export_models as models
import numpy as np
import pytest
from export_tiers import blockwise, coarse, light_palettes, palettized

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


def assert_measured_right(folder, model, ids):
    checkpoint = open_checkpoint(folder)
    arch = read_architecture(checkpoint.config)
    net = Decoder(NumpyGraph(), arch, Tensors(checkpoint, arch))
    measured = logits(net, decode(net, Sequence(net, np.array([ids]), len(ids)), unscaled(arch)))
    np.testing.assert_allclose(measured[0], models.expected(model, ids), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("number", "family"), list(enumerate(models.FAMILIES)))
def test_every_family_matches_transformers(number, family, tmp_path):
    folder, ids = tmp_path / "m", models.tokens(48)
    model, _ = palettized(folder, family, ("mixing", "columns")[number % 2], free=number % 3 < 2)
    assert_close(model, ids, calls.stateful(calls.exported(folder, tmp_path / "b"), ids, SIZES))
    assert_measured_right(folder, model, ids)


@pytest.mark.parametrize("family", ["llama", "llama-biased", "gpt2"])
def test_the_other_interfaces(family, tmp_path):
    folder, ids = tmp_path / "m", models.tokens(48)
    model, _ = palettized(folder, family)
    swift = calls.exported(folder, tmp_path / "s", interface="swift-transformers")
    assert_close(model, ids, calls.swift_transformers(swift, ids, SIZES))
    padded = calls.exported(folder, tmp_path / "l", interface="logits")
    assert_close(model, ids[:30], calls.padded(padded, ids[:30], 5))


@pytest.mark.parametrize("family", models.FAMILIES)
def test_every_family_carries_blockwise_weights(family, tmp_path):
    (model, _), ids = blockwise(tmp_path / "m", family), models.tokens(27)
    package = calls.exported(tmp_path / "m", tmp_path / "b")
    assert_close(model, ids, calls.stateful(package, ids, SIZES[:4]))


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "olmo2", "qwen3.5"])
def test_shared_transforms_behind_each_kind_of_norm(family, tmp_path):
    (model, _), ids = light_palettes(tmp_path / "m", family), models.tokens(27)
    package = calls.exported(tmp_path / "m", tmp_path / "b")
    assert_close(model, ids, calls.stateful(package, ids, SIZES[:4]))


@pytest.mark.parametrize("write", [blockwise, coarse, light_palettes])
def test_the_other_interfaces_and_the_measuring_graph_take_each_format(write, tmp_path):
    folder, ids = tmp_path / "m", models.tokens(48)
    model, _ = write(folder, "llama-biased")
    swift = calls.exported(folder, tmp_path / "s", interface="swift-transformers")
    assert_close(model, ids, calls.swift_transformers(swift, ids, SIZES))
    padded = calls.exported(folder, tmp_path / "l", interface="logits")
    assert_close(model, ids[:30], calls.padded(padded, ids[:30], 5))
    assert padded.function.opset == (17 if write is coarse else 18)
    assert_measured_right(folder, model, ids)


def computing_ops(folder, bundle):
    ops = calls.operations(calls.exported(folder, bundle))
    return Counter(op.type for op in ops if not op.type.startswith("const"))


def test_what_each_format_adds_to_the_ops_of_float16(tmp_path):
    plain = computing_ops(
        models.save(models.make_model("llama-biased"), tmp_path / "m"), tmp_path / "b"
    )

    def added(write, **options):
        write(folder := tmp_path / f"{write.__name__}{len(options)}", "llama-biased", **options)
        return computing_ops(folder, folder.with_suffix(".bundle")) - plain

    assert added(blockwise, split=False) == {}
    assert added(coarse) == {"matmul": 2}  # the table's mixing, and the head's
    lookup_and_head = Counter(gather=4, linear=2, concat=1, matmul=2, sub=2, maximum=2, minimum=2)
    lookup_and_head += Counter(expand_dims=2, greater_equal=2, select=2)
    assert added(blockwise) == lookup_and_head + Counter(linear=5, concat=5, gather=5)
    # Seven matrices in each of two layers read four inputs.
    # A norm applies the column scales of two, and each matrix has row scales, as two tiers do.
    light = added(light_palettes)
    assert (light["matmul"], light["mul"]) == (2 * 4 + 2, 2 * (2 + 7) + 2 * 2)


@pytest.mark.parametrize("write", [palettized, blockwise])
def test_coremltools_reads_back_the_codes_and_scales_each_stored_once(write, tmp_path):
    _, stored = write(tmp_path / "m")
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
                scales = parts[f"scale{end}"].reshape(len(indices), -1)
                np.testing.assert_array_equal(op.scale.val, scales)
                assert op.offset is None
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


@pytest.mark.parametrize(
    ("write", "kind"), [(palettized, "palette"), (blockwise, "blockwise"), (coarse, "int8")]
)
def test_the_check_passes_at_the_limit_of_float16_and_the_bundle_names_the_format(
    write, kind, tmp_path
):
    _, stored = write(tmp_path / "m")
    options = ExportOptions(context=48, compile=False)
    manifest = export(tmp_path / "m", tmp_path / "b", options)
    assert (manifest.options["weights"], manifest.options["max_kl"]) == (kind, 0.005)
    assert manifest.results["matrices"] == {kind: len(stored)}
    assert manifest.results["matrices_carried_over"] == len(stored)
    assert json.loads((tmp_path / "b/metadata.json").read_text())["weights"] == kind
    assert f"Weights: {kind}" in (tmp_path / "b/README.md").read_text()


def test_the_context_that_a_budget_assumed_is_the_default(run, tmp_path):
    coarse(tmp_path / "m", context=100)
    for flags, context in (((), 100), (("--context", 32), 32), (("--interface", "anemll"), 64)):
        assert run("export", "m", "--dry-run", *flags).json["context"] == context


@pytest.mark.parametrize("flag", ["--weights", "--embedding-weights"])
def test_another_format_dequantizes_and_says_so(flag, run, tmp_path):
    (model, _), ids = palettized(tmp_path / "m", "gpt2"), models.tokens(48)
    done = run("export", "m", "-o", "b", flag, "fp16", "--context", 48, "--no-verify")
    assert "palette matrices are dequantized, then stored as fp16" in done.err
    assert_close(model, ids, calls.stateful(coreml_run.load(tmp_path / "b"), ids, SIZES))


@pytest.mark.parametrize("flag", ["--weights", "--embedding-weights"])
@pytest.mark.parametrize("kind", ["palette", "blockwise"])
def test_export_makes_no_tiers_of_its_own(flag, kind, run, llama):
    run("export", llama, "-o", "b", flag, kind).refused(flag, f"--type {kind}")
