"""The disk, temporary space and memory that a job needs, checked before its work."""

import resource
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from manifest_common import ToolError
from manifest_common.disk.sizes import format_size

# The memory of Python with PyTorch and transformers, before a model is read.
LIBRARY_BYTES = 600 * 2**20
_BUILT_IN_TOKENS = 8192  # more than the total's built-in text has
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Needs:
    """Upper estimates. `disk_bytes` is the output, with the scratch files beside it."""

    disk_bytes: int = 0
    temporary_bytes: int = 0
    memory_bytes: int = 0

    def __add__(self, other: "Needs") -> "Needs":
        """Both at once."""
        return Needs(
            self.disk_bytes + other.disk_bytes,
            self.temporary_bytes + other.temporary_bytes,
            self.memory_bytes + other.memory_bytes,
        )

    def then(self, other: "Needs") -> "Needs":
        """One after the other."""
        return Needs(
            max(self.disk_bytes, other.disk_bytes),
            max(self.temporary_bytes, other.temporary_bytes),
            max(self.memory_bytes, other.memory_bytes),
        )

    def beside_output(self) -> "Needs":
        """With its temporary files there, since the system's folder may be small or in memory."""
        return Needs(self.disk_bytes + self.temporary_bytes, 0, self.memory_bytes)

    def table_rows(self) -> list[tuple[str, str]]:
        sizes = {
            "needs disk": self.disk_bytes,
            "needs temporary space": self.temporary_bytes,
            "needs memory": self.memory_bytes,
        }
        return [(label, f"up to {format_size(size)}") for label, size in sizes.items() if size]

    def require(self, output: Path | None, remedy: str = "use a machine with more") -> None:
        """Refuse what will not fit. `remedy` says how to do with less memory."""
        in_folders = []
        if output is not None:
            self._require_disk(output)
            in_folders.append((output.parent, self.disk_bytes))
        if self.temporary_bytes:
            folder = Path(tempfile.gettempdir())
            if self.temporary_bytes > (free := shutil.disk_usage(folder).free):
                raise ToolError(
                    f"the temporary folder {folder} is too full, with {format_size(free)} free and "
                    f"{format_size(self.temporary_bytes)} needed; "
                    "free some space or set TMPDIR to another folder"
                )
            in_folders.append((folder, self.temporary_bytes))
        if self.memory_bytes:
            self._require_memory(in_folders, remedy)

    def _require_disk(self, output: Path) -> None:
        needed, detail = self.disk_bytes, ""
        if self.temporary_bytes and _same_disk(output.parent, temporary := tempfile.gettempdir()):
            needed += self.temporary_bytes
            detail = f", {format_size(self.temporary_bytes)} of it in {temporary} (TMPDIR)"
        if needed > (free := shutil.disk_usage(output.parent).free):
            raise ToolError(
                f"cannot write {output}: the disk is too full, with {format_size(free)} free and "
                f"{format_size(needed)} needed{detail}; free some space or choose another output"
            )

    def _require_memory(self, in_folders: list[tuple[Path, int]], remedy: str) -> None:
        needed, detail = self.memory_bytes, ""
        for folder, size in in_folders:
            if _is_in_memory(folder):
                needed += size
                detail += f", {format_size(size)} of it for files in {folder}, which is in memory"
        if needed > (free := available_memory()):
            raise ToolError(
                f"too little memory, with {format_size(free)} available and up to "
                f"{format_size(needed)} needed{detail}; {remedy}"
            )


def compared_states_bytes(hidden: int, tokens: int) -> int:
    """Two models' last hidden states in float32, for so many tokens and the built-in text."""
    return 2 * 4 * hidden * (tokens + _BUILT_IN_TOKENS)


def available_memory() -> int:
    """Free memory and swap, or the limit of the container or the process if that is lower."""
    import psutil

    if sys.platform == "darwin":  # it makes room by compressing other programs and growing its swap
        limits = [psutil.virtual_memory().total]
    else:
        limits = [psutil.virtual_memory().available + psutil.swap_memory().free]
    if _CGROUP_LIMIT.is_file() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
        limits.append(int(limit))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(addresses)
    return int(min(limits))


def _same_disk(first: Path, second: Path | str) -> bool:
    return first.stat().st_dev == Path(second).stat().st_dev


def _is_in_memory(folder: Path) -> bool:
    import psutil

    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    inside = folder.resolve()
    kinds = (mounts[path] for path in (inside, *inside.parents) if path in mounts)
    return next(kinds, None) == "tmpfs"
