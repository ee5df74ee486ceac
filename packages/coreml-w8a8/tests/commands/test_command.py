"""`quantize` as a user meets it: outputs, pipes, exit codes and refusals."""

import io
import json
import shutil
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import w8a8_models as models
from PIL import Image
from w8a8_models import HALF, ct, mb

from coreml_run import Model, open_package
from coreml_run.mlpackage.saving import WeightFile, save_spec
from coreml_w8a8 import Policy, cli, quantize
from coreml_w8a8.commands import quantizing
from manifest_common import Output, read_manifest, verify


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_the_manifest_says_what_was_done(command, encoder, tmp_path, out):
    with Output(rows := tmp_path / "rows.jsonl", "calibration-rows") as staged:
        models.write_rows(staged.staging, models.token_rows(20))
        staged.publish("manifest-common", options={"seed": 7}, results={"strata": {"a": 20}})
    run = command("quantize", encoder, "--calib", rows, "-o", out, "--max-bytes", "1MiB")
    manifest, results = run.json, run.json["results"]
    assert run.err.startswith("warning: the total is unknown") and run.err.count("\n") == 1
    model, calibration = manifest["inputs"]
    assert (model["role"], len(model["sha256"])) == ("model", 64)
    assert "path" not in calibration and calibration["manifest"]["options"] == {"seed": 7}
    assert calibration["manifest"]["results"] == {}
    assert manifest["options"]["recipe"] == "smooth"
    assert (results["calibration"]["samples"], results["evaluation"]["samples"]) == (16, 4)
    assert (results["size"]["bytes"], results["size"]["max_bytes"]) == (
        manifest["output"]["bytes"],
        2**20,
    )
    assert [check["name"] for check in manifest["checks"]] == ["cosine", "bytes"]
    verify(out)


def test_two_runs_give_the_same_bytes(command, encoder, rows, tmp_path):
    for name in ("a", "é b"):
        (folder := tmp_path / name).mkdir()
        command(
            "quantize",
            encoder,
            "--calib",
            rows,
            "-o",
            folder / "x.mlpackage",
            "--report",
            folder / "x.html",
        )
    for name in ("x.mlpackage.manifest.json", "x.html"):  # The manifest holds the package's hash.
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "é b" / name).read_bytes()


def test_bare_rows_can_come_through_a_pipe(command, encoder, rows, out, monkeypatch, tmp_path):
    pipe(monkeypatch, rows.read_bytes())
    piped = command("quantize", encoder, "--calib", "-", "-o", out).json
    assert (
        piped["output"]["sha256"] == quantize(encoder, tmp_path / "f.mlpackage", rows).output.sha256
    )
    assert set(piped["inputs"][1]) == {"role", "sha256"}
    pipe(monkeypatch, b"")
    assert command("quantize", encoder, "--calib", "-", "-o", out, "--force").refused(
        "produced nothing"
    )


def test_a_bundle_comes_out_as_a_truthful_bundle(command, bundle, rows, tmp_path):
    run = command("quantize", bundle, "--calib", rows, "-o", out := tmp_path / "out")
    assert run.json["kind"] == "bundle" and "compile" in run.err
    assert set(run.json["results"]["fidelity"]) == {
        "kl",
        "top1",
        "perplexity",
        "reference_perplexity",
    }
    assert {path.name for path in out.iterdir()} == {
        "tiny.mlpackage",
        "tokenizer",
        "metadata.json",
        "README.md",
    }
    assert (out / "tokenizer/tokenizer.json").read_bytes() == (
        bundle / "tokenizer/tokenizer.json"
    ).read_bytes()
    described = json.loads((out / "metadata.json").read_text())
    assert (described["weights"], described["activations"], described["bundle_name"]) == (
        "int8",
        "uint8",
        "tiny",
    )
    card = (out / "README.md").read_text()
    assert (
        "# tiny\n\n**Total loss:** unknown: bundle has no manifest that names its original\n"
        in card
    )
    assert "- Weights: int8, with uint8 activations\n- Context: 32\n" in card
    assert card.startswith("---\nlicense: unknown\n") and "coreml-w8a8 quantize" in card
    assert open_package(out).metadata["corefit.weights"] == "int8"
    assert command("quantize", bundle, "--recipe", "weights-only", "-o", out, "--force").code == 0
    assert json.loads((out / "metadata.json").read_text())["activations"] == "fp16"


