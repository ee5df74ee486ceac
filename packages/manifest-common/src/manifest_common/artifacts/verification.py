"""Re-hashing an artifact, and the earlier ones of its lineage, against its manifest."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from manifest_common.artifacts.inputs import resolve_path
from manifest_common.artifacts.replacing import is_as_written
from manifest_common.artifacts.rows import OWN_ROWS
from manifest_common.disk.files import StrPath, absolute
from manifest_common.disk.hashing import hash_path
from manifest_common.errors import ToolError
from manifest_common.manifest import SUFFIX, Check, Input, Manifest, read_manifest
from manifest_common.terminal.console import format_total

Status = Literal["ok", "changed", "missing", "recorded"]

_MODEL_KINDS = ("checkpoint", "mlpackage", "bundle", "coreai-bundle")


@dataclass(frozen=True)
class Step:
    """One entry of a lineage. `recorded` marks an original input, which is not hashed again.

    `edited` marks one that the next step read with its weights as written, but other files changed.
    """

    depth: int
    role: str
    name: str
    sha256: str | None
    tool: str | None
    status: Status
    checks: tuple[Check, ...]
    edited: bool


@dataclass(frozen=True)
class StepTotal:
    """The `results.total` of a step that wrote a model, if it has one, and that in words."""

    name: str
    tool: str
    total: Mapping[str, Any] | None
    summary: str


@dataclass(frozen=True)
class Verification:
    """The artifact itself is the first step of `lineage`."""

    manifest: Manifest
    lineage: tuple[Step, ...]
    totals: tuple[StepTotal, ...]


def verify(path: StrPath) -> Verification:
    """Raise `ToolError` unless the artifact is the one that its manifest describes.

    `path` is the artifact, its manifest, or `-`. Earlier artifacts that have changed or gone are
    reported, but are no error: people delete intermediate results.
    """
    given = resolve_path(path)
    manifest = read_manifest(given)
    artifact = resolve_path(os.fspath(given).removesuffix(SUFFIX))
    found, expected = hash_path(artifact), manifest.output
    if found.sha256 != expected.sha256:
        raise ToolError(
            f"{artifact} has changed since {manifest.tool.name} wrote it: the manifest has "
            f"{expected.bytes:,} bytes with sha256 {expected.sha256[:12]}, "
            f"and it now has {found.bytes:,} with {found.sha256[:12]}"
        )
    itself = Input(manifest.kind, absolute(artifact), sha256=found.sha256, manifest=manifest)
    earlier = (_step(depth, item, _status(item)) for depth, item in manifest.lineage())
    totals = tuple(
        StepTotal(str(item.path), made.tool.name, total, format_total(total))
        for item in (itself, *(item for _, item in manifest.lineage()))
        if (made := item.manifest) and made.kind in _MODEL_KINDS
        for total in [made.results.get("total")]
    )
    return Verification(manifest, (_step(0, itself, "ok"), *earlier), totals)


def _status(item: Input) -> Status:
    if item.manifest is None or item.path is None:
        return "recorded"
    if not (item.path.is_file() or item.path.is_dir()):
        return "missing"
    return "ok" if is_as_written(item.path, item.manifest) else "changed"


def _step(depth: int, item: Input, status: Status) -> Step:
    hub = item.hub_id and "@".join(filter(None, (item.hub_id, item.revision)))
    made = item.manifest
    tool = f"{made.tool.name} {made.tool.version}" if made else None
    name = hub or str(
        item.path or ("written by the model" if item.role == OWN_ROWS else "not named")
    )
    checks = made.checks if made else ()
    edited = made is not None and made.output.sha256 != item.sha256
    return Step(depth, item.role, name, item.sha256, tool, status, checks, edited)
