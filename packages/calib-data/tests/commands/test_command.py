import hashlib
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from calib_fixtures import BOS, jsonl, write

from calib_data import cli, stats
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from manifest_common import read_manifest, read_rows, verify

NOTES = "alpha one\nbeta two\ngamma three\nδέλτω\n"


@pytest.fixture
def run(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "notes.txt", NOTES)

    def run(*args, stdin=b"", command="build"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        model = ["--tokenizer", str(llama)] if command == "build" else []
        return cli.main([command, *model, *args]), *capsys.readouterr()

    return run


def test_stdout_holds_rows_and_nothing_else(run):
    code, out, err = run("notes.txt")
    assert (code, err) == (0, "")
    assert [list(json.loads(line)) for line in out.splitlines()] == [
        [
            "input_ids",
            "attention_mask",
            "answer_spans",
            "sampled",
            "filtered",
            "truncated",
            "rearranged",
        ]
    ] * 4
    assert run("-", stdin=NOTES.encode())[1] == out
    assert run("-", stdin=out.encode())[1] == out


def test_the_manifest_accounts_for_the_set_and_holds_no_text(run, llama):
    code, out, _ = run(
        "-", "-o", "c.jsonl", "--seq-len", "11", "--pad", "--seed", "4", stdin=(NOTES * 2).encode()
    )
    manifest = verify("c.jsonl").manifest
    results = manifest.results
    assert code == 0
    assert json.loads(out)["results"] == results
    assert results["records"] == [
        hashlib.sha256(t.encode()).hexdigest()[:32] for t in NOTES.splitlines()
    ]
    assert (results["seed"], results["tokens"]) == (4, {"real": 41, "padded": 44})
    assert (results["dropped"], results["changed"]) == ({"duplicate": 4}, {"truncated": 1})
    assert manifest.inputs[0].sha256 == hashlib.sha256((NOTES * 2).encode()).hexdigest()
    assert read_rows("c.jsonl").fingerprint == tokenizer_fingerprint(llama)
    assert "alpha" not in out


@pytest.mark.parametrize("name", ["c.jsonl", "c.npz", "c.txt"])
def test_two_runs_give_the_same_bytes(run, name):
    def files():
        assert run("notes.txt", "-o", name, "--force", "--order", "shuffled")[0] == 0
        return Path(name).read_bytes(), Path(f"{name}.manifest.json").read_bytes()

    assert files() == files()


def test_npz_has_a_fixed_shape(run):
    run("notes.txt", "-o", "c.npz", "--seq-len", "16")
    with np.load("c.npz") as archive:
        assert {n: (a.shape, a.dtype) for n, a in archive.items()} == dict.fromkeys(
            ["input_ids", "attention_mask"], ((4, 16), np.int32)
        )
        assert set(archive["input_ids"][:, 0]) == {BOS}
    assert read_manifest("c.npz").results["tokens"] == {"real": 42, "padded": 64}
    assert stats("c.npz").padding_share == 1 - 42 / 64


@pytest.mark.parametrize(
    "flags", [[], ["--pack", "--seq-len", "4", "--separator", r"\n", "--keep-tail"]]
)
def test_text_output_is_the_text_without_a_bos(run, flags):
    run("notes.txt", "-o", "c.txt", *flags)
    assert Path("c.txt").read_text("utf-8") == NOTES


def test_holdout_and_preview(run):
    code, out, err = run(
        "notes.txt",
        "--holdout",
        "1",
        "--holdout-output",
        "e.jsonl",
        "--samples",
        "all",
        "--preview",
        "1",
    )
    assert (code, len(out.splitlines()), len(read_rows("e.jsonl"))) == (0, 3, 1)
    assert Path("e.jsonl").read_text() not in out
    assert re.search(r"row 1 \(\d+ tokens\): '<s>(alpha one|beta two)'", err)


def test_stats(run, llama):
    run("notes.txt", "-o", "c.jsonl", "--seq-len", "20", "--pad")
    report = json.loads(run("c.jsonl", command="stats")[1])
    distinct = len(set(NOTES.replace("\n", "").encode())) + 1
    assert (report["real_tokens"], report["padded_tokens"]) == (42, 80)
    assert (report["special_share"], report["vocabulary_coverage"]) == (4 / 42, distinct / 258)
    assert [(b["shortest"], b["rows"]) for b in report["histogram"]] == [
        (n, 1) for n in (9, 10, 11, 12)
    ]
    assert re.search(r"padding +47\.5%", stats("c.jsonl").readable())
    rows = Path("c.jsonl").read_bytes()
    assert json.loads(run("-", stdin=rows, command="stats")[1])["special_share"] is None
    assert json.loads(run("-", "--tokenizer", str(llama), stdin=rows, command="stats")[1]) == report


@pytest.mark.parametrize("summary", [5, {"special_ids": 5}, {"vocab_size": "many"}])
def test_stats_names_a_malformed_manifest(run, summary):
    run("notes.txt", "-o", "c.jsonl")
    path = Path("c.jsonl.manifest.json")
    manifest = json.loads(path.read_text())
    manifest["results"]["tokenizer"] = summary
    path.write_text(json.dumps(manifest))
    code, _, err = run("c.jsonl", command="stats")
    assert (code, "results.tokenizer" in err) == (1, True)


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        ("-", 1, "the previous step produced nothing"),
        ("missing.txt", 1, "missing.txt does not exist"),
        ("notes.txt -o old.jsonl", 1, "pass --force"),
        ("notes.txt -o old.jsonl --force --min-length 99", 1, "no rows are left"),
        ("notes.txt -o notes.txt --force", 1, "would replace the input"),
        ("notes.txt --exclude old.jsonl -o old.jsonl --force", 1, "would replace the input"),
        ("notes.txt -o c.csv", 2, "must end in .jsonl"),
        ("- --exclude -", 2, "only one input"),
        ("notes.txt --samples 0", 2, "--samples must be"),
        ("notes.txt --samples many", 2, "--samples must be"),
        ("notes.txt --weights 1,2", 2, "one number for each source"),
        ("notes.txt --weights nan", 2, "positive"),
        ("notes.txt --holdout 1", 2, "go together"),
        ("notes.txt --holdout 1 --holdout-output c.jsonl -o ./c.jsonl", 2, "the same file"),
        ("notes.txt --separator eos", 2, "needs --pack"),
        ("notes.txt --weights 2", 2, "two sources"),
        ("notes.txt --json", 2, "--json needs -o"),
        ("notes.txt --force", 2, "--force needs -o"),
        ("notes.txt --preview -1", 2, "--preview must"),
        ("notes.txt --pad -o c.txt", 2, "--pad does nothing"),
        ("notes.txt --padding-side left", 2, "needs --pad"),
        ("notes.txt --samples all --exact", 2, "--exact needs"),
        ("notes.txt --samples all --seed 1", 2, "--seed does nothing"),
        ("notes.txt --pack --seq-len 2000", 2, "the model takes 1024"),
        ("notes.txt --split test -o c.jsonl", 2, "--split does nothing"),
        ("notes.txt --config en", 2, "--config does nothing"),
        ("notes.txt --text-column body", 2, "--text-column does nothing"),
        ("notes.txt --ignore-column body", 2, "no source has a column 'body'"),
        ("notes.txt --template {body}", 2, "--template does nothing"),
        ("notes.txt --chat-template old.jsonl", 2, "--chat-template does nothing"),
        ("notes.txt --encoding hex", 2, "not a known text encoding"),
    ],
)
def test_a_failure_is_one_line_and_changes_nothing(run, tmp_path, args, code, message):
    write(tmp_path / "old.jsonl", "old")
    result, out, err = run(*args.split())
    assert (result, out, err.count("\n")) == (code, "", 1)
    assert err.startswith("error: ")
    assert message in err
    assert {p.name: p.read_text("utf-8") for p in tmp_path.iterdir()} == {
        "notes.txt": NOTES,
        "old.jsonl": "old",
    }


