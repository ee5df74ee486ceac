"""How many of the original's tool calls a model still makes, without decoding either.

Both read the written call. If each of a model's top choices along it is the written token, greedy
decoding gives that call.

Where the four tools do not fit the context, each row lists only its own. Their shared prompt is run
once, except by a package without a state and by a checkpoint with recurrent layers.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_run.measuring.scoring import targets
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row

_FOLLOWED = 2 / 3
_WORD = re.compile(r"\w")


@dataclass(frozen=True)
class Calls:
    """The original makes a call for `made` of the `prompts`, and the model for `kept` of those."""

    prompts: int
    made: int
    kept: int


class CallCounter:
    """Each row's first answer is a call."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        self._stops = set(tokenizer.special_ids(tokenizer.vocab_size).eos)
        self._markers = tokenizer.backend.get_added_tokens_decoder().keys() - self._stops

    def count(
        self, rows: Sequence[Row], theirs: Sequence[list[int]], ours: Sequence[list[int]]
    ) -> Calls:
        """`theirs` and `ours` have each row's top choices at its scored positions."""
        made = kept = 0
        for row, original, model in zip(rows, theirs, ours, strict=True):
            start, stop = row.answers[0]
            call = targets(row)[: stop - start]
            if call and self._makes(call, original):
                made += 1
                kept += self._keeps(call, original, model)
        return Calls(len(rows), made, kept)

    def _makes(self, call: list[int], original: list[int]) -> bool:
        """It opens a call and follows most of this one, which it may word in its own way."""
        follows = [self._follows(original[at], call[at:]) for at in range(len(call))]
        # Llama opens with a marker that its template does not write.
        opens = follows[0] or original[0] in self._markers
        return opens and sum(follows) >= _FOLLOWED * len(call)

    def _keeps(self, call: list[int], original: list[int], model: list[int]) -> bool:
        """Each choice is the original's or the written one.

        Once the original has left the written call, its further doubts are about text that it
        would not have written, and do not count.
        """
        has_left = False
        for at in range(len(call)):
            leaves = not self._follows(original[at], call[at:])
            agrees = model[at] == original[at] or self._follows(model[at], call[at:])
            if not agrees and not (has_left and leaves):
                return False
            has_left |= leaves
        return True

    def _follows(self, choice: int, rest: list[int]) -> bool:
        """Whether a token goes on as `rest` does, but for spaces and how punctuation is split."""
        if choice == rest[0] or {choice, rest[0]} <= self._stops:
            return True
        if choice < 0 or {choice, rest[0]} & self._stops:
            return False
        chosen, written = self._squeezed([choice]), self._squeezed(rest[:1])
        if not chosen or (written and _WORD.search(chosen + written)):
            return chosen == written
        return self._squeezed(rest).startswith(chosen)

    def _squeezed(self, ids: list[int]) -> str:
        return "".join(self._tokenizer.decode(ids).split())
