import errno
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from common_samples import is_thing, publish_file, publish_folder

from manifest_common import Check, CheckFailed, Output, ToolError, UsageError, verify
from manifest_common.disk import staging


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_publishes_the_artifact_and_its_manifest_only(tmp_path):
    manifest = publish_folder(tmp_path / "new folder" / "résultat")
    assert names(tmp_path / "new folder") == ["résultat", "résultat.manifest.json"]
    assert (manifest.output.path / "data").read_text() == "new"
    assert manifest.output.bytes == 3


@pytest.mark.parametrize("publish", [publish_file, publish_folder])
def test_an_existing_output_needs_force(tmp_path, publish):
    first = publish(tmp_path / "out", "old")
    with pytest.raises(ToolError, match="--force"):
        publish(tmp_path / "out")
    assert verify(tmp_path / "out").manifest == first
    assert publish(tmp_path / "out", force=True) == verify(tmp_path / "out").manifest != first
    assert names(tmp_path) == ["out", "out.manifest.json"]


def test_an_empty_folder_needs_no_force(tmp_path):
    assert publish_folder(tmp_path / "." / "out").output.bytes == 3
    (tmp_path / "empty").mkdir()
    assert publish_folder(tmp_path / "empty").output.bytes == 3


def test_an_output_that_appears_meanwhile_is_kept(tmp_path):
    with Output(tmp_path / "out", "note") as out:
        out.staging.write_text("ours")
        (tmp_path / "out").write_text("theirs")
        with pytest.raises(ToolError, match="already exists"):
            out.commit()
    assert (tmp_path / "out").read_text() == "theirs"


@pytest.mark.parametrize(
    ("output", "source", "message"),
    [
        ("a", "a", "would replace the input"),
        ("a", "a/data", "would replace the input"),
        ("link", "a", "would replace the input"),
        ("a", "link", "would replace the input"),
        ("a/inner", "a", "inside the input"),
        ("photos", "a", "not a thing folder"),
        ("photos/cat.jpg", "a", "not a thing folder"),
    ],
)
def test_force_never_replaces(tmp_path, output, source, message):
    publish_folder(tmp_path / "a", "old")
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").write_text("cat")
    with pytest.raises(ToolError, match=message):
        publish_folder(tmp_path / output, sources=[tmp_path / source], force=True)
    assert (tmp_path / "a/data").read_text() == "old"
    assert (tmp_path / "photos/cat.jpg").read_text() == "cat"


def test_a_file_never_replaces_a_folder_or_a_device(tmp_path):
    for path in (tmp_path, os.devnull):
        with pytest.raises(ToolError, match="not a plain file"):
            publish_file(path, force=True)


@pytest.mark.parametrize("path", ["", "-", "x.manifest.json"])
def test_reserved_names(path):
    with pytest.raises(UsageError):
        Output(path, "note")


@pytest.mark.parametrize(
    ("publish", "name", "rejected"),
    [
        (publish_file, "rows.jsonl", "rows.rejected.jsonl"),
        (publish_folder, "m.mlpackage", "m.rejected.mlpackage"),
        (publish_folder, "qwen-0.8b", "qwen-0.8b.rejected"),
    ],
)
def test_a_failed_check_keeps_both_results(tmp_path, publish, name, rejected):
    first = publish(tmp_path / name, "old")
    for text in ("bad", "worse"):
        with pytest.raises(CheckFailed, match=r"kl is 0\.5 \(limit 0\.1\)") as caught:
            publish(tmp_path / name, text, force=True, checks=[Check.at_most("kl", 0.5, 0.1)])
    assert verify(tmp_path / name).manifest == first
    assert verify(tmp_path / rejected).manifest == caught.value.manifest
    assert caught.value.manifest.output.bytes == len("worse")


def test_a_rejected_result_replaces_nothing_of_the_users(tmp_path):
    (tmp_path / "a.rejected.txt").write_text("mine")
    with pytest.raises(CheckFailed, match=r"a\.rejected-2\.txt"):
        publish_file(tmp_path / "a.txt", checks=[Check.at_least("cosine", float("nan"), 0.9)])
    assert (tmp_path / "a.rejected.txt").read_text() == "mine"


def test_a_second_run_is_refused_and_harms_nothing(tmp_path):
    with Output(tmp_path / "out", "thing", folder=is_thing) as out:
        (out.staging / "data").write_text("first")
        with pytest.raises(ToolError, match="another run"):
            publish_folder(tmp_path / "out", force=True)
        out.publish("manifest-common")
    assert (tmp_path / "out/data").read_text() == "first"


def test_a_full_disk_is_named_and_the_old_output_survives(tmp_path):
    first = publish_file(tmp_path / "out")
    with pytest.raises(ToolError, match="disk is full"), Output(tmp_path / "out", "x", force=True):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert verify(tmp_path / "out").manifest == first
    assert names(tmp_path) == ["out", "out.manifest.json"]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), RuntimeError("native")])
@pytest.mark.parametrize(("full", "spared"), [("spool", "results"), ("results", "spool")])
def test_the_folder_that_is_full_is_the_one_named(error, full, spared, tmp_path, monkeypatch):
    def usage(folder):
        return SimpleNamespace(free=0 if Path(folder).name == full else 2**30)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "spool"))
    monkeypatch.setattr("shutil.disk_usage", usage)
    with pytest.raises(ToolError) as caught, Output(tmp_path / "results/out", "x"):
        raise error
    assert str(tmp_path / full) in str(caught.value)
    assert str(tmp_path / spared) not in str(caught.value)


