"""Other tokens that stay, so that a published vocabulary is no word list of a private text.

Filling up with the likeliest tokens would not do: a rare name would stand out beyond them. So the
vocabulary is parted into groups of like tokens, without a look at the text, and groups stay whole.
Even someone who has the original tokenizer and this code learns only which groups were used.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set

from ckpt_prune.vocabulary.pieces import Pieces
from ckpt_prune.vocabulary.scripts import COMMON

GROUP = 4
# Direct neighbours are often kin, such as a run of years, which one text would use together.
_SPACING = 32


def covering(
    pieces: Pieces,
    script_of: Mapping[str, str],
    required: Set[int],
    used: Set[int],
    scripts: Set[str],
) -> set[int]:
    """The groups of the `used` tokens, then the likeliest groups of the text's `scripts`, until
    at most one token in `GROUP` is a used one. `required` tokens stay whatever the text."""
    kept: set[int] = set()
    spare = []
    for written_in, alike in _alike(pieces, script_of, required):
        for group in _groups(alike):
            if not used.isdisjoint(group):
                kept.update(group)
            elif written_in and written_in <= scripts:
                spare.append(group)
    spare.sort(key=lambda group: pieces.log_chance(group[0]), reverse=True)
    for group in spare:
        if len(kept) >= GROUP * len(used):
            break
        kept.update(group)
    return kept


def _alike(
    pieces: Pieces, script_of: Mapping[str, str], required: Set[int]
) -> Iterator[tuple[frozenset[str], list[int]]]:
    """The tokens of each script and place in a word, from the likeliest down."""
    found = defaultdict(list)
    for index in sorted(pieces.tokens, key=pieces.log_chance, reverse=True):
        if index not in required:
            # A piece that is part of a character has no text, and so no script.
            scripts = frozenset(map(script_of.__getitem__, pieces.texts.get(index, "")))
            letters = scripts - {COMMON}
            found[letters or scripts, pieces.starts_word(index)].append(index)
    for (scripts, _), tokens in found.items():
        yield scripts, tokens


def _groups(tokens: list[int]) -> Iterator[list[int]]:
    """Each has `GROUP` tokens from one stretch of the list, or more where some are left over."""
    stretches = max(1, len(tokens) // (GROUP * _SPACING))
    for number in range(stretches):
        start = number * GROUP * _SPACING
        stop = start + GROUP * _SPACING if number < stretches - 1 else len(tokens)
        step = max(1, (stop - start) // GROUP)
        for first in range(start, start + step):
            yield tokens[first:stop:step]
