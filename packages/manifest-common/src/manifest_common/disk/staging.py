"""A locked work folder beside a destination, and the renames that move its contents into place."""

import ctypes
import errno
import fcntl
import os
import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from manifest_common.disk.hashing import list_files
from manifest_common.errors import ToolError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)


class Staging:
    """`.<name>.partial` beside the destination. The lock on it dies with the process.

    The manifest of an artifact is named as it is, with `suffix` added.
    """

    def __init__(self, destination: Path, suffix: str) -> None:
        self._suffix = suffix
        self.destination = destination
        self.folder = _work_folder(destination)
        self.artifact = self.folder / "new" / destination.name
        self.manifest = self.artifact.with_name(destination.name + suffix)
        self._previous = self.folder / "previous"
        self._journal = self.folder / "journal"
        self._outdated = self.folder / "outdated"
        self._lock = self._acquire()
        try:
            self._recover()
            self.artifact.parent.mkdir()
        except BaseException:
            os.close(self._lock)
            raise

    def _acquire(self) -> int:
        path = self.folder / "lock"
        if self.folder.is_symlink():
            raise ToolError(f"{self.folder} is a link, where the work folder belongs; remove it")
        # A run that is just ending may delete the folder or the lock between any two steps.
        while True:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            except FileNotFoundError:
                continue
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    os.close(lock)
                    raise ToolError(
                        f"another run is writing {self.destination}; wait, or choose another output"
                    ) from None
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(lock), path.stat()):
                    return lock
            os.close(lock)

    def commit(self, target: Path, outdated: Iterable[str] = ()) -> None:
        """Move the artifact, then its manifest, to `target`. The `outdated` files beside it go."""
        _ordinary_modes(self.artifact, self.artifact.parent.stat().st_mode & 0o777)
        if target.is_file() or list_files(target):
            _sync(self.artifact)  # the new bytes must be on disk before the old ones go
        self._outdated.write_bytes(b"/".join(map(os.fsencode, outdated)))
        self._journal.write_bytes(b"%d " % self.artifact.stat().st_ino + os.fsencode(target.name))
        if not target.is_dir():
            self.artifact.replace(target)
        elif not _exchange(self.artifact, target):
            target.rename(self._previous)
            self.artifact.rename(target)
        self._finish()

    def _finish(self) -> None:
        """Complete or undo a commit, from whichever step it reached."""
        if not self._journal.is_file():
            return
        inode, _, name = self._journal.read_bytes().partition(b" ")
        if name:
            target = self.destination.with_name(os.fsdecode(name))
            if not target.exists():
                if self._previous.exists():
                    self._previous.rename(target)
            elif b"%d" % target.stat().st_ino == inode:
                if self.manifest.exists():
                    self.manifest.replace(target.with_name(target.name + self._suffix))
                outdated = self._outdated.read_bytes() if self._outdated.is_file() else b""
                for file in filter(None, outdated.split(b"/")):
                    target.with_name(os.fsdecode(file)).unlink(missing_ok=True)
        self._journal.unlink()

    def _recover(self) -> None:
        self._finish()
        self._outdated.unlink(missing_ok=True)
        for leftover in (self.artifact.parent, self._previous):
            shutil.rmtree(leftover, ignore_errors=True)

    def close(self) -> None:
        try:
            self._recover()
            with suppress(OSError):
                (self.folder / "lock").unlink()
                self.folder.rmdir()
        finally:
            os.close(self._lock)


def finish_killed_commit(artifact: Path, suffix: str) -> None:
    """For a reader. A run that is alive, and a folder that cannot be written, are left alone."""
    for name in {artifact.name, re.sub(r"\.rejected(-\d+)?", "", artifact.name)}:
        with suppress(ToolError, OSError, ValueError):
            destination = artifact.with_name(name)
            if (_work_folder(destination) / "journal").is_file():
                Staging(destination, suffix).close()


def _work_folder(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}.partial")


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    libc = ctypes.CDLL(None)
    one, other = os.fsencode(first), os.fsencode(second)
    swap, here = 2, -100  # RENAME_SWAP on macOS and RENAME_EXCHANGE on Linux; AT_FDCWD
    if sys.platform == "darwin" and hasattr(libc, "renamex_np"):
        return bool(libc.renamex_np(one, other, swap) == 0)
    return hasattr(libc, "renameat2") and bool(libc.renameat2(here, one, here, other, swap) == 0)


def _ordinary_modes(artifact: Path, folder_mode: int) -> None:
    # Libraries that write through temporary files leave them readable by the owner alone.
    for path in (artifact, *(artifact.rglob("*") if artifact.is_dir() else ())):
        if not path.is_symlink():
            with suppress(OSError):  # not every file system has modes
                path.chmod(folder_mode if path.is_dir() else folder_mode & 0o666)


def _sync(artifact: Path) -> None:
    files = [artifact / name for name in list_files(artifact)] if artifact.is_dir() else [artifact]
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
