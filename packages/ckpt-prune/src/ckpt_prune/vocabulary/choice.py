"""Choose the tokens: what must stay, then what the rows use, then their scripts' likeliest."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from ckpt_prune.vocabulary.likelihood import likeliest
from ckpt_prune.vocabulary.pieces import Pieces
from ckpt_prune.vocabulary.scripts import COMMON, scripts_of
from ckpt_prune.vocabulary.usage import Usage
from manifest_common.errors import ToolError


@dataclass(frozen=True)
class Choice:
    """`required` counts what must stay, and `needed` that with all that the rows use."""

    kept: set[int]
    scripts: list[str]
    required: int
    needed: int


class Chooser:
    """`named` are the ids that the model's files name or write."""

    def __init__(self, pieces: Pieces, named: Iterable[int], budget: int | None) -> None:
        self._pieces, self._budget = pieces, budget
        self._named = self._with_parts([*named, *pieces.reserved()])

    def choose(self, usage: Usage) -> Choice:
        letters: Counter[str] = Counter()
        for character, script in scripts_of(usage.characters).items():
            letters[script] += usage.characters[character]
        del letters[COMMON]
        alphabets = self._alphabets(letters)
        kept = self._named.union(*alphabets.values())
        required = len(kept)
        if self._budget is not None and self._budget < required:
            parts = [f"{len(self._named):,} that are special or that the model's files use"]
            parts += [f"{len(ids - self._named):,} {name}" for name, ids in alphabets.items()]
            raise ToolError(
                f"--max-tokens must be at least {required:,}, for the tokens that have to stay: "
                + ", ".join(parts)
            )
        everything = kept | self._with_parts(usage.tokens)
        if self._budget is None:
            kept = everything
        else:
            self._fill(
                kept, sorted(usage.tokens, key=lambda i: (-usage.tokens[i], i)), self._budget
            )
            if len(kept) < self._budget:
                self._fill(kept, self._likeliest(letters, usage), self._budget)
        return Choice(kept, [name for name, _ in letters.most_common()], required, len(everything))

    def _with_parts(self, ids: Iterable[int]) -> set[int]:
        return set[int]().union(*map(self._pieces.with_parts, ids))

    def _fill(self, kept: set[int], wanted: Iterable[int], budget: int) -> None:
        for index in wanted:
            if len(kept) == budget:
                return
            if len(kept) + len(new := self._pieces.with_parts(index) - kept) <= budget:
                kept |= new

    def _alphabets(self, scripts: Iterable[str]) -> dict[str, set[int]]:
        """What spells any text of these scripts. With no unknown token, no character can go."""
        if self._pieces.bytes:
            return {"bytes": set(self._pieces.bytes)}
        found = defaultdict(set)
        for index, text in self._pieces.texts.items():
            if len(text) == 1:
                found[self._scripts[text]].add(index)
        names = [*scripts, COMMON] if self._pieces.has_unknown else list(found)
        return {
            "digits and signs" if name == COMMON else f"{name} characters": found[name]
            for name in names
        }

    def _likeliest(self, scripts: Iterable[str], usage: Usage) -> list[int]:
        allowed, texts = {*scripts, COMMON}, self._pieces.texts
        letters = {character for character, script in self._scripts.items() if script in allowed}
        inside = (index for index, text in texts.items() if letters.issuperset(text))
        return likeliest(texts, {i: self._pieces.log_chance(i) for i in inside}, usage.tokens)

    @cached_property
    def _scripts(self) -> dict[str, str]:
        return scripts_of("".join(self._pieces.texts.values()))
