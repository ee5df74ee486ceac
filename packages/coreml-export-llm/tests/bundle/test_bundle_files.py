"""What export leaves on disk, and what compile does to it."""

import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import export_calls as calls
import export_models as models
import pytest
from export_compiler import pretend_mac

import coreml_run
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from coreml_export_llm import ExportOptions, compile_bundle, export
from coreml_export_llm.bundle import compiling
from manifest_common import Output, read_manifest, verify
from manifest_common.disk.hashing import hash_path

QUICK = ("--context", 48, "--no-verify")


def roots(archive):
    with zipfile.ZipFile(archive) as file:
        assert file.testzip() is None
        return {name.partition("/")[0] for name in file.namelist()}


def test_a_tokenizer_that_swift_reads_otherwise_is_named(run, editable):
    spaces = {"type": "Metaspace", "replacement": "a", "prepend_scheme": "first", "split": False}
    models.edit_json(editable / "tokenizer.json", pre_tokenizer=spaces)
    done = run("export", editable, "-o", "b", "--no-verify")
    assert done.code == 0 and done.err.count("runs of spaces") == 1


def test_metadata_comes_from_the_model(run, editable):
    (editable / "generation_config.json").write_text('{"eos_token_id": [7, 2]}')
    run("export", editable, "-o", "b", *QUICK, "--runtime", "mine", "--model-id", "org/a b")
    assert json.loads(Path("b/metadata.json").read_text()) == {
        "runtime": "mine",
        "model_id": "org/a b",
        "bundle_name": "a-b",
        "architecture": "llama",
        "interface": "stateful",
        "logits": "all",
        "weights": "fp16",
        "minimum_os": "iOS18",
        "requires_compiled_model": True,
        "sequence_length": 48,
        "max_query_length": 48,
        "rope_switch_length": None,
        "input_names": ["inputIds", "causalMask"],
        "state_names": ["keyCache", "valueCache"],
        "output_name": "logits",
        "logits_width": 384,
        "special_tokens": [[1], []],
        "vocab_size": 380,
        "tokenizer_dir": "tokenizer",
        "bos_token_id": 1,
        "eos_token_ids": [7, 2],
        "pad_token_id": 0,
        "chat": {
            "takes_tools": False,
            "thinking_switch": False,
            "content_parts": False,
            "closing": "",
            "thought": None,
            "calls": None,
            "mark_token_ids": [],
        },
    }
    assert coreml_run.open_package("b").metadata["co.huggingface.exporters.name"] == "org/a b"


def test_the_vocabulary_is_unchanged(llama, llama_bundle):
    bundled = llama_bundle / "tokenizer/tokenizer.json"
    assert bundled.read_bytes() == (llama / "tokenizer.json").read_bytes()
    recorded = coreml_run.open_package(llama_bundle).metadata["corefit.tokenizer_fingerprint"]
    assert recorded == tokenizer_fingerprint(llama)
    decoder = json.loads((llama_bundle / "tokenizer/token_decoder.json").read_bytes())
    assert decoder == {str(i): token for token, i in models.tokenizer().get_vocab().items()}


@pytest.mark.parametrize(
    ("interface", "inputs"),
    [
        ("stateful", {"inputIds": [(1, 48)], "causalMask": [(1, 1), (1, 48), (1, 48)]}),
        ("swift-transformers", {"inputIds": [(1, 48)], "causalMask": [(1, 1), (1, 1), (2, 49)]}),
        ("logits", {"input_ids": [], "attention_mask": []}),
    ],
)
def test_declared_shapes_and_the_names_in_the_readme(run, llama, interface, inputs):
    run("export", llama, "-o", "b", *QUICK, "--interface", interface, "--name", "my model")
    described = coreml_run.open_package("b").spec.description
    ranges = {i.name: i.type.multiArrayType.shapeRange.sizeRanges[1:] for i in described.input}
    assert {k: [(r.lowerBound, r.upperBound) for r in v] for k, v in ranges.items()} == inputs
    assert [output.name for output in described.output] == ["logits"]
    states = [list(state.type.stateType.arrayType.shape) for state in described.state]
    assert states == ([] if interface == "logits" else [[2, 1, 2, 48, 32]] * 2)  # 16, padded
    readme = Path("b/README.md").read_text()
    assert "`my model.mlmodelc`" in readme and "'my model.mlpackage'" in readme


def test_the_delta_rules_bound_and_states_are_stated(run, tmp_path):
    folder = models.save(models.make_model("qwen3.5"), tmp_path / "m")
    run("export", folder, "-o", "b", "--no-verify")
    metadata = json.loads(Path("b/metadata.json").read_text())
    assert (metadata["max_query_length"], metadata["sequence_length"]) == (64, 256)
    assert metadata["state_names"] == ["keyCache", "valueCache", "convState", "recurrentState"]
    run("export", folder, "-o", "c", "--interface", "swift-transformers").refused("Qwen3.5", "64")


