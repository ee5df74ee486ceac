"""Compile a bundle's package with Xcode's ``coremlc``, keeping its manifest and zip true."""

from __future__ import annotations

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import coreml_run
from coreml_export_llm.bundle.contents import KIND, ZIP_KIND, write_zip, zip_path
from manifest_common import Manifest, Output, ToolError, UsageError
from manifest_common.artifacts.inputs import describe, resolve_path
from manifest_common.disk.files import StrPath, member
from manifest_common.disk.hashing import hash_file, list_files
from manifest_common.manifest import find_manifest, read_manifest
from manifest_common.terminal import console

TOOL = "coreml-export-llm"


def has_compiler() -> bool:
    """``xcrun`` alone is not enough: the command line tools have it without ``coremlc``."""
    if shutil.which("xcrun") is None:
        return False
    found = subprocess.run(["xcrun", "--find", "coremlc"], capture_output=True, check=False)
    return found.returncode == 0


def compile_packages(folder: Path) -> None:
    """Make ``<name>.mlmodelc`` beside a bundle's package, or beside each of its parts."""
    for package in console.track(_packages(coreml_run.read_bundle(folder)), "Compiling"):
        _compile(package)


def _packages(bundle: coreml_run.Bundle) -> tuple[Path, ...]:
    return bundle.parts or (bundle.package_path,)


def _compile(package: Path) -> None:
    package = package.absolute()  # so that no name can be taken for an option
    command = ["xcrun", "coremlc", "compile", str(package), str(package.parent)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode or not package.with_suffix(".mlmodelc").is_dir():
        said = (done.stderr.strip() or done.stdout.strip())[-600:]
        raise ToolError(f"coremlc could not compile {package.name}: {said or 'it gave no reason'}")


def publish_zip(archive: Output, bundle: Manifest) -> None:
    """The zip is what gets shipped, so it has a manifest of its own, with the whole lineage."""
    archive.publish(TOOL, inputs=[bundle.as_input()])


def _is_own_zip(path: Path) -> bool:
    """Whether this tool wrote the file, and nobody has changed it since."""
    if not (path.is_file() and find_manifest(path)):
        return False
    manifest = read_manifest(path)
    return manifest.kind == ZIP_KIND and manifest.output.sha256 == hash_file(path).sha256


def compile_bundle(bundle: StrPath, *, zip: bool = False, force: bool = False) -> Manifest:
    """Add each ``.mlmodelc`` to a bundle. A failure leaves the bundle as it was.

    The zip that export wrote is rewritten too. ``force`` lets ``zip`` replace any other.
    """
    if force and not zip:
        raise UsageError("--force has no effect without --zip")
    found = coreml_run.read_bundle(resolve_path(bundle))
    if not has_compiler():
        raise ToolError("compiling needs `xcrun coremlc`; run this on a Mac with Xcode installed")
    folder = found.path.resolve()
    before = describe("model", folder)
    earlier = before.manifest
    if earlier and not all(check.passed for check in earlier.checks):
        raise ToolError(f"{folder} failed its checks; export it again, with a higher limit")
    results = {**(earlier.results if earlier else {}), "compiled": True}
    existing = zip_path(folder)
    own_zip = _is_own_zip(existing)
    with ExitStack() as stack:
        # Every file is carried over, so nothing in the folder is lost by replacing it.
        out = stack.enter_context(
            Output(folder, KIND, force=True, folder=lambda _: True, keeps_contents=True)
        )
        archive = None
        if zip or own_zip:
            archive = stack.enter_context(Output(existing, ZIP_KIND, force=force or own_zip))
        _carry_over(folder, out.staging, tuple(f"{p.stem}.mlmodelc/" for p in _packages(found)))
        compile_packages(out.staging)
        if archive:
            write_zip(out.staging, archive.staging)
        # Our own export is amended. Another tool's manifest becomes a step of the lineage.
        own = earlier if earlier and earlier.tool.name == TOOL else None
        manifest = out.publish(
            TOOL,
            inputs=own.inputs if own else [before],
            options=own.options if own else {},
            results=results,
            checks=earlier.checks if earlier else (),
            libraries=own.libraries if own else (),
        )
        if archive:
            publish_zip(archive, manifest)
        return manifest


def _carry_over(folder: Path, staging: Path, stale: tuple[str, ...]) -> None:
    for name in list_files(folder):
        if not name.startswith(stale):
            source, target = member(folder, name).resolve(), staging / name
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source, target)
            except OSError:  # a file system without hard links
                shutil.copyfile(source, target)
