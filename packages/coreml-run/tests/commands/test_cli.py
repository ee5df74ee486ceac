"""The commands: streams, saved predictions and what a terminal shows."""

import io
import json
import sys

import numpy as np
import pytest
from PIL import Image
from run_packages import (
    TABLE,
    build,
    classifier,
    dense,
    dense_reference,
    encoder,
    half,
    language_model,
    mb,
    run_cli,
    state,
    write_lines,
)

from coreml_run.engine import backends
from coreml_run.mlpackage import metadata
from manifest_common import Output, verify


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle un.mlpackage"


@pytest.fixture
def rows(tmp_path):
    return write_lines(tmp_path / "rows.jsonl", {"input_ids": [4]}, {"input_ids": [5, 6]})


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_predict_prints_a_line_per_row_from_a_pipe(path, rows, capsys, monkeypatch):
    pipe(monkeypatch, rows.read_bytes())
    code, out, err = run_cli(capsys, "predict", encoder(path).path, "--data", "-")
    assert (code, err) == (0, "")
    assert [line["embedding"] for line in lines(out)] == [
        TABLE[4].tolist(),
        (TABLE[5] + TABLE[6]).tolist(),
    ]


def test_named_inputs_from_a_pipe(path, capsys, monkeypatch):
    pipe(monkeypatch, json.dumps({"x": [1] * 32}).encode())
    (line,) = lines(run_cli(capsys, "predict", dense(path).path, "--data", "-")[1])
    np.testing.assert_allclose(line["logits"], dense_reference(np.ones((1, 32))), atol=0.01)
    pipe(monkeypatch, b"")
    assert "previous step produced nothing" in run_cli(capsys, "predict", path, "--data", "-")[2]


def test_a_package_from_the_previous_step(path, capsys, monkeypatch):
    with Output(path, "mlpackage", folder=lambda _: True) as out:
        dense(out.staging)
        manifest = out.publish("coreml-run")
    pipe(monkeypatch, json.dumps(manifest.to_json()).encode())
    assert json.loads(run_cli(capsys, "inspect", "-")[1])["ops"]["linear"] == 2
    assert run_cli(capsys, "predict", "-", "--data", "-")[0] == 2


def test_saved_predictions_are_safe_and_reproducible(tmp_path, path, rows, capsys):
    output = tmp_path / "out.npz"
    command = "predict", language_model(path, "stateful").path, "--data", rows, "-o", output
    code, out, _ = run_cli(capsys, *command)
    assert (code, json.loads(out)["results"]) == (0, {"samples": 2})
    with np.load(output) as saved:
        assert {key: saved[key].shape for key in saved} == {
            "0/logits": (1, 50),
            "1/logits": (2, 50),
        }
    verify(output)
    first = output.read_bytes()
    assert "--force" in run_cli(capsys, *command)[2]
    assert run_cli(capsys, *command, "--force")[0] == 0 and output.read_bytes() == first
    assert "replace the input" in run_cli(capsys, *command[:-1], rows, "--force")[2]


def test_a_bad_later_sample_leaves_the_earlier_output(tmp_path, path, capsys):
    data = write_lines(tmp_path / "x.jsonl", {"x": [1] * 32}, {"x": [1]})
    output = tmp_path / "out.jsonl"
    command = "predict", dense(path).path, "--data", data, "-o", output, "--force"
    assert run_cli(capsys, *command, "--samples", 1)[0] == 0
    code, out, err = run_cli(capsys, *command)
    assert (code, out) == (1, "") and "x.jsonl, line 2" in err
    assert len(lines(output.read_text())) == 1


