"""The command: its bundle, its check, its total and its refusals."""

import json
import shutil
from pathlib import Path
from pkgutil import resolve_name

import export_models as models
import numpy as np
import pytest
from coreai_runs import exported, tiny_bundle
from run_packages import build, half, mb
from w8a8_encoders import checkpoint, letter_tokenizer
from w8a8_models import image_classifier, write_rows

import coreml_w8a8
from ckpt_run.step import Step
from coreml_run import open_package
from coreml_to_coreai import child, cli, convert
from coreml_to_coreai.checking.cases import plan_cases
from coreml_to_coreai.options import Convert
from coreml_to_coreai.planning import engine
from coreml_to_coreai.translating import writing
from manifest_common import CheckFailed, ToolError, read_manifest, verify
from manifest_common.disk.hashing import list_files

IN_A_CHILD = child.call


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch, tmp_path):
    def call(function, *arguments, **_):
        return resolve_name(f"coreml_to_coreai.translating.{function}")(*arguments)

    monkeypatch.setattr(child, "call", call)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refused(capsys):
    def run(source, *flags, code=1):
        before = set(Path().iterdir())
        assert cli.main(["convert", str(source), "-o", "out", *flags]) == code
        out, err = capsys.readouterr()
        (line,) = (line for line in err.splitlines() if line.startswith("error: "))
        assert out == "" and "unexpected" not in line and set(Path().iterdir()) == before
        return line

    return run


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    models.save(models.make_model(num_hidden_layers=1), folder)
    (folder / "LICENSE").write_text("terms")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    models.edit_json(folder / "generation_config.json", eos_token_id=[2, 0])
    models.edit_json(folder / "tokenizer_config.json", additional_special_tokens=["<s>"])
    return folder


@pytest.fixture(scope="module")
def bundle(llama):
    return exported(llama, llama.with_name("bundle"), weights="int4", verify=True, max_kl=9)


@pytest.fixture
def scaling():
    build(Path("x.mlpackage"), lambda x: mb.mul(x=x, y=np.float16(3), name="y"), half(2, 4))
    return "x.mlpackage"


def test_a_language_bundle(bundle, monkeypatch):
    monkeypatch.setattr(child, "call", IN_A_CHILD)
    made, out = convert(bundle, "out"), Path("out")
    assert [check.name for check in made.checks] == ["kl", "kl_steps", "total_kl"]
    assert 0 < made.results["fidelity"]["kl"] < 1e-4
    assert made.results["total"] == read_manifest(bundle).results["total"]
    assert {step.status for step in verify(out).lineage} <= {"ok", "recorded"}
    assert {name.split("/")[0] for name in list_files(out)} == {
        *("LICENSE", "README.md", "metadata.json", "tiny.aimodel", "tokenizer")
    }
    about = json.loads((out / "metadata.json").read_text())
    assert (about["metadata_version"], about["kind"], about["name"]) == ("0.2", "llm", "tiny")
    assert about["assets"] == {"main": "tiny.aimodel"}
    assert about["language"].items() >= {"vocab_size": 384, "max_context_length": 32}.items()
    config = json.loads((out / "tokenizer/tokenizer_config.json").read_text())
    assert set(config["additional_special_tokens"]) == {"</s>", "<pad>"}
    card = (out / "README.md").read_text()
    size = f"({made.results['asset_bytes']:,} bytes)"
    for words in ("license: mit", "library_name: coreai", "text-generation", size, "KL 0."):
        assert words in card
    assert "coreml-to-coreai convert bundle -o coreai" in card

    # Another process writes the same bytes, which name no file of this machine.
    convert(bundle, "again", verify=False)
    first, second = (Path(name, "tiny.aimodel") for name in ("out", "again"))
    graph = (first / "main.mlirb").read_bytes()
    assert graph == (second / "main.mlirb").read_bytes()
    assert bytes(Path(child.__file__).parent) not in graph
    dated = [(asset / "metadata.json").read_text().splitlines() for asset in (first, second)]
    assert all(a == b or "creationDate" in a for a, b in zip(*dated, strict=True))


def test_a_fault_in_decoding_alone_fails_the_check(bundle, monkeypatch):
    real = writing._Translation._body

    def forgetful(self, *arguments):
        return real(self, *arguments) | dict(zip(engine.CACHES, arguments[2:], strict=True))

    monkeypatch.setattr(writing._Translation, "_body", forgetful)
    with pytest.raises(CheckFailed, match="kl_steps") as failed:
        convert(bundle, "out", max_kl=0.1)
    made = failed.value.manifest
    assert made.output.path.name == "out.rejected" and not Path("out").exists()
    assert "does not agree" in made.results["total"]["skipped"]


