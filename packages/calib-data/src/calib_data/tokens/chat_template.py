"""Fit a chat to what the model's template can show, and render it."""

import functools
import json
import unicodedata
from typing import Any

from ckpt_run.records.chats import Chat, Message, reasoning_of, text_of
from ckpt_run.records.errors import BadRow
from ckpt_run.tokenizer.answers import ChatEncoder
from ckpt_run.tokenizer.chat import (
    PROBE,
    REASONING_FIELDS,
    ChatTemplate,
    RejectedChat,
    load_template,
)
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row, ToolError
from manifest_common.disk.files import StrPath

_NEWER_ROLES = {"developer": "system", "ipython": "tool"}
_QUESTION = {"role": "user", "content": "?"}
_CALL_ID = "call00001"  # Mistral's template insists on nine characters


class ChatRenderer:
    def __init__(self, tokenizer: ModelTokenizer, override: StrPath | None) -> None:
        plain = load_template(tokenizer, override)
        self.available, self.used = plain is not None, False
        if plain:
            self._plain = _Fitter(tokenizer, plain)
            for_tools = load_template(tokenizer, override, name="tool_use")
            self._with_tools = _Fitter(tokenizer, for_tools) if for_tools else self._plain

    def render(self, chat: Chat) -> tuple[Row, list[str]]:
        """The whole chat with its answers marked, and the names of the changes made to fit it."""
        self.used = True
        try:
            fitter = self._with_tools if chat.tools else self._plain
            return fitter.render(chat)
        except RejectedChat as error:
            raise BadRow(str(error)) from error
        except ToolError as error:
            raise ToolError(f"{error}; --chat-template replaces it") from error


class _Fitter:
    def __init__(self, tokenizer: ModelTokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._call_shapes: dict[tuple[bool, bool], bool] = {}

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
            "reasoning_as_text": self._fit_reasoning,
            "tool_turns_as_text": self._fit_tool_turn,
        }
        for note, fit in fits.items():
            if (fitted := [fit(message) for message in messages]) != messages:
                notes.append(note)
                messages = fitted
        if [m["role"] for m in messages[:2]] == ["system", "user"] and not self._shows_system:
            notes.append("system_as_text")
            system, first, *later = messages
            messages = [first | {"content": _together(system["content"], first["content"])}, *later]
        if chat.tools and not self._shows_tools:
            notes.append("tools_omitted")
        text = self._template.text(messages, tools=chat.tools)
        if not unicodedata.is_normalized("NFC", text):
            notes.append("decomposed_accents")
        return self._encoder.marked(text, messages, tools=chat.tools), notes

    def _fit_reasoning(self, message: Message) -> Message:
        if not (thought := reasoning_of(message)) or self._shows_reasoning:
            return message
        plain = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        return plain | {"content": _together(thought, message["content"])}

    def _fit_tool_turn(self, message: Message) -> Message:
        if "tool_calls" in message and not self._shows_calls(message):
            calls = (
                json.dumps(c["function"], ensure_ascii=False, default=str)
                for c in message["tool_calls"]
            )
            text = "\n".join(filter(None, (message["content"], *calls)))
            return {k: v for k, v in message.items() if k != "tool_calls"} | {"content": text}
        if message["role"] == "tool" and not self._shows_results:
            return {"role": "user", "content": message["content"]}
        return message

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return self._template.shows(_QUESTION, tools=[_tool(PROBE)])

    @functools.cached_property
    def _shows_system(self) -> bool:
        return self._template.shows({"role": "system", "content": PROBE}, _QUESTION)

    @functools.cached_property
    def _shows_reasoning(self) -> bool:
        answer = {"role": "assistant", "content": "!", "reasoning_content": PROBE}
        return self._template.shows(_QUESTION, answer)

    def _shows_calls(self, message: Message) -> bool:
        """Some templates show one call only, or drop the text beside a call."""
        has_text, several = bool(message["content"].strip()), len(message["tool_calls"]) > 1
        shape = has_text, several
        if shape not in self._call_shapes:
            turns = [_call("x", PROBE) if several else _call(PROBE)]
            if has_text:
                turns.append(_call("x") | {"content": PROBE})
            self._call_shapes[shape] = all(
                self._template.shows(_QUESTION, turn, tools=[_tool("f")]) for turn in turns
            )
        return self._call_shapes[shape]

    @functools.cached_property
    def _shows_results(self) -> bool:
        result = {"role": "tool", "content": PROBE, "name": "f", "tool_call_id": _CALL_ID}
        return self._template.shows(_QUESTION, _call("f"), result, tools=[_tool("f")])


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []}
    return {
        "type": "function",
        "function": {"name": name, "description": "f", "parameters": parameters},
    }


def _call(*values: str) -> Message:
    functions = ({"name": "f", "arguments": {"a": value}} for value in values)
    calls = [{"type": "function", "id": _CALL_ID, "function": f} for f in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _together(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
