"""When a model's answer is the expected one, and when it can no longer become that."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ckpt_run.tokenizer.calls import CALL_KEYS, CALL_TAG, ToolCall, parse_calls
from ckpt_run.tokenizer.marks import THOUGHTS

# In characters. They bound the decoding that one answer can cost.
LEAD_IN = 120  # of text before a call, beyond what the expected answer has
THOUGHT = 1000  # of thinking, beyond twice the expected thought
SHORT_TEXT = 200  # a longer text is not waited for after a thought that went another way
IDLE = 16  # of space or broken bytes in a run, beyond the expected answer's longest

_THOUGHT_START = re.compile("|".join(re.escape(marks.start) for marks in THOUGHTS))
_THOUGHT_END = re.compile("|".join(re.escape(marks.end) for marks in THOUGHTS))
_JSON_CALL = re.compile(r'\{\s*"(?:name|arguments|parameters)"')
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*("?)')
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_IDLE = re.compile(rf"[\s{_BROKEN}]+")


class Expected:
    """Calls are compared by name and parsed arguments, in any order and whatever text is beside
    them. Any other answer is compared as text. Thinking, and space at either end, do not count."""

    def __init__(self, text: str, response_template: Mapping[str, Any] | None = None) -> None:
        self.text, self._template = text, response_template
        thought, self._final = _split(text)
        self._starts_thinking = bool(thought) and not _THOUGHT_START.search(thought)
        self._longest_thought = 2 * len(thought) + THOUGHT
        self._longest_idle = max(map(len, _IDLE.findall(text)), default=0) + IDLE
        self.calls = sorted(parse_calls(self._final, response_template))
        self._tags = _tags_in(self._final)
        self._strings = {*CALL_KEYS, *_strings_of(self.calls)}

    def is_met_by(self, text: str) -> bool:
        _, final = _split(text)
        if not self.calls:
            return final == self._final
        # A call without its tags is one that no app would find.
        tagged = _tags_in(final) == self._tags
        return tagged and sorted(parse_calls(final, self._template)) == self.calls

    def may_follow(self, start: str) -> bool:
        """Whether an answer that begins so is worth decoding further."""
        if _idle_end(start) > self._longest_idle:
            return False
        thought, final = _split(start.rstrip(_BROKEN))  # a character may span tokens
        if not thought and "<think>".startswith(final):  # and so may a tag
            return True
        if not thought and (self._starts_thinking or _THOUGHT_START.match(final)):
            worth_waiting = bool(self.calls) or len(self._final) <= SHORT_TEXT
            return worth_waiting and len(final) <= self._longest_thought
        if not self.calls:
            return self._final.startswith(final)
        if self._call_start(final) > self._call_start(self._final) + LEAD_IN:
            return False
        if len(final) > 2 * len(self._final) + LEAD_IN:
            return False
        if _tags_in(final) - self._tags:
            return False
        if Counter(parse_calls(final, self._template)) - Counter(self.calls):
            return False
        return self._strings.issuperset(_closed_strings(final))

    def _call_start(self, text: str) -> int:
        """Where the first sign of a call is, or else the text's length."""
        signs = (CALL_TAG.search(text), _JSON_CALL.search(text))
        places = [sign.start() for sign in signs if sign]
        places += [text.index(call.name) for call in self.calls if call.name in text]
        return min(places, default=len(text))


def _split(text: str) -> tuple[str, str]:
    """The finished thought, if there is one, and the rest."""
    end = _THOUGHT_END.search(text)
    cut = end.end() if end else 0
    return text[:cut], text[cut:].strip()


def _idle_end(text: str) -> int:
    run = _IDLE.match(text[::-1])
    return run.end() if run else 0


def _tags_in(text: str) -> Counter[str]:
    """But for the one with which Llama may open a call, and which its template does not write."""
    return Counter(tag for tag in CALL_TAG.findall(text) if "python_tag" not in tag)


def _strings_of(calls: Sequence[ToolCall]) -> Iterator[str]:
    for call in calls:
        yield call.name
        yield from (json.loads(found[0]) for found in _JSON_STRING.finditer(call.arguments))


def _closed_strings(text: str) -> Iterator[str]:
    """The keys and values that are finished in the first call, if it is JSON."""
    opening = _JSON_CALL.search(text)
    if opening is None:
        return
    previous, depth, place = "", 0, opening.start()
    for found in _JSON_STRING.finditer(text, place):
        between, place = text[place : found.start()], found.end()
        depth += between.count("{") - between.count("}")
        if depth <= 0 or not found[1]:
            return
        with suppress(ValueError):
            string = json.loads(found[0])
            # An id is the model's to choose, and arguments may come as a string of JSON.
            if previous not in ("id", "tool_call_id", "arguments") or "{" in between:
                yield string
            previous = string
