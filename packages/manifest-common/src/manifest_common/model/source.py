"""Resolving a MODEL argument (Hub id, folder, file or `-`) to local files."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from manifest_common.artifacts.inputs import describe, resolve_path
from manifest_common.disk.files import StrPath, member, read_json_object
from manifest_common.disk.hashing import Digest, file_digests, list_files, tree_digest
from manifest_common.errors import ToolError, UsageError
from manifest_common.manifest import Input, repair
from manifest_common.model import hub, layout
from manifest_common.model.config import WEIGHTS_FIELD, check_config
from manifest_common.model.headers import Header, read_header
from manifest_common.model.layout import CONFIG, MODULES, PICKLES
from manifest_common.model.other_formats import OtherFormat, other_format
from manifest_common.model.source_card import README, read_card
from manifest_common.model.weight_files import (
    ADAPTER_FILES,
    WeightFiles,
    choose_weights,
    has_safetensors,
    lone_file,
    refuse_adapter,
)
from manifest_common.terminal.console import note

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are. `file` is set when MODEL named one file of `folder`.

    `without_adapter` stands for the model that lies beside an adapter's files.
    """

    folder: Path
    file: Path | None = None
    hub_id: str | None = None
    revision: str | None = None
    without_adapter: bool = False

    @property
    def name(self) -> str:
        """What to call it in messages."""
        return self.hub_id or str(self.file or self.folder)

    @property
    def modules(self) -> list[dict[str, Any]]:
        """The entries of sentence-transformers' `modules.json`, each with a `type` and a `path`."""
        return layout.read_modules(self.folder)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """A side file such as `config.json`, or None if the model lacks it."""
        if not (path := member(self.folder, name)).is_file():
            return None
        data = read_json_object(path)
        if name == CONFIG:
            check_config(data, self.name)
        return data

    def require_config(self) -> dict[str, Any]:
        """The config of a whole model, before any of its weights are fetched."""
        self._require_own_format()
        if (config := self.read_json(CONFIG)) is None:
            raise ToolError(f"{self.name} has no {CONFIG}; give the whole model folder")
        return config

    def refuse_adapter(self) -> None:
        names = [*self._names(), *([self.file.name] if self.file else [])]
        refuse_adapter(self.hub_id or str(self.folder), names)

    def other_format(self) -> OtherFormat | None:
        """The format of its weights, unless they are safetensors as transformers saves them."""
        if self.file:
            return other_format(self.file)
        names = self._names()
        if has_safetensors(names) and (CONFIG in names or "params.json" not in names):
            return None
        if WEIGHTS_FIELD in (self.read_json(CONFIG) or {}):
            return None
        return other_format(self.folder, names)

    def _require_own_format(self) -> None:
        self.refuse_adapter()
        if found := self.other_format():
            raise ToolError(found.refusal(self.name))

    def weights(self) -> WeightFiles:
        """The files that hold the model itself. On the Hub, this fetches at most their index."""
        self._require_own_format()
        names = self._names()
        if self.file:
            return lone_file(self.name, self.file.name)
        named = (self.read_json(CONFIG) or {}).get(WEIGHTS_FIELD)
        if named and member(self.folder, named).is_file():  # it may lie in a subfolder
            names.add(named)
        return choose_weights(self.name, names, named, lambda name: self.fetch([name])[0])

    def side_files(self, patterns: tuple[str, ...] | None = None) -> list[str]:
        """Relative names of all that goes with the weights, or of the files that match `patterns`.

        That is the config, the tokenizer, the modules, and heads with their labels. Never a pickle.
        """
        if patterns is None:
            found = [name for name in self._parts() if not name.endswith(PICKLES)]
        else:
            found = layout.matching(self._names(), patterns)
        return [name for name in found if member(self.folder, name)]

    def heads(self) -> list[str]:
        """The weight files beside the model's own that are not another copy of it."""
        if not (names := self._names()) or not (loose := layout.loose_weights(self.folder, names)):
            return []
        own = self.weights()
        others = [name for name in loose if name not in own.files]
        return [name for name in others if not self._is_copy(name, own)]

    def refuse_pickles(self) -> None:
        """For a step that passes the whole model on: it cannot, if a part of it is a pickle."""
        if pickles := [name for name in self._parts() if name.endswith(PICKLES)]:
            raise ToolError(
                f"{self.name}: {pickles[0]} may hold trained weights, and no pickle is read or "
                "passed on; save it as safetensors, or move it out of the folder to go without it"
            )

    def fetch(self, names: Iterable[str]) -> list[Path]:
        """The paths of these files, after downloading those of a Hub model that are not cached."""
        paths = {name: member(self.folder, name) for name in names}
        missing = [glob.escape(name) for name, path in paths.items() if not path.is_file()]
        if self.hub_id and missing:
            hub.download(self.hub_id, self.revision, missing)
        return list(paths.values())

    def header(self, name: str) -> Header:
        """A weight file's header. The file is downloaded only from a server without ranges."""
        path = member(self.folder, name)
        if self.hub_id and not path.is_file():
            try:
                return hub.fetch_header(self.hub_id, self.revision, name, path)
            except hub.NoRanges:
                note(f"cannot read the header of {name} alone; downloading it")
                self.fetch([name])
        return read_header(path)

    def _names(self) -> set[str]:
        """The files that there are, whether downloaded or not. A bare file has none beside it."""
        if (
            self.file
            and self.file.suffix == ".safetensors"
            and not (self.folder / CONFIG).is_file()
        ):
            return set()
        names = self._hub_names if self.hub_id else layout.local_names(self.folder)
        hidden = layout.matching(names, ADAPTER_FILES) if self.without_adapter else ()
        return {name for name in names if "/." not in f"/{name}"}.difference(hidden)

    @cached_property
    def _hub_names(self) -> list[str]:
        return hub.file_names(str(self.hub_id), self.revision) or list_files(self.folder)

    def _parts(self) -> list[str]:
        if not (names := self._names()):
            return []
        heads = layout.with_settings(self.heads(), names)
        return sorted({*layout.fixed_parts(self.folder, names), *heads})

    def _is_copy(self, name: str, own: WeightFiles) -> bool:
        """Whether a file holds most of the model's tensors, and no other."""
        if not name.endswith(".safetensors"):
            return False
        model, held = own.listed or self.header(own.files[0]).tensors, self.header(name).tensors
        return held.keys() <= model.keys() and 2 * len(held) > len(model)

    def describe(
        self, role: str, names: Iterable[str], known: Mapping[str, Digest] | None = None
    ) -> Input:
        """Record the named files of this model for a manifest, hashing those not `known`."""
        digest = tree_digest(file_digests(self.folder, names, known))
        if self.hub_id:
            described = Input(
                role,
                None,
                self.hub_id,
                self.revision,
                digest.sha256,
                weights_sha256=digest.weights_sha256,
            )
        else:
            described = describe(role, self.file or self.folder, digest)
        return replace(described, card=self.card() or None)

    def card(self) -> dict[str, list[str]]:
        """A card that cannot be read stops no step. The one that writes a bundle says why."""
        try:
            return read_card(self.fetch([README])[0]) if README in self._names() else {}
        except ToolError:
            return {}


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
    repair(spec)
    if is_hub_id(spec):
        folder = hub.download(str(spec), revision, (CONFIG, MODULES))
        source = ModelSource(folder, hub_id=str(spec), revision=folder.name)
        source.fetch(
            n for n in layout.fixed_parts(folder, source._names()) if not n.endswith(PICKLES)
        )
        return source
    path = resolve_path(spec)
    if revision is not None:
        raise UsageError(f"--revision is for Hub ids, and {path} is a local path")
    if path.is_dir():
        return ModelSource(path)
    if not path.is_file():
        raise ToolError(f"{path} is not a file or a folder")
    return ModelSource(path.parent, file=path)
