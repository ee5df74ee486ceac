"""Release one package: `tag` bumps, commits and tags it; `build` makes its files from a tag."""

import argparse
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

PARTS = ("major", "minor", "patch")
Projects = dict[str, dict[str, Any]]


class ReleaseError(Exception):
    pass


def git(*arguments: str) -> str:
    done = subprocess.run(["git", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise ReleaseError(f"git {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def read_projects(package: str) -> Projects:
    files = sorted(Path("packages").glob("*/pyproject.toml"))
    projects = {f.parent.name: tomllib.loads(f.read_text("utf-8"))["project"] for f in files}
    if package not in projects:
        raise ReleaseError(f"there is no package {package!r}; choose from {', '.join(projects)}")
    return projects


def next_version(current: str, change: str) -> str:
    if change in PARTS:
        index, numbers = PARTS.index(change), Version(current).release
        return ".".join(map(str, (*numbers[:index], numbers[index] + 1, 0, 0)[:3]))
    if not re.fullmatch(r"\d+\.\d+\.\d+", change):
        raise ReleaseError(f"{change!r} is not one of {', '.join(PARTS)}, or a version X.Y.Z")
    if Version(change) < Version(current):
        raise ReleaseError(f"{change} is older than the current version, {current}")
    return str(Version(change))


def conflicts(projects: Projects, package: str, version: str) -> Iterator[str]:
    """The dependants whose declared range would shut the new version out."""
    for name, project in projects.items():
        extras = project.get("optional-dependencies", {}).values()
        for lines in (project.get("dependencies", []), *extras):
            for needed in map(Requirement, lines):
                if canonicalize_name(needed.name) == package and version not in needed.specifier:
                    yield f"{name} needs {needed}"


def tag(package: str, change: str) -> None:
    projects = read_projects(package)
    current = projects[package]["version"]
    version = next_version(current, change)
    name = f"{package}-v{version}"
    if git("status", "--porcelain", "--untracked-files=no"):
        raise ReleaseError("there are uncommitted changes; commit them first")
    if git("tag", "--list", name):
        raise ReleaseError(f"the tag {name} already exists")
    if blocked := list(conflicts(projects, package, version)):
        raise ReleaseError(f"{'; '.join(blocked)}. Widen these ranges to admit {version} first")
    if version != current:
        file = Path("packages", package, "pyproject.toml")
        before = file.read_text("utf-8")
        after = re.sub(r"(?m)^version\s*=.*$", f'version = "{version}"', before, count=1)
        file.write_text(after, "utf-8")
        try:
            git("commit", "-m", f"Release {package} {version}", "--", str(file))
        except ReleaseError:
            file.write_text(before, "utf-8")
            raise
    git("tag", "--annotate", "-m", f"{package} {version}", name)
    print(f"Tagged {name}. Publish it with: git push origin HEAD {name}")


def build(name: str) -> None:
    package, _, version = name.rpartition("-v")
    declared = read_projects(package)[package]["version"]
    if declared != version:
        raise ReleaseError(f"the tag says {version}, but {package} declares {declared}")
    command = [sys.executable, "-m", "uv", "build", "--no-sources", "--out-dir=dist"]
    if subprocess.call([*command, f"packages/{package}"]):
        raise ReleaseError(f"{package} did not build")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    tagging = commands.add_parser("tag")
    tagging.add_argument("package")
    tagging.add_argument("change", metavar="patch|minor|major|X.Y.Z")
    commands.add_parser("build").add_argument("tag", metavar="PACKAGE-vX.Y.Z")
    options = parser.parse_args(argv)
    try:
        if options.command == "tag":
            tag(options.package, options.change)
        else:
            build(options.tag)
    except ReleaseError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