@pytest.mark.parametrize("target", [ct.target.iOS15, ct.target.iOS16, ct.target.iOS18])
def test_an_image_classifier_from_coremltools(command, tmp_path, out, target):
    source = models.image_classifier(tmp_path / "in.mlpackage", target)
    (photos := tmp_path / "photos").mkdir()
    for index, array in enumerate(
        np.random.default_rng(0).integers(0, 256, (15, 12, 12, 3), np.uint8)
    ):
        Image.fromarray(array).save(photos / f"{index}.png")
    run = command("quantize", source, "--calib", photos, "-o", out)
    assert (
        run.json["results"]["int8_share"] == 1 and 0 < run.json["results"]["fidelity"]["kl"] < 1e-3
    )
    assert ("the result needs iOS 17" in run.err) == (target < ct.target.iOS17)
    after = open_package(out)
    assert after.function().opset == (18 if target == ct.target.iOS18 else 17)
    assert after.spec.description.metadata.author == "A test"
    image = {"image": Image.open(photos / "0.png")}
    assert Model(out).predict(image)["classLabel"] == Model(source).predict(image)["classLabel"]


def test_an_op_that_ios_17_redefined_is_refused_by_name(command, tmp_path):
    def build(x):
        boxes = np.array([0, 0, 0, 3, 3], np.float32).reshape(1, 1, 5, 1, 1)
        return mb.crop_resize(x=x, roi=boxes, target_height=2, target_width=2, name="crop")

    source = models.save(
        tmp_path / "in.mlpackage", build, {"x": mb.TensorSpec((1, 1, 4, 4))}, ct.target.iOS16
    )
    assert command("quantize", source, "--dry-run").refused("crop_resize", "iOS 16")


@pytest.mark.parametrize("target", [ct.target.iOS15, ct.target.iOS16])
def test_weights_alone_need_only_ios_16(tmp_path, out, pixels, target):
    source = models.convnet(tmp_path / "in.mlpackage", target)
    assert quantize(source, out, pixels, Policy("weights-only")).checks[0].passed
    assert open_package(out).function().opset == 16


def test_weights_only_needs_no_data_and_says_that_it_measured_nothing(command, encoder, rows, out):
    args = ("quantize", encoder, "--recipe", "weights-only", "-o", out, "--force")
    run = command(*args)
    assert "fidelity" not in run.json["results"] and "not measured" in run.err
    assert run.json["results"]["int8_share"] == 0 and not models.ops_of(out, "quantize")
    assert command(*args, "--eval", rows).json["results"]["evaluation"]["samples"] == 40


@pytest.mark.parametrize("check", ["cosine", "bytes"])
def test_a_miss_exits_3_and_keeps_the_earlier_output(command, encoder, rows, out, tmp_path, check):
    args = ("quantize", encoder, "--calib", rows, "-o", out)
    first = command(*args).json["output"]
    limit = ("--max-bytes", first["bytes"] - 1) if check == "bytes" else ("--min-cosine", 1)
    run = command(*args, "--force", *limit, "--report", tmp_path / "r.html")
    assert run.refused(check, "out.rejected.mlpackage", code=3)
    assert read_manifest(out).output.sha256 == first["sha256"]
    verify(out)
    assert f"misses its limit on {check}" in (tmp_path / "r.html").read_text("utf-8")


def test_a_replaced_model_takes_its_report_with_it(encoder, out, tmp_path):
    quantize(encoder, out, policy=Policy("weights-only"), report=(report := tmp_path / "r.html"))
    first, other = report.read_bytes(), Policy("weights-only", skip=("up",))
    quantize(encoder, out, policy=other, report=report, force=True)
    assert report.read_bytes() != first
    quantize(encoder, out, policy=Policy("weights-only"), force=True)
    assert not list(tmp_path.glob("r.html*"))


def test_a_source_that_changes_meanwhile_is_refused(command, encoder, tmp_path, out, monkeypatch):
    source = Path(shutil.copytree(encoder, tmp_path / "in.mlpackage"))
    real_plan = quantizing._plan

    def plan_then_change(*args):
        plan = real_plan(*args)
        with next(source.rglob("weight.bin")).open("ab") as file:
            file.write(bytes(64))
        return plan

    monkeypatch.setattr(quantizing, "_plan", plan_then_change)
    assert command("quantize", source, "--recipe", "weights-only", "-o", out).refused("changed")
    assert not out.exists()


