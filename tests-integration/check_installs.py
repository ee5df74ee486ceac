"""Each tool alone, installed as users install it. Run by `tools/nox -s install`."""

import os
import re
import shlex
import shutil
import sys
import tarfile
import tomllib
import zipfile
from itertools import chain

import pytest
from packaging.requirements import Requirement
from shell import ROOT, TOOLS, sh, skip_without_core_ai

JOBS = {
    "manifest-common": "manifest-common verify int8",
    "ckpt-run": "ckpt-run --help",
    "calib-data": "calib-data build chats.jsonl --tokenizer $M -o out.jsonl",
    "ckpt-prune": "ckpt-prune prune $M --layers 2 -o out"
    "\nckpt-prune vocab $ENCODER --keep uncut.jsonl -o cut",
    "torchao-ckpt": "torchao-ckpt quantize $M --eval calib.jsonl -o out"
    "\ntorchao-ckpt quantize $M --type palette --bits 4 --samples 4 -o palette",
    "coreml-run": "coreml-run predict fp16.mlpackage --data queries.jsonl -o out.npz"
    "\ncoreml-run predict encoder --text Hello"
    "\ncoreml-run inspect encoder --target neural-engine",
    "coreml-export-llm": "coreml-export-llm export $M --context 64 -o out"
    " | coreml-export-llm generate - Hello --max-new-tokens 2"
    "\ntest -f out/swift/Sources/Corefit/Chat/Chat.swift"
    "\ncoreml-export-llm export $M --context 64 --logits last -o last"
    "\ncoreml-export-llm export $M --context 256 --interface anemll -o phone"
    "\nfor b in last phone; do echo Hello | coreml-export-llm chat $b --max-new-tokens 2; done",
    "coreml-w8a8": "coreml-w8a8 quantize fp16.mlpackage --calib queries.jsonl -o out.mlpackage"
    "\ncoreml-w8a8 quantize encoder --calib queries.jsonl -o out",
    "coreml-to-coreai": "coreml-to-coreai convert encoder --min-total-cosine none -o out"
    "\ncoreml-to-coreai convert fp16.mlpackage --data queries.jsonl"
    " --min-total-cosine none -o alone",
}
EXTRA_JOBS = {
    "ckpt-run": "ckpt-run sample $M --samples 4 | ckpt-run compare $M int8 --data -"
    "\nckpt-run merge my-adapter -o merged",
    "coreml-run": "coreml-run compare $ENCODER fp16.mlpackage",
    "calib-data": "python -c 'from pyarrow import csv, parquet;"
    ' parquet.write_table(csv.read_csv("queries.csv"), "q.parquet")\''
    "\ncalib-data build q.parquet --tokenizer $M -o extra.jsonl",
    "ckpt-prune": "ckpt-prune prune $M --drop 1 --calib calib.jsonl -o extra",
    "coreml-w8a8": "coreml-w8a8 convert $ENCODER -o extra.mlpackage"
    "\ncoreml-w8a8 convert $ENCODER --seq-len 32,64 -o extra",
}
WITHOUT_TORCH = ("manifest-common", "ckpt-run", "calib-data", "ckpt-prune")
# uv ignores this variable of pip, and would fetch a CUDA torch in place of a local CPU build.
LINKS = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
CONSTRAINTS = ROOT / "tools/constraints.txt"
PINNED = ["-c", CONSTRAINTS, *LINKS]


def project(tool):
    return tomllib.loads((ROOT / f"packages/{tool}/pyproject.toml").read_text())["project"]


def extras_of(tool):
    """lm-eval brings 40 packages, and test_lm_eval.py already runs it at its lower bound."""
    declared = project(tool).get("optional-dependencies", {})
    return [lines for name, lines in declared.items() if name != "lm-eval"]


def with_siblings(tool, extras=False):
    more = extras_of(tool) if extras else ()
    needed = {Requirement(line).name for line in chain(project(tool)["dependencies"], *more)}
    return [*(name for name in TOOLS if name in needed), tool]


def call(folder, *command, **env):
    return sh(shlex.join(map(str, command)), folder, **env)


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the working tree's packages, so that uncommitted edits count."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "packages", folder / "packages")
    identity = "-c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"
    sh(f"git init -q && git add . && git {identity} commit -qm Snapshot", folder)
    return folder


