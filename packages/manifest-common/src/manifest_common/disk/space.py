"""Which folder ran out of room. A file without a name cannot say."""

import errno
import shutil
import tempfile
from pathlib import Path

from manifest_common.errors import ToolError

_NEARLY_FULL = 2**16
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain_no_room(error: BaseException | None, output: Path | None = None) -> str | None:
    """The message for an error that a full disk caused, and None for any other."""
    # Native writers report a full disk in their own words, so ask the disks as well.
    if output and shutil.disk_usage(output.parent).free < _NEARLY_FULL:
        return f"cannot write {output}: the disk is full; free some space or choose another output"
    if isinstance(error, ToolError):
        return None
    temporary = tempfile.tempdir  # set by the first temporary file
    if temporary and shutil.disk_usage(temporary).free < _NEARLY_FULL:
        return f"the temporary folder {temporary} is full; free some space or set TMPDIR to another"
    if output and isinstance(error, OSError) and error.errno in _NO_ROOM:
        places = f"{output} or a temporary file in {temporary} (TMPDIR)" if temporary else output
        return f"cannot write {places}: the disk is full or a quota is reached; free some space"
    return None
