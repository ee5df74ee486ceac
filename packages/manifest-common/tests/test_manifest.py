import hashlib
import json
import unicodedata

import pytest
from common_samples import pipe_in, publish_file, publish_folder

from manifest_common import Check, CheckFailed, ToolError, UsageError, read_manifest, verify
from manifest_common.artifacts.inputs import describe, one_stdin, resolve_path
from manifest_common.cli import main
from manifest_common.disk.hashing import hash_path


@pytest.fixture
def chain(tmp_path):
    root = tmp_path / "work"
    root.mkdir()
    (root / "source").write_text("source")
    publish_folder(root / "a/first", "1", sources=[root / "source"])
    publish_folder(root / "second", "2", sources=[root / "a/first"])
    publish_folder(root / "b/c/third", "3", sources=[root / "second"])
    return root


def test_the_tree_hash_is_the_hash_of_a_checksum_listing(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / unicodedata.normalize("NFD", "é")).write_bytes(b"one")
    (tmp_path / "z").write_bytes(b"three")
    (tmp_path / ".DS_Store").write_bytes(b"finder")
    listing = "".join(
        f"{hashlib.sha256(data).hexdigest()}  {name}\n"
        for name, data in (("sub/é", b"one"), ("z", b"three"))
    )
    digest = hash_path(tmp_path)
    assert (digest.sha256, digest.bytes) == (hashlib.sha256(listing.encode()).hexdigest(), 8)


def test_the_lineage_verifies_after_a_move(chain):
    moved = chain.rename(chain.with_name("moved"))
    result = verify(moved / "b/c/third")
    assert [(step.depth, step.name, step.status) for step in result.lineage] == [
        (0, str(moved / "b/c/third"), "ok"),
        (1, str(moved / "second"), "ok"),
        (2, str(moved / "a/first"), "ok"),
        (3, str(moved / "source"), "recorded"),
    ]
    assert result.manifest.inputs[0].origin().path == moved / "source"
    assert str(chain) not in (moved / "b/c/third.manifest.json").read_text()


def test_earlier_steps_may_change_or_go(chain):
    (chain / "second/data").write_text("edited")
    (chain / "a/first").rename(chain / "a/elsewhere")
    statuses = [step.status for step in verify(chain / "b/c/third.manifest.json").lineage]
    assert statuses == ["ok", "changed", "missing", "recorded"]


@pytest.mark.parametrize("name", ["data", "extra"])
def test_a_changed_artifact_fails(chain, capsys, name):
    (chain / "second" / name).write_text("9")
    assert main(["verify", str(chain / "second")]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert err.startswith("error: ") and "has changed" in err and err.count("\n") == 1


def test_a_stale_manifest_is_not_passed_on(chain, caplog):
    (chain / "second/data").write_text("edited")
    assert describe("model", chain / "second").manifest is None
    assert "has changed" in caplog.text


def test_a_rejected_artifact_does_not_pass_for_a_good_one(tmp_path, caplog):
    with pytest.raises(CheckFailed):
        publish_file(tmp_path / "x", checks=[Check.at_most("kl", 2, 1)])
    assert main(["verify", str(tmp_path / "x.rejected")]) == 3
    describe("model", tmp_path / "x.rejected")
    assert "failed the check of kl" in caplog.text


def test_a_damaged_manifest_beside_an_input_has_a_way_out(chain):
    (chain / "second.manifest.json").write_text("")
    with pytest.raises(ToolError, match="delete that manifest"):
        describe("model", chain / "second")


def test_verify_prints_json_in_a_pipe_and_a_table_on_a_terminal(chain, capsys, monkeypatch):
    pipe_in(monkeypatch, json.dumps(read_manifest(chain / "second").to_json()))
    assert main(["verify", "-"]) == 0
    assert [step["depth"] for step in json.loads(capsys.readouterr().out)["lineage"]] == [0, 1, 2]
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert main(["verify", str(chain / "second")]) == 0
    words = capsys.readouterr().out.splitlines()[2].split()
    assert (words[0], words[1], words[-1]) == ("model", "ok", str(chain / "a/first"))


def test_non_finite_values_stay_strict_json(tmp_path):
    publish_file(tmp_path / "x", results={"kl": float("inf")}, checks=[Check.at_most("n", 1, 2)])
    manifest = read_manifest(tmp_path / "x")
    assert manifest.results == {"kl": None}
    assert manifest.checks == (Check("n", 1, 2, True),)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema": 2}, "schema 2"),
        ({"output": []}, "`output`"),
        ({"inputs": [3]}, "not a manifest"),
        ({"checks": [None]}, "not a manifest"),
        ({"results": {"tokenizer": 5}}, "`results.tokenizer` must be an object"),
        ({"results": {"total": {"kl": "low"}}}, "`results.total.kl` must be a number"),
        ({"later": "ignored"}, None),
    ],
)
def test_reading_other_manifests(tmp_path, change, message):
    written = publish_file(tmp_path / "x")
    file = tmp_path / "x.manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change), encoding="utf-8-sig")
    if message:
        with pytest.raises(ToolError, match=message):
            read_manifest(file)
    else:
        assert read_manifest(file) == written


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("\n", "previous step produced nothing"),
        ('{"input_ids": [1]}\n{"input_ids": [2]}\n', "calibration rows"),
        ("hello", "not valid JSON"),
        ('{"a":' * 500 + "1" + "}" * 500, "nested deeper"),
        ("[" * 100_000, "nested deeper"),
    ],
    ids=["empty", "rows", "text", "deep", "very deep"],
)
def test_bad_stdin(monkeypatch, data, message):
    pipe_in(monkeypatch, data)
    with pytest.raises(ToolError, match=message):
        resolve_path("-")


def test_stdin_serves_one_input():
    one_stdin("-", "file", None)
    with pytest.raises(UsageError, match="only one"):
        one_stdin("-", "-")
