"""A bounded store of an original's hidden states, so that a chain of steps computes them once."""

import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

MAX_BYTES = 2**30


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("COREFIT_CACHE") or Path(home, "corefit")) / "states"


def cached(key: str | None, write: Callable[[IO[bytes]], None]) -> IO[bytes]:
    """An open file of what `write` gives. A store that is damaged or unwritable only costs time.

    An entry is named by its key and by the hash of its contents.
    """
    for path in folder().glob(f"{key}-*") if key else ():
        with suppress(OSError):
            file: IO[bytes] = path.open("rb")
            if path.name == f"{key}-{_digest(file)}":
                with suppress(OSError):
                    path.touch()
                return file
            file.close()
            path.unlink()
    file = tempfile.TemporaryFile()  # noqa: SIM115
    write(file)
    if key and file.seek(0, os.SEEK_END) <= MAX_BYTES // 2:
        with suppress(OSError):
            _store(f"{key}-{_digest(file)}", file)
    file.seek(0)
    return file


def _digest(file: IO[bytes]) -> str:
    file.seek(0)
    digest = hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()
    file.seek(0)
    return digest


def _store(name: str, file: IO[bytes]) -> None:
    # Hidden states can be turned back into their text, so they are for this user alone.
    folder().mkdir(0o700, parents=True, exist_ok=True)
    handle, partial = tempfile.mkstemp(dir=folder(), prefix="partial-")
    try:
        with os.fdopen(handle, "wb") as copy:
            shutil.copyfileobj(file, copy)
        Path(partial).replace(folder() / name)
    finally:
        Path(partial).unlink(missing_ok=True)
    room = MAX_BYTES
    for path in sorted(folder().iterdir(), key=lambda entry: -entry.stat().st_mtime_ns):
        if (room := room - path.stat().st_size) < 0:
            path.unlink()
