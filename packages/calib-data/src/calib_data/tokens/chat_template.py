"""Render chats with the model's own template.

This is the one module that touches transformers. It calls the sandboxed renderer behind
`apply_chat_template`, because the tokenizer classes import torch wherever it is installed.
"""

import datetime
import functools
import json
from pathlib import Path
from typing import Any

from calib_data.records.chats import Chat, Message, text_of
from calib_data.tally import BadRow
from calib_data.tokens.tokenizer import ModelTokenizer
from manifest_common import ToolError
from manifest_common.artifacts import inputs
from manifest_common.disk.files import StrPath, member

_DATE = datetime.datetime(2025, 1, 1)
# Some templates print today's date. This macro shadows the function that tells them.
_FIXED_DATE = (
    "{%- macro strftime_now(format) -%}{{ format"
    + "".join(f"|replace('%{c}', '{_DATE.strftime('%' + c)}')" for c in "YymdBbAaHIMSpjFT")
    + "|replace('%-d', '1')|replace('%-m', '1')|replace('%e', ' 1') }}{%- endmacro %}"
)
_MARK = "calibration_probe"
_NEWER_ROLES = {"developer": "system", "ipython": "tool"}


def load_templates(tokenizer: ModelTokenizer, override: StrPath | None) -> dict[str, str]:
    """The templates by name. A file of its own wins over the config, as in transformers."""
    if override is not None:
        return {"default": _read(inputs.resolve_path(override))}
    source = tokenizer.source
    files = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    paths = {name: member(source.folder, file) for name, file in files.items()}
    found = {name: _read(path) for name, path in paths.items() if path.is_file()}
    stored = tokenizer.config.get("chat_template") or (
        source.read_json("chat_template.json") or {}
    ).get("chat_template")
    if isinstance(stored, list):
        stored = {entry["name"]: entry["template"] for entry in stored}
    templates = ({"default": stored} if isinstance(stored, str) else stored or {}) | found
    return templates if "default" in templates else {}


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        raise ToolError(f"the chat template {path} is not UTF-8; save it as that") from None


class ChatRenderer:
    def __init__(self, templates: dict[str, str], tokenizer: ModelTokenizer) -> None:
        self._by_name = {name: _Template(text, tokenizer) for name, text in templates.items()}
        self.used = False

    def render(self, chat: Chat) -> tuple[str, list[str]]:
        """The text, and the names of the changes made to fit the chat to the template."""
        self.used = True
        name = "tool_use" if chat.tools and "tool_use" in self._by_name else "default"
        return self._by_name[name].render(chat)


class _Template:
    """Templates silently skip what they do not know, so each ability is tried before it is used."""

    def __init__(self, text: str, tokenizer: ModelTokenizer) -> None:
        self._text = _FIXED_DATE + text if "strftime_now" in text else text
        self._tokenizer = tokenizer

    def _knows(self, role: str) -> bool:
        return f"'{role}'" in self._text or f'"{role}"' in self._text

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
        return self._apply(messages, chat.tools, as_parts=self._needs_parts), notes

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

    def _apply(self, messages: list[Message], tools: Any, *, as_parts: bool) -> str:
        import jinja2
        from transformers.utils.chat_template_utils import render_jinja_template

        if as_parts:
            messages = [
                {**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages
            ]
        try:
            rendered, _ = render_jinja_template(
                [messages], tools, chat_template=self._text, **self._tokenizer.named_tokens
            )
        except (jinja2.TemplateSyntaxError, jinja2.exceptions.SecurityError) as error:
            raise ToolError(
                f"the chat template cannot be used: {error}; --chat-template replaces it"
            ) from error
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # a template can raise anything
            raise BadRow(f"the chat template rejects this conversation: {error}") from error
        return str(rendered[0])

    def _shows(self, *turns: Message, tools: Any = None, as_parts: bool | None = None) -> bool:
        as_parts = self._needs_parts if as_parts is None else as_parts
        try:
            return _MARK in self._apply(list(turns), tools, as_parts=as_parts)
        except BadRow:
            return False

    @functools.cached_property
    def _needs_parts(self) -> bool:
        turn = {"role": "user", "content": _MARK}
        return not self._shows(turn, as_parts=False) and self._shows(turn, as_parts=True)

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return self._shows(_QUESTION, tools=[_tool(_MARK)])

    @functools.cached_property
    def _shows_calls(self) -> bool:
        return self._shows(_QUESTION, _call(_MARK), tools=[_tool("f")])

    @functools.cached_property
    def _shows_results(self) -> bool:
        result = {"role": "tool", "content": _MARK, "name": "f", "tool_call_id": _CALL_ID}
        return self._shows(_QUESTION, _call("f"), result, tools=[_tool("f")])


_QUESTION = {"role": "user", "content": "?"}
_CALL_ID = "call00001"  # Mistral's template insists on nine characters


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []}
    return {
        "type": "function",
        "function": {"name": name, "description": "f", "parameters": parameters},
    }


def _call(name: str) -> Message:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
