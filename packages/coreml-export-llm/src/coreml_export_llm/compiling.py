"""Compile a bundle's package with Xcode's ``coremlc``, keeping its manifest and zip true."""

from __future__ import annotations

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import coreml_run
from coreml_export_llm.bundle import KIND, write_zip, zip_path
from manifest_common import Manifest, Output, ToolError
from manifest_common.files import StrPath, member
from manifest_common.hashing import hash_file, list_files
from manifest_common.inputs import describe, resolve_path

TOOL = "coreml-export-llm"


def has_compiler() -> bool:
    """``xcrun`` alone is not enough: the command line tools have it without ``coremlc``."""
    if shutil.which("xcrun") is None:
        return False
    found = subprocess.run(["xcrun", "--find", "coremlc"], capture_output=True, check=False)
    return found.returncode == 0


def compile_package(package: Path) -> None:
    """Make ``<name>.mlmodelc`` beside ``<name>.mlpackage``."""
    package = package.absolute()  # so that no name can be taken for an option
    command = ["xcrun", "coremlc", "compile", str(package), str(package.parent)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode or not package.with_suffix(".mlmodelc").is_dir():
        said = (done.stderr.strip() or done.stdout.strip())[-600:]
        raise ToolError(f"coremlc could not compile {package.name}: {said or 'it gave no reason'}")


def stage_zip(folder: Path, archive: Output) -> dict[str, Any]:
    """Write the archive, and return its record for the bundle's manifest."""
    write_zip(folder, archive.staging)
    digest = hash_file(archive.staging)
    return {"bytes": digest.bytes, "sha256": digest.sha256}


def compile_bundle(bundle: StrPath, *, zip: bool = False, force: bool = False) -> Manifest:
    """Add ``<name>.mlmodelc`` to a bundle. A failure leaves the bundle as it was.

    The zip that export wrote is rewritten too. ``force`` lets ``zip`` replace any other.
    """
    found = coreml_run.read_bundle(resolve_path(bundle))
    if not has_compiler():
        raise ToolError("compiling needs `xcrun coremlc`; run this on a Mac with Xcode installed")
    folder = found.path.resolve()
    before = describe("model", folder)
    earlier = before.manifest
    if earlier and not all(check.passed for check in earlier.checks):
        raise ToolError(f"{folder} failed its checks; export it again, with a higher --max-kl")
    results = {**(earlier.results if earlier else {}), "compiled": True}
    recorded, existing = results.pop("zip", None), zip_path(folder)
    own_zip = bool(
        isinstance(recorded, dict)
        and existing.is_file()
        and hash_file(existing).sha256 == recorded.get("sha256")
    )
    with ExitStack() as stack:
        # Every file is carried over, so nothing in the folder is lost by replacing it.
        out = stack.enter_context(Output(folder, KIND, force=True, folder=lambda _: True))
        archive = None
        if zip or own_zip:
            archive = stack.enter_context(Output(existing, "zip", force=force or own_zip))
        _carry_over(folder, out.staging, f"{found.package_path.stem}.mlmodelc/")
        compile_package(out.staging / found.package_path.name)
        if archive:
            results["zip"] = stage_zip(out.staging, archive)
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
            archive.commit()
        return manifest


def _carry_over(folder: Path, staging: Path, stale: str) -> None:
    for name in list_files(folder):
        if not name.startswith(stale):
            source, target = member(folder, name).resolve(), staging / name
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source, target)
            except OSError:  # a file system without hard links
                shutil.copyfile(source, target)
