"""SHA-256 of a file, and the tree hash of a folder."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from manifest_common.disk.files import member
from manifest_common.errors import ToolError


@dataclass(frozen=True)
class Digest:
    sha256: str
    bytes: int
    weights_sha256: str | None = None  # of a folder's weight files alone


def hash_file(path: Path) -> Digest:
    with path.open("rb", buffering=0) as file:
        return Digest(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def tree_digest(files: Mapping[str, Digest]) -> Digest:
    """The tree hash of a folder's files, and that of the weight files among them."""
    weights = {n: d for n, d in files.items() if n.endswith(".safetensors") or ".mlpackage/" in n}
    size = sum(digest.bytes for digest in files.values())
    return Digest(_tree_hash(files), size, _tree_hash(weights) if weights else None)


def _tree_hash(files: Mapping[str, Digest]) -> str:
    """Hash the sorted lines `<sha256>  <relative path>`, as `sha256sum` prints them."""
    # macOS may hand back an accented name in another normal form than it was written in.
    named = {os.fsencode(unicodedata.normalize("NFC", name)): d for name, d in files.items()}
    listing = b"".join(named[name].sha256.encode() + b"  " + name + b"\n" for name in sorted(named))
    return hashlib.sha256(listing).hexdigest()


def list_files(folder: Path) -> list[str]:
    """Every file below `folder` as a sorted relative name, without those that Finder drops in."""
    names = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for name in files + links:
            if name != ".DS_Store" and not name.startswith("._"):
                names.append(Path(parent, name).relative_to(folder).as_posix())
    return sorted(names)


def folder_bytes(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in list_files(folder))


def file_digests(
    folder: Path, names: Iterable[str] | None = None, known: Mapping[str, Digest] | None = None
) -> dict[str, Digest]:
    """The digest of each named file, or of every file. Those `known` need no reading."""
    if names is None:
        names = list_files(folder)
        for name in names:
            if not (file := member(folder, name)).is_file():
                raise ToolError(f"{file} is not a plain file, so {folder} cannot be hashed")
    known = known or {}
    return {name: known.get(name) or hash_file(folder / name) for name in names}


def hash_path(path: Path, known: Mapping[str, Digest] | None = None) -> Digest:
    """The hash of a file, or the tree hash of a folder."""
    return tree_digest(file_digests(path, known=known)) if path.is_dir() else hash_file(path)
