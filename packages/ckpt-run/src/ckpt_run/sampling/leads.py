"""The written start of each row. Left alone, a small model writes gibberish and never calls a tool.

The rows cover what the model is for. A chat with tools is written whole, since a call comes only
after hundreds of tokens, which would be slow to decode.
"""

import json
import random
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import chain, cycle, islice, repeat, zip_longest
from typing import Any, TypeVar

from ckpt_run.abilities import Abilities
from ckpt_run.tokenizer.answers import ChatEncoder
from ckpt_run.tokenizer.chat import PROBE, ChatTemplate, Message, RejectedChat
from ckpt_run.tokenizer.fitting import ChatFitter
from ckpt_run.tokenizer.loading import ModelTokenizer

Item = TypeVar("Item")

# The rows' kinds, over and over: plain texts and chats in turn. Where the model is not made for a
# kind, or its text is used up, the row is an ordinary one.
_TEXT_KINDS = ("passage", "foreign prose", "code", "prose", "passage", "prose")
_CHAT_KINDS = ("tools", "thought", "foreign question", "tools", "question", "hard question")


@dataclass(frozen=True)
class Markers:
    """The template's ids before the first question, before an answer and before a question."""

    opening: list[int]
    to_answer: list[int]
    to_question: list[int]


@dataclass(frozen=True)
class Lead:
    """A chat has `markers`. Its ids end inside an answer or, if `asking`, inside a question."""

    ids: list[int]
    markers: Markers | None = None
    asking: bool = False


