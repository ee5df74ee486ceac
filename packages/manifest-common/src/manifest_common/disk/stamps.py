"""Noticing that a file has changed, without reading it."""

from collections.abc import Iterable
from pathlib import Path

from manifest_common.disk.hashing import list_files
from manifest_common.errors import ToolError


def file_stamp(path: Path) -> tuple[int, int]:
    """Size and time of change. Not the inode, which some network file systems make up anew."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class Unchanged:
    """Files and folders as they are now. Make it before the first read."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamps(path) for path in map(Path.absolute, paths)}

    def changed(self) -> Path | None:
        return next((path for path, then in self._stamps.items() if _stamps(path) != then), None)

    def require(self) -> None:
        """Call after the last read: a file replaced meanwhile would leave a mixed result."""
        if path := self.changed():
            raise ToolError(f"{path} changed while it was being read; run this again")


def _stamps(path: Path) -> dict[Path, tuple[int, int]]:
    files = [path / name for name in list_files(path)] if path.is_dir() else [path]
    return {file: file_stamp(file) for file in files if file.is_file()}