def modules_after(*args, cwd):
    script = (
        "import json, sys; from calib_data import cli; code = cli.main(sys.argv[1:]); "
        "print(json.dumps(list(sys.modules))); sys.exit(code)"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(cwd / "cache")}
    environment.pop("USE_TORCH", None)
    command = [sys.executable, "-c", script, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    return set(json.loads(done.stdout.splitlines()[-1]))


def test_the_command_never_imports_torch(llama, tmp_path):
    import pyarrow.parquet

    chats = [{"messages": [{"role": "user", "content": "Hi"}]}]
    (tmp_path / "set").mkdir()
    write(tmp_path / "set" / "train.jsonl", jsonl(chats))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"]}), tmp_path / "a.parquet")
    # datasets streams a local folder through the same code as a Hub repository.
    loaded = modules_after("build", "hf:./set", "a.parquet", "--tokenizer", llama, cwd=tmp_path)
    assert "datasets" in loaded
    assert not {"torch", "transformers"} & loaded


def test_frameworks_load_only_when_needed(llama, tmp_path):
    assert not {"numpy", "tokenizers"} & modules_after("build", "--help", cwd=tmp_path)
    plain = modules_after(
        "build", write(tmp_path / "a.txt", "a"), "--tokenizer", llama, cwd=tmp_path
    )
    assert not {"transformers", "datasets", "pyarrow", "torch"} & plain
