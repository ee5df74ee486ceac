"""Generate text from a saved bundle: a conversation, or its first turn alone."""

from __future__ import annotations

import math
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal

import coreml_run
from ckpt_run.asking.common import Backend, ComputeUnits
from ckpt_run.model.bundles import METADATA
from ckpt_run.running.following import shared_length
from ckpt_run.tokenizer.chat import load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_export_llm.commands import streaming
from coreml_export_llm.commands.choosing import Chooser
from coreml_export_llm.commands.stepping import Stepper, read_settings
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


class ContextFull(ToolError):
    """The message does not fit. The conversation is as it was."""


@dataclass
class Turn:
    """One answer. ``cached_tokens`` of the prompt's tokens were not run again."""

    text: str = ""
    stop: Literal["end", "length", "context", "interrupted"] = "interrupted"
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0


class Chat:
    """A conversation with a bundle. With ``raw``, or no chat template, it is one running text.

    Each turn renders all of ``messages`` again, and runs the tokens past those in the cache.
    """

    def __init__(
        self,
        bundle: StrPath,
        sampling: Sampling | None = None,
        *,
        system: str | None = None,
        raw: bool = False,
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
        self._template = None if raw else load_template(self._tokenizer)
        self.raw = self._template is None
        if self.raw and system is not None:
            raise UsageError("--system needs a chat template, and none is in use")
        self._opening = [] if system is None else [_message("system", system)]
        self._stops, self._closing = self._turn_ends()
        self._usual = DEFAULT_NEW_TOKENS if self.raw else DEFAULT_CHAT_TOKENS
        # Bad flags, and a template that takes no system message, are refused before anyone types.
        self._chooser([0])
        self._encode([*self._opening, _message("user", "?")], True)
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

    def reply(self, text: str) -> Generator[str, None, None]:
        """The answer to ``text``, piece by piece. If it is left early, the part so far is kept."""
        self._finish()
        messages = [*self.messages, _message("user", text)]
        self.require_room(text)
        prompt = self._encode(messages, True)
        if not prompt:
            raise UsageError("the prompt is empty")
        if len(prompt) > self.context:
            raise self._full(f"{len(prompt)} tokens")
        if max(prompt) >= self._metadata["logits_width"]:
            token = self._tokenizer.backend.id_to_token(max(prompt))
            raise ToolError(
                f"the prompt holds the token {token!r}, for which the model has no weights"
            )
        self.last = Turn(prompt_tokens=len(prompt))
        self._answering = self._answer(messages, prompt, self._chooser(prompt))
        return self._answering

    def require_room(self, text: str) -> None:
        """Refuse a message, or the start of one, that is too long even to tokenize."""
        if len(text) > self.most_characters:
            raise self._full(f"over {self.most_characters:,} characters")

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

    def _encode(self, messages: list[dict[str, str]], asking: bool) -> list[int]:
        if self._template:
            text = self._template.text(messages, add_generation_prompt=asking, today=True)
            return self._tokenizer.encode(text)  # it has its own BOS
        lines = (("\n" if m["role"] == "user" else "") + m["content"] for m in messages)
        return list(self._tokenizer.backend.encode("".join(lines).removeprefix("\n")).ids)

    def _answer(
        self, messages: list[dict[str, str]], prompt: list[int], chooser: Chooser
    ) -> Generator[str, None, None]:
        turn, ids = self.last, list(prompt)
        # What opens an answer is often rendered otherwise once the answer is past.
        lasting = shared_length(self._encode(messages, False), prompt[:-1])
        pieces = streaming.pieces(self._tokenizer, prompt, self._tokens(ids, lasting, chooser))
        try:
            for piece in streaming.before(self._closing, pieces) if self._closing else pieces:
                turn.text += piece
                yield piece
            if turn.stop == "interrupted":  # the closing text came before the tokens ran out
                turn.stop = "end"
        finally:
            turn.new_tokens = len(ids) - len(prompt)
            if turn.new_tokens or turn.stop == "end":
                said = turn.text
                # SentencePiece's space before a first word belongs to the template.
                if self._template and self._tokenizer.backend.decode(ids[len(prompt) :])[:1] != " ":
                    said = said.removeprefix(" ")
                self.messages = [*messages, _message("assistant", said)]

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
    backend: Backend = "torch",
    compute_units: ComputeUnits = "auto",
) -> Iterator[str]:
    """The answer to ``prompt``, piece by piece. With no chat template, its continuation."""
    once = Chat(
        bundle, sampling, system=system, raw=not chat, backend=backend, compute_units=compute_units
    )
    once._usual = DEFAULT_NEW_TOKENS
    return _noting_the_end(once, once.reply(prompt))


def _noting_the_end(chat: Chat, pieces: Iterator[str]) -> Iterator[str]:
    yield from pieces
    if chat.last.stop == "context":
        console.note(f"Stopped at the end of the {chat.context}-token context.")


def _message(role: str, text: str) -> dict[str, str]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(
            f"the {role} message is not valid UTF-8; check the terminal's or the file's encoding"
        ) from None
    return {"role": role, "content": text}
