"""Bring the usual chat dialects to the one form that transformers' templates read."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt_run.records.errors import BadRow
from ckpt_run.tokenizer.chat import reasoning_of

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
_REASONING_PARTS = ("thinking", "reasoning")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_RESULT_PARTS = ("tool_result", "function_call_output")
_MEDIA_PARTS = (
    "image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url",
    "file", "input_file", "redacted_thinking",
)  # fmt: skip
_PART_KINDS = (*_TEXT_PARTS, *_REASONING_PARTS, *_CALL_PARTS, *_RESULT_PARTS, *_MEDIA_PARTS)
_SPELLINGS = ("role", "from", "content", "value", "text", "function_call")


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    role = value.get("role", value.get("from"))
    return isinstance(role, str) and role.strip().lower() in _ROLES


def normalise(turns: Any, *, system: Any = None, tools: Any = None) -> Chat:
    turns = from_cell(turns)
    if not isinstance(turns, list | tuple):
        raise BadRow(f"a conversation is a list of messages, not {type(turns).__name__}")
    messages = [m for number, turn in enumerate(turns, 1) for m in _messages(turn, number)]
    if messages and isinstance(system, str) and system.strip():
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif system.strip() not in text_of(messages[0]):
            _append(messages[0], system)
    return Chat(messages, _tools(tools))


def text_of(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def spoken(chat: Chat) -> list[str]:
    """The text of the user's and the assistant's turns."""
    return [text_of(m) for m in chat.messages if m["role"] in ("user", "assistant")]


def has_content(message: Message) -> bool:
    return bool(message["content"] or "tool_calls" in message or reasoning_of(message))


def joined(chat: Chat, joint: str) -> str:
    """The chat as plain text, with `joint` before each answer."""
    parts: list[str] = []
    for message in chat.messages:
        if parts:
            parts.append(joint if message["role"] == "assistant" else "\n\n")
        parts.append(text_of(message))
    return "".join(parts)


def add_text(chat: Chat, role: str, text: str) -> None:
    """Add to the first question or to the closing answer, or make that turn."""
    messages = chat.messages
    turns = messages if role == "user" else messages[-1:]
    if found := next((message for message in turns if message["role"] == role), None):
        _append(found, text)
    elif role == "user":
        has_system = bool(messages) and messages[0]["role"] == "system"
        messages.insert(1 if has_system else 0, {"role": role, "content": text})
    else:
        messages.append({"role": role, "content": text})


def _append(message: Message, text: str) -> None:
    content = message["content"]
    more = f"\n\n{text}" if text_of(message) else text
    message["content"] = content + (more if isinstance(content, str) else [_text_part(more)])


def rewrite(chat: Chat, change: Callable[[str], str]) -> None:
    for message in chat.messages:
        if isinstance(message["content"], str):
            message["content"] = change(message["content"])
        elif all(part["type"] == "text" for part in message["content"]):
            message["content"] = change(text_of(message))


def history(value: Any) -> list[Any]:
    """Earlier turns, which Alpaca-style files give as pairs of a question and its answer."""
    turns = []
    for item in _listed(None if isinstance(value, float) else value):
        item = item.tolist() if hasattr(item, "tolist") else item
        if isinstance(item, list | tuple) and len(item) == 2:
            turns += [
                {"role": "user", "content": item[0]},
                {"role": "assistant", "content": item[1]},
            ]
        else:
            turns.append(item)
    return turns


def repeats_prompt(prompt: list[Any], answer: list[Any]) -> bool:
    """Some preference files give each answer as a whole conversation."""
    asked, whole = (
        [text_of(m).strip() for m in normalise(turns).messages if m["role"] != "assistant"]
        for turns in (prompt, answer)
    )
    return bool(asked) and all(text in whole for text in asked)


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


def _messages(turn: Any, number: int) -> list[Message]:
    """One message, after the tool results that it holds as parts."""
    if not isinstance(turn, Mapping):
        raise BadRow(f"message {number} is not an object with a role and content")
    turn = _present(turn)
    written = turn.get("role", turn.get("from"))
    if (role := _ROLES.get(str(written).strip().lower())) is None:
        raise BadRow(
            f"message {number} has the role {written!r}; expected system, user, assistant or tool"
        )
    content = turn.get("content", turn.get("value", turn.get("text")))
    calls = turn.get("tool_calls", turn.get("function_call"))
    if role == "function_call":
        role, calls, content = "assistant", content, None
    if content is None and not calls and not reasoning_of(turn):
        raise BadRow(f"message {number} has no content")
    message = {"role": role, "content": _content(content, role, number)}
    message.update((key, value) for key, value in turn.items() if key not in _SPELLINGS)
    message["tool_calls"] = _listed(calls)
    results = _lift_parts(message, number) if isinstance(message["content"], list) else []
    if calls := message.pop("tool_calls"):
        message["tool_calls"] = [_tool_call(call, number) for call in calls]
    return [*results, message] if has_content(message) or not results else results


def _content(content: Any, role: str, number: int) -> str | list[dict[str, Any]]:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content.tolist() if hasattr(content, "tolist") else content
    if isinstance(parts, list | tuple):
        parts = [_text_part(part) if isinstance(part, str) else part for part in parts]
        kinds = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
        unknown = [kind for kind in kinds if kind not in _PART_KINDS]
        if not unknown:
            return [_present(part) for part in parts]
        if role != "tool" and isinstance(unknown[0], str):
            raise BadRow(
                f"message {number} has a part of the unknown type {unknown[0]!r}; "
                "rewrite it as a part of type text"
            )
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise BadRow(f"the content of message {number} is neither text nor a list of typed parts")


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _lift_parts(message: Message, number: int) -> list[Message]:
    """Leave only text and media in the content: templates look for the rest beside it."""
    kept, results = [], []
    for part in message["content"]:
        kind = part["type"]
        value = next(
            (part[k] for k in (kind, "text", "value", "content", "output") if k in part), None
        )
        if kind in _CALL_PARTS:
            call = part if value is None else from_cell(value)
            if isinstance(call, Mapping) and "function" not in call:
                arguments = call.get("arguments", call.get("input"))
                function = {"name": call.get("name"), "arguments": arguments}
                call = {"id": part.get("id", part.get("call_id")), "function": function}
            message["tool_calls"].append(
                {**call, "type": "function"} if isinstance(call, Mapping) else call
            )
        elif kind in _RESULT_PARTS:
            answers = part.get("tool_use_id", part.get("call_id"))
            result = {
                "role": "tool",
                "content": "" if value is None else value,
                "tool_call_id": answers,
            }
            results += _messages(result, number)
        elif kind in _MEDIA_PARTS:
            kept.append(part)
        elif not isinstance(value, str):
            raise BadRow(f"a part of type {kind!r} in message {number} has no text")
        elif kind in _REASONING_PARTS:
            message["reasoning_content"] = "\n\n".join(filter(None, (reasoning_of(message), value)))
        else:
            kept.append(part | _text_part(value))
    message["content"] = kept or ""
    return results


def _listed(value: Any) -> list[Any]:
    value = from_cell(value)
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value else []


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
    given = (call["function"].get(key) for key in ("arguments", "parameters", "args", "input"))
    call["function"]["arguments"] = from_cell(next(filter(None, given), None)) or {}
    return call


def _tools(tools: Any) -> list[dict[str, Any]] | None:
    return [_function(tool, "a tool definition") for tool in _listed(tools)] or None
