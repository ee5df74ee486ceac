"""The commands on an anemll bundle, and what they refuse."""

import json
import shutil
import zipfile
from pathlib import Path

import export_models as models
import pytest
from export_compiler import pretend_mac
from export_tiers import blockwise, palettized

import coreml_run
from coreml_export_llm import ExportOptions, export, generate
from coreml_export_llm.network.batched import Batched
from coreml_export_llm.options import Sampling
from coreml_export_llm.program import engine_graph
from coreml_run.mlpackage import limits, metadata
from manifest_common import CheckFailed, verify
from manifest_common.disk.hashing import folder_bytes

ANEMLL = ("--interface", "anemll", "--context", 64)


@pytest.fixture(scope="module")
def manifest(llama, tmp_path_factory):
    options = ExportOptions("anemll", compile=False)
    return export(llama, tmp_path_factory.mktemp("anemll") / "out", options)


@pytest.fixture
def copy(manifest, tmp_path):
    return shutil.copytree(manifest.output.path, tmp_path / "copy")


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": models.tokens(40)}) + "\n")
    return tmp_path / "rows.jsonl"


def test_the_check_follows_the_clients(manifest):
    phases = {"prefill", "repeated_token", "second_chunk", "steps", "second_prompt"}
    assert manifest.results["fidelity"]["phases"].keys() == phases
    names = {check.name for check in manifest.checks}
    assert names >= {"kl", "total_kl", "rule_violations", "product_peak", "kl_second_prompt"}
    assert (manifest.options["context"], manifest.options["chunks"]) == (256, 1)
    assert manifest.results["matrices"] == {"fp16": 15} and verify(manifest.output.path)


def test_the_check_catches_a_cache_that_adds_to_stale_rows(llama, tmp_path, monkeypatch):
    write = Batched.write

    def adding(self, layer, keys, values):
        old = self.g.gather(x=self.written(layer)[1], indices=self.positions, axis=2)
        return write(self, layer, keys, self.g.add(x=values, y=old))

    monkeypatch.setattr(Batched, "write", adding)
    with pytest.raises(CheckFailed, match=r"kl_repeated_token.*kl_second_prompt"):
        export(llama, tmp_path / "out", ExportOptions("anemll", 64, verify_tokens=32))


def test_the_check_catches_a_broken_rule_and_a_large_product(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PRODUCT", 1.0)
    monkeypatch.setattr(engine_graph.EngineGraph, "silu", lambda g, x: g._plain("silu", x=x))
    with pytest.raises(CheckFailed, match=r"rule_violations.*product_peak"):
        export(llama, tmp_path / "out", ExportOptions("anemll", 64, verify_tokens=16))


def test_generate_answers_as_the_stateful_bundle_does(manifest, llama_bundle):
    ours, theirs = (
        "".join(generate(bundle, "Hello there", Sampling(6)))
        for bundle in (manifest.output.path, llama_bundle)
    )
    assert ours and ours == theirs


def test_predict_compare_and_inspect(manifest, llama, llama_model, llama_bundle, rows):
    bundle = manifest.output.path
    (result,) = coreml_run.predict(bundle, rows)
    expected = models.expected(llama_model, models.tokens(40))
    assert models.kl(expected, result.outputs["logits"]).max() < 1e-3
    assert coreml_run.compare_with_checkpoint(llama, bundle, data=rows).total["kl"] < 1e-4
    for pair in ((bundle,), (llama_bundle, bundle)):
        assert 0 < coreml_run.compare(*pair, data=rows).outputs["logits"]["kl"] < 1e-4
    report = coreml_run.inspect_package(bundle)
    assert report.interface == "anemll" and len(report.parts) == 3 and not report.warnings
    assert sum(report.parts.values()) == sum(report.weight_bytes.values())


def test_another_converters_parts_are_scored_only_through_infer(copy, llama_model, monkeypatch):
    package = coreml_run.open_package(copy)
    for part in package.parts:
        del part.metadata[metadata.PART]
    model, ids = coreml_run.load(package), models.tokens(5)
    monkeypatch.delattr(type(model), "_prefill")
    logits = coreml_run.Session(model).feed(ids)
    assert models.kl(models.expected(llama_model, ids), logits).max() < 1e-3


def test_the_parts_reach_apples_bridge_as_the_clients_load_them(manifest, llama_model, monkeypatch):
    """Only the native bridge is replaced, so coremltools' own `MLModel` checks each call."""
    units = set()

    class Bridge:
        def __init__(self, path, unit, function, *rest):
            model = coreml_run.Model(path, function or None)
            self.newState, self.predict = model.make_state, model.predict
            units.add(unit)

        @staticmethod
        def maximum_supported_specification_version():
            return 10

    apple = coreml_run.import_coremltools().models.model
    monkeypatch.setattr("coreml_run.engine.backends._ON_MACOS", True)
    monkeypatch.setattr(apple, "_MLModelProxy", Bridge)
    monkeypatch.setattr(apple, "_is_macos", lambda: True)
    monkeypatch.setattr(apple, "_macos_version", lambda: (15, 0))
    ids = models.tokens(5)
    logits = coreml_run.Session(coreml_run.load(manifest.output.path, backend="coreml")).feed(ids)
    assert models.kl(models.expected(llama_model, ids), logits).max() < 1e-3
    assert units == {"CPU_AND_NE"}


def test_each_part_is_compiled_and_the_bytes_repeat(run, llama, monkeypatch):
    quick = ("export", llama, *ANEMLL, "--no-verify", "--chunks", 2)
    estimate = run(*quick, "--dry-run", "--json").json
    first = run(*quick, "-o", "b").json["output"]["sha256"]
    assert 0 <= estimate["bundle_bytes"] - folder_bytes(Path("b")) < 20_000
    Path("b.manifest.json").unlink()
    assert run(*quick, "-o", "b", "--force", "--zip").json["output"]["sha256"] == first
    pretend_mac(monkeypatch)
    assert run("compile", "b").json["results"]["compiled"] and verify("b")
    assert run(*quick, "-o", "c").json["results"]["compiled"]
    assert [len(list(Path(folder).glob("*.mlmodelc"))) for folder in "bc"] == [4, 4]
    with zipfile.ZipFile("b.zip") as archive:
        assert not any(".mlpackage" in name for name in archive.namelist())


def test_chunks_are_the_fewest_that_fit(run, tmp_path, monkeypatch):
    source = models.save(models.make_model(num_hidden_layers=5), tmp_path / "tiny")
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 330_000)
    count = run("export", source, *ANEMLL, "--no-verify", "-o", "b").json["options"]["chunks"]
    assert count > 1 and max(map(folder_bytes, Path("b").glob("*.mlpackage"))) <= 330_000
    run("export", source, *ANEMLL, "--chunks", count - 1, "-o", "c").refused("leave out --chunks")
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    run("export", source, *ANEMLL, "-o", "c").refused("the table takes", "int8")


