"""Packages and bundles as folders: what they are named, and what a bundle carries over."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ckpt_run.step import Draft
from coreml_run.publishing.card import renew_card
from manifest_common import UsageError
from manifest_common.disk.files import StrPath
from manifest_common.model.source_card import README

if TYPE_CHECKING:
    from coreml_run.mlpackage.layout import Bundle

_WEIGHTS_LINE = re.compile(rb"^- Weights: [^\r\n]*", re.MULTILINE)


def names_bundle(output: StrPath) -> bool:
    """Xcode and Core ML tell a package by its suffix, so a bundle must not have one like it."""
    suffix = Path(output).suffix
    if suffix != ".mlpackage" and suffix.lower() in (".mlpackage", ".mlmodel", ".mlmodelc", ".zip"):
        raise UsageError(
            f"cannot write a {suffix}; end -o in .mlpackage for a package, "
            "or leave the suffix out for a bundle"
        )
    return suffix != ".mlpackage"


def require_suffix(output: StrPath, bundle: bool) -> None:
    if bundle == (Path(output).suffix == ".mlpackage"):
        raise UsageError(
            f"the source is a bundle, so the output is a folder, not {os.fspath(output)}; "
            "name the package inside the bundle to quantize that alone"
            if bundle
            else f"the output must end in .mlpackage, and {os.fspath(output)!r} does not"
        )


def copy_bundle(bundle: Bundle, folder: Path, activations: str | None, draft: Draft) -> None:
    """Carry over what is around the package, and correct what it says of itself."""
    from coreml_run.publishing.bundles import carry_bundle

    changes = {"weights": "int8", "activations": activations or "fp16"}
    carry_bundle(bundle, folder, changes, "the new bundle")
    readme = folder / README
    if readme.is_file():
        line = "- Weights: int8" + (f", with {activations} activations" if activations else "")
        readme.write_bytes(_WEIGHTS_LINE.sub(line.encode(), readme.read_bytes()))
        renew_card(folder, draft)
