"""A chat as a row that tells which tokens the assistant wrote.

Few templates have `{% generation %}`, and many rewrite earlier turns, so that a chat's start is not
the text of a shorter chat. So each answer is found from the message before it, which is tagged.
"""

import itertools
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

from ckpt_run.tokenizer.chat import PROBE, ChatTemplate, Message, RejectedChat
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.windows import encode_windows
from manifest_common import Row

_TAG = re.compile(rf"{PROBE}(\d{{9}}){PROBE}")


class ChatEncoder:
    def __init__(self, tokenizer: ModelTokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._stops = tokenizer.special_ids(tokenizer.vocab_size).eos
        # Some templates close an earlier answer with another token than the last one.
        self._closers = tokenizer.turn_closers(template)

    def row(
        self, messages: Sequence[Message], *, tools: Any = None, thinking: bool | None = None
    ) -> Row:
        """Each answer runs from the end of its generation prompt through its end-of-turn token.

        Every `content` must be text. Raises `RejectedChat`, as `ChatTemplate.text` does.
        """
        text = self._template.text(messages, tools=tools, thinking=thinking)
        return self.marked(text, messages, tools=tools, thinking=thinking)

    def marked(
        self,
        text: str,
        messages: Sequence[Message],
        *,
        tools: Any = None,
        thinking: bool | None = None,
    ) -> Row:
        """As `row`, for a chat that is already rendered as `text`."""
        ids: list[int] = []
        token_ends: list[int] = []
        for window, offsets in encode_windows(self._tokenizer.backend, text):
            ids += window.tolist()
            token_ends += offsets[:, 1].tolist()
        tagged = [_tagged(message, at) for at, message in enumerate(messages)]
        message_ends = _tag_places(self._attempt(tagged, False, tools, thinking), text)
        bounds = [*sorted(message_ends.values()), len(text)]
        answers: list[tuple[int, int]] = []
        for lead, turn in _turns(tagged):
            after = message_ends.get(turn.start - 1)
            if after is None:
                continue
            bound = bounds[min(bisect_right(bounds, after), len(bounds) - 1)]
            between = text[after:bound]
            opening = self._opening(lead, between, tools, thinking)
            if opening is None:
                continue
            start = bisect_right(token_ends, after + opening)
            size = self._through_stop(ids[start : bisect_right(token_ends, bound)], len(turn))
            if size is None:  # no token closes it, so it ends where it would as the last turn
                ending = [*lead, *messages[turn.start : turn.stop]]
                alone = _after_tags(self._attempt(ending, False, tools, thinking)) or ""
                size = bisect_right(token_ends, after + _shared(alone, between)) - start
            if size > 0:
                answers.append((start, start + size))
        return Row(ids, [1] * len(ids), answers=tuple(answers))

    def _opening(
        self, lead: list[Message], between: str, tools: Any, thinking: bool | None
    ) -> int | None:
        """How much of the text after a question is still the prompt."""
        switches = [thinking]
        if self._template.has_thinking_switch:
            # An empty thought is the prompt's, and earlier turns are written without one.
            switches = list(dict.fromkeys((thinking, None, False)))
        rendered = (self._prompt(lead, tools, switch) for switch in switches)
        prompts = [prompt for prompt in rendered if prompt is not None]
        if whole := [len(prompt) for prompt in prompts if between.startswith(prompt)]:
            return max(whole)
        return _shared(prompts[0], between) if prompts else None

    def _prompt(self, lead: list[Message], tools: Any, thinking: bool | None) -> str | None:
        if "add_generation_prompt" in self._template.source:
            return _after_tags(self._attempt(lead, True, tools, thinking))
        answered = [*lead, {"role": "assistant", "content": PROBE}]
        text = _after_tags(self._attempt(answered, False, tools, thinking))
        return text and text.partition(PROBE)[0]

    def _through_stop(self, ids: list[int], messages: int) -> int | None:
        """The number of tokens up to the one that closes the last of so many messages."""
        for closing in (self._stops, self._closers):
            if sizes := [size for size, token in enumerate(ids, 1) if token in closing]:
                return sizes[:messages][-1]
        return None

    def _attempt(
        self, messages: Sequence[Message], prompt: bool, tools: Any, thinking: bool | None
    ) -> str:
        try:
            return self._template.text(messages, prompt, tools=tools, thinking=thinking)
        except RejectedChat:
            return ""


def _tagged(message: Message, number: int) -> Message:
    """With a tag at the end of its text, inside any space that a template may trim."""
    if message["role"] == "assistant":
        return message
    content = message["content"]
    end = len(content.rstrip())
    return {**message, "content": f"{content[:end]}{PROBE}{number:09}{PROBE}{content[end:]}"}


def _tag_places(tagged: str, text: str) -> dict[int, int]:
    """By a message's number, where it ends in `text`, which was rendered without the tags."""
    bare = _TAG.sub("", tagged)
    # A tag may change what a template does with a message. The text on either side still agrees.
    same_start = len(text) if bare == text else _shared(bare, text)
    same_end = len(text) if bare == text else _shared(bare[::-1], text[::-1])
    places, removed = {}, 0
    for tag in _TAG.finditer(tagged):
        place = tag.start() - removed
        removed += len(tag[0])
        if place <= same_start:
            places[int(tag[1])] = place
        elif len(bare) - place <= same_end:
            places[int(tag[1])] = place + len(text) - len(bare)
    return places


def _turns(messages: Sequence[Message]) -> Iterator[tuple[list[Message], range]]:
    """Each run of the assistant's messages, after the shortest chat that can lead up to it."""
    question: list[Message] = []
    previous = range(0)
    runs = itertools.groupby(enumerate(messages), lambda item: item[1]["role"] == "assistant")
    for is_answer, run in runs:
        if not is_answer:
            continue
        numbers = [number for number, _ in run]
        turn = range(numbers[0], numbers[-1] + 1)
        lead = list(messages[previous.stop : turn.start])
        if lead and lead[0]["role"] not in ("system", "user"):  # results follow their calls
            lead = [*question, *messages[previous.start : previous.stop], *lead]
        question = [message for message in lead if message["role"] == "user"][-1:]
        previous = turn
        yield lead, turn


def _after_tags(text: str) -> str | None:
    pieces = _TAG.split(text)
    return pieces[-1] if len(pieces) > 1 else None


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix((one, other)))  # noqa: RUF071