@pytest.fixture(scope="session")
def dist(repository):
    # uv builds each wheel from its sdist, which proves the sdist complete.
    for tool in TOOLS:
        call(repository, "uv", "build", "--no-sources", "--out-dir=dist", f"packages/{tool}")
    return repository / "dist"


def built(dist, tool, suffix):
    (path,) = dist.glob(f"{tool.replace('-', '_')}-*{suffix}")
    return path


def git_url(repository, tool):
    return f"git+{repository.as_uri()}#subdirectory=packages/{tool}"


@pytest.fixture
def venv(tmp_path):
    call(tmp_path, "uv", "venv", "--no-project", "--python", sys.executable, "venv")
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv")


def assert_works_alone(tool, venv, folder, extra=""):
    (site,) = venv.glob("lib/python*/site-packages")
    installed = {path.name.split("-")[0].replace("_", "-") for path in site.glob("*.dist-info")}
    assert installed & set(TOOLS) == set(with_siblings(tool, extras=bool(extra)))
    assert extra or ("torch" in installed) == (tool not in WITHOUT_TORCH)
    sh(f"{JOBS[tool]}\n{extra}", folder, PATH=f"{venv / 'bin'}{os.pathsep}{os.defpath}")


@pytest.mark.parametrize("tool", TOOLS)
def test_the_files_of_a_release(tool, dist):
    with zipfile.ZipFile(built(dist, tool, ".whl")) as wheel:
        names = wheel.namelist()
    assert f"{tool.replace('-', '_')}/py.typed" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)
    with tarfile.open(built(dist, tool, ".tar.gz")) as sdist:
        assert any(name.endswith("/README.md") for name in sdist.getnames())


@pytest.mark.parametrize("source", ["wheels", "git"])
@pytest.mark.parametrize("tool", TOOLS)
def test_pip(tool, source, dist, repository, venv, stocked):
    skip_without_core_ai(JOBS[tool])
    wanted = [
        built(dist, name, ".whl") if source == "wheels" else git_url(repository, name)
        for name in with_siblings(tool)
    ]
    call(venv, "uv", "pip", "install", "--python", venv, "pip")
    call(venv, venv / "bin/pip", "install", "--no-compile", "-c", CONSTRAINTS, *wanted)
    assert_works_alone(tool, venv, stocked)


@pytest.mark.parametrize("tool", TOOLS)
def test_uv_tool(tool, repository, stocked, tmp_path):
    skip_without_core_ai(JOBS[tool])
    places = {"UV_TOOL_DIR": tmp_path / "tools", "UV_TOOL_BIN_DIR": tmp_path / "bin"}
    install = ("uv", "tool", "install", "--python", sys.executable, *PINNED)
    call(tmp_path, *install, git_url(repository, tool), **places)
    assert [path.name for path in (tmp_path / "bin").iterdir()] == [tool]
    assert_works_alone(tool, tmp_path / "tools" / tool, stocked)
    shutil.rmtree(tmp_path / "tools")


@pytest.mark.parametrize("tool", TOOLS)
def test_lower_bounds(tool, dist, venv, stocked):
    skip_without_core_ai(JOBS[tool])
    siblings = with_siblings(tool, extras=True)
    # Naming each dependency makes it direct, which is what uv takes at its lowest version.
    lines = [line for name in siblings for line in project(name)["dependencies"]]
    lines += [line for more in extras_of(tool) for line in more]
    # A sibling's extra, as in `ckpt-run[run]`, brings more.
    for wanted in map(Requirement, list(lines)):
        for extra in wanted.extras if wanted.name in TOOLS else ():
            lines += project(wanted.name)["optional-dependencies"][extra]
    assert all(re.search("[>=]=", line) for line in lines), "every dependency needs a lower bound"
    wheels = [built(dist, name, ".whl") for name in siblings]
    outside = [line for line in lines if Requirement(line).name not in TOOLS]
    (venv / "declared.txt").write_text("\n".join(outside))
    # Two steps, because `lowest` alone would pass over a local build such as torch 2.13.0+cpu.
    lowest = ("--resolution=lowest-direct", "--python", venv, "--output-file=lowest.txt")
    call(venv, "uv", "pip", "compile", "--quiet", *lowest, "declared.txt")
    call(
        venv,
        "uv",
        "pip",
        "install",
        "--python",
        venv,
        "-c",
        "lowest.txt",
        *LINKS,
        *wheels,
        *outside,
    )
    assert_works_alone(tool, venv, stocked, EXTRA_JOBS.get(tool, ""))
