"""Render chats with the model's own template."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ckpt_run.tokenizer import sandbox
from ckpt_run.tokenizer.sandbox import RejectedChat as RejectedChat
from ckpt_run.tokenizer.settings import read_template
from manifest_common import ToolError
from manifest_common.artifacts.inputs import resolve_path
from manifest_common.disk.files import StrPath, member
from manifest_common.model.source import ModelSource

Message = Mapping[str, Any]

PROBE = "73914628505"  # digits, which no escaping or change of case touches
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_AS_PARTS = (
    "{% set typed = namespace(all=[]) %}{% for m in messages %}{% if m['content'] is string %}"
    "{% set parts = [{'type': 'text', 'text': m['content']}] %}"
    "{% set typed.all = typed.all + [{'role': m['role'], 'content': parts}] %}"
    "{% else %}{% set typed.all = typed.all + [m] %}{% endif %}{% endfor %}"
    "{% set messages = typed.all %}\n"  # the line break after a tag is not printed
)


def reasoning_of(message: Message) -> str:
    return next((t for f in REASONING_FIELDS if isinstance(t := message.get(f), str) and t), "")


def probe_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": name, "description": "f", "parameters": parameters}
    return {"type": "function", "function": function}


class TokenizerSettings(Protocol):
    """What a template needs of a tokenizer."""

    source: ModelSource
    named_tokens: dict[str, str]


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
        thinking: bool | None = None,
    ) -> str:
        """The chat with its special tokens spelled out, so encode it without adding more.

        A template that prints the date gets a fixed one, unless `today` is set. One that leaves
        out a message's text raises `RejectedChat`. `thinking` sets the template's switch.
        """

        def render(chat: Sequence[Message]) -> str:
            return self._render(
                chat, self.needs_parts, tools, add_generation_prompt, today, thinking
            )

        text = render(messages)
        absent = [at for at, m in enumerate(messages) if m["content"].strip() not in text]
        if absent:
            # A template may escape a text or strip its reasoning. It then still prints its end.
            marked = list(messages)
            for at in absent:
                marked[at] = {**marked[at], "content": f"{marked[at]['content']}{at}{PROBE}{at}."}
            shown = render(marked)
            for at in absent:
                if f"{at}{PROBE}{at}." not in shown:
                    raise RejectedChat(
                        f"the chat template leaves out text of message {at + 1} "
                        f"({messages[at]['role']})"
                    )
        return text

    def shows(self, *messages: Message, tools: Any = None) -> bool:
        """Whether `PROBE` comes through. Templates silently skip what they do not know."""
        return PROBE in self._attempt(messages, self.needs_parts, tools)

    @functools.cached_property
    def takes_tools(self) -> bool:
        return self.shows({"role": "user", "content": "?"}, tools=[probe_tool(PROBE)])

    @functools.cached_property
    def has_thinking_switch(self) -> bool:
        chat = [{"role": "user", "content": "?"}]
        try:
            return self.text(chat, True, thinking=True) != self.text(chat, True, thinking=False)
        except RejectedChat:
            return False

    def turn_endings(self) -> list[str]:
        """What follows an answer at the end of a chat, and what follows it before a question."""
        question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": PROBE}
        chats = [question, answer], [question, answer, {"role": "user", "content": PROBE}]
        texts = (self._attempt(chat, self.needs_parts) for chat in chats)
        return [text.split(PROBE)[1] for text in texts if PROBE in text]

    @property
    def closing(self) -> str:
        """The first visible text after an answer. It ends a turn where no one token does."""
        return next(filter(None, map(str.rstrip, self.turn_endings())), "")

    def _attempt(self, messages: Sequence[Message], as_parts: bool, tools: Any = None) -> str:
        try:
            return self._render(messages, as_parts, tools)
        except RejectedChat:
            return ""

    @functools.cached_property
    def needs_parts(self) -> bool:
        """Whether it reads a message's content as a list of typed parts, and not as text."""
        chat = [{"role": "user", "content": PROBE}]
        if PROBE in self._attempt(chat, False):
            return False
        text = self._attempt(chat, True)
        return PROBE in text and "'type': 'text'" not in text

    @property
    def source_for_text(self) -> str:
        """For a client that sends each content as text, which a template of parts would drop."""
        return _AS_PARTS + self.source if self.needs_parts else self.source

    def _render(
        self,
        messages: Sequence[Message],
        as_parts: bool,
        tools: Any,
        prompt: bool = False,
        today: bool = False,
        thinking: bool | None = None,
    ) -> str:
        chat = [dict(message) for message in messages]
        for message in chat:
            if as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            # Templates read it under either name.
            if thought := next(filter(None, map(message.get, REASONING_FIELDS)), None):
                message["reasoning_content"] = thought
                message.setdefault("thinking", thought)
        variables = {"messages": chat, "tools": tools, "add_generation_prompt": prompt}
        if thinking is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, thinking)
        return sandbox.render(
            self.source, {**self._tokens, "documents": None, **variables}, today=today
        )


def load_template(
    tokenizer: TokenizerSettings, override: StrPath | None = None, *, name: str = "default"
) -> ChatTemplate | None:
    """The `default` or `tool_use` template. A file wins over the config, as in transformers."""
    if override is not None:
        text = read_template(resolve_path(override))
    elif (path := member(tokenizer.source.folder, template_file(name))).is_file():
        text = read_template(path)
    else:
        text = stored_templates(tokenizer.source).get(name, "")
    return ChatTemplate(text, tokenizer.named_tokens) if text or override else None


def template_file(name: str) -> str:
    return "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"


def stored_templates(source: ModelSource) -> dict[str, str]:
    """By name, the templates in the tokenizer's config, or else in the processor's file."""
    stored = None
    for file in ("tokenizer_config.json", "chat_template.json"):
        stored = stored or (source.read_json(file) or {}).get("chat_template")
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    named = {"default": stored} if isinstance(stored, str) else stored or {}
    if not isinstance(named, dict) or not all(isinstance(text, str) for text in named.values()):
        raise ToolError(
            f"{source.name}: chat_template must be text, "
            'or a list of {"name": ..., "template": ...}'
        )
    return named