def test_what_the_engine_cannot_take_is_refused(run, llama, tmp_path, monkeypatch):
    def attempt(source, *flags):
        return run("export", source, "--interface", "anemll", "-o", "b", *flags)

    attempt(llama, "--context", 100).refused("multiple of 64", "such as 64")
    attempt(llama, "--chunks", 3).refused("2 layers")
    attempt(llama, "--chunks", 0).refused("--chunks", code=2)
    attempt(llama, "--weights", "int4").refused("int4", "--target neural-engine")
    attempt(llama, "--weights", "palette").refused("--type palette --target neural-engine")
    attempt(llama, "--max-bytes", "100kB").refused("--target neural-engine --max-bytes")
    attempt(llama, "--embedding-weights", "int4").refused("embed_tokens", "int4")
    run("export", llama, "--chunks", 2, "-o", "b").refused("--interface anemll", code=2)
    palettized(tmp_path / "gpu")
    attempt(tmp_path / "gpu").refused("made for the GPU", "--target neural-engine")
    blockwise(tmp_path / "blocks")
    attempt(tmp_path / "blocks").refused("blockwise is a format for the GPU")
    long = models.save(models.make_longrope(), tmp_path / "long")
    attempt(long, "--context", 64).refused("LongRoPE")
    for module in (limits, engine_graph):
        monkeypatch.setattr(module, "MAX_WIDTH", 64)
    attempt(llama).refused("gate_proj", "96 outputs")
    assert not Path("b").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("num_chunks: 1", "num_chunks: 2", "lacks tiny_FFN_PF_chunk_01of02"),
        ("num_chunks: 1", "num_chunks: many", "num_chunks must be a whole number"),
        ("batch_size: 64", "batch_size: 32", r"does not take input_ids \[1, 32\]"),
        ("context_length: 256", "context_length: 128", "does not take causal_mask"),
        ("split_lm_head: 1", "split_lm_head: 2", "does not give logits2"),
        ("lut_ffn: none", "lut_ffn: null", "lut_ffn must be"),
        ("model_prefix: tiny", "model_prefix: ../tiny", "outside the folder"),
        ("parameters:", "settings:", "no model_info.parameters"),
        ("parameters:", "parameters: [", "cannot read"),
    ],
)
def test_a_meta_yaml_that_would_mislead_a_client_is_refused(copy, old, new, message):
    (copy / "meta.yaml").write_text((copy / "meta.yaml").read_text().replace(old, new))
    with pytest.raises(coreml_run.PackageError, match=message):
        coreml_run.open_package(copy)


def test_a_position_that_the_state_has_not_reached_is_refused(manifest):
    model = coreml_run.load(manifest.output.path)
    with pytest.raises(coreml_run.InputError, match="must count up"):
        model.predict({"input_ids": [[5]], "position_ids": [[3]]}, model.make_state())
