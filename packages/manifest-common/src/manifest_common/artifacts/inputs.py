"""Finding an input (`-` too) and recording it with its lineage."""

import os
import sys
from pathlib import Path
from typing import BinaryIO

from manifest_common.disk.files import MAX_JSON_BYTES, StrPath, absolute, parse_json_object
from manifest_common.disk.hashing import Digest, hash_path
from manifest_common.errors import ToolError, UsageError
from manifest_common.manifest import Input, Manifest, find_manifest, read_manifest, repair
from manifest_common.terminal.console import note, warn

NOTHING_UPSTREAM = "stdin is empty: the previous step produced nothing"


def is_stdin(spec: object) -> bool:
    return isinstance(spec, str | os.PathLike) and os.fspath(spec) == "-"


def one_stdin(*specs: object) -> None:
    """Refuse a command line that gives `-` for more than one input."""
    if sum(map(is_stdin, specs)) > 1:
        raise UsageError("only one input can be `-`; give the others as paths")


def stdin_bytes() -> BinaryIO:
    """Standard input, unless it is a terminal, where the command would seem to hang."""
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("`-` reads from a pipe, and nothing is piped in")
    return sys.stdin.buffer


def upstream_output(data: bytes | None = None) -> Path:
    """The output of the previous step of a pipeline, from the manifest that it printed."""
    if data is None:
        data = stdin_bytes().read(MAX_JSON_BYTES)
    if not data.strip():
        raise ToolError(NOTHING_UPSTREAM)
    if data.lstrip().startswith(b'{"input_ids"'):
        raise ToolError("stdin holds calibration rows, and this `-` needs a step's manifest")
    name = "stdin (`-` needs the previous step's manifest)"
    path = Manifest.from_json(parse_json_object(data, name), Path.cwd(), name).output.path
    if not path.exists():
        raise ToolError(f"{path}, the previous step's output, does not exist")
    return path


def resolve_path(spec: StrPath) -> Path:
    """An existing local path, with `-` standing for the previous step's output."""
    if is_stdin(spec):
        return upstream_output()
    repair(spec)
    if not os.fspath(spec) or not Path(spec).exists():
        raise ToolError(f"{os.fspath(spec) or repr('')} does not exist")
    return Path(spec)


def describe(role: str, path: Path, digest: Digest | None = None) -> Input:
    """Record a local input for a manifest, with its own manifest if its weights are the same."""
    digest = digest or hash_path(path)
    try:
        manifest = read_manifest(path) if find_manifest(path) else None
    except ToolError as error:
        raise ToolError(f"{error}; or delete that manifest to go on without lineage") from None
    unsure = False
    if manifest and manifest.output.sha256 != digest.sha256:
        changed = f"{path} has changed since {manifest.tool.name} wrote it"
        weights = manifest.output.weights_sha256
        if weights and weights == digest.weights_sha256:
            note(f"{changed}, but its weights have not")
        else:
            warn(f"{changed}; its lineage is left out")
            unsure = weights is None and digest.weights_sha256 is not None
            manifest = None
    if manifest and (failed := [check.name for check in manifest.checks if not check.passed]):
        warn(f"{path} is a rejected result: it failed the check of {', '.join(failed)}")
    return Input(
        role,
        absolute(path),
        sha256=digest.sha256,
        manifest=manifest,
        weights_sha256=digest.weights_sha256,
        unsure=unsure,
    )