def test_a_wrong_scale_fails_though_the_cosine_is_right(scaling, monkeypatch):
    monkeypatch.setattr(writing, "OPS", {**writing.OPS, "mul": writing.OPS["real_div"]})
    with pytest.raises(CheckFailed, match=r"check failed: relative_error is 0\.88"):
        convert(scaling, "out")


def test_a_wrong_score_fails_though_it_is_far_from_doubt(monkeypatch):
    """As a reranker's is for unrelated texts. The KL between 12 and 24 is 0.00007."""

    def score(x):
        return mb.sub(x=mb.tanh(x=x), y=np.float16(12), name="logits")

    build(Path("x.mlpackage"), score, half(1, 1))
    assert convert("x.mlpackage", "right").results["fidelity"]["relative_error"] < 1e-3
    sub = writing.OPS["sub"]

    def twice(x: writing.Value, y: writing.Value):
        return sub(sub(x, y), y)

    monkeypatch.setattr(writing, "OPS", {**writing.OPS, "sub": twice})
    assert cli.main(["convert", "x.mlpackage", "-o", "out"]) == 3
    checks = read_manifest("out.rejected").checks
    assert [check.name for check in checks if not check.passed] == ["relative_error"]


def test_random_inputs_that_do_not_suit_are_no_fault_of_the_asset(refused):
    build(Path("x.mlpackage"), lambda x: mb.sqrt(x=x), half(8))
    assert "give inputs that suit it with --data" in refused("x.mlpackage")


def test_an_encoder_is_checked_at_its_shortest_and_longest_length():
    checkpoint(Path("m"), num_hidden_layers=1, max_position_embeddings=130)
    coreml_w8a8.convert("m", "x.mlpackage", seq_len=[64, 128], verify=False)
    cases, _ = plan_cases(open_package("x.mlpackage"), None)
    assert [case.source[0]["input_ids"].size for case in cases] == [64, 128]


def test_a_source_that_was_not_checked_stops_the_step(llama, refused, monkeypatch):
    """Or a model that fails its total would pass, with a check of the translation alone."""
    exported(llama, "quick", weights="int4")
    assert (
        "not checked" in convert("quick", "lifted", max_total_kl="none").results["total"]["skipped"]
    )
    monkeypatch.delattr(child, "call")  # before any work
    assert "make it again with its check" in refused("quick")
    assert "use --max-kl" in refused("quick", "--min-cosine", "0.9", code=2)


def test_the_total_has_a_limit(bundle, scaling, refused, capsys):
    with pytest.raises(CheckFailed, match="total_kl"):
        convert(bundle, "strict", max_total_kl=1e-6)
    assert "use --max-total-kl" in refused(bundle, "--min-total-cosine", "0.9", code=2)
    assert "none to carry over" in refused(scaling, "--max-total-kl", "1")
    assert "no effect" in refused(bundle, "--no-verify", "--max-total-kl", "1", code=2)
    assert "use --min-cosine" in refused(scaling, "--max-kl", "1", code=2)
    assert cli.main(["convert", scaling, "-o", "out"]) == 0
    assert "warning: the total is unknown" in capsys.readouterr().err
    assert "skipped" in convert(bundle, "quick", verify=False).results["total"]


@pytest.mark.parametrize(
    ("recorded", "failed"),
    [
        ({"calls": {"made": 9, "kept": 2}}, "total_calls"),
        ({"entities": {"made": 9, "kept": 9, "added": 5}}, "total_entities_changed"),
        ({"kl": None}, "total_kl"),
    ],
)
def test_each_check_of_the_total_carries_over(recorded, failed, bundle):
    shutil.copytree(bundle, "bundle")
    made = read_manifest(bundle).to_json(bundle.parent)
    made["results"]["total"] |= recorded
    Path("bundle.manifest.json").write_text(json.dumps(made))
    with Step(Convert("bundle", "out"), Path("bundle"), kind="bundle") as step:
        step.carry_total()
    assert [check.name for check in step.checks if not check.passed] == [failed]


def test_an_encoder_in_w8a8_on_given_rows():
    checkpoint(Path("m"), task="classify-tokens", num_hidden_layers=1)
    letter_tokenizer(Path("m"))
    rows = write_rows(Path("secret.jsonl"), [[2, *range(5 + n, 10 + 2 * n), 3] for n in range(8)])
    coreml_w8a8.convert("m", "fp16", seq_len=[8, 16], verify=False)
    policy = coreml_w8a8.Policy(recipe="minmax")
    coreml_w8a8.quantize("fp16", "w8a8", calib=rows, policy=policy, verify=False)
    made = convert("w8a8", "out", data=rows, max_total_kl="none")
    limits = {check.name: check.limit for check in made.checks}
    strict = {"unrounded_kl": 0.001, "unrounded_relative_error": 0.028}
    assert limits == pytest.approx({"kl": 0.04, "relative_error": 0.22} | strict, rel=0.02)
    assert [item.role for item in made.inputs] == ["model", "evaluation"]
    assert "secret" not in Path("out.manifest.json").read_text() + Path("out/README.md").read_text()
    before, after = (json.loads(Path(x, "metadata.json").read_text()) for x in ("w8a8", "out"))
    assert after["labels"] == before["labels"] and after["runtime"] == "coreai"
    assert {name.split("/")[0] for name in list_files(Path("out"))} == {
        *("README.md", "metadata.json", "m.aimodel", "tokenizer")
    }


