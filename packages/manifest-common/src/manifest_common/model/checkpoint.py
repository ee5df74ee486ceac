"""A checkpoint as a validated table of tensors, from safetensors headers alone."""

import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from manifest_common.artifacts.inputs import describe
from manifest_common.disk.files import StrPath, member, read_json_object
from manifest_common.disk.hashing import Digest
from manifest_common.errors import ToolError
from manifest_common.manifest import Input
from manifest_common.model import hub
from manifest_common.model.headers import Header, TensorInfo, file_stamp, read_header
from manifest_common.model.layout import CONFIG, INDEX, WEIGHTS, matching_files
from manifest_common.model.source import ModelSource, locate_model

_SHARD = re.compile(r"-\d+-of-0*(\d+)\.safetensors$")


@dataclass(frozen=True)
class Checkpoint:
    """`headers` has one entry per weight file, by relative name. `config` is None if bare."""

    source: ModelSource
    config: dict[str, Any] | None
    headers: dict[str, Header]
    tensors: dict[str, TensorInfo]

    @property
    def metadata(self) -> dict[str, str]:
        """The `__metadata__` of all weight files together."""
        return {k: v for header in self.headers.values() for k, v in header.metadata.items()}

    @property
    def files(self) -> list[Path]:
        """Every file of the checkpoint: what to protect as `Output(inputs=...)`."""
        return [self.source.folder / name for name in self._names()]

    def _names(self) -> list[str]:
        index = None if self.source.file else find_index(self.source.folder)
        return [*self.headers, *self.source.side_files(), *([index.name] if index else [])]

    def require_config(self) -> dict[str, Any]:
        if self.config is None:
            raise ToolError(f"{self.source.name} has no {CONFIG}; give the whole model folder")
        return self.config

    def require_unchanged(self) -> None:
        """Call after the last read: weights replaced meanwhile would leave a mixed result."""
        for name, header in self.headers.items():
            path = self.source.folder / name
            if header.stamp and (not path.exists() or file_stamp(path) != header.stamp):
                raise ToolError(f"{path} changed while it was being read; run this again")

    def describe(self, role: str = "model", known: Mapping[str, Digest] | None = None) -> Input:
        """Record the checkpoint for a manifest. Reads each file whose digest is not `known`."""
        if self.source.file and self.config is None:
            digest = (known or {}).get(self.source.file.name)
            return describe(role, self.source.file, digest)
        if self.source.file and self._is_whole_folder():
            return replace(self.source, file=None).describe(role, self._names(), known)
        return self.source.describe(role, self._names(), known)

    def _is_whole_folder(self) -> bool:
        """Whether naming the folder gives these very files. Its manifest then applies."""
        try:
            return open_checkpoint(self.source.folder)._names() == self._names()
        except ToolError:
            return False


def open_checkpoint(spec: StrPath | ModelSource, revision: str | None = None) -> Checkpoint:
    """Resolve a MODEL and validate its headers. For a Hub id this downloads the weights."""
    source = spec if isinstance(spec, ModelSource) else locate_model(spec, revision)
    if source.file:
        _refuse_lone_shard(source.file.name, source)
        return assemble(source, {source.file.name: read_header(source.file)})
    listed = read_index(source.folder)
    if source.hub_id:
        wanted = [glob.escape(name) for name in sorted(set(listed.values()))] or [WEIGHTS]
        hub.download(source.hub_id, source.revision, wanted)
        if not listed and not (source.folder / WEIGHTS).exists():
            hub.download(source.hub_id, source.revision, ["*.safetensors"])
    headers = {}
    for name in sorted(set(listed.values())) or [_single_file(source)]:
        path = member(source.folder, name)
        if not path.is_file():
            raise ToolError(f"{source.name}: the shard {name} is missing; download it again")
        headers[name] = read_header(path)
    return assemble(source, headers, listed)


def assemble(
    source: ModelSource, headers: dict[str, Header], listed: Mapping[str, str] | None = None
) -> Checkpoint:
    """Join the files' headers into one table, and check it against the index's `listed` map."""
    tensors: dict[str, TensorInfo] = {}
    for file, header in headers.items():
        for name, tensor in header.tensors.items():
            if name in tensors:
                raise ToolError(
                    f"{source.name}: tensor {name} is in both {tensors[name].file.name} and {file}"
                )
            if listed and name not in listed:
                raise ToolError(
                    f"{source.name}: {file} holds {name}, which the index does not list"
                )
            tensors[name] = tensor
    for name, file in (listed or {}).items():
        if name not in headers[file].tensors:
            raise ToolError(f"{source.name}: the index puts {name} in {file}, which lacks it")
    if not tensors:
        raise ToolError(f"{source.name} holds no tensors")
    return Checkpoint(source, source.read_json(CONFIG), headers, tensors)


def find_index(folder: Path) -> Path | None:
    """The shard index. As in transformers, a whole `model.safetensors` comes before any."""
    if (folder / WEIGHTS).exists():
        return None
    names = matching_files(folder, ("*.safetensors.index.json",))
    name = INDEX if INDEX in names else names[0] if len(names) == 1 else None
    return folder / name if name else None


def read_index(folder: Path) -> dict[str, str]:
    """Tensor name -> shard name, or nothing if the folder has no index."""
    if (index := find_index(folder)) is None:
        return {}
    listed = read_json_object(index).get("weight_map")
    if not (isinstance(listed, dict) and listed and all(type(v) is str for v in listed.values())):
        raise ToolError(f"{index} has no `weight_map` from tensor names to file names")
    for name in set(listed.values()):
        member(folder, name)
    return listed


def _single_file(source: ModelSource) -> str:
    names = matching_files(source.folder, ("*.safetensors",))
    if WEIGHTS in names:
        return WEIGHTS
    if not names:
        raise ToolError(
            f"{source.name} has no .safetensors weights; pickled ones (.bin, .pt) are never read, "
            "so save the model as safetensors first"
        )
    _refuse_lone_shard(names[0], source)
    if len(names) > 1:
        raise ToolError(
            f"{source.name} has {len(names)} .safetensors files and no {INDEX}; name the one to use"
        )
    return names[0]


def _refuse_lone_shard(name: str, source: ModelSource) -> None:
    if (shard := _SHARD.search(name)) and int(shard[1]) > 1:
        raise ToolError(
            f"{source.name}: {name} is one of {shard[1]} shards; "
            f"give a folder that has them all and their {INDEX}"
        )