def test_a_float32_layer_is_refused_unless_skipped(command, tmp_path):
    w = models.Weights()

    def build(x):
        x = mb.cast(x=w.linear(x, 64, "half"), dtype="fp32")
        return mb.linear(x=x, weight=w.normal(64, 64).astype(np.float32), name="full")

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 64)})
    assert command("quantize", source, "--dry-run").refused("'full' in float32")
    assert command("quantize", source, "--dry-run", "--skip", "full").json["int8_weights"] == 1


def test_a_hopeless_budget_is_refused_before_the_data_is_read(command, encoder, tmp_path, out):
    (unread := tmp_path / "rows.jsonl").write_text("not rows")
    run = command("quantize", encoder, "--calib", unread, "-o", out, "--max-bytes", "30kB")
    assert run.refused("--max-bytes", "cannot be met")


def test_dry_run_bounds_the_real_result(command, encoder, rows, out):
    plan = command("quantize", encoder, "--dry-run").json
    manifest = quantize(encoder, out, rows)
    assert 0.6 * manifest.output.bytes < plan["bytes_at_least"] <= manifest.output.bytes
    assert plan["int8_share_at_most"] == manifest.results["int8_share"]


def test_a_quantized_source_is_refused(command, encoder, rows, out, tmp_path):
    quantize(encoder, out, policy=Policy("weights-only"))
    assert command("quantize", out, "--calib", rows, "-o", tmp_path / "b.mlpackage").refused(
        "already quantized"
    )


def test_a_neural_network_is_refused(command, rows, tmp_path, out):
    spec = ct.proto.Model_pb2.Model(specificationVersion=4)
    spec.neuralNetwork.layers.add(name="layer")
    save_spec(spec, tmp_path / "old.mlpackage", WeightFile())
    (tmp_path / "old.mlmodel").write_bytes(spec.SerializeToString())
    for name in ("old.mlpackage", "old.mlmodel"):
        assert command("quantize", tmp_path / name, "--calib", rows, "-o", out).refused(
            "neural network"
        )


def test_the_source_is_never_replaced(command, encoder, bundle, rows, tmp_path):
    source = Path(shutil.copytree(encoder, tmp_path / "in.mlpackage"))
    assert command("quantize", source, "--calib", rows, "-o", source, "--force").refused(
        "replace the input"
    )
    assert command("quantize", bundle, "--calib", rows, "-o", bundle / "inner").refused(
        "inside the input"
    )


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((), "--calib"),
        (("--calib", "ROWS", "--skip", "qeury"), "matches no op"),
        (("--calib", "ROWS", "--min-int8-share", "90"), "from 0 to 1"),
        (("--calib", "ROWS", "--max-kl", "0.01"), "applies to no output"),
        (("--calib", "ROWS", "--max-kl", "nan"), "--max-kl"),
        (("--calib", "ROWS", "--eval", "ROWS", "--no-verify"), "--no-verify"),
        (("--calib", "ROWS", "--no-verify", "--max-total-kl", "1"), "--max-total-kl has no"),
        (
            ("--calib", "ROWS", "--recipe", "minmax", "--no-verify", "--min-cosine", "1"),
            "no effect",
        ),
        (("--calib", "ROWS", "--recipe", "minmax", "--eval", "ROWS", "--seed", "1"), "--seed has"),
        (("--calib", "ROWS", "--skip", "up", "--min-int8-share", "0.9"), "cannot be met"),
        (("--calib", "ROWS", "--skip", "gather", "--embeddings", "per-row"), "no table"),
        (("--recipe", "weights-only", "--activations", "int8"), "--activations has no"),
        (("--recipe", "weights-only", "--min-cosine", "0.9"), "needs data"),
        (("--recipe", "weights-only", "--device", "cuda"), "--device has no"),
        (("--recipe", "weights-only", "--calib", "ROWS", "--eval", "ROWS"), "--calib has no"),
        (("--calib", "-", "--eval", "-"), "only one"),
        (("--calib", "ROWS", "--report", "out.mlpackage/r.html"), "inside the output"),
        (("--calib", "ROWS", "-o", "out"), ".mlpackage"),
    ],
)
def test_usage_errors(command, encoder, rows, tmp_path, monkeypatch, args, words):
    monkeypatch.chdir(tmp_path)
    args = [rows if arg == "ROWS" else arg for arg in args]
    assert command("quantize", encoder, "-o", "out.mlpackage", *args).refused(words, code=2)
    assert not list(tmp_path.iterdir())


