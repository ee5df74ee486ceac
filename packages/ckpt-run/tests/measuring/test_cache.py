"""The cache in a folder that is out of reach, the user's own, or shared with another run."""

from pathlib import Path

import pytest

from ckpt_run.measuring import cache


@pytest.fixture(autouse=True)
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COREFIT_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 100)


@pytest.fixture
def notes(monkeypatch):
    monkeypatch.setattr(cache.console, "note", (said := []).append)
    return said


def fetch(name, fresh):
    with cache.cached(cache.key_of(name), lambda file: file.write(fresh), title="they") as file:
        return file.read()


def test_a_folder_that_cannot_be_searched_only_costs_time(monkeypatch, notes):
    monkeypatch.setenv("COREFIT_CACHE", "x" * 300)  # root may search any other
    assert (fetch("a", b"first"), fetch("a", b"second")) == (b"first", b"second")
    assert "not kept for another run" in notes[0]


def test_only_its_own_files_are_dropped():
    cache.folder().mkdir()
    theirs, abandoned = cache.folder() / "texas.csv", cache.folder() / "partial-k3_x9q0a"
    for path in (theirs, abandoned):
        path.write_bytes(bytes(200))
    assert (fetch("a", b"first"), fetch("a", b"second")) == (b"first", b"first")
    assert theirs.exists() and not abandoned.exists()


def test_it_stays_bounded_while_another_run_renames_its_file(monkeypatch, notes):
    listed = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: [path / "partial-k3_x9q0a", *listed(path)])
    for name in "abc":
        fetch(name, bytes(40))
    assert len(list(listed(cache.folder()))) == 2
    assert not notes


def test_other_code_of_the_same_version_computes_its_own(tmp_path, monkeypatch):
    found = []
    for install, code in (("old", "A = 1"), ("copy", "A = 1"), ("new", "A = 2")):
        (tmp_path / install / "running").mkdir(parents=True)
        (tmp_path / install / "running/heads.py").write_text(code)
        monkeypatch.setattr(cache, "__file__", str(tmp_path / install / "measuring/cache.py"))
        found.append(fetch("a", install.encode()))
    assert found == [b"old", b"old", b"new"]
