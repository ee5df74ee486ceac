"""What replacing an artifact would lose, and what it leaves out of date."""

import os
from collections.abc import Iterator
from pathlib import Path

from manifest_common.disk.hashing import hash_path
from manifest_common.errors import ToolError
from manifest_common.manifest import SUFFIX, Manifest, manifest_path, read_manifest

# Files that only restate the artifact that they were made from.
COMPANION_KINDS = ("bundle-zip", "report")


def own_manifest(artifact: Path) -> Manifest | None:
    try:
        return read_manifest(artifact)
    except (ToolError, OSError):  # no manifest, or another program's file of that name
        return None


def is_as_written(artifact: Path, manifest: Manifest) -> bool:
    try:
        return hash_path(artifact).sha256 == manifest.output.sha256
    except ToolError:  # it has gained a link that leads elsewhere
        return False


def outdated_companions(artifact: Path, sha256: str | None) -> Iterator[Path]:
    """The zips and reports beside `artifact` that were made from other bytes than `sha256`.

    One that somebody has changed, renamed or copied is theirs, and is not among them.
    """
    for file in sorted(artifact.parent.glob(f"?*{SUFFIX}")):
        path = Path(os.fspath(file).removesuffix(SUFFIX))
        if not path.is_file() or path.is_symlink() or file == manifest_path(artifact):
            continue
        made = own_manifest(path)
        if (
            made
            and made.kind in COMPANION_KINDS
            and made.output.path == path
            and any(item.path == artifact and item.sha256 != sha256 for item in made.inputs)
            and is_as_written(path, made)
        ):
            yield path
