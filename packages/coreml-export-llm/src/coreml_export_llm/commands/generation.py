"""Generate text from a saved bundle: a conversation, or its first turn alone."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import coreml_run
from ckpt_run.abilities import read_abilities
from ckpt_run.asking.common import Backend, ComputeUnits
from ckpt_run.model.bundles import METADATA
from ckpt_run.running.following import shared_length
from ckpt_run.tokenizer.chat import ChatTemplate
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.marks import Marks, read_marks
from ckpt_run.tokenizer.replies import Parts, ReplyReader
from coreml_export_llm.commands import streaming
from coreml_export_llm.commands.choosing import Chooser
from coreml_export_llm.commands.stepping import Stepper, read_settings
from coreml_export_llm.commands.tools import Tools, read_tools
from coreml_export_llm.options import (
    DEFAULT_CHAT_TOKENS,
    DEFAULT_NEW_TOKENS,
    Sampling,
)
from manifest_common import ToolError, UsageError
from manifest_common.artifacts.inputs import resolve_path
from manifest_common.disk.files import StrPath
from manifest_common.model.source import ModelSource
from manifest_common.terminal import console

_LONGEST_TOKEN = 1024  # characters; a text too long even for such tokens is not tokenized
_ANSWER_SHARE = 4  # old turns make way for an answer of up to a quarter of the context

Message = dict[str, Any]


class ContextFull(ToolError):
    """The message does not fit. The conversation is as it was."""


@dataclass
class Turn:
    """One answer. ``cached_tokens`` of the prompt's tokens were not run again.

    Each of ``tool_calls`` has an ``id``, a ``name`` and ``arguments``. ``unread_calls`` counts
    those that could not be read, and so are still in ``text``.
    """

    text: str = ""
    stop: Literal["end", "length", "context", "interrupted"] = "interrupted"
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    dropped_turns: int = 0
    thought: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    unread_calls: int = 0


class Chat:
    """A conversation with a bundle. With ``raw``, or no chat template, it is one running text.

    Each turn renders all of ``messages`` again, and runs the tokens past those in the cache.
    ``on_thought`` gets each piece of a thought as it is written.
    """

    def __init__(
        self,
        bundle: StrPath,
        sampling: Sampling | None = None,
        *,
        system: str | None = None,
        raw: bool = False,
        tools: Tools | None = None,
        think: bool | None = None,
        on_thought: Callable[[str], object] | None = None,
        backend: Backend = "torch",
        compute_units: ComputeUnits = "auto",
    ) -> None:
        coreml_run.check_backend(backend, compute_units=compute_units)
        found = coreml_run.read_bundle(resolve_path(bundle))
        if found.tokenizer_dir is None:
            raise ToolError(
                f"{found.path} has no tokenizer folder; give a bundle that export wrote"
            )
        if found.metadata.get("interface") == "encoder":
            raise ToolError(f"{found.path} is an encoder; run it with `coreml-run predict`")
        self._metadata, self._sampling = found.metadata, sampling or Sampling()
        self._settings = read_settings(found.metadata, str(found.path / METADATA))
        self._tokenizer = ModelTokenizer(ModelSource(found.tokenizer_dir))
        self._tools = None if tools is None else read_tools(tools)
        self._think, self.on_thought = think, on_thought
        self._template, marks = (None, Marks()) if raw else self._template_and_marks()
        self.raw = self._template is None
        for flag, value in (("--system", system), ("--tools", tools), ("--think", think)):
            if self.raw and value is not None:
                raise UsageError(f"{flag} needs a chat template, and none is in use")
        declared = self._tokenizer.config.get("response_template")
        self._reader = ReplyReader(marks, self._tools or (), declared)
        self._opening = [] if system is None else [_message("system", system)]
        self._stops, self._closing = self._turn_ends()
        self._usual = DEFAULT_NEW_TOKENS if self.raw else DEFAULT_CHAT_TOKENS
        # Bad flags, and a template that takes no system message, are refused before anyone types.
        self._chooser([0])
        self._render([*self._opening, _message("user", "?")], True)
        session = coreml_run.Session(
            coreml_run.load(found.path, backend=backend, compute_units=compute_units)
        )
        self.context: int = min(found.metadata["sequence_length"], session.context)
        self.most_characters = self.context * _LONGEST_TOKEN
        self._stepper = Stepper(session, found.metadata)
        self._answering: Generator[str, None, None] | None = None
        self.reset()

    def reset(self) -> None:
        """Start again, with the system message alone."""
        self._finish()
        self.messages = list(self._opening)
        self.last = Turn()
        self.pending_calls: list[dict[str, Any]] = []
        self._calls_made = 0

    def reply(self, text: str) -> Generator[str, None, None]:
        """The answer's text, piece by piece. If it is left early, the part so far is kept."""
        self._finish()
        return self._ask([_message("user", text)])

    def reply_to_results(self, results: Sequence[str]) -> Generator[str, None, None]:
        """As ``reply``, for the result of each of ``pending_calls``, in their order."""
        self._finish()
        calls = self.pending_calls
        if isinstance(results, str) or not all(isinstance(text, str) for text in results):
            raise UsageError("give the results as a list of texts; json.dumps makes one of data")
        if not calls:
            raise UsageError("the last answer made no tool call, so it takes no result")
        if len(results) != len(calls):
            raise UsageError(
                f"each tool call takes one result: the last answer made {len(calls)}, "
                f"and {len(results)} came"
            )
        return self._ask(
            [
                _message("tool", text) | {"tool_call_id": call["id"], "name": call["name"]}
                for call, text in zip(calls, results, strict=True)
            ]
        )

    def require_room(self, text: str) -> None:
        """Refuse a message, or the start of one, that is too long even to tokenize."""
        if len(text) > self.most_characters:
            raise self._full(f"over {self.most_characters:,} characters")

    def _template_and_marks(self) -> tuple[ChatTemplate | None, Marks]:
        """From the tokenizer's files, since an older bundle's metadata does not have them."""
        can = read_abilities(self._tokenizer)
        if can.chat is None:
            return None, Marks()
        if self._tools and can.tools is None:
            raise UsageError("this model's chat template takes no tools; leave out --tools")
        if self._think is not None and not can.thinking:
            raise UsageError(
                "this model's chat template has no thinking switch; "
                "leave out --think and --no-think"
            )
        marks = read_marks(self._tokenizer, can.tools or can.chat)
        if self._tools and not (marks.calls and (marks.calls.start or marks.calls.bare)):
            console.warn("this model's marks for a call are unknown, so its calls stay in the text")
        return (can.tools if self._tools else can.chat), marks

    def _ask(self, new: list[Message]) -> Generator[str, None, None]:
        for message in new:
            self.require_room(message["content"])
        messages, prompt, dropped = self._fitting([*self.messages, *new])
        if not prompt:
            raise UsageError("the prompt is empty")
        if len(prompt) > self.context:
            raise self._full(f"{len(prompt)} tokens")
        if max(prompt) >= self._metadata["logits_width"]:
            token = self._tokenizer.backend.id_to_token(max(prompt))
            raise ToolError(
                f"the prompt holds the token {token!r}, for which the model has no weights"
            )
        self._answering = self._answer(messages, prompt, dropped, self._chooser(prompt))
        self.last = Turn(prompt_tokens=len(prompt))
        return self._answering

    def _fitting(self, messages: list[Message]) -> tuple[list[Message], list[int], int]:
        """Without as many of the oldest turns as the answer needs; their tokens; how many went."""
        wanted = self._sampling.max_new_tokens or self._settings.get("max_new_tokens", self._usual)
        room = self.context - min(wanted, self.context // _ANSWER_SHARE)
        starts = [at for at, message in enumerate(messages) if message["role"] == "user"]
        kept, dropped = messages, 0
        while len(prompt := self._encode(kept, True)) > room and dropped + 1 < len(starts):
            dropped += 1
            kept = messages[: starts[0]] + messages[starts[dropped] :]
        return kept, prompt, dropped

    def _finish(self) -> None:
        if self._answering:
            self._answering.close()

    def _full(self, size: str) -> ContextFull:
        return ContextFull(
            f"the context is full: the text has {size}, and the bundle takes {self.context} "
            "tokens; shorten it, or export with a larger --context"
        )

    def _turn_ends(self) -> tuple[list[int], str]:
        """The stop tokens, and the text that ends a turn where no one token does."""
        stops = list(self._metadata["eos_token_ids"])
        if self._template is None:
            return stops, ""
        if (token := self._tokenizer.end_of_turn) is None:
            return stops, self._template.closing
        # Release 0.1 did not record it.
        known = token in stops or token >= self._metadata["logits_width"]
        return stops if known else [*stops, token], ""

    def _chooser(self, prompt: list[int]) -> Chooser:
        return Chooser(self._settings, self._sampling, prompt, self._stops, self._usual)

    def _render(self, messages: list[Message], asking: bool) -> str:
        if self._template:
            return self._template.text(
                messages, asking, tools=self._tools, today=True, thinking=self._think
            )
        lines = (("\n" if m["role"] == "user" else "") + m["content"] for m in messages)
        return "".join(lines).removeprefix("\n")

    def _encode(self, messages: list[Message], asking: bool) -> list[int]:
        text = self._render(messages, asking)
        # A template writes its own BOS.
        return list(self._tokenizer.backend.encode(text, add_special_tokens=self.raw).ids)

    def _answer(
        self, messages: list[Message], prompt: list[int], dropped: int, chooser: Chooser
    ) -> Generator[str, None, None]:
        turn, ids, reader = self.last, list(prompt), self._reader
        # What opens an answer is often rendered otherwise once the answer is past.
        lasting = shared_length(self._encode(messages, False), prompt[:-1])
        tokens = self._tokens(ids, lasting, chooser)
        # SentencePiece drops the space before a first word, which only a running text must keep.
        before = prompt if self.raw else []
        pieces = streaming.pieces(self._tokenizer, before, tokens, reader.marks.mark_token_ids)
        written = reader.opening(self._render(messages, True))
        try:
            for piece in streaming.before(self._closing, pieces) if self._closing else pieces:
                written += piece
                yield from self._news(reader.read(written, finished=False))
            if turn.stop == "interrupted":  # the closing text came before the tokens ran out
                turn.stop = "end"
            yield from self._news(reader.read(written))
        finally:
            turn.new_tokens = len(ids) - len(prompt)
            if turn.new_tokens or turn.stop == "end":
                turn.dropped_turns = dropped
                self.messages = [*messages, self._close(reader.read(written))]

    def _news(self, parts: Parts) -> Iterator[str]:
        turn = self.last
        thought, text = parts.thought[len(turn.thought) :], parts.text[len(turn.text) :]
        turn.thought, turn.text = parts.thought, parts.text
        if thought and self.on_thought:
            self.on_thought(thought)
        if text:
            yield text

    def _close(self, parts: Parts) -> Message:
        """Complete ``last``, and give the answer as the history holds it."""
        turn, marks = self.last, self._reader.marks.calls
        turn.text, turn.thought, turn.unread_calls = parts.text, parts.thought, parts.unread_calls
        message: Message = {"role": "assistant", "content": parts.text}
        thinking = self._reader.marks.thought
        if thinking and parts.thought and not (parts.text or parts.calls):
            # Mistral's templates refuse an empty answer.
            message["content"] = thinking.start + parts.thought + thinking.end
        elif parts.thought:
            message["reasoning_content"] = parts.thought
        for name, arguments in parts.calls:
            self._calls_made += 1
            label = f"call{self._calls_made:05}"  # Mistral's templates want nine characters
            turn.tool_calls.append({"id": label, "name": name, "arguments": arguments})
            if marks and marks.as_fields:
                function = {"name": name, "arguments": copy.deepcopy(arguments)}
                call = {"id": label, "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            else:
                message["content"] = parts.past_thought.strip()
        self.pending_calls = list(turn.tool_calls)
        return message

    def _tokens(self, ids: list[int], lasting: int, chooser: Chooser) -> Iterator[int]:
        """Each is added to ``ids``, up to one that completes a stop string or comes too late."""
        turn, stepper = self.last, self._stepper
        strings = self._settings.get("stop_strings", [])
        strings = [strings] if isinstance(strings, str) else strings
        deadline = time.monotonic() + self._settings.get("max_time", math.inf)

        def strings_so_far() -> int:
            return sum(map(self._tokenizer.decode(ids).count, strings)) if strings else 0

        in_prompt, fed = strings_so_far(), stepper.fed
        scores = stepper.start(ids, lasting)
        turn.cached_tokens = max(0, len(ids) - (stepper.fed - fed))
        while (token := chooser.pick(ids, scores)) not in self._stops:
            ids.append(token)
            yield token
            if strings_so_far() > in_prompt:
                break
            if len(ids) - turn.prompt_tokens == chooser.new_tokens or time.monotonic() > deadline:
                turn.stop = "length"
                return
            if len(ids) > self.context:
                turn.stop = "context"
                return
            scores = stepper.scores(ids)
        turn.stop = "end"


def generate(
    bundle: StrPath,
    prompt: str,
    sampling: Sampling | None = None,
    *,
    system: str | None = None,
    chat: bool = True,
    think: bool | None = None,
    backend: Backend = "torch",
    compute_units: ComputeUnits = "auto",
) -> Iterator[str]:
    """The answer to ``prompt`` as it is written, with any thought and its marks, piece by piece.

    With no chat template, its continuation.
    """
    once = Chat(
        bundle,
        sampling,
        system=system,
        raw=not chat,
        think=think,
        backend=backend,
        compute_units=compute_units,
    )
    once._usual = DEFAULT_NEW_TOKENS
    once._reader = ReplyReader(replace(once._reader.marks, thought=None, calls=None))
    return _noting_the_end(once, once.reply(prompt))


def _noting_the_end(chat: Chat, pieces: Iterator[str]) -> Iterator[str]:
    yield from pieces
    if chat.last.stop == "context":
        console.note(f"Stopped at the end of the {chat.context}-token context.")


def _message(role: str, text: str) -> Message:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(
            f"the {role} message is not valid UTF-8; check the terminal's or the file's encoding"
        ) from None
    return {"role": role, "content": text}