def test_a_wrong_op_does_not_hide_in_the_limits_of_w8a8(tmp_path, monkeypatch):
    _, float16 = tiny_bundle(tmp_path, "granite", logits="last")
    rows = write_rows(Path("rows.jsonl"), [models.tokens(32)] * 2)
    policy = coreml_w8a8.Policy(recipe="minmax")
    coreml_w8a8.quantize(float16, "w8a8", calib=rows, policy=policy, verify=False)
    assert convert("w8a8", "right", max_total_kl="none").results["fidelity"]["unrounded_kl"] < 1e-4
    monkeypatch.setattr(writing, "OPS", {**writing.OPS, "silu": writing.OPS["relu"]})
    with pytest.raises(CheckFailed, match="check failed: unrounded_kl"):
        convert("w8a8", "out", max_total_kl="none")


@pytest.mark.parametrize("interface", ["swift-transformers", "logits", "anemll"])
def test_other_interfaces_are_refused(interface, llama, refused):
    exported(llama, "other", interface=interface, context=64)
    assert f"has the interface {interface}" in refused("other")


def test_families_that_the_engine_cannot_feed_are_refused(tmp_path, refused):
    _, qwen = tiny_bundle(tmp_path, "qwen3.5", context=128)
    assert "qwen3_5_text takes at most 64 tokens a call" in refused(qwen)
    exported(models.save(models.make_longrope(), tmp_path / "phi"), "long")
    assert "--context 20" in refused("long")


def test_wrong_inputs_are_refused(bundle, llama, refused, monkeypatch):
    assert "does not exist" in refused("missing")
    assert "neither an .mlpackage" in refused(llama)
    assert "give the bundle folder" in refused(bundle / "tiny.mlpackage")
    models.edit_json(shutil.copytree(bundle, Path("odd")) / "metadata.json", swift_lacks="its Nmt")
    assert "which lacks its Nmt" in refused("odd")
    image_classifier(Path("photos.mlpackage"))
    assert "has the image" in refused("photos.mlpackage")
    write_rows(Path("short.jsonl"), [[1, 2]])
    assert "over 2 tokens" in refused(bundle, "--data", "short.jsonl")
    assert "drop the .aimodel" in refused(bundle, "-o", "x.aimodel", code=2)
    monkeypatch.setattr(child, "find_spec", lambda name: None)
    assert "has wheels only for" in refused(bundle)


def test_force_replaces_only_a_core_ai_bundle(bundle, scaling, refused):
    convert(bundle, "out", verify=False)
    assert "pass --force" in refused(scaling)
    convert(scaling, "out", verify=False, force=True)
    assert [path.name for path in Path("out").glob("*.aimodel")] == ["x.aimodel"]
    shutil.rmtree("out")
    shutil.copytree(bundle, "out")
    assert "even --force leaves it" in refused(scaling, "--force")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("os.kill(os.getpid(), 11)", "it crashed with SIGSEGV"),
        ("os.write(2, b'noise\\nLLVM ERROR: no\\n'); os._exit(1)", "LLVM ERROR: no"),
    ],
)
def test_a_crash_of_the_runtime_is_one_error(fault, cause, scaling, refused, monkeypatch):
    Path("hook").mkdir()
    Path("hook/sitecustomize.py").write_text(f"import os; {fault}")
    monkeypatch.setenv("PYTHONPATH", "hook")
    in_process = child.call

    def call(function, *arguments, **named):
        return (IN_A_CHILD if "run" in function else in_process)(function, *arguments, **named)

    monkeypatch.setattr(child, "call", call)
    assert f"Core AI failed while running the asset: {cause}" in refused(scaling)


def test_a_refusal_comes_back_from_the_child(monkeypatch):
    monkeypatch.setattr(child, "call", IN_A_CHILD)
    build(Path("x.mlpackage"), lambda x: mb.floor(x=x), half(4))
    with pytest.raises(ToolError, match="no translation to Core AI: floor"):
        convert("x.mlpackage", "out")
    assert [path.name for path in Path().iterdir()] == ["x.mlpackage"]
