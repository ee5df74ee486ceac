"""Compile a bundle's package with Core ML's own compiler, keeping its manifest and zip true.

It needs no Xcode. A failure changes nothing. The zip holds only what a new bundle would, whatever
else the folder has.
"""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import coreml_run
from ckpt_run.step import Draft
from ckpt_run.withholding import publishable
from coreml_export_llm.bundle.archive import ZIP_CHECK, ZIP_KIND, ZIP_LIMIT, write_zip, zip_path
from coreml_export_llm.bundle.contents import KIND
from coreml_run.publishing.bundles import carry_bundle, model_files
from coreml_run.publishing.card import renew_card
from manifest_common import Check, CheckFailed, Manifest, Output, ToolError, UsageError
from manifest_common.artifacts.inputs import describe, resolve_path
from manifest_common.disk.files import StrPath, member
from manifest_common.disk.hashing import hash_file, list_files
from manifest_common.manifest import Input, find_manifest, read_manifest
from manifest_common.model.source_card import README
from manifest_common.terminal import console

TOOL = "coreml-export-llm"
_COMMAND = (TOOL, "compile", 0)
_IOS_AHEAD_OF_MACOS = 3  # iOS 18 goes with macOS 15


def can_compile(opset: int) -> bool:
    """Whether this is a Mac that knows the ops of that iOS. The compiler is part of macOS."""
    major = platform.mac_ver()[0].partition(".")[0]
    return bool(major) and int(major) >= opset - _IOS_AHEAD_OF_MACOS


def compile_packages(folder: Path) -> None:
    """Make ``<name>.mlmodelc`` beside a bundle's package, or beside each of its parts."""
    for package in console.track(_packages(coreml_run.read_bundle(folder)), "Compiling"):
        _compile(package)


def _packages(bundle: coreml_run.Bundle) -> tuple[Path, ...]:
    return bundle.parts or (bundle.package_path,)


def _compile(package: Path) -> None:
    ct = coreml_run.import_coremltools()
    package = package.absolute()
    try:
        ct.models.utils.compile_model(str(package), str(package.with_suffix(".mlmodelc")))
    except OSError:
        raise
    except Exception as error:  # coremltools raises the bare class too
        raise ToolError(f"Core ML could not compile {package.name}: {error}") from error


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
    opset = coreml_run.open_package(found.path).function().opset
    if not can_compile(opset):
        raise ToolError(
            f"compiling this bundle needs a Mac with macOS {opset - _IOS_AHEAD_OF_MACOS} or later"
        )
    folder = found.path.resolve()
    before = publishable(describe("model", folder), folder.parent)
    earlier = before.manifest
    if earlier and not all(check.passed for check in earlier.checks):
        raise ToolError(f"{folder} failed its checks; export it again, with a higher limit")
    results = {**(earlier.results if earlier else {}), "compiled": True}
    checks = list(earlier.checks) if earlier else []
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
        stale = tuple(f"{package.stem}.mlmodelc/" for package in _packages(found))
        _link(folder, out.staging, (n for n in list_files(folder) if not n.startswith(stale)))
        compile_packages(out.staging)
        if archive:
            _zip_as_new(out.staging, archive.staging, before)
            results["zip_bytes"] = archive.staging.stat().st_size
            checks = [check for check in checks if check.name != ZIP_CHECK] + _zip_checks(results)
        # Our own export is amended. Another tool's manifest becomes a step of the lineage.
        own = earlier if earlier and earlier.tool.name == TOOL else None
        manifest = out.publish(
            TOOL,
            inputs=own.inputs if own else [before],
            command=own.command if own else _COMMAND,
            options=own.options if own else {},
            results=results,
            checks=checks,
            libraries=own.libraries if own else (),
        )
        if archive:
            publish_zip(archive, manifest)
        return manifest


def _zip_checks(results: Mapping[str, Any]) -> list[Check]:
    """The limit that export had holds for the compiled model too."""
    size, limit = results["zip_bytes"], results.get(ZIP_LIMIT)
    if not isinstance(limit, int):
        return []
    if size > limit:
        raise CheckFailed(
            f"the compiled bundle's zip takes {size:,} bytes, and its --max-download is {limit:,}; "
            "nothing was changed. Export it again with a larger one"
        )
    return [Check.at_most(ZIP_CHECK, size, limit)]


def _zip_as_new(folder: Path, path: Path, source: Input) -> None:
    """A new bundle's rules apply: an earlier release left secrets and the names of data in one."""
    bundle = coreml_run.read_bundle(folder)
    with TemporaryDirectory(dir=folder.parent) as scratch:
        copy = Path(scratch)
        _link(folder, copy, model_files(bundle))
        carry_bundle(bundle, copy, {}, "the zip")
        if (made := source.manifest) and not made.command and (copy / README).is_file():
            renew_card(copy, Draft([source], _COMMAND, made.results))
        write_zip(copy, path)


def _link(folder: Path, copy: Path, names: Iterable[str]) -> None:
    for name in names:
        source, target = member(folder, name).resolve(), copy / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except OSError:  # a file system without hard links
            shutil.copyfile(source, target)
