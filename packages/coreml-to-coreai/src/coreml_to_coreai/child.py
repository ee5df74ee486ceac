"""Calling Core AI in another process, since it ends its own on a full disk or a bad graph."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from manifest_common import ToolError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SHOWN_CHARACTERS = 300


def require_core_ai() -> None:
    if find_spec("coreai") is None:
        raise ToolError(
            "coreai-core is not installed. It has wheels only for Linux on x86-64 with glibc "
            "2.34, and for macOS 26 on Apple silicon"
        )


def call(function: str, *arguments: object, doing: str, scratch: Path) -> Any:
    """The result of `module:name` in `translating`. Its temporary files go below `scratch`."""
    request = pickle.dumps((f"coreml_to_coreai.translating.{function}", arguments))
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        # The wheel's own runtime, which is the same on every machine, even where the OS has one.
        environment = os.environ | {"TMPDIR": folder, "USE_LOCAL_COREAI": "1"}
        environment.pop("USE_OS_COREAI", None)
        command = [sys.executable, "-P", "-m", __name__]
        done = subprocess.run(command, input=request, capture_output=True, env=environment)
    if done.returncode:
        raise _failure(done.returncode, done.stderr.decode(errors="replace"), doing)
    result = pickle.loads(done.stdout)
    if isinstance(result, ToolError):
        raise result
    return result


def _failure(code: int, printed: str, doing: str) -> Exception:
    for number in _NO_ROOM:
        if os.strerror(number) in printed:
            return OSError(number, os.strerror(number))
    if code == -signal.SIGKILL:
        cause = "it was killed, perhaps for want of memory"
    elif code < 0:
        cause = f"it crashed with {signal.Signals(-code).name}"
    else:
        cause = printed.strip().rpartition("\n")[2][:_SHOWN_CHARACTERS] or f"it exited with {code}"
    error = ToolError(f"Core AI failed while {doing}: {cause} (--debug shows what it printed)")
    error.add_note(printed)
    return error


def _serve() -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # native code prints too
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = resolve_name(function)(*arguments)
        except ToolError as error:
            result = error
        pickle.dump(result, answer)


if __name__ == "__main__":
    _serve()