@pytest.mark.filterwarnings("ignore:Some dimensions in the input shape are unknown")
@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_decoding_survives_coremltools_own_passes(name, tmp_path):
    """They re-check every op's types, and merge state reads if there is more than one."""
    ct = coreml_run.import_coremltools()
    from coremltools.converters.mil.frontend.milproto.load import load

    model = models.make_model(name)
    package = calls.exported(models.save(model, tmp_path / "m"), tmp_path / "b").package
    saved = ct.models.MLModel(str(package.path), skip_model_load=True)
    program = load(saved.get_spec(), 9, saved.weights_dir)
    again = ct.convert(
        program,
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    )
    spec = again.get_spec()
    spec.description.CopyFrom(saved.get_spec().description)
    rebuilt = coreml_run.load(coreml_run.Package.from_spec(spec, Path(again.weights_dir)))
    ids = models.tokens(12)
    got = calls.stateful(rebuilt, ids, [6, 4, 1, 1])
    assert models.kl(models.expected(model, ids), got).mean() < 2e-4


def test_two_runs_give_the_same_bytes_and_load_no_framework(run, llama, tmp_path):
    flags = ["--context", "48", "--no-verify", "--zip", "--weights", "int4", "--no-compile"]
    run("export", llama, "-o", "warm-up", "--no-verify", "--interface", "logits")
    run("export", llama, "-o", "é one/b", *flags)
    script = (
        "import sys; from coreml_export_llm.cli import main; code = main(sys.argv[1:])\n"
        "sys.exit(code or 'torch' in sys.modules or 'transformers' in sys.modules)"
    )
    command = [sys.executable, "-c", script, "export", llama, "-o", "two/b", *flags]
    subprocess.run(command, check=True, capture_output=True)
    assert hash_path(tmp_path / "é one") == hash_path(tmp_path / "two")


def test_zip_holds_the_bundle_at_its_root(run, llama):
    run("export", llama, "-o", "b", *QUICK, "--zip")
    assert [step.status for step in verify("b.zip").lineage] == ["ok", "ok", "recorded"]
    with zipfile.ZipFile("b.zip") as archive:
        archive.extractall("unpacked")
    assert hash_path(Path("unpacked")) == hash_path(Path("b"))
    run("export", llama, "-o", "b", *QUICK, "--force", "--weights", "int8")
    assert not list(Path().glob("b.zip*"))


def test_dry_run_predicts_the_sizes_and_writes_nothing(run, llama, tmp_path):
    report = run("export", llama, "--dry-run", "--context", 48, "--weights", "int8").json
    assert not list(tmp_path.iterdir())
    run("export", llama, "-o", "b", *QUICK, "--weights", "int8")
    assert report["package_bytes"] == pytest.approx(
        hash_path(Path("b/tiny.mlpackage")).bytes, abs=2000
    )
    assert report["kv_cache_bytes"] == 2 * (2 * 2 * 48 * 32) * 2
    assert report["verification_memory_bytes"] > report["export_memory_bytes"] > 0

    def memory(count, length):
        Path("rows").write_text((json.dumps({"input_ids": models.tokens(length)}) + "\n") * count)
        return run("export", llama, "--dry-run", "--data", "rows").json["verification_memory_bytes"]

    assert memory(1, 40) == memory(30, 40) < memory(1, 200)


def test_swift_transformers_stays_within_longropes_switch(run, tmp_path):
    folder = models.save(models.make_longrope(), tmp_path / "m")
    command = ("export", folder, "--dry-run", "--interface", "swift-transformers")
    assert run(*command).json["context"] == 20
    run(*command, "--context", 21).refused("LongRoPE", "--context 20")


def test_an_existing_output_is_safe(run, editable, monkeypatch):
    run("export", editable, "-o", "b", *QUICK)
    run("export", editable, "-o", "b", *QUICK).refused("--force")
    run("export", editable, "-o", editable, *QUICK, "--force").refused("input")

    def full(*args, **options):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("coreml_export_llm.commands.exporting.write_bundle", full)
        run("export", editable, "-o", "b", *QUICK, "--force").refused("disk is full")
    verify("b")
    for mine in (Path("b/notes.txt"), Path("b/tokenizer/notes.txt")):
        mine.write_text("mine")
        run("export", editable, "-o", "b", *QUICK, "--force").refused("not a bundle")
        mine.unlink()


def test_a_piped_model_keeps_its_lineage_and_hub_id(run, llama, monkeypatch):
    from manifest_common.manifest import Input

    with Output("pruned", "checkpoint", folder=lambda _: True) as out:
        shutil.copytree(llama, out.staging, dirs_exist_ok=True)
        upstream = out.publish("manifest-common", inputs=[Input("model", hub_id="org/Base-1B")])
    piped = json.dumps(upstream.to_json()).encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
    manifest = run("export", "-", "-o", "b", *QUICK).json
    assert manifest["options"]["model_id"] == "org/Base-1B" and Path("b/Base-1B.mlpackage").is_dir()
    assert [step.status for step in verify("b").lineage] == ["ok", "ok", "recorded"]


