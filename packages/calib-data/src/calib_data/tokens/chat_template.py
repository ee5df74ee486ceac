"""Fit a chat to what the model's template can show, and render it."""

import functools
import json
from typing import Any

from calib_data.records.chats import Chat, Message, text_of
from calib_data.tally import BadRow
from ckpt_run.tokenizer.chat import PROBE, ChatTemplate, RejectedChat, load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import ToolError
from manifest_common.disk.files import StrPath

_NEWER_ROLES = {"developer": "system", "ipython": "tool"}
_QUESTION = {"role": "user", "content": "?"}
_CALL_ID = "call00001"  # Mistral's template insists on nine characters


class ChatRenderer:
    def __init__(self, tokenizer: ModelTokenizer, override: StrPath | None) -> None:
        plain = load_template(tokenizer, override)
        with_tools = plain and (load_template(tokenizer, override, name="tool_use") or plain)
        self._fitters = [_Fitter(template) for template in (plain, with_tools) if template]
        self.available, self.used = plain is not None, False

    def render(self, chat: Chat) -> tuple[str, list[str]]:
        """The text, and the names of the changes made to fit the chat to the template."""
        self.used = True
        try:
            return self._fitters[bool(chat.tools)].render(chat)
        except RejectedChat as error:
            raise BadRow(str(error)) from error
        except ToolError as error:
            raise ToolError(f"{error}; --chat-template replaces it") from error


class _Fitter:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def _knows(self, role: str) -> bool:
        return f"'{role}'" in self._template.source or f'"{role}"' in self._template.source

    def render(self, chat: Chat) -> tuple[str, list[str]]:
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
        if any("tool_calls" in m or m["role"] == "tool" for m in messages):
            fitted = [self._fit_tool_turn(message) for message in messages]
            if fitted != messages:
                notes.append("tool_turns_as_text")
            messages = fitted
        if chat.tools and not self._shows_tools:
            notes.append("tools_omitted")
        return self._template.text(messages, tools=chat.tools), notes

    def _fit_tool_turn(self, message: Message) -> Message:
        if "tool_calls" in message and not self._shows_calls:
            calls = (
                json.dumps(c["function"], ensure_ascii=False, default=str)
                for c in message["tool_calls"]
            )
            return {
                "role": "assistant",
                "content": "\n".join(filter(None, (message["content"], *calls))),
            }
        if message["role"] == "tool" and not self._shows_results:
            return {"role": "user", "content": message["content"]}
        return message

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return self._template.shows(_QUESTION, tools=[_tool(PROBE)])

    @functools.cached_property
    def _shows_calls(self) -> bool:
        return self._template.shows(_QUESTION, _call(PROBE), tools=[_tool("f")])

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


def _call(name: str) -> Message:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
