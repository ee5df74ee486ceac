"""Choose the tokens: what must stay, what the rows use, and then cover or the likeliest others.

What must stay includes the ids that a config names, what the chat template and the prompts write,
and ids 0 to 3, which model classes assume. Where positions count from the padding id, as RoBERTa's
do, every id up to it stays. So does each character that a tokenizer's bytes cannot spell.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from ckpt_prune.vocabulary.cover import covering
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
        required = self._named.union(*alphabets.values())
        needed = required | self._with_parts(usage.tokens)
        if self._budget is None:
            used = usage.tokens.keys() - required
            cover = covering(self._pieces, self._scripts, required, used, {*letters, COMMON})
            kept = needed | self._with_parts(cover)
        elif self._budget < len(needed):
            parts = [f"{len(self._named):,} that are special or that the model's files use"]
            parts += [f"{len(ids - self._named):,} {name}" for name, ids in alphabets.items()]
            parts += [f"{len(needed - required):,} more for your text"]
            raise ToolError(
                f"--max-tokens must be at least {len(needed)}, for the tokens that have to stay: "
                + ", ".join(parts)
            )
        else:
            kept = self._filled(needed, self._likeliest(letters, usage), self._budget)
        scripts = [name for name, _ in letters.most_common()]
        return Choice(kept, scripts, len(required), len(needed))

    def _with_parts(self, ids: Iterable[int]) -> set[int]:
        return set[int]().union(*map(self._pieces.with_parts, ids))

    def _filled(self, start: set[int], wanted: Iterable[int], budget: int) -> set[int]:
        kept = set(start)
        for index in wanted:
            if len(kept) == budget:
                break
            new = self._pieces.with_parts(index) - kept
            if len(kept) + len(new) <= budget:
                kept |= new
        return kept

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
