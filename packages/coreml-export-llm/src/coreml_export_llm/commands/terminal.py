"""Answers on stdout, and a conversation's messages from a keyboard or a pipe.

Blank lines are skipped, and piped text is UTF-8.
"""

from __future__ import annotations

import io
import json
import signal
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TextIO

from coreml_export_llm.commands.generation import Chat
from manifest_common import ToolError, UsageError
from manifest_common.terminal import console

_PROMPT = ">>> "
_RESULT = "/result"


def show(pieces: Iterable[str]) -> None:
    for piece in pieces:
        _write(piece, sys.stdout)
    print(flush=True)


def _write(piece: str, stream: TextIO) -> None:
    if stream.isatty():  # a model's control characters must not steer the terminal
        piece = "".join(c if c in "\n\t" or c >= "\xa0" else console.printable(c) for c in piece)
    print(piece, end="", file=stream, flush=True)


def converse(chat: Chat, as_json: bool) -> None:
    """At a terminal, a message that fails is said to, and the talk goes on. A pipe ends there."""
    if sys.stdin is None:
        raise UsageError("chat reads its messages from stdin, which is closed")
    typed, talk = sys.stdin.isatty(), _Talk(chat, as_json)
    if chat.raw:
        console.note("No chat template is in use, so the model continues the text.")
    if typed:
        console.note("/reset starts again, Ctrl-C stops an answer, and Ctrl-D ends.")
    for line in _typed_lines() if typed else _piped_lines(chat):
        if line.strip() == "/exit":
            break
        if line.strip() and typed:
            talk.take_typed(line)
        elif line.strip():
            talk.take(line)
    if not typed:
        talk.require_all_results()


class _Talk:
    """Results are collected until each pending call has one."""

    def __init__(self, chat: Chat, as_json: bool) -> None:
        self._chat, self._as_json = chat, as_json
        self._results: list[str] = []
        self._thinking = False
        if not as_json:
            chat.on_thought = self._show_thought

    def take(self, line: str) -> None:
        chat = self._chat
        command, *rest = line.split(maxsplit=1)
        if line.strip() == "/reset":
            chat.reset()
            self._results = []
        elif command == _RESULT:
            self._results.append("".join(rest))
            if len(self._results) >= len(chat.pending_calls):
                results, self._results = self._results, []
                self._answer(chat.reply_to_results(results))
        else:
            self.require_all_results()
            self._answer(chat.reply(line))

    def take_typed(self, line: str) -> None:
        try:
            with _interruptible():
                self.take(line)
        except KeyboardInterrupt:
            print(json.dumps(vars(self._chat.last)) if self._as_json else "", flush=True)
        except ToolError as error:
            console.warn(str(error))

    def require_all_results(self) -> None:
        if self._results:
            name = self._chat.pending_calls[len(self._results)]["name"]
            raise UsageError(f"the call of {name!r} still has no {_RESULT} line")

    def _answer(self, pieces: Generator[str, None, None]) -> None:
        turn, self._thinking = self._chat.last, False
        with closing(pieces):
            for piece in pieces:
                if not self._as_json:
                    self._end_thought()
                    _write(piece, sys.stdout)
        self._end_thought()
        if self._as_json:
            print(json.dumps(vars(turn)), flush=True)
        else:
            lines = [""] if turn.text else []  # which is already shown
            lines += [json.dumps(call, ensure_ascii=False) for call in turn.tool_calls]
            show(["\n".join(lines)])
        self._remark()

    def _show_thought(self, piece: str) -> None:
        _write(piece if self._thinking else f"Thinking: {piece}", sys.stderr)
        self._thinking = True

    def _end_thought(self) -> None:
        if self._thinking:
            _write("\n", sys.stderr)
        self._thinking = False

    def _remark(self) -> None:
        turn, context = self._chat.last, self._chat.context
        if turn.dropped_turns:
            oldest = "turn" if turn.dropped_turns == 1 else f"{turn.dropped_turns} turns"
            console.note(f"Dropped the oldest {oldest}, to stay within {context} tokens.")
        if turn.unread_calls:
            console.warn("the answer holds a tool call that cannot be read; it is left in the text")
        if turn.tool_calls and sys.stdin.isatty():
            console.note(f"Answer each call, in order, with a line of {_RESULT} TEXT.")
        if turn.stop == "context":
            console.note(f"The context is full, at {context} tokens, so the answer was cut off.")
        elif turn.stop == "length":
            console.note(f"Cut off after {turn.new_tokens} tokens; --max-new-tokens sets that.")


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
