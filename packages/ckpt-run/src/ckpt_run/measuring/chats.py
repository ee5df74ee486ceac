"""The built-in chats as rows in a model's own template: plain, with thinking, and with tools."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from ckpt_run.tokenizer.answers import ChatEncoder
from ckpt_run.tokenizer.chat import ChatTemplate, RejectedChat
from ckpt_run.tokenizer.fitting import ChatFitter, call_id, calling
from ckpt_run.tokenizer.framing import first_tokens
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row
from manifest_common.terminal import console

Tool = Mapping[str, Any]


def plain_rows(
    tokenizer: ModelTokenizer, template: ChatTemplate, chats: Sequence[list[str]], size: int
) -> list[Row]:
    encoder, rows = ChatEncoder(tokenizer, template), []
    thinking = False if template.has_thinking_switch else None
    for turns in chats:
        roles = cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": text} for text in turns]
        try:
            rows.append(_fitted(encoder.row(messages, thinking=thinking), size))
        except RejectedChat:  # a template for another job, such as ranking
            return []
    return rows


def thinking_rows(
    tokenizer: ModelTokenizer, template: ChatTemplate, chats: Sequence[list[str]], size: int
) -> list[Row]:
    encoder, fitter, rows = ChatEncoder(tokenizer, template), ChatFitter(tokenizer, template), []
    try:
        for question, thought, text in chats:
            answer = {"role": "assistant", "content": text, "reasoning_content": thought}
            messages = fitter.with_thoughts([{"role": "user", "content": question}, answer])
            rows.append(_fitted(encoder.row(messages, thinking=True), size))
    except RejectedChat as error:
        console.warn(f"the total leaves out thinking: {error}")
        return []
    return rows


def _fitted(row: Row, size: int) -> Row:
    """A long system prompt must not crowd the answer out, so it loses all but its first token."""
    ids = row.input_ids
    if row.answers:
        skipped = max(0, row.answers[0][0] - max(size // 2, 1))
    else:
        skipped = max(0, len(ids) - size)
    ids = ids[:1] + ids[1 + skipped :]
    answers = tuple((start - skipped, stop - skipped) for start, stop in row.answers)
    return first_tokens(Row(ids, [1] * len(ids), answers=answers), size)


def tool_rows(
    tokenizer: ModelTokenizer, template: ChatTemplate, tools: Sequence[Tool], size: int
) -> list[Row]:
    """A question and its call in each row. Where all the tools do not fit, it lists only its own.

    A prompt is never cut, since the model would not make the call.
    """
    writer = _ToolChats(tokenizer, template)
    try:
        rows = [writer.row(tools, tool, call) for tool in tools for call in tool["calls"]]
        if max(map(_call_end, rows)) > size:
            rows = [writer.row([tool], tool, call) for tool in tools for call in tool["calls"]]
    except RejectedChat as error:
        console.warn(f"the total leaves out tool calls: {error}")
        return []
    if (needed := max(map(_call_end, rows))) > size:
        console.warn(
            f"the total leaves out tool calls: its chats need a context of {needed:,} tokens, "
            f"and this model takes {size:,}"
        )
        return []
    return [first_tokens(row, size) for row in rows]


def _call_end(row: Row) -> int:
    return row.answers[0][1]


class _ToolChats:
    def __init__(self, tokenizer: ModelTokenizer, template: ChatTemplate) -> None:
        self._encoder, self._fitter = (
            ChatEncoder(tokenizer, template),
            ChatFitter(tokenizer, template),
        )
        self._thinking = False if template.has_thinking_switch else None

    def row(self, listed: Sequence[Tool], tool: Tool, call: Mapping[str, Any]) -> Row:
        schemas = [_schema(each) for each in listed]
        question = {"role": "user", "content": call["question"]}
        messages = [question, calling({"name": tool["name"], "arguments": call["arguments"]})]
        if "result" in call:
            answered = {"name": tool["name"], "tool_call_id": call_id(1)}
            messages.append({"role": "tool", "content": call["result"], **answered})
            messages.append({"role": "assistant", "content": call["reply"]})
        shown = self._fitter.with_tool_turns(messages)
        row = self._encoder.row(shown, tools=schemas, thinking=self._thinking)
        if not row.answers:
            raise RejectedChat("the chat template does not show where a call begins")
        return row


def _schema(tool: Tool) -> Tool:
    """Several templates insist on a description of each parameter."""
    properties = {
        name: {"type": kind, "description": name} for name, kind in tool["parameters"].items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": tool["name"], "description": tool["description"], "parameters": parameters}
    return {"type": "function", "function": function}
