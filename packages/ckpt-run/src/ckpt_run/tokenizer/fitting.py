"""Rewrite what a chat template would skip or reject, so that the model still reads it."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count, groupby
from typing import Any

from ckpt_run.tokenizer.chat import (
    PROBE,
    REASONING_FIELDS,
    ChatTemplate,
    Message,
    probe_tool,
    reasoning_of,
)
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.marks import CallMarks, Marks, ThoughtMarks, read_marks

_QUESTION = {"role": "user", "content": "?"}


def calling(*functions: Mapping[str, Any]) -> Message:
    """An answer of calls, each a `name` with its `arguments`."""
    calls = [
        {"type": "function", "id": call_id(number), "function": function}
        for number, function in enumerate(functions, 1)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine letters or digits


class ChatFitter:
    """Each method returns a chat as it is if the template can show it. Every `content` is text."""

    def __init__(self, tokenizer: ModelTokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._call_shapes: dict[tuple[bool, bool], bool] = {}

    def with_system(self, messages: Sequence[Message]) -> list[Message]:
        """The system prompt goes before the first question."""
        if [m["role"] for m in messages[:2]] != ["system", "user"] or self._shows_system:
            return list(messages)
        system, first, *later = messages
        return [{**first, "content": _together(system["content"], first["content"])}, *later]

    def with_thoughts(self, messages: Sequence[Message]) -> list[Message]:
        """A thought goes before its answer, between the model's marks if it has any."""
        return [
            self._thought_as_text(message)
            if reasoning_of(message) and not self._shows_thoughts
            else message
            for message in messages
        ]

    def with_tool_turns(self, messages: Sequence[Message]) -> list[Message]:
        """Calls become the answer's text, and their results one question."""
        fitted: list[Message] = []
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results and not self._shows_results:
                results = "\n".join(message["content"] for message in run)
                fitted.append({"role": "user", "content": results})
            else:
                fitted += map(self._calls_as_text, run)
        return fitted

    def with_call_ids(self, messages: Sequence[Message]) -> list[Message]:
        """For a template that insists on its own kind of id. A result without one goes by order."""
        if not any("tool_calls" in message for message in messages) or not self._insists_on_ids:
            return list(messages)
        ids = map(call_id, count(1))
        fitted: list[Message] = []
        waiting: list[tuple[Any, str]] = []  # the given id and the new one
        for message in messages:
            changes: dict[str, Any] = {}
            if calls := message.get("tool_calls"):
                waiting = [(call.get("id"), next(ids)) for call in calls]
                pairs = zip(calls, waiting, strict=True)
                changes["tool_calls"] = [{**call, "id": new} for call, (_, new) in pairs]
            elif message["role"] == "tool" and waiting:
                given, answered = [old for old, _ in waiting], message.get("tool_call_id")
                at = given.index(answered) if answered in given else 0
                changes["tool_call_id"] = waiting.pop(at)[1]
            fitted.append({**message, **changes})
        return fitted

    def _thought_as_text(self, message: Message) -> Message:
        thought, text = reasoning_of(message), message["content"]
        plain = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        if marks := self._thought_marks:
            return plain | {"content": f"{marks.start}\n{thought}\n{marks.end}\n{text}"}
        return plain | {"content": _together(thought, text)}

    def _calls_as_text(self, message: Message) -> Message:
        if "tool_calls" not in message or self._shows_calls(message):
            return message
        calls = _written([call["function"] for call in message["tool_calls"]], self._marks.calls)
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        return plain | {"content": "\n".join(filter(None, (message["content"], calls)))}

    def _shows_calls(self, message: Message) -> bool:
        """Some templates show one call only, or drop the text beside a call."""
        has_text, several = bool(message["content"].strip()), len(message["tool_calls"]) > 1
        shape = has_text, several
        if shape not in self._call_shapes:
            turns = [_call("x", PROBE) if several else _call(PROBE)]
            if has_text:
                turns.append({**_call("x"), "content": PROBE})
            self._call_shapes[shape] = all(map(self._shows, turns))
        return self._call_shapes[shape]

    def _shows(self, *turns: Message) -> bool:
        return self._template.shows(_QUESTION, *turns, tools=[probe_tool("f")])

    @cached_property
    def _marks(self) -> Marks:
        return read_marks(self._tokenizer, self._template)

    @cached_property
    def _thought_marks(self) -> ThoughtMarks | None:
        """None too where the template strips what stands between them."""
        if marks := self._marks.thought:
            answer = {"role": "assistant", "content": f"{marks.start}{PROBE}{marks.end}!"}
            return marks if self._template.shows(_QUESTION, answer) else None
        return None

    @cached_property
    def _shows_system(self) -> bool:
        return self._template.shows({"role": "system", "content": PROBE}, _QUESTION)

    @cached_property
    def _shows_thoughts(self) -> bool:
        answer = {"role": "assistant", "content": "!", "reasoning_content": PROBE}
        return self._template.shows(_QUESTION, answer)

    @cached_property
    def _shows_results(self) -> bool:
        result = {"role": "tool", "content": PROBE, "name": "f", "tool_call_id": call_id(1)}
        return self._shows(_call("f"), result)

    @cached_property
    def _insists_on_ids(self) -> bool:
        own = _call(PROBE)
        other = {**own, "tool_calls": [{**own["tool_calls"][0], "id": "call_1"}]}
        return self._shows(own) and not self._shows(other)


def _written(functions: Sequence[Mapping[str, Any]], marks: CallMarks | None) -> str:
    """As the model writes calls where its template leaves that to it, or else as bare JSON."""
    objects = [json.dumps(function, ensure_ascii=False, default=str) for function in functions]
    if marks is None or marks.as_fields or marks.bare or marks.format not in ("json", "python"):
        return "\n".join(objects)
    if marks.start == "<tool_call>":  # the one pair of marks that goes around each call
        return "\n".join(f"{marks.start}\n{each}\n{marks.end}" for each in objects)
    if marks.format == "python" and all(isinstance(f["arguments"], Mapping) for f in functions):
        objects = list(map(_in_python, functions))
    return f"{marks.start}[{', '.join(objects)}]{marks.end}"


def _in_python(function: Mapping[str, Any]) -> str:
    arguments = (
        f"{key}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
        for key, value in function["arguments"].items()
    )
    return f"{function['name']}({', '.join(arguments)})"


def _call(*values: str) -> Message:
    return calling(*({"name": "f", "arguments": {"a": value}} for value in values))


def _together(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
