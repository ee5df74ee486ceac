"""Part a reply into its thought, its tool calls and its text, also while it is being written."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpt_run.tokenizer.calls import Call, read_section
from ckpt_run.tokenizer.marks import CallMarks, Marks

_OPENS_BARE = {"json": "{", "python": "["}
_THROUGH_LAST_OBJECT = re.compile(r".*\}(?:\s*\])?(?=[^{}]*\Z)", re.DOTALL)


@dataclass
class Parts:
    """`unread_calls` counts marked sections that hold no well-formed call. They stay in `text`.

    `past_thought` is all that follows the thought, as it was written.
    """

    text: str = ""
    thought: str = ""
    calls: list[Call] = field(default_factory=list)
    unread_calls: int = 0
    past_thought: str = ""


class ReplyReader:
    def __init__(
        self,
        marks: Marks,
        tools: Sequence[Mapping[str, Any]] = (),
        response_template: Mapping[str, Any] | None = None,
    ) -> None:
        self.marks, self._has_tools, self._template = marks, bool(tools), response_template
        self._text_arguments = set(_text_arguments(tools))

    def opening(self, prompt: str) -> str:
        """The mark of a thought that the prompt has opened. Read the reply with this before it."""
        thought = self.marks.thought
        return thought.start if thought and prompt.rstrip().endswith(thought.start) else ""

    def read(self, reply: str, *, finished: bool = True) -> Parts:
        """Until it is finished, only what is certain: more of the reply can only add to that."""
        parts, marks = Parts(), self.marks.thought
        visible = reply.lstrip()
        if marks and visible.startswith(marks.start):
            thought, closed, reply = visible.removeprefix(marks.start).partition(marks.end)
            parts.thought = (thought if closed or finished else certain(thought, marks.end)).strip()
            reply = reply.lstrip()
        elif marks and not finished and marks.start.startswith(visible):
            return parts
        parts.past_thought = reply
        if self.marks.calls is None:
            parts.text = reply
        elif not self._read_bare(parts, self.marks.calls, finished):
            self._read_marked(parts, self.marks.calls, finished)
        return parts

    def _read_bare(self, parts: Parts, marks: CallMarks, finished: bool) -> bool:
        """Whether the reply is calls without marks, or may yet be."""
        visible = parts.past_thought.strip()
        if not (marks.bare and self._has_tools and visible.startswith(_OPENS_BARE[marks.format])):
            return False
        if finished and visible.endswith(("}", "]")):
            parts.calls = self._calls(visible, marks)
        return bool(parts.calls) or not finished

    def _read_marked(self, parts: Parts, marks: CallMarks, finished: bool) -> None:
        texts, rest = [""], parts.past_thought
        while marks.start and marks.start in rest:
            before, _, rest = rest.partition(marks.start)
            texts[-1] += before
            body, closing, rest = rest.partition(marks.end or marks.start)
            if not (closing or finished):
                break
            if not marks.end:
                closing, rest = "", closing + rest
                if marks.format != "python" and (found := _THROUGH_LAST_OBJECT.match(body)):
                    body, rest = found[0], body[found.end() :] + rest  # words may follow a call
            if calls := self._calls(marks.start + body + marks.end, marks):
                parts.calls += calls
                texts[-1] = texts[-1].rstrip()
                texts.append("")
                rest = rest.lstrip()
            else:
                parts.unread_calls += 1
                texts[-1] += marks.start + body + closing
        texts[-1] += rest if finished else certain(rest, marks.start)
        if not finished:  # a call may follow, and takes the space before it
            texts[-1] = texts[-1].rstrip()
        parts.text = "\n".join(filter(None, texts))

    def _calls(self, section: str, marks: CallMarks) -> list[Call]:
        return read_section(
            section,
            marks.format,
            text_arguments=self._text_arguments,
            response_template=self._template,
        )


def certain(text: str, mark: str) -> str:
    """Without an end that may be the beginning of `mark`."""
    places = range(max(0, len(text) - len(mark)), len(text) + 1)
    return text[: next(at for at in places if mark.startswith(text[at:]))]


def _text_arguments(tools: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    for function in (tool["function"] for tool in tools):
        for key, schema in function.get("parameters", {}).get("properties", {}).items():
            if isinstance(schema, Mapping) and schema.get("type") == "string":
                yield function["name"], key
