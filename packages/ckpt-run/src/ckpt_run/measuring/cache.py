"""A bounded store of what is slow to compute of a model: hidden states, rows and sensitivities."""

import hashlib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import IO, cast

from manifest_common.disk.sizes import format_size
from manifest_common.terminal import console

MAX_BYTES = 2**30

_OWN_NAME = re.compile(r"[0-9a-f]{64}-[0-9a-f]{64}|partial-\w{8}")


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("COREFIT_CACHE") or Path(home, "corefit")) / "states"


def key_of(*parts: object) -> str:
    """Of all that changes an entry. The code that runs a model always does."""
    code = code_in(Path(__file__).parents[1]), version("torch"), version("transformers")
    return hashlib.sha256(repr((*parts, code)).encode()).hexdigest()


@cache
def code_in(package: Path) -> str:
    """A hash of its source. An install from git keeps one version number over many changes."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(package.rglob("*.py"))))).hexdigest()


def cached(
    key: str | None,
    write: Callable[[IO[bytes]], None],
    scratch: Path | None = None,
    title: str | None = None,
) -> IO[bytes]:
    """An open file of what `write` gives. A store that is damaged or unwritable only costs time.

    An entry is named by its key and by the hash of its contents. It is first written in `scratch`.
    With a `title`, the user is told if it is reused or cannot be kept.
    """
    if key and (file := _find(key)):
        if title:
            console.note(f"{title} are reused from the cache")
        return file
    file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
    try:
        write(file)
    except BaseException:
        with suppress(OSError):  # on a full disk, closing tries the failed write again
            file.close()
        raise
    if key and (problem := _keep(key, file)) and title:
        console.note(f"{title} are not kept for another run: {problem}")
    file.seek(0)
    return file


def _find(key: str) -> IO[bytes] | None:
    with suppress(OSError):
        for path in folder().glob(f"{key}-*"):
            file = path.open("rb")
            if path.name == f"{key}-{_digest(file)}":
                with suppress(OSError):
                    os.utime(path)
                return file
            file.close()
            path.unlink()
    return None


def _keep(key: str, file: IO[bytes]) -> str | None:
    """Store it, or say why not."""
    size, most = file.seek(0, os.SEEK_END), MAX_BYTES // 2
    if size > most:
        return f"they take {format_size(size)}, and the cache keeps up to {format_size(most)}"
    try:
        _store(f"{key}-{_digest(file)}", file)
    except OSError as error:
        return f"cannot write to {folder()}: {error.strerror}"
    return None


def _digest(file: IO[bytes]) -> str:
    file.seek(0)
    digest = hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()
    file.seek(0)
    return digest


def _store(name: str, file: IO[bytes]) -> None:
    # States and statistics can be turned back into their text, so they are for this user alone.
    folder().mkdir(0o700, parents=True, exist_ok=True)
    handle, partial = tempfile.mkstemp(dir=folder(), prefix="partial-")
    try:
        with os.fdopen(handle, "wb") as copy:
            shutil.copyfileobj(file, copy)
        Path(partial).replace(folder() / name)
    finally:
        Path(partial).unlink(missing_ok=True)
    _drop_oldest()


def _drop_oldest() -> None:
    """The folder may have been the user's before, so only the cache's own files go."""
    entries = {}
    for path in folder().iterdir():
        if _OWN_NAME.fullmatch(path.name):
            with suppress(FileNotFoundError):  # another run has renamed or dropped it
                entries[path] = path.stat()
    room = MAX_BYTES
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
        if (room := room - entries[path].st_size) < 0:
            path.unlink(missing_ok=True)
