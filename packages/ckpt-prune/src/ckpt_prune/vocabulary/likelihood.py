"""Rank the pieces that the rows do not use by how likely more such text is to use them.

A piece's own likelihood is its Unigram score. For WordPiece and BPE it follows from the id, since
those number their pieces from the most frequent.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

# Both were set on a tenth of banking77 `train`, with the multilingual MiniLM.
_SPELLING_WEIGHT = 0.5  # overlapping trigrams repeat each other's evidence
_OTHER_CASE_BONUS = 3.0


def likeliest(
    texts: Mapping[int, str], log_chances: Mapping[int, float], used: Iterable[int]
) -> list[int]:
    """The ids in `log_chances`, which are the tokenizer's own, from the likeliest down.

    A script serves many languages, so a piece gains by letter sequences that are more common in the
    `used` pieces than in the others, and by being one of them in another case.
    """
    seen = [texts[index].lower() for index in used if index in texts]
    ours = Counter(gram for text in seen for gram in _trigrams(text))
    theirs: dict[str, float] = defaultdict(float)
    for index, chance in log_chances.items():
        # The used pieces count once each, which is between counting all alike and by frequency.
        weight = math.exp(min(chance, 0) / 2)
        for gram in _trigrams(texts[index].lower()):
            theirs[gram] += weight
    scale = ours.total() / (sum(theirs.values()) or 1)
    evidence = {gram: math.log((ours[gram] + 1) / (n * scale + 1)) for gram, n in theirs.items()}
    known = set(seen)

    def score(index: int) -> float:
        text = texts[index].lower()
        spelling = sum(map(evidence.__getitem__, _trigrams(text)))
        bonus = _OTHER_CASE_BONUS if text in known else 0.0
        return log_chances[index] + _SPELLING_WEIGHT * spelling + bonus

    return sorted(log_chances, key=score, reverse=True)


def _trigrams(text: str) -> Iterator[str]:
    return (text[max(0, end - 3) : end] for end in range(1, len(text) + 1))
