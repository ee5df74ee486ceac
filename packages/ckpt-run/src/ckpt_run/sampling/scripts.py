"""What steers a row while the model writes it: its lead, and where its turns change.

In a chat the model plays both parts. In plain text one token in 25 is replaced at random.
`decoding` draws the tokens from the top 200, at temperature 1.
"""

import random
from collections import deque
from collections.abc import Collection, Sequence

from ckpt_run.sampling.leads import Lead, Markers

_QUESTION_TOKENS = 48
_SHORTEST_TURN = 4
# Real text has names and terms that the model would never choose.
_SURPRISE = 0.04


class Script:
    """Plain text, after its opening."""

    def __init__(
        self, opening: list[int], surprises: random.Random | None, words: Sequence[int]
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

    def __init__(
        self, opening: list[int], markers: Markers, stops: Collection[int], asking: bool
    ) -> None:
        super().__init__(opening, None, [])
        self._markers, self._stops = markers, stops
        self._asking, self._written = asking, 0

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


def make_script(
    lead: Lead, words: Sequence[int], stops: Collection[int], chance: random.Random
) -> Script:
    """`words` are the ids that stand for text."""
    if lead.markers:
        return Chat(lead.ids, lead.markers, stops, lead.asking)
    return Script(lead.ids, chance, words)
