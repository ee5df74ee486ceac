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


def hash_file(path: Path) -> Digest:
    with path.open("rb", buffering=0) as file:
        return Digest(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def tree_digest(files: Mapping[str, Digest]) -> Digest:
    """Hash the sorted lines `<sha256>  <relative path>`, as `sha256sum` prints them."""
    # macOS may hand back an accented name in another normal form than it was written in.
    named = {os.fsencode(unicodedata.normalize("NFC", name)): d for name, d in files.items()}
    listing = b"".join(named[name].sha256.encode() + b"  " + name + b"\n" for name in sorted(named))
    return Digest(hashlib.sha256(listing).hexdigest(), sum(d.bytes for d in files.values()))


def list_files(folder: Path) -> list[str]:
    """Every file below `folder` as a sorted relative name, without those that Finder drops in."""
    names = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for name in files + links:
            if name != ".DS_Store" and not name.startswith("._"):
                names.append(Path(parent, name).relative_to(folder).as_posix())
    return sorted(names)


def hash_files(
    folder: Path, names: Iterable[str], known: Mapping[str, Digest] | None = None
) -> Digest:
    """The tree hash of the named files. `known` holds digests, by name, that need no reading."""
    known = known or {}
    return tree_digest({name: known.get(name) or hash_file(folder / name) for name in names})


def hash_path(path: Path, known: Mapping[str, Digest] | None = None) -> Digest:
    """Hash a file, or every file of a folder as `hash_files` does."""
    if not path.is_dir():
        return hash_file(path)
    names = list_files(path)
    for name in names:
        file = member(path, name)
        if not file.is_file():
            raise ToolError(f"{file} is not a plain file, so {path} cannot be hashed")
    return hash_files(path, names, known)
