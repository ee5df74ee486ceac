import json

import pytest
from common_samples import write_weights

from manifest_common import Check, CheckFailed, Output, open_checkpoint, read_manifest, verify
from manifest_common.cli import main
from manifest_common.disk import hashing
from manifest_common.model.layout import is_checkpoint_folder
from manifest_common.terminal import console

TOTAL = {
    "against": {"hub_id": "org/model", "revision": "0" * 40, "sha256": "1" * 64},
    "data": "built-in text",
    "tokens": 2300,
    "kl": 0.25123,
    "top1": 0.8125,
    "stderr": 0.0123,
    "worst": "chat",
    "kinds": {"prose": {"kl": 0.1, "top1": 0.9}, "chat": {"kl": 0.25123, "top1": 0.8125}},
}
LINE = (
    "worst on chat: KL 0.251 ± 0.012, top-1 81.2% against org/model (2,300 tokens, built-in text)"
)


def fill(folder, tensor="a"):
    write_weights(folder / "model.safetensors", tensor)
    (folder / "config.json").write_text("{}")
    return folder


def step(source, output, **fields):
    with Output(output, "checkpoint", folder=is_checkpoint_folder) as out:
        fill(out.staging, output.name)
        return out.publish("manifest-common", inputs=[open_checkpoint(source).describe()], **fields)


@pytest.fixture
def cut(tmp_path):
    step(fill(tmp_path / "original"), tmp_path / "cut", results={"fidelity": {"kl": 0.001}})
    return tmp_path / "cut"


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_an_edit_beside_the_same_weights_keeps_the_original(tmp_path, cut, name):
    (cut / name).write_text('{"edited": true}')
    origin = step(cut, tmp_path / "last").inputs[0].origin()
    assert (origin.path, origin.unsure) == (tmp_path / "original", False)
    earlier = verify(tmp_path / "last").lineage[1]
    assert (earlier.status, earlier.edited) == ("changed", True)


def test_changed_weights_start_a_new_original(tmp_path, cut):
    fill(cut, "tuned")
    origin = step(cut, tmp_path / "last").inputs[0].origin()
    assert (origin.path, origin.unsure) == (cut, False)
    assert "unsure" not in (tmp_path / "last.manifest.json").read_text()


def test_a_manifest_without_a_hash_of_the_weights_cannot_tell(tmp_path, cut):
    file = tmp_path / "cut.manifest.json"
    data = json.loads(file.read_text())
    del data["output"]["weights_sha256"]
    file.write_text(json.dumps(data))
    assert open_checkpoint(cut).describe().origin().path == tmp_path / "original"
    (cut / "config.json").write_text("{ }")
    step(cut, tmp_path / "next")
    step(tmp_path / "next", tmp_path / "last")
    assert read_manifest(tmp_path / "last").inputs[0].origin().unsure


def test_each_file_is_read_once_for_both_hashes(tmp_path, monkeypatch):
    read, hash_file = [], hashing.hash_file
    monkeypatch.setattr(hashing, "hash_file", lambda path: read.append(path) or hash_file(path))
    manifest = step(fill(tmp_path / "a"), tmp_path / "b")
    assert len(read) == len(set(read)) == 4
    (tmp_path / "b/config.json").unlink()
    assert manifest.output.weights_sha256 == hashing.hash_path(tmp_path / "b").sha256


@pytest.mark.parametrize("name", ["model.safetensors", "other.safetensors"])
def test_a_named_file_opens_again_from_its_record(tmp_path, name):
    write_weights(fill(tmp_path / "m") / "other.safetensors", "b")
    first = open_checkpoint(tmp_path / "m" / name)
    again = open_checkpoint(first.describe().path)
    assert (again.tensors, again.describe()) == (first.tensors, first.describe())


def test_the_originals_path_moves_with_the_results(tmp_path):
    root = tmp_path / "work"
    total = TOTAL | {"against": {"path": str(root / "original")}}
    written = step(fill(root / "original"), root / "a/first", results={"total": total})
    assert written == read_manifest(root / "a/first")
    step(root / "a/first", root / "second")
    assert str(root) not in (root / "second.manifest.json").read_text()
    moved = root.rename(tmp_path / "moved")
    earlier = read_manifest(moved / "second").inputs[0].manifest
    assert earlier.to_json()["results"]["total"]["against"] == {"path": str(moved / "original")}


@pytest.mark.parametrize(
    ("total", "line"),
    [
        (TOTAL, LINE),
        ({"cosine": 0.998712, "against": {"path": "/home/me/m"}}, "cosine 0.99871 against m"),
        ({"kl": 0.5, "cosine": 0.9}, "KL 0.5, cosine 0.9 against the original"),
        (
            {"kl": 0.5, "calls": {"made": 15, "kept": 2}, "left_out": ["thinking"]},
            "keeps 2 of 15 tool calls; KL 0.5 against the original (thinking not measured)",
        ),
        (
            {"kl": 0.5, "bits_per_byte": 1.06, "reference_bits_per_byte": 0.87},
            "KL 0.5, 1.060 bits per byte (original 0.870) against the original",
        ),
        ({"kl": None}, "KL not finite against the original"),
        ({"kl": float("nan")}, "KL not finite against the original"),
        ({"skipped": "the original has moved"}, "unknown: the original has moved"),
        (None, "unknown: this step did not measure it"),
    ],
)
def test_the_total_in_words(total, line):
    assert console.format_total(total) == line


def test_the_total_leads_a_summary_and_verify(tmp_path, cut, capsys, monkeypatch):
    manifest = step(cut, tmp_path / "last", results={"total": TOTAL})
    assert main(["verify", str(tmp_path / "last")]) == 0
    totals = json.loads(capsys.readouterr().out)["totals"]
    assert [(t["name"], t["total"]) for t in totals] == [
        (str(tmp_path / "last"), TOTAL),
        (str(cut), None),
    ]
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    main(["verify", str(tmp_path / "last")])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith(LINE) and "unknown" in lines[1]
    console.print_manifest(manifest, {"layers": 3})
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith(LINE) and "prose: KL 0.1, top-1 90.0%; chat" in lines[1]


def test_a_failed_total_names_the_step_and_the_flag(tmp_path, cut):
    results = {"total": TOTAL | {"lost_most": "ckpt-prune"}}
    with pytest.raises(CheckFailed, match=r"lost most is ckpt-prune.*--max-total-kl none"):
        step(cut, tmp_path / "x", results=results, checks=[Check.at_most("total_kl", 0.25, 0.1)])
