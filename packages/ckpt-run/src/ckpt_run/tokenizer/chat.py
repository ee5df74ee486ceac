"""Render chats with the model's own template.

This calls the sandboxed renderer behind `apply_chat_template`, because transformers' tokenizer
classes import torch wherever it is installed.
"""

import datetime
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import ToolError
from manifest_common.artifacts.inputs import resolve_path
from manifest_common.disk.files import StrPath, member

Message = Mapping[str, Any]

PROBE = "template_probe"
_DATE = datetime.datetime(2025, 1, 1)
# Some templates print today's date. This macro shadows the function that tells them.
_FIXED_DATE = (
    "{%- macro strftime_now(format) -%}{{ format"
    + "".join(f"|replace('%{c}', '{_DATE.strftime('%' + c)}')" for c in "YymdBbAaHIMSpjFT")
    + "|replace('%-d', '1')|replace('%-m', '1')|replace('%e', ' 1') }}{%- endmacro %}"
)
_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class RejectedChat(ToolError):
    """The template cannot render this conversation, though it may render others."""


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        self.source, self._tokens = source, tokens

    def text(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = False,
        *,
        tools: Any = None,
        today: bool = False,
    ) -> str:
        """The chat with its special tokens spelled out, so encode it without adding more.

        A template that prints the date gets a fixed one, unless `today` is set.
        """
        return self._render(messages, self._needs_parts, tools, add_generation_prompt, today)

    def shows(self, *messages: Message, tools: Any = None) -> bool:
        """Whether `PROBE` comes through. Templates silently skip what they do not know."""
        return self._shows(messages, self._needs_parts, tools)

    def _shows(self, messages: Sequence[Message], as_parts: bool, tools: Any = None) -> bool:
        try:
            return PROBE in self._render(messages, as_parts, tools)
        except RejectedChat:
            return False

    @functools.cached_property
    def _needs_parts(self) -> bool:
        chat = [{"role": "user", "content": PROBE}]
        return not self._shows(chat, as_parts=False) and self._shows(chat, as_parts=True)

    def _render(
        self,
        messages: Sequence[Message],
        as_parts: bool,
        tools: Any,
        prompt: bool = False,
        today: bool = False,
    ) -> str:
        import jinja2
        from transformers.utils.chat_template_utils import render_jinja_template

        dated = not today and "strftime_now" in self.source
        if as_parts:
            messages = [
                {**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages
            ]
        try:
            rendered, _ = render_jinja_template(
                [list(messages)],
                tools,
                chat_template=_FIXED_DATE + self.source if dated else self.source,
                add_generation_prompt=prompt,
                **self._tokens,
            )
        except (jinja2.TemplateSyntaxError, jinja2.exceptions.SecurityError) as error:
            raise ToolError(f"the chat template cannot be used: {error}") from error
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # a template can raise anything
            raise RejectedChat(f"the chat template rejects this conversation: {error}") from error
        return str(rendered[0])


def load_template(
    tokenizer: ModelTokenizer, override: StrPath | None = None, *, name: str = "default"
) -> ChatTemplate | None:
    """The `default` or `tool_use` template. A file wins over the config, as in transformers."""
    if override is not None:
        text = _read(resolve_path(override))
    elif (path := member(tokenizer.source.folder, _FILES[name])).is_file():
        text = _read(path)
    else:
        text = _stored(tokenizer).get(name, "")
    return ChatTemplate(text, tokenizer.named_tokens) if text or override else None


def _stored(tokenizer: ModelTokenizer) -> dict[str, str]:
    stored = tokenizer.config.get("chat_template") or (
        tokenizer.source.read_json("chat_template.json") or {}
    ).get("chat_template")
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return {"default": stored} if isinstance(stored, str) else stored or {}


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        raise ToolError(f"the chat template {path} is not UTF-8; save it as that") from None
