"""How a model marks its thought and its tool calls, learned from its template and its tokens."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpt_run.tokenizer.calls import CALL_TAG, FORMATS, read_section
from ckpt_run.tokenizer.chat import PROBE, REASONING_FIELDS, ChatTemplate, Message, RejectedChat
from ckpt_run.tokenizer.loading import ModelTokenizer


@dataclass(frozen=True)
class ThoughtMarks:
    start: str
    end: str


@dataclass(frozen=True)
class CallMarks:
    """With no `end`, calls run to the next `start`. `format` is a key of `FORMATS`, or `other`.

    `bare` calls have no marks, and are the whole reply. With `as_fields`, the template writes a
    message's `tool_calls`; without, they must stay in its text.
    """

    format: str
    start: str = ""
    end: str = ""
    bare: bool = False
    as_fields: bool = False


@dataclass(frozen=True)
class Marks:
    """`mark_token_ids` are the special tokens that a reply must keep to be read."""

    thought: ThoughtMarks | None = None
    calls: CallMarks | None = None
    mark_token_ids: tuple[int, ...] = ()


THOUGHTS = (
    ThoughtMarks("<think>", "</think>"),
    ThoughtMarks("[THINK]", "[/THINK]"),
    ThoughtMarks("<seed:think>", "</seed:think>"),
    ThoughtMarks("<mm:think>", "</mm:think>"),
    ThoughtMarks("<|channel>thought", "<channel|>"),
    ThoughtMarks("<|channel>", "<channel|>"),
    ThoughtMarks("<|channel|>analysis", "<|start|>assistant"),
)
# Of models whose template writes no calls itself.
_USUAL_CALLS = (
    CallMarks("json", "<tool_call>", "</tool_call>"),  # SmolLM3
    CallMarks("json", "<|tool_call|>", "<|/tool_call|>"),  # Phi-4
    CallMarks("json", "<|tool_call|>"),  # Granite 3
    CallMarks("python", "<|tool_call_start|>", "<|tool_call_end|>"),  # LFM2
)
_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may open a call with it, though its template does not
_RESULT_TAG = re.compile("response|result|output", re.IGNORECASE)
_TOOL, _ARGUMENTS = f"f{PROBE}", {"key": f"v{PROBE}"}
_QUESTION = {"role": "user", "content": f"?{PROBE}?"}


def read_marks(tokenizer: ModelTokenizer, template: ChatTemplate) -> Marks:
    """`template` is the one for chats with tools, if the model has two."""
    added = tokenizer.backend.get_added_tokens_decoder()
    tokens = [token.content for token in added.values() if token.content.strip()]
    known = [template.source, "\n".join(tokens)]
    thoughts = [*THOUGHTS, *(ThoughtMarks(*p) for p in _declared(tokenizer, *REASONING_FIELDS))]
    thought = next((t for t in thoughts if all(_in_any(known, m) for m in (t.start, t.end))), None)
    shown = thought.start + thought.end if thought else ""

    calls, sample = _written_calls(tokenizer, template, [t for t in tokens if t not in shown])
    if calls is None:
        declared = (CallMarks("other", *pair) for pair in _declared(tokenizer, "tool_calls"))
        usual = (c for c in _USUAL_CALLS if _in_any(known, c.start) and _in_any(known, c.end))
        calls = next(usual, None) or next(declared, None)
    if calls:
        shown += calls.start + calls.end + sample
    kept = (
        index
        for index, token in added.items()
        if token.special and (token.content in shown or CALL_TAG.fullmatch(token.content))
    )
    return Marks(thought, calls, tuple(sorted(kept)))


def _in_any(texts: list[str], mark: str) -> bool:
    return any(mark in text for text in texts)


def _declared(tokenizer: ModelTokenizer, *names: str) -> Iterator[tuple[str, str]]:
    """The marks that transformers' `response_template` gives to these fields of a message."""
    field: Any
    for name in names:
        field = tokenizer.config
        for key in ("response_template", "fields", name):
            field = field.get(key) if isinstance(field, Mapping) else None
        if isinstance(field, Mapping):
            start, end = field.get("open"), field.get("close")
            if isinstance(start, str) and isinstance(end, str) and start.strip() and end.strip():
                yield start.strip(), end.strip()


def _written_calls(
    tokenizer: ModelTokenizer, template: ChatTemplate, tokens: list[str]
) -> tuple[CallMarks | None, str]:
    """Have the template write a call, and see what it adds to a plain answer. Also that text."""
    text, as_fields = _answer(template, _calling(_ARGUMENTS)), True
    if _TOOL not in text:  # some take the arguments only as text
        text, as_fields = _answer(template, _calling(json.dumps(_ARGUMENTS))), False
    if _TOOL not in text:
        return None, ""
    plain = _answer(template, {"role": "assistant", "content": "."})
    own = sorted((token for token in tokens if token in text), key=len, reverse=True)
    tags = [
        tag
        for tag in re.finditer("|".join([CALL_TAG.pattern, *map(re.escape, own)]), text)
        if tag[0] not in plain and not _RESULT_TAG.search(tag[0])
    ]
    name_at = text.index(_TOOL)
    if not tags or tags[0].start() > name_at:
        return _bare_calls(text, tokens, as_fields), ""
    first, last = tags[0], tags[-1]
    end = last[0] if last.start() > text.rfind(_ARGUMENTS["key"]) else ""
    if end:
        section = text[first.start() : last.end()]
    else:
        section = text[first.start() :].partition(template.closing or "\0")[0]
    return CallMarks(_format(section), first[0], end, as_fields=as_fields), section


def _bare_calls(text: str, tokens: list[str], as_fields: bool) -> CallMarks:
    unread = CallMarks("other", as_fields=as_fields)
    written = re.search(rf'\{{\s*"\w+":.*{_TOOL}.*\}}|\[{_TOOL}\(.*\)\]', text, re.DOTALL)
    if written is None or (format := _format(written[0])) not in ("json", "python"):
        return unread
    start = _PYTHON_TAG if _PYTHON_TAG in tokens else ""
    return replace(unread, format=format, start=start, bare=True)


def _format(section: str) -> str:
    fitting = (name for name in FORMATS if read_section(section, name) == [(_TOOL, _ARGUMENTS)])
    format = next(fitting, "other")
    return "other" if format == "xml" and "<function=" not in section else format


def _calling(arguments: Any) -> Message:
    function = {"name": _TOOL, "arguments": arguments}
    call = {"id": "call00001", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _answer(template: ChatTemplate, message: Message) -> str:
    """What follows the question."""
    try:
        return template.text([_QUESTION, message]).rpartition(_QUESTION["content"])[2]
    except RejectedChat:
        return ""
