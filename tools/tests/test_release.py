from pathlib import Path

import pytest
from release import git, main, next_version

PROJECTS = {
    "base": '[project]\nname = "base"\nversion = "0.1.4"\n',
    "tool": '[project]\nname = "tool"\nversion = "1.0.0"\n'
    'optional-dependencies = { more = ["Base>=0.1,<0.2"] }\n',
}


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    for name, text in PROJECTS.items():
        Path("packages", name).mkdir(parents=True)
        Path("packages", name, "pyproject.toml").write_text(text)
    git("init")
    git("config", "user.name", "test")
    git("config", "user.email", "test@example.invalid")
    git("add", ".")
    git("commit", "-m", "Start")


def test_version_steps():
    steps = [next_version("1.2.3", change) for change in ("patch", "minor", "major", "1.10.0")]
    assert steps == ["1.2.4", "1.3.0", "2.0.0", "1.10.0"]


def test_a_release_changes_and_tags_one_package():
    main(["tag", "base", "patch"])
    assert git("describe") == "base-v0.1.5"
    assert git("show", "--name-only", "--format=") == "packages/base/pyproject.toml"
    assert Path("packages/base/pyproject.toml").read_text().endswith('version = "0.1.5"\n')


def test_the_current_version_is_tagged_once():
    main(["tag", "tool", "1.0.0"])
    assert git("describe") == "tool-v1.0.0"
    with pytest.raises(SystemExit, match="already exists"):
        main(["tag", "tool", "1.0.0"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tag base minor", "tool needs Base"),
        ("tag base 0.1.0", "older"),
        ("tag base next", "not one of"),
        ("tag other patch", "no package 'other'"),
        ("build base-v0.1.5", "declares 0.1.4"),
    ],
)
def test_a_refusal_changes_nothing(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(arguments.split())
    assert git("status", "--porcelain") == git("tag") == ""


def test_uncommitted_work_stops_a_release():
    Path("packages/tool/pyproject.toml").write_text(PROJECTS["tool"] + "# edit\n")
    with pytest.raises(SystemExit, match="uncommitted"):
        main(["tag", "base", "patch"])
