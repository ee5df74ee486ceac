"""Every development task. `tools/nox` runs `lint` and `tests`; `tools/nox -l` lists the rest."""

import os
import shutil
import sys
from pathlib import Path

import nox
import nox.project
from packaging.tags import platform_tags

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

CONSTRAINTS = "tools/constraints.txt"
TORCH = "torch==2.13.0"  # held under --upgrade: torchao and coremltools are checked against it
PACKAGES = sorted(path.parent for path in Path(__file__).parent.glob("packages/*/pyproject.toml"))
# Each test worker gets one core; libraries that spread over all of them would only collide.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
CORE_AI_WHEELS = {"manylinux_2_34_x86_64", "macosx_26_0_arm64"}


def install(session: nox.Session, *arguments: str) -> None:
    # uv ignores pip's variable, and would fetch a CUDA torch in place of a local CPU build.
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    session.install("-c", CONSTRAINTS, *links, *arguments)


def install_workspace(session: nox.Session, *groups: str) -> None:
    """Every package, editable and with its extras, and the named dependency groups."""
    # Without cached bytecode, every process that a test starts would compile torch again.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    editables = []
    for package in PACKAGES:
        if package.name == "coreml-to-coreai" and CORE_AI_WHEELS.isdisjoint(platform_tags()):
            # Its siblings bring all that it needs but coreai-core, without which its tests skip.
            install(session, "--no-deps", "-e", f"packages/{package.name}")
            continue
        project = nox.project.load_toml(package / "pyproject.toml")["project"]
        extras = ",".join(project.get("optional-dependencies", ()))
        editables += ["-e", f"packages/{package.name}" + (f"[{extras}]" if extras else "")]
    root = nox.project.load_toml("pyproject.toml")
    install(session, *editables, *nox.project.dependency_groups(root, *groups))


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on all code, strict mypy on source, and the import rules."""
    install_workspace(session, "lint", "test")  # the conformance plugin imports pytest
    session.run("ruff", "check", ".", "tools/nox")
    session.run("ruff", "format", "--check", ".", "tools/nox")
    session.run("mypy", *(f"packages/{package.name}/src" for package in PACKAGES))
    session.run("lint-imports", "--no-cache")


@nox.session
def tests(session: nox.Session) -> None:
    """All tests, or pytest with your arguments: -- packages/calib-data -m 'not hub'."""
    install_workspace(session, "test")
    workers = ("-n", "auto", "--maxprocesses=8", "--dist=worksteal")  # the slow tests come last
    session.run("pytest", "-q", *workers, *session.posargs, env=ONE_THREAD)


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """From Hub models to checked Core ML packages, in build/demo."""
    install_workspace(session)
    session.run("python", "tools/demo/demo.py", *session.posargs)


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Measure the targets: -- [PACKAGE...] --data DIR [--set long | --only CASE]."""
    install_workspace(session, "test", "bench")
    script = Path("tools/bench/run.py").resolve()
    session.chdir(session.invoked_from)  # where a relative --data starts
    session.run("python", script, *session.posargs)


@nox.session(default=False)
def conformance(session: nox.Session) -> None:
    """Apple's op tests against coreml-run. Run it again to resume."""
    install_workspace(session, "test")
    session.run("python", "-m", "coreml_run.conformance", *session.posargs)


@nox.session(default=False, name="install")
def installs(session: nox.Session) -> None:
    """Build every package, and run each tool alone in clean venvs, at its lower bounds too."""
    install_workspace(session, "test", "release")
    session.run("pytest", "-v", "tests-integration/check_installs.py", *session.posargs)


@nox.session(default=False)
def macos(session: nox.Session) -> None:
    """Compare Apple's runtime with coreml-run, and time each format on each compute unit."""
    if sys.platform != "darwin":
        session.skip("Apple's compiler and runtime exist only on macOS")
    install_workspace(session, "test")
    session.run("pytest", "-v", "tests-integration/test_macos.py", *session.posargs)


@nox.session(default=False)
def swift(session: nox.Session) -> None:
    """Build and test the Swift package: on a Mac with Core ML, elsewhere over coreml-run."""
    if not shutil.which("swift"):
        # A runner that has lost its Swift must not pass.
        stop = session.error if os.environ.get("GITHUB_ACTIONS") else session.skip
        stop("swift is not on the path, so the Swift package is neither built nor tested")
    install_workspace(session, "test")
    session.run("pytest", "-v", "tests-swift/check_swift.py", *session.posargs, env=ONE_THREAD)


@nox.session(default=False)
def release(session: nox.Session) -> None:
    """Bump, commit and tag one package: -- PACKAGE patch|minor|major|X.Y.Z."""
    install(session, "packaging")
    session.run("python", "tools/release.py", "tag", *session.posargs)


@nox.session(default=False)
def dist(session: nox.Session) -> None:
    """Build the package that a tag names into dist/: -- PACKAGE-vX.Y.Z."""
    install(session, "packaging", "uv")
    session.run("python", "tools/release.py", "build", *session.posargs)


@nox.session(default=False)
def constraints(session: nox.Session) -> None:
    """Pin every dependency again. `-- --upgrade` moves them to their newest versions."""
    session.install("uv")
    projects = [f"packages/{package.name}/pyproject.toml" for package in PACKAGES]
    groups = nox.project.load_toml("pyproject.toml")["dependency-groups"]
    session.run(
        *("uv", "pip", "compile", "--quiet", "--universal", "--python-version=3.11"),
        *("--all-extras", "--no-annotate", "--no-header", f"--output-file={CONSTRAINTS}"),
        *(f"--no-emit-package={package.name}" for package in PACKAGES),
        *(f"--group={group}" for group in groups),
        f"--upgrade-package={TORCH}",
        *projects,
        *session.posargs,
        env={"UV_FIND_LINKS": None},  # a local build's version would not exist for others
    )
