"""What a tagger's labels say of a word's place in an entity, in any of the usual schemes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

UNTYPED = "ENTITY"
"""The type of an entity whose labels name none."""

# Begin; inside or middle; end or last; single, unit or whole.
_LETTERS = "BIMELSUW"
_OPENING, _CLOSING = "BSUW", "ELSUW"
_SPELLINGS = (
    re.compile(rf"(?P<letter>[{_LETTERS}])(?:[-_:. ](?P<type>.*))?", re.IGNORECASE),
    re.compile(rf"(?:(?P<type>.*)[-_:. ])?(?P<letter>[{_LETTERS}])", re.IGNORECASE),
)
_OUTSIDE = ("O", "o")
# Where no label is O, one of these stands for it. Beside O, `OTHER` is a type like any other.
_OUTSIDE_IN_WORDS = re.compile(r"other|out|outside|none|_|-", re.IGNORECASE)
# Older training scripts give padding, special tokens and a word's later pieces labels of their own.
_FILLER = re.compile(r"0|X|_?PAD|\[\w+\]|</?\w+>", re.IGNORECASE)

# Thai, Lao, Tibetan, Burmese, Khmer and the scripts of East Asia have no spaces to mark a word.
_UNSPACED = re.compile(
    r"[\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]"
)

Entity = tuple[int, int, str]
"""Its first word, the word after its last, and its type."""


@dataclass(frozen=True)
class Tag:
    type: str
    opens: bool = False
    closes: bool = False


def read_tags(labels: Sequence[str]) -> dict[str, Tag]:
    """The tag of each label that marks an entity. Without a scheme, a label is a type, as in IO.

    The labels tell their scheme together: `S` among parts of speech is no tag.
    """
    inside = [label for label in labels if label not in _OUTSIDE]
    if len(inside) == len(labels):
        inside = [label for label in labels if not _OUTSIDE_IN_WORDS.fullmatch(label)]
    real = [label for label in inside if not _FILLER.fullmatch(label)]
    readings = (
        {label: match for label in real if (match := spelling.fullmatch(label))}
        for spelling in _SPELLINGS
    )
    matches = max(readings, key=len)
    if not _is_scheme(list(matches.values()), len(real)):
        return {label: Tag(label) for label in inside}
    tags = {label: Tag(label) for label in real}
    for label, match in matches.items():
        letter = match["letter"].upper()
        tags[label] = Tag(match["type"] or UNTYPED, letter in _OPENING, letter in _CLOSING)
    return {label: tag for label, tag in tags.items() if tag.type not in _OUTSIDE}


def _is_scheme(matches: Sequence[re.Match[str]], labels: int) -> bool:
    """Most labels are tags, or some type is seen to begin and go on."""
    found = {(match["letter"].upper(), match["type"]) for match in matches}
    if any(kind and letter == "B" and ("I", kind) in found for letter, kind in found):
        return True
    telling = any(kind or letter in "BI" for letter, kind in found)
    return telling and 2 * len(matches) > labels


def entities_of(tags: Iterable[Tag | None]) -> list[Entity]:
    """Runs of words, as their tags mark them. An inner tag that names no type continues any."""
    found: list[Entity] = []
    open_type = None
    for at, tag in enumerate(tags):
        if tag is None:
            open_type = None
            continue
        if open_type is None or tag.opens or tag.type not in (open_type, UNTYPED):
            found.append((at, at, tag.type))
        start, _, kind = found[-1]
        found[-1] = start, at + 1, kind
        open_type = None if tag.closes else kind
    return found


def in_word(text: str, at: int) -> bool:
    """Whether the characters on both sides of a place belong to one word."""
    around = text[at - 1 : at + 1]
    return all(unicodedata.category(c)[0] in "LMN" for c in around) and not _UNSPACED.search(around)
