"""Running a command line: `--version`, `--debug`, signals, errors and exit codes."""

import atexit
import errno
import gc
import logging
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from manifest_common.disk.space import explain_no_room
from manifest_common.errors import ToolError
from manifest_common.terminal import console

_OS_ADVICE = {
    errno.ENOSPC: "the disk is full; free some space or write elsewhere",
    errno.EDQUOT: "the disk quota is used up; free some space or write elsewhere",
    errno.EROFS: "the file system is read-only; write elsewhere",
}


class _Stopped(BaseException):
    """A signal, raised so that clean-up runs. No `except Exception` can swallow it."""

    def __init__(self, number: int) -> None:
        self.number = number


def app_settings(description: str, *commands: str) -> dict[str, Any]:
    """Arguments for `typer.Typer`. Plain help is used because it prints three times as fast."""
    hint = "Use --version for the version, and --debug with any command for tracebacks."
    return {
        "help": description,
        "epilog": f"{examples(*commands)}\n\n{hint}" if commands else hint,
        "no_args_is_help": True,
        "rich_markup_mode": None,
        "pretty_exceptions_enable": False,
        "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 100},
    }


def examples(*commands: str) -> str:
    """A Typer `epilog` that lists commands, one a line."""
    return "\b\nExamples:\n" + "\n".join(f"  {command}" for command in commands)


def run(
    app: Callable[..., object],
    tool: str,
    argv: Sequence[str] | None = None,
    bar: console.Bar | None = None,
) -> int:
    """Call `app(args=..., prog_name=...)` and return the exit code. `bar` draws progress."""
    atexit.register(gc.freeze)  # collecting the frameworks' objects would add a second to the exit
    args = list(sys.argv[1:] if argv is None else argv)
    end = args.index("--") if "--" in args else len(args)
    debug = "--debug" in args[:end]
    args[:end] = [arg for arg in args[:end] if arg != "--debug"]
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as by the shell's >&-
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    try:
        with (
            _stop_on_signals(),
            console.on_stderr(bar),
            nullcontext() if debug else _quiet_dependencies(),
        ):
            if args[:1] == ["--version"]:
                from importlib.metadata import version

                print(tool, version(tool))
            else:
                try:
                    app(args=args, prog_name=tool)
                except SystemExit as done:
                    # Typer turns a closed pipe into exit code 1.
                    if isinstance(done.__context__, BrokenPipeError):
                        raise done.__context__ from None
                    if done.code:
                        return done.code if isinstance(done.code, int) else 1
            sys.stdout.flush()
    except BrokenPipeError:
        pass  # The reader of a stream of rows or text has all it wants.
    except _Stopped as stop:
        console.write_line(f"error: stopped by {signal.Signals(stop.number).name}", sys.stderr)
        return 128 + stop.number
    except Exception as error:
        if debug:
            console.write_line(traceback.format_exc().rstrip(), sys.stderr)
        message = " ".join(line.strip() for line in _explain(error).splitlines())
        console.write_line(f"error: {console.printable(message)}", sys.stderr)
        return error.exit_code if isinstance(error, ToolError) else 1
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python's own last flush would change the exit code to 120
                console.discard(stream)
    return 0


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """For a command that makes millions of objects and few cycles."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _explain(error: Exception) -> str:
    if isinstance(error, ToolError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    if full := explain_no_room(error):
        return full
    if isinstance(error, OSError) and error.errno and error.strerror:
        reason = _OS_ADVICE.get(error.errno, error.strerror.lower())
        return f"{error.filename}: {reason}" if error.filename else reason
    return f"unexpected {type(error).__name__}: {error} (--debug shows the traceback)"


@contextmanager
def _stop_on_signals() -> Iterator[None]:
    def stop(number: int, frame: FrameType | None) -> NoReturn:
        raise _Stopped(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


@contextmanager
def _quiet_dependencies() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        for name in () if sys.stderr.isatty() else ("HF_HUB_DISABLE_PROGRESS_BARS", "TQDM_DISABLE"):
            if name not in os.environ:
                os.environ[name] = "1"
                stack.callback(os.environ.pop, name, None)
        yield