def test_top_k_of_images_and_of_labelled_logits(tmp_path, path, capsys):
    data = []
    for color in ("red", "blue"):
        Image.new("RGB", (30, 30), color).save(tmp_path / f"{color}.jpg")
        data += ["--data", tmp_path / f"{color}.jpg"]
    out = run_cli(capsys, "predict", classifier(path).path, *data, "--top-k", 1)[1]
    assert [list(line["classLabel_probs"]) for line in lines(out)] == [["red"], ["blue"]]

    labels = {metadata.LABELS: '["a", "b", "c"]'}
    other = build(
        tmp_path / "abs.mlpackage", lambda x: mb.abs(x=x, name="y"), half(3), metadata=labels
    )
    data = write_lines(tmp_path / "x.jsonl", {"x": [1, -3, 2]})
    out = run_cli(capsys, "predict", other.path, "--data", data, "--top-k", 2)[1]
    assert out == '{"y": {"b": 3.0, "c": 2.0}}\n'


def test_keep_state_and_infinity_in_strict_json(tmp_path, path, capsys):
    def body(x, total):
        new = mb.add(x=mb.read_state(input=total), y=x)
        return mb.coreml_update_state(state=total, value=new, name="y")

    data = write_lines(tmp_path / "x.jsonl", *[{"x": [1, 40_000]}] * 2)
    command = "predict", build(path, body, half(2), state(2)).path, "--data", data
    assert lines(run_cli(capsys, *command)[1])[1] == {"y": [1, 40_000]}
    assert lines(run_cli(capsys, *command, "--keep-state")[1])[1] == {"y": [2, None]}


def test_a_terminal_gets_text(tmp_path, path, rows, capsys, monkeypatch):
    language_model(path, "stateful")
    stale = language_model(tmp_path / "stale.mlpackage", "stateful", stale=True).path
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "warning: inputIds, causalMask: with a range" in run_cli(capsys, "inspect", path)[1]
    assert "row 2\n  logits  [2, 50] " in run_cli(capsys, "predict", path, "--data", rows)[1]
    out = run_cli(capsys, "compare", path, stale, "--data", rows)[1]
    assert "they first part ways at slice_by_index 'keys'" in out
    assert json.loads(run_cli(capsys, "inspect", path, "--json")[1])["interface"] == "stateful"


def test_top_k_hides_neither_a_class_of_the_same_name_nor_nan(tmp_path, path, capsys):
    labels = {metadata.LABELS: '["other", "spam", "other"]'}
    build(path, lambda x: mb.sqrt(x=x, name="y"), half(3), metadata=labels)
    data = write_lines(tmp_path / "x.jsonl", {"x": [36, 4, 1]}, {"x": [36, 4, -1]})
    assert lines(run_cli(capsys, "predict", path, "--data", data, "--top-k", 2)[1]) == [
        {"y": {"other (0)": 6, "spam": 2}},
        {"y": {"other (2)": None, "other (0)": 6}},
    ]
    Image.new("RGB", (8, 6), "red").save(tmp_path / "a.png")
    twice = classifier(tmp_path / "twice.mlpackage", labels=("crane", "cat", "crane")).path
    (line,) = lines(run_cli(capsys, "predict", twice, "--data", tmp_path / "a.png")[1])
    assert line["classLabel_probs"]["crane"] > 0.9


@pytest.mark.parametrize(
    "arguments",
    [
        "predict --keep-state",
        "predict --top-k 1",
        "predict --resize stretch",
        "compare --resize none",
        "compare --tolerance 0.1 --backend coreml",
        "compare --tolerance 0.1 other.mlpackage",
        "compare --revision main",
        "compare --data x.jsonl",
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tmp_path, path, capsys, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(backends, "_ON_MACOS", True)
    build(path, lambda x: mb.reduce_argmax(x=x, name="a"), half(1, 3))
    build(tmp_path / "other.mlpackage", lambda x: mb.reduce_argmax(x=x, name="b"), half(1, 3))
    write_lines(tmp_path / "x.jsonl", {"x": [1, 2, 3]})
    command, *options = arguments.split()
    code, out, err = run_cli(capsys, command, path, "--data", "x.jsonl", *options)
    assert (code, out) == (2, "") and options[0] in err
