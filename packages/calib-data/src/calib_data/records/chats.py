"""Bring the usual chat dialects to the one form that transformers' templates read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from calib_data.tally import BadRow

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    "function_call": "function_call",
    "system": "system",
    "developer": "developer",
    "ipython": "ipython",
}
_TEXT_PARTS = ("text", "input_text", "output_text")  # the last two are OpenAI's Responses API's
_SPELLINGS = ("role", "from", "content", "value", "text", "function_call")


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    role = value.get("role", value.get("from"))
    return isinstance(role, str) and role.lower() in _ROLES


def normalise(turns: Any, *, system: Any = None, tools: Any = None) -> Chat:
    turns = from_cell(turns)
    if not isinstance(turns, list | tuple):
        raise BadRow(f"a conversation is a list of messages, not {type(turns).__name__}")
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    if messages and isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return Chat(messages, _tools(tools))


def text_of(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def spoken(chat: Chat) -> list[str]:
    """The text of the user's and the assistant's turns."""
    return [text_of(m) for m in chat.messages if m["role"] in ("user", "assistant")]


def from_cell(value: Any) -> Any:
    """A table holds a list as JSON text, and a DataFrame holds it as an array."""
    if isinstance(value, str):
        try:
            return json.loads(value) if value.strip() else []
        except (ValueError, RecursionError):
            raise BadRow(f"expected a JSON list, found {value[:30]!r}") from None
    return value.tolist() if hasattr(value, "tolist") else value


def _present(mapping: Mapping[str, Any]) -> dict[str, Any]:
    # Arrow gives every message every key, with None for those it never had.
    return {key: value for key, value in mapping.items() if value is not None}


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, Mapping):
        raise BadRow(f"message {number} is not an object with a role and content")
    turn = _present(turn)
    written = turn.get("role", turn.get("from"))
    if (role := _ROLES.get(str(written).lower())) is None:
        raise BadRow(
            f"message {number} has the role {written!r}; expected system, user, assistant or tool"
        )
    content = turn.get("content", turn.get("value", turn.get("text")))
    calls = turn.get("tool_calls", turn.get("function_call"))
    if role == "function_call":
        role, calls, content = "assistant", content, None
    if content is None and not calls:
        raise BadRow(f"message {number} has no content")
    message = {"role": role, "content": _content(content, role, number)}
    message.update((key, value) for key, value in turn.items() if key not in _SPELLINGS)
    message.pop("tool_calls", None)
    if calls := _listed(calls):
        message["tool_calls"] = [_tool_call(call, number) for call in calls]
    return message


def _content(content: Any, role: str, number: int) -> str | list[dict[str, Any]]:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list | tuple) and all(map(_is_part, content)):
        return [_part(part) for part in content]
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise BadRow(f"the content of message {number} is neither text nor a list of typed parts")


def _part(part: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return _present(part) | ({"type": "text"} if part["type"] in _TEXT_PARTS else {})


def _is_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return isinstance(part, str)
    kind = part.get("type")
    return isinstance(part.get("text"), str) if kind in _TEXT_PARTS else isinstance(kind, str)


def _listed(value: Any) -> list[Any]:
    value = from_cell(value)
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _function(entry: Any, what: str) -> dict[str, Any]:
    """Wrap `{"name": ...}` as `{"type": "function", "function": {"name": ...}}`."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} has no function name")
    outer = {} if function is entry else _present(entry)
    return {"type": "function", **outer, "function": _present(function)}


def _tool_call(entry: Any, number: int) -> dict[str, Any]:
    call = _function(entry, f"a tool call in message {number}")
    # OpenAI stores arguments as JSON text, which a template would quote a second time.
    call["function"]["arguments"] = from_cell(call["function"].get("arguments")) or {}
    return call


def _tools(tools: Any) -> list[dict[str, Any]] | None:
    return [_function(tool, "a tool definition") for tool in _listed(tools)] or None
