"""Loaded into a tool's process through PYTHONPATH, to stage a fault at an exact moment."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

# Modules that should look as if they were not installed.
sys.modules.update(dict.fromkeys(os.environ.get("FAULT_HIDE", "").split()))


def pause_once_written(gate):
    """Once staged bytes exist, create the file `gate` and wait until the test deletes it."""
    once = threading.Lock()

    def hook(event, arguments):
        if event == "open" and ".partial/new/" in (path := str(arguments[0])):
            staged = Path(path[: path.index(".partial/new/")] + ".partial/new").rglob("*")
            if any(p.is_file() and p.stat().st_size for p in staged) and once.acquire(False):
                gate.touch()
                while gate.exists():
                    time.sleep(0.01)

    sys.addaudithook(hook)


if "FAULT_GATE" in os.environ:
    # A test run started in the background inherits an ignored SIGINT, which the tools respect.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pause_once_written(Path(os.environ.pop("FAULT_GATE")))  # and not again in a child process
