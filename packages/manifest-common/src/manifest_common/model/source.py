"""Resolving a MODEL argument (Hub id, folder, file or `-`) to local files."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manifest_common.artifacts.inputs import describe, resolve_path
from manifest_common.disk.files import StrPath, member, read_json_object
from manifest_common.disk.hashing import Digest, file_digests, tree_digest
from manifest_common.errors import ToolError, UsageError
from manifest_common.manifest import Input
from manifest_common.model import hub
from manifest_common.model.layout import CONFIG, SIDE_FILES, matching_files

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are. `file` is set when MODEL named one file of `folder`."""

    folder: Path
    file: Path | None = None
    hub_id: str | None = None
    revision: str | None = None

    @property
    def name(self) -> str:
        """What to call it in messages."""
        return self.hub_id or str(self.file or self.folder)

    def side_files(self, patterns: tuple[str, ...] = SIDE_FILES) -> list[str]:
        """Relative names of the config, tokenizer and other files that go with the weights."""
        bare = self.file and self.file.suffix == ".safetensors"
        if bare and not (self.folder / CONFIG).is_file():
            return []
        return matching_files(self.folder, patterns)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """A side file such as `config.json`, or None if the model lacks it."""
        path = member(self.folder, name)
        return read_json_object(path) if path.is_file() else None

    def describe(
        self, role: str, names: Iterable[str], known: Mapping[str, Digest] | None = None
    ) -> Input:
        """Record the named files of this model for a manifest, hashing those not `known`."""
        digest = tree_digest(file_digests(self.folder, names, known))
        if self.hub_id:
            return Input(
                role,
                None,
                self.hub_id,
                self.revision,
                digest.sha256,
                weights_sha256=digest.weights_sha256,
            )
        return describe(role, self.file or self.folder, digest)


def is_hub_id(spec: StrPath) -> bool:
    """A string that looks like a Hub id is one, unless a local path has that name."""
    return (
        isinstance(spec, str)
        and _HUB_ID.fullmatch(spec) is not None
        and not spec.endswith((".safetensors", ".json", ".mlpackage"))
        and not os.path.lexists(spec)
    )


def locate_model(spec: StrPath, revision: str | None = None) -> ModelSource:
    """Find a model's config and tokenizer. For a Hub id this downloads them, but no weights."""
    if is_hub_id(spec):
        folder = hub.download(str(spec), revision, (*SIDE_FILES, "*.safetensors.index.json"))
        return ModelSource(folder, hub_id=str(spec), revision=folder.name)
    path = resolve_path(spec)
    if revision is not None:
        raise UsageError(f"--revision is for Hub ids, and {path} is a local path")
    if path.is_dir():
        return ModelSource(path)
    if not path.is_file():
        raise ToolError(f"{path} is not a file or a folder")
    return ModelSource(path.parent, file=path)
