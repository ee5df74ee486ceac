"""Fit a chat to what the model's template can show, and render it.

Tool calls that it skips become the turn's text, in the model's own tags or as bare JSON, and their
results one user turn. A template that insists on its own call ids, as Mistral's do, gets new ones.
Skipped reasoning goes before the answer, and a skipped system prompt before the first question. The
roles `developer` and `ipython` become `system` and `tool` for a template that does not name them.
If a message's text is still left out, the chat is a bad row.
"""

import functools
import unicodedata
from collections.abc import Sequence

from ckpt_run.records.chats import Chat, text_of
from ckpt_run.records.errors import BadRow
from ckpt_run.tokenizer.answers import ChatEncoder
from ckpt_run.tokenizer.chat import ChatTemplate, Message, RejectedChat, load_template
from ckpt_run.tokenizer.fitting import ChatFitter
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row, ToolError
from manifest_common.disk.files import StrPath

_NEWER_ROLES = {"developer": "system", "ipython": "tool"}


class ChatRenderer:
    def __init__(self, tokenizer: ModelTokenizer, override: StrPath | None) -> None:
        plain = load_template(tokenizer, override)
        self.available, self.used = plain is not None, False
        if plain:
            self._plain = _Renderer(tokenizer, plain)
            for_tools = load_template(tokenizer, override, name="tool_use")
            self._with_tools = _Renderer(tokenizer, for_tools) if for_tools else self._plain

    def render(self, chat: Chat) -> tuple[Row, list[str]]:
        """The whole chat with its answers marked, and the names of the changes made to fit it."""
        self.used = True
        try:
            return (self._with_tools if chat.tools else self._plain).render(chat)
        except RejectedChat as error:
            raise BadRow(str(error)) from error
        except ToolError as error:
            raise ToolError(f"{error}; --chat-template replaces it") from error


class _Renderer:
    def __init__(self, tokenizer: ModelTokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._fitter = ChatFitter(tokenizer, template)

    @functools.cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer, self._template)

    def _knows(self, role: str) -> bool:
        return f"'{role}'" in self._template.source or f'"{role}"' in self._template.source

    def render(self, chat: Chat) -> tuple[Row, list[str]]:
        notes = []
        messages = [{**message, "content": text_of(message)} for message in chat.messages]
        for message in messages:
            role = message["role"]
            if role in _NEWER_ROLES and not self._knows(role):
                message["role"] = _NEWER_ROLES[role]
        parts = (
            part for m in chat.messages if isinstance(m["content"], list) for part in m["content"]
        )
        if any(part["type"] != "text" for part in parts):
            notes.append("media_omitted")
        fits = {
            "reasoning_as_text": self._fitter.with_thoughts,
            "tool_turns_as_text": self._fitter.with_tool_turns,
            "call_ids_replaced": self._fitter.with_call_ids,
            "system_as_text": self._fitter.with_system,
        }
        shown: Sequence[Message] = messages
        for note, fit in fits.items():
            if (fitted := fit(shown)) != shown:
                notes.append(note)
                shown = fitted
        if chat.tools and not self._template.takes_tools:
            notes.append("tools_omitted")
        text = self._template.text(shown, tools=chat.tools)
        if not unicodedata.is_normalized("NFC", text):
            notes.append("decomposed_accents")
        return self._encoder.marked(text, shown, tools=chat.tools), notes