def test_data_that_does_not_fit_is_refused(command, encoder, convnet, rows, pixels, tmp_path, out):
    def run(source, data, *more):
        return command("quantize", source, "--calib", data, "-o", out, *more)

    small = models.write_arrays(tmp_path / "small.npz", (1, 3, 8, 8), name="pixels")
    np.savez(tmp_path / "nan.npz", pixels=np.full((2, 1, 3, 12, 12), np.nan))
    assert run(convnet, small).refused("small.npz", "[1, 3, 12, 12]")
    assert run(convnet, tmp_path / "nan.npz").refused("sample 1", "NaN")
    assert run(convnet, rows).refused("pixels")
    assert run(encoder, pixels).refused("pixels")
    assert run(encoder, models.write_rows(tmp_path / "a.jsonl", [[1], [96]])).refused(
        "line 2", "vocabulary"
    )
    assert run(encoder, models.write_rows(tmp_path / "b.jsonl", [[1], [1]])).refused("one distinct")
    assert run(encoder, rows, "--eval", rows).refused("also in")
    assert not out.exists()


@pytest.mark.parametrize("recipe", ["smooth", "minmax"])
@pytest.mark.parametrize("late", [False, True])
def test_the_op_that_overflows_in_the_source_is_named(command, tmp_path, out, recipe, late):
    w = models.Weights()

    def build(x):
        masked = mb.add(x=x, y=np.where(np.arange(64) < 60, 0, -np.inf).astype(HALF))
        x = w.linear(mb.softmax(x=masked), 64, "first")
        x = mb.square(x=mb.mul(x=x, y=HALF(5000)), name="naive_norm")
        x = mb.sub(x=x, y=mb.reduce_mean(x=x, axes=[-1], keep_dims=True))
        return x if late else w.linear(x, 64, "second")

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 64)})
    data = models.write_arrays(tmp_path / "x.npz", (1, 64))
    run = command("quantize", source, "--calib", data, "-o", out, "--recipe", recipe)
    assert run.refused("itself yields infinity at square 'naive_norm'", "x.npz, sample")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(("recipe", "charts"), [("smooth", 2), ("minmax", 1), ("weights-only", 0)])
def test_the_report_is_one_page_in_which_names_stay_text(tmp_path, out, recipe, charts):
    name, w = '<img src="x">&', models.Weights()
    source = models.save(
        tmp_path / "in.mlpackage", lambda x: w.linear(x, 64, name), {"x": models.floats(1, 64)}
    )
    data = models.write_arrays(tmp_path / "<b>.npz", (1, 64))
    manifest = quantize(source, out, data, Policy(recipe), report=tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert not [tag for tag, attrs in page.tags if tag == "script" or {"src", "href"} & set(attrs)]
    assert sum(attrs.get("class") == "plot" for _, attrs in page.tags) == charts
    assert (
        f"{manifest.results['fidelity']['cosine']:.5f}" in page.text and "<b>.npz" not in page.text
    )
    assert (name in page.text) == bool(charts)


def test_samples_are_not_held_in_memory(tmp_path):
    w, peaks = models.Weights(), []
    source = models.save(
        tmp_path / "in.mlpackage", lambda x: w.linear(x, 32, "y"), {"x": models.floats(1, 256, 64)}
    )
    for count in (8, 8, 160):
        data = models.write_arrays(tmp_path / "x.npz", (1, 256, 64), count)
        tracemalloc.start()
        quantize(source, tmp_path / "out.mlpackage", data, Policy("minmax"), force=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < data.stat().st_size / 10


def test_help_loads_no_framework():
    code = (
        "import sys; from coreml_w8a8.cli import main; main(['quantize', '--help']);"
        "sys.exit(bool({'torch', 'numpy', 'coremltools', 'transformers'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "Examples:" in done.stdout


def test_a_terminal_gets_a_summary(command, encoder, rows, out, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli.main(["quantize", str(encoder), "--calib", str(rows), "-o", str(out)]) == 0
    assert cli.main(["quantize", str(encoder), "--dry-run", "--skip", "up"]) == 0
    shown = capsys.readouterr().out
    assert "100.0% (5 of 5 inputs)" in shown and "up: matches --skip" in shown
