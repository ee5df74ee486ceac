"""How many of the original's tool calls a model still makes, without decoding either.

Both read the written call. If each of a model's top choices along it is the written token, greedy
decoding gives that call.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_run.measuring.scoring import targets
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row

_WORD = re.compile(r"\w")


@dataclass(frozen=True)
class Calls:
    """The original makes a call for `made` of the `prompts`, and the model for `kept` of those."""

    prompts: int
    made: int
    kept: int


class CallCounter:
    """`names` are the tools'. Each row's first answer is a call of one of them."""

    def __init__(self, tokenizer: ModelTokenizer, names: Sequence[str]) -> None:
        self._tokenizer, self._names = tokenizer, names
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
            if self._makes(call, original):
                made += 1
                kept += self._keeps(call, original, model)
        return Calls(len(rows), made, kept)

    def _makes(self, call: list[int], original: list[int]) -> bool:
        """It opens a call and names the tool. It may word the arguments in its own way."""
        for at in range(len(call)):
            # Llama opens with a marker that its template does not write.
            own_marker = at == 0 and original[at] in self._markers
            if not (own_marker or self._follows(original[at], call[at:])):
                return False
            if any(name in self._tokenizer.decode(call[: at + 1]) for name in self._names):
                return True
        return True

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
