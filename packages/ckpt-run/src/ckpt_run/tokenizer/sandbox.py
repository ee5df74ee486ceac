"""Run a chat template in the `renderer` process, under limits."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from manifest_common import ToolError

# For one chat. A long chat gets more of each, in step with its size.
MAX_SECONDS = 3.0
MAX_MEMORY = 512 << 20
MAX_CHARACTERS = 1 << 20


class RejectedChat(ToolError):
    """The template cannot render this conversation, though it may render others."""


class _Renderer:
    """One process serves every template. It starts on first use, and again after a failure."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: str) -> list[str]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = subprocess.Popen(
                    [sys.executable, "-P", str(Path(__file__).with_name("renderer.py"))],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                )
            process, answer = self._process, b""
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(request.encode() + b"\n")
                    process.stdin.flush()
                    answer = process.stdout.readline()
                if answer.endswith(b"\n"):
                    return list(json.loads(answer))
                if process.wait() > 0:
                    raise ToolError("cannot run chat templates; check that jinja2 is installed")
                return ["over", ""]
            finally:
                if not answer:  # or a late answer would be taken for the next request's
                    self.stop()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


_RENDERER = _Renderer()
atexit.register(_RENDERER.stop)
os.register_at_fork(after_in_child=_RENDERER.forget)


def render(source: str, variables: Mapping[str, Any], *, today: bool = False) -> str:
    data = json.dumps(variables, default=_plain)
    request = {
        "source": source,
        "today": today,
        "seconds": MAX_SECONDS * (1 + len(data) / (1 << 20)),
        "memory": MAX_MEMORY + 32 * len(data),
        "characters": MAX_CHARACTERS + 8 * len(data),
    }
    outcome, text = _RENDERER.ask(f'{json.dumps(request)[:-1]}, "variables": {data}}}')
    if outcome == "rejected":
        raise RejectedChat(f"the chat template rejects this conversation: {text}")
    if outcome == "over":
        text = (
            f"one chat takes it over the limit of {MAX_SECONDS:g} s, {MAX_MEMORY >> 20} MiB "
            f"or {MAX_CHARACTERS:,} characters"
        )
    if outcome != "text":
        raise ToolError(f"the chat template cannot be used: {text}")
    return text


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
