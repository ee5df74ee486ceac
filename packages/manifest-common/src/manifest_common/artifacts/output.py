"""Writing an artifact so that nothing is lost: build beside it, check, then rename."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from manifest_common.artifacts.replacing import is_as_written, outdated_companions, own_manifest
from manifest_common.disk.files import StrPath, write_json
from manifest_common.disk.hashing import Digest, hash_path, list_files
from manifest_common.disk.space import explain_no_room
from manifest_common.disk.staging import Staging
from manifest_common.disk.stamps import Unchanged
from manifest_common.errors import ToolError, UsageError
from manifest_common.manifest import (
    SUFFIX,
    Artifact,
    Check,
    CheckFailed,
    Input,
    Manifest,
    Tool,
    Word,
    manifest_path,
)
from manifest_common.terminal.console import format_check, format_total, note

_FOLDER_SUFFIXES = (".mlpackage", ".mlmodelc")
_TOTAL_FLAGS = {"total_kl": "--max-total-kl", "total_cosine": "--min-total-cosine"}
_TOTAL_FLAGS |= dict.fromkeys(("total_calls", "total_entities_changed"), _TOTAL_FLAGS["total_kl"])


class Output:
    """A destination, claimed for the length of a `with` block.

    Enter it before the slow work, write the artifact at `staging`, and call `publish`.

    `inputs` are the files and folders being read, which are never replaced or written into.
    Nothing is published if one of them changes meanwhile.
    `folder` is given for a folder artifact: it tells whether an existing folder is of this kind,
    and so may be replaced under `force`. `staging` is then an empty folder.
    A model that has changed since it was written is not replaced, unless `keeps_contents` says
    that the caller carries over what is not meant to be replaced.
    """

    def __init__(
        self,
        path: StrPath,
        kind: str,
        *,
        force: bool = False,
        inputs: Iterable[StrPath | None] = (),
        folder: Callable[[Path], bool] | None = None,
        keeps_contents: bool = False,
    ) -> None:
        if os.fspath(path) in ("", "-") or os.fspath(path).endswith(SUFFIX):
            raise UsageError(
                f"{os.fspath(path)!r} cannot be the output; give a path for the {kind}"
            )
        self.path = Path(os.path.realpath(path))
        self.kind = kind
        self._force = force
        self._inputs = [Path(item) for item in inputs if item and Path(item).exists()]
        self._folder = folder
        self._guards_changes = (folder is not None or kind == "checkpoint") and not keeps_contents
        self._intact: Unchanged | None = None

    def __enter__(self) -> Self:
        self._refuse_unsafe(self.path)
        try:
            self._stage = Staging(self.path, SUFFIX)
        except OSError as error:
            raise ToolError(
                f"cannot write in {self.path.parent}: {(error.strerror or '').lower()}; "
                "choose another output"
            ) from error
        try:
            self._refuse_existing()
            self._sources = Unchanged(self._inputs)
            self.staging = self._stage.artifact
            if self._folder:
                self.staging.mkdir()
        except BaseException:
            self._stage.close()
            raise
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            failed = isinstance(error, Exception) and not isinstance(error, CheckFailed)
            if failed and (message := explain_no_room(error, self.path)):
                raise ToolError(message) from error
        finally:
            self._stage.close()

    def publish(
        self,
        tool: str,
        *,
        inputs: Iterable[Input] = (),
        options: Mapping[str, Any] | None = None,
        libraries: Iterable[str] = (),
        results: Mapping[str, Any] | None = None,
        checks: Iterable[Check] = (),
        digests: Mapping[str, Digest] | None = None,
        command: Iterable[Word] = (),
    ) -> Manifest:
        """Move the artifact into place with its manifest.

        If a check failed, the artifact goes to the rejected path and `CheckFailed` is raised.
        `libraries` are distribution names. `digests` are those of files hashed while written.
        """
        from importlib.metadata import version

        checks = tuple(checks)
        failed = [check for check in checks if not check.passed]
        target = self._rejected_path() if failed else self.path
        digest = hash_path(self.staging, digests)
        manifest = Manifest(
            Tool(tool, version(tool)),
            self.kind,
            Artifact(target, digest.bytes, digest.sha256, digest.weights_sha256),
            tuple(inputs),
            options or {},
            {name: version(name) for name in sorted(libraries)},
            results or {},
            checks,
            tuple(command),
        )
        write_json(self._stage.manifest, manifest.to_json(target.parent))
        if failed:
            self._sources.require()
            self._move(target, digest.sha256)
            raise CheckFailed(_failure(manifest), manifest)
        self._replace(digest.sha256)
        return manifest

    def commit(self) -> None:
        """Move the artifact into place without a manifest. An earlier one goes."""
        self._replace(None)

    def _replace(self, sha256: str | None) -> None:
        self._sources.require()
        self._refuse_unsafe(self.path)  # again, since the work may have taken hours
        self._refuse_existing()
        self._move(self.path, sha256)

    def _move(self, target: Path, sha256: str | None) -> None:
        outdated = [manifest_path(target)] if sha256 is None and own_manifest(target) else []
        found = outdated_companions(target, sha256) if self._force or target.exists() else ()
        companions = [path for path in found if not any(map(path.samefile, self._inputs))]
        outdated += [*companions, *map(manifest_path, companions)]
        self._stage.commit(target, [path.name for path in outdated])
        for path in companions:
            note(f"removed the earlier {path.name}, which was made from the replaced {target.name}")

    def _refuse_existing(self) -> None:
        if not self.path.exists() or _is_empty_folder(self.path):
            return
        if not self._force:
            raise ToolError(f"{self.path} already exists; pass --force to replace it")
        # Hashed once: after that, its sizes and times tell whether that still holds.
        if self._guards_changes and (self._intact is None or self._intact.changed()):
            self._intact = Unchanged([self.path])
            if (made := own_manifest(self.path)) and not is_as_written(self.path, made):
                raise ToolError(
                    f"{self.path} has changed since {made.tool.name} wrote it, so even --force "
                    "leaves it; move or delete it, or choose another output"
                )

    def _refuse_unsafe(self, path: Path) -> None:
        for source in self._inputs:
            # Both where its name is and where its bytes are: the Hub cache links one to the other.
            if _holds(path, source.resolve()) or _holds(
                path, source.parent.resolve() / source.name
            ):
                raise ToolError(f"{path} would replace the input {source}; choose another output")
            if _holds(source, path):
                raise ToolError(f"{path} is inside the input {source}; choose another output")
        if outer := next(filter(_is_artifact, path.parents), None):
            raise ToolError(
                f"{path} is inside {outer}, which would no longer match its manifest; "
                "choose another output"
            )
        if not path.exists():
            return
        if _holds(path, Path.cwd()):
            raise ToolError(f"{path} holds the current folder; name a new folder as the output")
        if self._folder is None:
            if not path.is_file():
                raise ToolError(f"{path} is not a plain file; name a file as the output")
        elif not path.is_dir() or (list_files(path) and not self._folder(path)):
            raise ToolError(
                f"{path} exists and is not a {self.kind} folder, so even --force leaves it; "
                "choose another output"
            )

    def _rejected_path(self) -> Path:
        """`<stem>.rejected<suffix>`. Only an unchanged rejected result, no input, gives way."""
        dotted = self._folder and self.path.suffix not in _FOLDER_SUFFIXES  # as in `qwen-0.8b`
        suffix = "" if dotted else self.path.suffix
        stem = self.path.name.removesuffix(suffix)
        for number in count(1):
            path = self.path.with_name(f"{stem}.rejected{f'-{number}' * (number > 1)}{suffix}")
            try:
                self._refuse_unsafe(path)
            except ToolError:
                continue
            made = own_manifest(path)
            if not os.path.lexists(path) or (made and is_as_written(path, made)):
                break
        return path


def _failure(manifest: Manifest) -> str:
    failed = [check for check in manifest.checks if not check.passed]
    parts = [", ".join(f"{check.name} is {format_check(check)}" for check in failed)]
    if flags := [_TOTAL_FLAGS[check.name] for check in failed if check.name in _TOTAL_FLAGS]:
        total = manifest.results.get("total") or {}
        parts.append(f"total: {format_total(total)}")
        if total.get("lost_most"):
            parts.append(f"the step that lost most is {total['lost_most']}")
        parts.append(f"{flags[0]} X moves the limit on the loss, and {flags[0]} none lifts all")
    return f"check failed: {'; '.join(parts)}; the result is kept as {manifest.output.path}"


def _is_artifact(folder: Path) -> bool:
    return own_manifest(folder) is not None and folder.is_dir()


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not list_files(path)


def _holds(outer: Path, inner: Path) -> bool:
    """Whether `outer` is `inner` or a folder above it, whatever the spelling or letter case."""
    if outer.exists():
        return any(p.exists() and p.samefile(outer) for p in (inner, *inner.parents))
    return False
