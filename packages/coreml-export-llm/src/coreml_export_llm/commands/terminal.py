"""Answers on stdout, and a conversation's messages from a keyboard or a pipe."""

from __future__ import annotations

import io
import json
import signal
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from coreml_export_llm.commands.generation import Chat, ContextFull
from manifest_common import ToolError, UsageError
from manifest_common.terminal import console

_PROMPT = ">>> "


def show(pieces: Iterable[str]) -> None:
    for piece in pieces:
        if sys.stdout.isatty():  # a model's control characters must not steer the terminal
            piece = "".join(
                c if c in "\n\t" or c >= "\xa0" else console.printable(c) for c in piece
            )
        print(piece, end="", flush=True)
    print(flush=True)


def converse(chat: Chat, as_json: bool) -> None:
    """At a terminal, a message that fails is said to, and the talk goes on. A pipe ends there."""
    if sys.stdin is None:
        raise UsageError("chat reads its messages from stdin, which is closed")
    typed = sys.stdin.isatty()
    if chat.raw:
        console.note("No chat template is in use, so the model continues the text.")
    if typed:
        console.note("/reset starts again, Ctrl-C stops an answer, and Ctrl-D ends.")
    for line in _typed_lines() if typed else _piped_lines(chat):
        if line.strip() == "/exit":
            return
        if line.strip() == "/reset":
            chat.reset()
        elif line.strip() and typed:
            _take_typed_turn(chat, line, as_json)
        elif line.strip():
            _take_turn(chat, line, as_json)


def _take_turn(chat: Chat, line: str, as_json: bool) -> None:
    with closing(chat.reply(line)) as pieces:
        if as_json:
            deque(pieces, maxlen=0)
        else:
            show(pieces)
    if as_json:
        print(json.dumps(vars(chat.last)), flush=True)
    if chat.last.stop == "context":
        console.note(f"The context is full, at {chat.context} tokens; /reset starts again.")
    elif chat.last.stop == "length":
        console.note(f"Cut off after {chat.last.new_tokens} tokens; --max-new-tokens sets that.")


def _take_typed_turn(chat: Chat, line: str, as_json: bool) -> None:
    try:
        with _interruptible():
            _take_turn(chat, line, as_json)
    except KeyboardInterrupt:
        print(json.dumps(vars(chat.last)) if as_json else "", flush=True)
    except ContextFull as error:
        console.warn(f"{error}; /reset starts again")
    except ToolError as error:
        console.warn(str(error))


@contextmanager
def _interruptible() -> Iterator[None]:
    """Elsewhere Ctrl-C ends the command."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    _decode_stdin(sys.stdin.encoding)
    while True:
        # `input` prompts on stdout, which may be a file that collects the answers.
        if not sys.stdout.isatty():
            print(_PROMPT, end="", file=sys.stderr, flush=True)
        try:
            yield input(_PROMPT if sys.stdout.isatty() else "")
        except EOFError:
            print(file=sys.stderr)
            return


def _piped_lines(chat: Chat) -> Iterator[str]:
    """A pipe may never end its line, so no more is read than a message can hold."""
    _decode_stdin("utf-8-sig")
    while line := sys.stdin.readline(chat.most_characters + 1):
        message = line.removesuffix("\n")
        chat.require_room(message)
        yield message


def _decode_stdin(encoding: str) -> None:
    """Bytes that are not text get as far as their message, which is then refused."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
