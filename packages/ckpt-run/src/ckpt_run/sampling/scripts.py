"""What steers a row while the model writes it: how it opens, and where its turns change."""

import random
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from ckpt_run.tokenizer.chat import PROBE, RejectedChat, load_template
from ckpt_run.tokenizer.loading import ModelTokenizer

_QUESTION_TOKENS = 48
_SHORTEST_TURN = 4
# Left alone, a small model writes only the kinds of text that it finds easiest. Model-written.
_OPENINGS = (
    "Born in", "import", "The battle of", "BREAKING:", "\"I", "The album was released",
    "function", "The species was first described", "Dear", "In the 1987 season,", "Die", "Abstract",
    "The film stars", "#include", "The highway begins at", "Posted by", "La", "Chapter 3\n\n",
    "<div", "The church was built", "Shares of", "Ingredients:", "def", "El",
)  # fmt: skip
# Real text has names and terms that the model would never choose.
_SURPRISE = 0.04


@dataclass(frozen=True)
class Markers:
    """The template's ids before the first question, before an answer and before a question."""

    opening: list[int]
    to_answer: list[int]
    to_question: list[int]


class Script:
    """Plain text, after its opening."""

    def __init__(
        self, opening: list[int], surprises: random.Random | None, words: list[int]
    ) -> None:
        self.forced, self._random, self._words = deque(opening), surprises, words

    @property
    def may_stop(self) -> bool:
        return False

    def next(self, sampled: int) -> int:
        if self.forced:
            return self.forced.popleft()
        if self._random and self._random.random() < _SURPRISE:
            return self._random.choice(self._words)
        return sampled


class Chat(Script):
    """The model plays both parts, and the template's markers are put between them."""

    def __init__(self, markers: Markers, stops: Collection[int]) -> None:
        super().__init__(markers.opening, None, [])
        self._markers, self._stops = markers, stops
        self._asking, self._written = True, 0

    @property
    def may_stop(self) -> bool:
        return self._written >= _SHORTEST_TURN

    def next(self, sampled: int) -> int:
        if not self.forced:
            self._written += 1
            if sampled in self._stops or (self._asking and self._written > _QUESTION_TOKENS):
                self.forced += (
                    self._markers.to_answer if self._asking else self._markers.to_question
                )
                self._asking, self._written = not self._asking, 0
        return super().next(sampled)


def read_markers(tokenizer: ModelTokenizer, length: int) -> Markers | None:
    if (template := load_template(tokenizer)) is None:
        return None
    turns = [{"role": role, "content": PROBE} for role in ("user", "assistant", "user")]
    try:
        first = template.text(turns[:1], add_generation_prompt=True).split(PROBE)
        later = template.text(turns).split(PROBE)
    except RejectedChat:
        return None
    if (len(first), len(later)) != (2, 4):
        return None
    opening, to_answer, to_question = (tokenizer.encode(text) for text in (*first, later[2]))
    # A long system prompt must not crowd the conversation out.
    opening = opening[:1] + opening[1:][-(length // 3) :]
    return Markers(opening, to_answer, to_question) if opening else None


def make_scripts(
    tokenizer: ModelTokenizer,
    words: list[int],
    stops: Collection[int],
    count: int,
    length: int,
    seed: int,
) -> list[Script]:
    """Chats and plain texts in turn. `words` are the ids that stand for text."""
    markers, chance = read_markers(tokenizer, length), random.Random(seed)
    openings = chance.sample(_OPENINGS, len(_OPENINGS))
    scripts: list[Script] = []
    for number in range(count):
        if markers and number % 2:
            scripts.append(Chat(markers, stops))
            continue
        # Most vocabularies list their commonest tokens first.
        start = tokenizer.encode(openings.pop()) if openings else []
        start = start or [chance.choice(words[: max(len(words) // 8, 64)])]
        scripts.append(Script([*tokenizer.single.specials[0], *start], chance, words))
    return scripts
