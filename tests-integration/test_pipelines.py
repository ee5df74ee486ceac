import json
import shutil
import zipfile

import pytest
from shell import LLAMA, attempt, contents, errors, sh, sh_json

LLM = """
calib-data build notes.txt --tokenizer $M --pack --seq-len 128 --samples 64 -o calib.jsonl
ckpt-prune prune $M --drop 3 --calib calib.jsonl --samples 0 -o pruned \\
  | torchao-ckpt quantize - --type int4-weight-only --group-size 32 \\
      --calib calib.jsonl --samples 2 -o int4 \\
  | coreml-export-llm export - -o bundle --zip --no-compile
"""
ENCODER = """
calib-data build queries.csv --tokenizer $ENCODER --stratify category --seq-len 64 \\
  | coreml-w8a8 quantize fp16.mlpackage --calib - -o w8a8.mlpackage --max-bytes 25MiB
"""


def run_twice(script, folder):
    """Run in two places, which must give the same bytes. Returns the last manifest."""
    twin = shutil.copytree(folder, folder.with_name("twin"))
    manifest = sh_json(script, folder, PYTHONHASHSEED=1)
    sh(script, twin, PYTHONHASHSEED=2)
    first, second = contents(folder), contents(twin)
    assert first.keys() == second.keys()
    assert [name for name in first if first[name] != second[name]] == []
    return manifest


def lineage(artifact, folder):
    """The tools behind an artifact, verified after a move of the whole folder."""
    moved = folder.rename(folder.with_name("moved"))
    steps = sh_json(f"manifest-common verify {artifact}", moved)["lineage"]
    moved.rename(folder)
    made = [step for step in steps if step["tool"]]
    for step in made:  # a package's manifest does not name its rows, so they are not hashed again
        assert step["status"] == ("recorded" if step["tool"].startswith("calib-data") else "ok")
    assert all(check["passed"] for step in made for check in step["checks"])
    return [step["tool"].split()[0] for step in made]


def test_prune_quantize_export(world):
    manifest = run_twice(LLM, world)
    assert manifest["output"]["path"] == str(world / "bundle")
    assert "kl" in [check["name"] for check in manifest["checks"]]
    totals = [step["total"] for step in sh_json("manifest-common verify bundle", world)["totals"]]
    assert [total["against"]["path"] for total in totals] == [str(world / LLAMA)] * 3
    # The package loses what the checkpoints before it lost, though it matches its own input.
    assert totals[0]["kl"] == pytest.approx(totals[1]["kl"], rel=0.02)
    assert totals[0]["kl"] > 20 * manifest["results"]["fidelity"]["kl"]
    assert lineage("bundle", world) == [
        "coreml-export-llm",
        "torchao-ckpt",
        "ckpt-prune",
        "calib-data",
        "calib-data",
    ]
    assert json.loads((world / "pruned/config.json").read_text())["num_hidden_layers"] == 9
    with zipfile.ZipFile(world / "bundle.zip") as archive:
        assert json.loads(archive.read("metadata.json"))["weights"] == "int4"


def test_rows_piped_into_w8a8(stocked):
    manifest = run_twice(ENCODER, stocked)
    assert {check["name"] for check in manifest["checks"]} >= {"cosine", "bytes"}
    assert lineage("w8a8.mlpackage", stocked) == ["coreml-w8a8", "coreml-w8a8"]


def test_multimodal_qwen_to_generated_text(world):
    script = """
        ckpt-prune prune $QWEN --layers 4 -o pruned \\
          | torchao-ckpt quantize - -o int8 \\
          | coreml-export-llm export - --context 128 -o bundle \\
          | coreml-export-llm generate - 'Why is the sky blue?' --max-new-tokens 4 --json
    """
    assert sh_json(script, world)["text"]
    assert lineage("bundle", world) == ["coreml-export-llm", "torchao-ckpt", "ckpt-prune"]
    metadata = json.loads((world / "bundle/metadata.json").read_text())
    assert (metadata["architecture"], metadata["weights"]) == ("qwen3_5_text", "int8")


def test_export_to_w8a8_to_generated_text(stocked):
    script = """
        coreml-export-llm export $M --context 64 -o bundle \\
          | coreml-w8a8 quantize - --calib calib.jsonl --samples 2 -o w8a8 \\
          | coreml-export-llm generate - 'Why is the sky blue?' --max-new-tokens 4 --json
    """
    assert sh_json(script, stocked)["text"]
    assert lineage("w8a8", stocked) == ["coreml-w8a8", "coreml-export-llm", "calib-data"]


def test_a_failure_upstream_stops_the_chain(world):
    before = contents(world)
    script = """
        ckpt-prune prune $M --layers 99 -o pruned \\
          | torchao-ckpt quantize - -o int8 | coreml-export-llm export - -o bundle
    """
    cause, *rest = errors(attempt(script, world))
    assert "99" in cause
    assert rest == ["error: stdin is empty: the previous step produced nothing"] * 2
    assert contents(world) == before


def test_a_missed_check_passes_nothing_on(stocked):
    script = (
        "coreml-w8a8 quantize fp16.mlpackage --calib queries.jsonl --min-cosine 1 -o q.mlpackage"
    )
    done = attempt(script, stocked)
    assert done.returncode == 3
    assert "cosine" in errors(done)[0]
    assert [path.name for path in stocked.glob("q.*mlpackage")] == ["q.rejected.mlpackage"]


def test_rows_for_another_model_are_refused(stocked):
    (message,) = errors(attempt("ckpt-prune score $M --calib queries.jsonl", stocked))
    assert "another tokenizer" in message


def test_a_closed_pipe_ends_quietly(world):
    done = sh("calib-data build notes.txt --tokenizer $M --samples all | head -n 1", world)
    assert json.loads(done.stdout).keys() >= {"input_ids", "attention_mask"}
    assert "error" not in done.stderr.lower()