def test_export_compiles_where_it_can(run, llama, monkeypatch):
    pretend_mac(monkeypatch, version="14.6")
    assert not run("export", llama, "-o", "too-new", *QUICK).json["results"]["compiled"]
    pretend_mac(monkeypatch)
    done = run("export", llama, "-o", "b", *QUICK, "--zip")
    assert done.json["results"]["compiled"] and "on a Mac" not in done.err
    assert roots("b.zip") == {"tiny.mlmodelc", "tokenizer", "swift", "metadata.json", "README.md"}
    assert Path("b/tiny.mlpackage").is_dir() and verify("b")


def test_compile_leaves_the_manifest_and_the_zip_true(run, llama, monkeypatch):
    before = run("export", llama, "-o", "b", "--context", 16, "--zip").json
    run("compile", "b").refused("macOS 15")
    pretend_mac(monkeypatch, failure="bad op")
    run("compile", "b").refused("bad op")
    assert verify("b").manifest.output.sha256 == before["output"]["sha256"]
    pretend_mac(monkeypatch)
    for _ in range(2):  # the second replaces the first
        after = run("compile", "b").json
        assert verify("b").manifest.output.sha256 == after["output"]["sha256"]
    assert all(after[key] == before[key] for key in ("inputs", "options", "checks", "libraries"))
    assert all(after["results"][key] == before["results"][key] for key in ("fidelity", "total"))
    assert f"KL {before['results']['total']['kl']:.3g}" in Path("b/README.md").read_text()
    assert [step.status for step in verify("b.zip").lineage] == ["ok", "ok", "recorded"]
    assert "tiny.mlmodelc" in roots("b.zip") and "tiny.mlpackage" not in roots("b.zip")


def test_what_a_user_added_stays_in_the_folder_and_out_of_the_zip(run, llama, monkeypatch):
    run("export", llama, "-o", "b", *QUICK)
    for name in (".env", "LICENSE_KEY.txt", "NOTICE"):
        Path("b", name).write_text("mine")
    pretend_mac(monkeypatch)
    assert ".env, LICENSE_KEY.txt" in run("compile", "b", "--zip").err
    assert roots("b.zip") == {
        "tiny.mlmodelc",
        "tokenizer",
        "swift",
        "metadata.json",
        "README.md",
        "NOTICE",
    }
    assert Path("b/.env").read_text() == "mine"


def test_the_zip_of_an_earlier_releases_bundle_has_none_of_its_secrets(run, llama, monkeypatch):
    run("export", llama, "-o", "new", *QUICK)
    with Output("b", "bundle", folder=lambda _: True) as out:
        shutil.copytree("new", out.staging, dirs_exist_ok=True)
        for name, secret in (
            ("tokenizer/tokenizer_config.json", {"use_auth_token": "hf_payroll"}),
            ("tokenizer/config.json", {"base_model": "/home/payroll"}),
            ("metadata.json", {"generation": {"watermarking_config": {"key": "payroll"}}}),
        ):
            path = out.staging / name
            path.write_text(json.dumps(json.loads(path.read_text()) | secret))
        card = out.staging / "README.md"
        card.write_text(card.read_text().replace("-o bundle", "--data payroll.csv -o bundle"))
        out.publish("coreml-export-llm")
    pretend_mac(monkeypatch)
    run("compile", "b", "--zip")
    with zipfile.ZipFile("b.zip") as archive:
        assert [name for name in archive.namelist() if b"payroll" in archive.read(name)] == []
    assert "payroll.csv" in Path("b/README.md").read_text()


def test_compile_keeps_another_tools_manifest_and_a_strangers_zip(run, llama_bundle, monkeypatch):
    with Output("b", "bundle", folder=lambda _: True) as out:
        shutil.copytree(llama_bundle, out.staging, dirs_exist_ok=True)
        out.publish("manifest-common")
    Path("b.zip").write_text("mine")
    pretend_mac(monkeypatch)
    run("compile", "b", "--force").refused("--zip", code=2)
    run("compile", "b", "--zip").refused("b.zip", "--force")
    run("compile", "b")
    assert read_manifest("b").inputs[0].manifest.tool.name == "manifest-common" and verify("b")
    assert Path("b.zip").read_text() == "mine"


@pytest.mark.skipif(not compiling.can_compile(18), reason="needs macOS 15")
@pytest.mark.parametrize("interface", ["stateful", "swift-transformers", "logits"])
def test_with_the_real_compiler(llama, interface, tmp_path):
    export(llama, tmp_path / "b", ExportOptions(interface, 48, verify=False, compile=False))
    compile_bundle(tmp_path / "b")
    assert (tmp_path / "b/tiny.mlmodelc/coremldata.bin").is_file() and verify(tmp_path / "b")