class Leads:
    """For rows of `length` tokens. A written chat may be longer, up to `longest`."""

    def __init__(
        self, tokenizer: ModelTokenizer, abilities: Abilities, length: int, longest: int, seed: int
    ) -> None:
        self._tokenizer, self._abilities = tokenizer, abilities
        self._length, self._longest = length, longest
        self._room = max(1, 2 * length // 3)  # the rest of a row is the model's to write
        self._chance = random.Random(seed)
        self._texts = read_texts("leads.toml")
        self._markers = self._read_markers(abilities.chat) if abilities.chat else None

    def take(self, count: int, words: Sequence[int]) -> list[Lead]:
        """`words` are the ids that stand for text."""
        texts = self._plain_texts(words)
        if self._markers is None:
            return list(islice(texts, count))
        in_turn = chain.from_iterable(zip(texts, self._chats(self._markers), strict=True))
        return list(islice(in_turn, count))

    def _plain_texts(self, words: Sequence[int]) -> Iterator[Lead]:
        kinds = {
            "prose": self._passages(self._shuffled(self._texts["prose"])),
            "code": self._passages(self._shuffled(self._texts["code"])),
            "foreign prose": self._passages(self._foreign("passages", self._abilities.languages)),
        }
        kinds["passage"] = self._passages(self._shuffled(self._texts["passages"]), self._length)
        spare = chain(kinds["prose"], self._passages(self._shuffled(self._texts["openings"])))
        # Most vocabularies list their commonest tokens first.
        common = words[: max(len(words) // 8, 64)]
        start = self._tokenizer.single.specials[0]
        for kind in cycle(_TEXT_KINDS):
            lead = next(chain(kinds[kind], spare), None)
            yield lead or Lead([*start, self._chance.choice(common)][: self._length])

    def _chats(self, markers: Markers) -> Iterator[Lead]:
        abilities = self._abilities
        questions = iter(self._shuffled(self._texts["questions"]))
        # The other way round, so that few rows still reach every language.
        foreign = self._foreign("questions", abilities.languages[::-1])
        kinds = {"foreign question": self._prompts([text] for text in foreign)}
        if abilities.tools:
            chats = self._shuffled(read_texts("tool_chats.toml")["chats"])
            kinds["tools"] = self._whole_chats(abilities.tools, map(_tool_chat, chats), False)
        if abilities.chat and abilities.thinking:
            thoughts = map(_thinking_chat, self._shuffled(self._texts["thoughts"]))
            kinds["thought"] = self._whole_chats(abilities.chat, thoughts, True)
            kinds["hard question"] = self._prompts(questions, thinking=True)
        unled = Lead(self._ending(markers.opening, self._length // 3), markers, asking=True)
        ordinary = chain(self._prompts(questions), repeat(unled))
        for kind in cycle(_CHAT_KINDS):
            yield next(chain(kinds.get(kind, ()), ordinary))

    def _passages(self, texts: Iterable[str], room: int | None = None) -> Iterator[Lead]:
        start = self._tokenizer.single.specials[0]
        for text in texts:
            if ids := self._tokenizer.encode(text):
                yield Lead([*start, *ids][: room or self._room])

    def _prompts(self, prompts: Iterable[list[str]], thinking: bool = False) -> Iterator[Lead]:
        """Each is a question, after its system prompt if it has one."""
        assert self._abilities.chat
        for *system, question in prompts:
            messages = [_message("system", text) for text in system] + [_message("user", question)]
            try:
                text = self._abilities.chat.text(messages, True, thinking=self._switch(thinking))
            except RejectedChat:
                continue
            yield Lead(self._ending(self._tokenizer.encode(text), self._room), self._markers)

    def _whole_chats(
        self, template: ChatTemplate, chats: Iterable[tuple[list[Message], Any]], thinking: bool
    ) -> Iterator[Lead]:
        """Each is its messages and its tools."""
        encoder = ChatEncoder(self._tokenizer, template)
        fitter = ChatFitter(self._tokenizer, template)
        fit = fitter.with_thoughts if thinking else fitter.with_tool_turns
        for messages, tools in chats:
            try:
                row = encoder.row(fit(messages), tools=tools, thinking=self._switch(thinking))
            except RejectedChat:
                continue
            if not row.answers:
                continue
            # What does not fit is taken from the start first, so that the row reaches its call.
            calling = ["tool_calls" in turn for turn in messages if turn["role"] == "assistant"]
            starts = (span[0] for span, calls in zip(row.answers, calling, strict=False) if calls)
            start, end = next(starts, row.answers[0][0]), row.answers[-1][1]
            if end < self._length:  # the model goes on, and ends the turn itself
                end -= 1
            room = max(self._longest - (end - start), self._longest // 3)
            ids = self._ending(row.input_ids[:start], room) + row.input_ids[start:end]
            yield Lead(ids[: self._longest], self._markers)

    def _read_markers(self, template: ChatTemplate) -> Markers | None:
        turns = [_message(role, PROBE) for role in ("user", "assistant", "user")]
        try:
            first = template.text(turns[:1], True, thinking=self._switch(False)).split(PROBE)
            later = template.text(turns, thinking=self._switch(False)).split(PROBE)
        except RejectedChat:
            return None
        if (len(first), len(later)) != (2, 4):
            return None
        opening, to_answer, to_question = map(self._tokenizer.encode, (*first, later[2]))
        return Markers(opening, to_answer, to_question) if opening else None

    def _switch(self, thinking: bool) -> bool | None:
        return thinking if self._abilities.thinking else None

    def _foreign(self, key: str, languages: Sequence[str]) -> list[str]:
        """One text of each language, and then the next of each."""
        texts = [self._texts["languages"][code][key] for code in languages]
        return [text for some in zip_longest(*texts) for text in some if text]

    def _shuffled(self, items: Sequence[Item]) -> list[Item]:
        return self._chance.sample(items, len(items))

    @staticmethod
    def _ending(ids: list[int], most: int) -> list[int]:
        """The first token, on which attention rests, and the last ones."""
        skipped = max(0, len(ids) - max(most, 1))
        return ids[:1] + ids[1 + skipped :]


def read_texts(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(name).read_text("utf-8"))


def _message(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def _thinking_chat(written: Mapping[str, str]) -> tuple[list[Message], None]:
    answer = _message("assistant", written["answer"], reasoning_content=written["thought"])
    return [_message("user", written["question"]), answer], None


def _tool_chat(written: Mapping[str, Any]) -> tuple[list[Message], list[Any]]:
    messages = [_message("system", written["system"])] if "system" in written else []
    for turn in written["turns"]:
        if "calls" not in turn:
            ((role, text),) = turn.items()
            messages.append(_message(role, text))
            continue
        calls, results = [], []
        for number, call in enumerate(turn["calls"]):
            name, label = call["name"], f"call{len(messages):03}{number:02}"  # Mistral's has nine
            function = {"name": name, "arguments": call["arguments"]}
            calls.append({"id": label, "type": "function", "function": function})
            results.append(_message("tool", call["result"], name=name, tool_call_id=label))
        thought = {"reasoning_content": turn["thought"]} if "thought" in turn else {}
        messages += [_message("assistant", "", tool_calls=calls, **thought), *results]
    tools = [{"type": "function", "function": json.loads(tool)} for tool in written["tools"]]
    return messages, tools
