"""Reading files that came from someone else: contained names and bounded JSON."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from manifest_common.errors import ToolError

StrPath = str | os.PathLike[str]

MAX_JSON_BYTES = 256 * 2**20
MAX_JSON_DEPTH = 200


def absolute(path: StrPath) -> Path:
    """Make a path absolute without following a last-part symlink, whose name is what counts."""
    path = Path(path)
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def is_path(text: str) -> bool:
    """Whether a string from JSON can be a path at all."""
    try:
        encoded = os.fsencode(text)
    except UnicodeError:
        return False
    return bool(text) and b"\0" not in encoded and max(map(len, encoded.split(b"/"))) < 1024


def member(folder: Path, name: str) -> Path:
    """The file `name` of `folder`. Neither the name nor a symlink may lead out of the folder.

    Links into the Hugging Face cache's `blobs` store are the one exception.
    """
    relative = PurePosixPath(name)
    if not is_path(name):
        raise ToolError(f"{folder}: {name!r:.80} cannot be the name of a file")
    if relative.is_absolute() or ".." in relative.parts or "\\" in name:
        raise ToolError(f"{folder}: the file name {name!r} leads outside the folder")
    path = folder / relative
    target = Path(os.path.realpath(path))
    if not target.is_relative_to(folder.resolve()) and not _in_hub_cache(target):
        raise ToolError(
            f"{path} is a link that leads outside its folder, to {target}; "
            "if you trust it, replace the link with a copy"
        )
    return path


def _in_hub_cache(path: Path) -> bool:
    # Blobs sit in a repository's own store, or in one that all repositories of the cache share.
    return any(
        store.name == "blobs"
        and (store.parent.name.startswith("models--") or any(store.parent.glob("models--*")))
        for store in path.parents[:3]
    )


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    """Name the usual cause when a file's first bytes are Git LFS's stand-in for it."""
    if start.startswith(b"version https://git-lfs"):
        raise ToolError(f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def parse_json(data: bytes | str, name: object) -> Any:
    """Parse one JSON value. Bytes may be UTF-8 or UTF-16, with or without a BOM."""
    try:
        value = json.loads(data)
    except RecursionError:
        raise ToolError(f"{name} is nested deeper than {MAX_JSON_DEPTH} levels") from None
    except ValueError as error:
        raise ToolError(f"{name} is not valid JSON: {error}") from None
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        children = (c for v in level for c in (v.values() if isinstance(v, dict) else v))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return value
    raise ToolError(f"{name} is nested deeper than {MAX_JSON_DEPTH} levels")


def parse_json_object(data: bytes | str, name: object) -> dict[str, Any]:
    if not isinstance(value := parse_json(data, name), dict):
        raise ToolError(f"{name} must hold a JSON object, not a {type(value).__name__}")
    return value


def read_json(path: Path) -> Any:
    return parse_json(json_bytes(path), path)


def read_json_object(path: Path) -> dict[str, Any]:
    return parse_json_object(json_bytes(path), path)


def json_bytes(path: Path) -> bytes:
    """The contents of a JSON file that is within the limit."""
    if not path.is_file():
        raise ToolError(f"{path} is missing")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ToolError(f"{path} is larger than the {MAX_JSON_BYTES >> 20} MiB limit for JSON")
    data = path.read_bytes()
    refuse_lfs_pointer(data, path)
    return data


def write_json(path: Path, value: object) -> None:
    """Write indented JSON, with the same bytes on every system."""
    path.write_bytes(json.dumps(value, indent=2).encode() + b"\n")