def test_files_get_ordinary_modes(tmp_path):
    (tmp_path / "plain").touch()
    with Output(tmp_path / "out", "thing", folder=is_thing) as out:
        (out.staging / "data").touch(mode=0o600)
        out.commit()
    assert (tmp_path / "out/data").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_folders_swap_in_one_step(tmp_path):
    for name in "ab":
        (tmp_path / name / f"in {name}").mkdir(parents=True)
    if not staging._exchange(tmp_path / "a", tmp_path / "b"):
        pytest.skip("this file system cannot swap folders")
    assert names(tmp_path / "a") == ["in b"]


KILLED = """
import os, signal, sys
from common_samples import publish_folder
from manifest_common.disk import staging

path, swap, left = sys.argv[1], sys.argv[2] == "True", int(sys.argv[3])
if not swap:
    staging._exchange = lambda first, second: False

def die(event, args):
    global left
    if event in ("os.rename", "os.remove", "os.rmdir") and (left := left - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die)
publish_folder(path, force=True)
"""


@pytest.mark.parametrize("swap", [True, False])
def test_a_kill_at_any_step_of_a_replacement_is_repaired(tmp_path, swap):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    out = tmp_path / "out"
    for step in range(1, 30):
        publish_folder(out, "old", force=True)
        command = [sys.executable, "-c", KILLED, out, str(swap), str(step)]
        code = subprocess.run(command, env=env).returncode
        with pytest.raises(ToolError, match="already exists"):
            publish_folder(out)
        assert verify(out).manifest.output.bytes == 3
        assert names(tmp_path) == ["out", "out.manifest.json"]
        if code != -signal.SIGKILL:
            break
    assert code == 0
    assert step > 3


def publish_companion(path, manifest, kind="bundle-zip"):
    with Output(path, kind, force=True) as out:
        out.staging.write_text("made from it")
        return out.publish("manifest-common", inputs=[manifest.as_input()])


@pytest.mark.parametrize("swap", [True, False])
def test_a_reader_repairs_what_a_kill_left(tmp_path, swap):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    out = tmp_path / "out"
    for step in range(1, 30):
        publish_companion(tmp_path / "out.zip", publish_folder(out, "old", force=True))
        command = [sys.executable, "-c", KILLED, out, str(swap), str(step)]
        code = subprocess.run(command, env=env).returncode
        verify(out)
        assert (tmp_path / "out.zip").exists() == ((out / "data").read_text() == "old")
        if code != -signal.SIGKILL:
            break
    assert (code, names(tmp_path)) == (0, ["out", "out.manifest.json"])


def test_force_leaves_a_result_that_has_changed(tmp_path):
    out = tmp_path / "out"
    publish_folder(out, "old")
    with Output(out, "thing", force=True, folder=is_thing) as running:
        (out / "data").write_text("tuned")
        with pytest.raises(ToolError, match="has changed since"):
            running.publish("manifest-common")
    with pytest.raises(ToolError, match="has changed since"):
        publish_folder(out, force=True)
    assert (out / "data").read_text() == "tuned"


def test_a_rejected_result_that_was_tuned_is_kept(tmp_path):
    for name in ("out.rejected", "out.rejected-2"):
        with pytest.raises(CheckFailed, match=f"{name}$"):
            publish_folder(tmp_path / "out", checks=[Check.at_most("kl", 2, 1)])
        (tmp_path / name / "data").write_text("tuned")


def test_only_unchanged_companions_of_a_replaced_result_go(tmp_path):
    old, other = publish_folder(tmp_path / "out", "old"), publish_folder(tmp_path / "other", "old")
    publish_companion(tmp_path / "out.zip", old)
    publish_companion(tmp_path / "page.html", old, "report")
    publish_companion(tmp_path / "edited.html", old, "report")
    (tmp_path / "edited.html").write_text("with my notes")
    publish_companion(tmp_path / "other.zip", other)
    publish_companion(tmp_path / "next-step", old, "checkpoint")
    for suffix in ("", ".manifest.json"):
        (tmp_path / f"copy.zip{suffix}").write_bytes((tmp_path / f"out.zip{suffix}").read_bytes())
    before = set(names(tmp_path))
    publish_folder(tmp_path / "out", "old", force=True)
    with pytest.raises(CheckFailed):
        publish_folder(tmp_path / "out", force=True, checks=[Check.at_most("kl", 2, 1)])
    assert before <= set(names(tmp_path))
    publish_folder(tmp_path / "out", force=True)
    gone = {name + suffix for name in ("out.zip", "page.html") for suffix in ("", ".manifest.json")}
    assert before - set(names(tmp_path)) == gone


@pytest.mark.parametrize("checks", [[], [Check.at_most("kl", 2, 1)]])
@pytest.mark.parametrize("name", ["data", "added"])
def test_nothing_is_published_from_a_source_that_changed(tmp_path, name, checks):
    publish_folder(tmp_path / "source")
    with Output(tmp_path / "out", "note", inputs=[tmp_path / "source"]) as out:
        out.staging.write_text("mixed")
        (tmp_path / "source" / name).write_text("replaced")
        with pytest.raises(ToolError, match="changed while it was being read"):
            out.publish("manifest-common", checks=checks)
    assert names(tmp_path) == ["source", "source.manifest.json"]
