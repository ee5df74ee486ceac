"""From scores for each token to places in the text: labelled entities, and an answer."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from coreml_run.mlpackage.graph import Array

if TYPE_CHECKING:
    from ckpt_run.tokenizer.texts import Token

MAX_ANSWER_TOKENS = 30
_TAGGED = re.compile(r"([BIESLU])-(.+)")
# Thai, Lao, Tibetan, Burmese, Khmer and the scripts of East Asia have no spaces to mark a word.
_UNSPACED = re.compile(
    r"[\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]"
)


def place(text: str, start: int, end: int) -> dict[str, Any]:
    """Without the spaces that some tokenizers count as a token's."""
    start = max(start, 0)
    piece = text[start : max(end, 0)]
    start += len(piece) - len(piece.lstrip())
    return {"text": piece.strip(), "start": start, "end": start + len(piece.strip())}


def labelled_tokens(
    text: str, tokens: Sequence[Token], probabilities: Array, names: Sequence[str]
) -> list[dict[str, Any]]:
    found = (
        place(text, token.start, token.end) | {"label": names[row.argmax()], "score": row.max()}
        for token, row in zip(tokens, probabilities, strict=True)
    )
    return [token for token in found if token["text"]]


def entities(text: str, tokens: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Runs of words, as BIO, BIOES or BILOU tags mark them. A word has its first token's label,
    which is the one that such models are trained on."""
    words: list[dict[str, Any]] = []
    for token in tokens:
        at = token["start"]
        if words and (at < words[-1]["end"] or (at == words[-1]["end"] and _in_word(text, at))):
            words[-1]["end"] = token["end"]
        else:
            words.append(dict(token))
    runs: list[tuple[str, list[dict[str, Any]]]] = []
    unfinished = None
    for word in words:
        tagged = _TAGGED.fullmatch(word["label"])
        tag, kind = tagged.groups() if tagged else ("I", word["label"])
        if kind != unfinished or tag in "BSU":
            runs.append((kind, []))
        runs[-1][1].append(word)
        unfinished = kind if tag in "BI" else None
    return [
        place(text, run[0]["start"], run[-1]["end"])
        | {"label": kind, "score": np.mean([word["score"] for word in run])}
        for kind, run in runs
        if kind != "O"
    ]


def whole_words(text: str, start: int, end: int) -> dict[str, Any]:
    """The place, widened where it would begin or end inside a word."""
    found = place(text, start, end)
    start, end = found["start"], found["end"]
    while 0 < start < len(text) and _in_word(text, start):
        start -= 1
    while 0 < end < len(text) and _in_word(text, end):
        end += 1
    return place(text, start, end)


def _in_word(text: str, at: int) -> bool:
    around = text[at - 1 : at + 1]
    return all(unicodedata.category(c)[0] in "LMN" for c in around) and not _UNSPACED.search(around)


def best_span(starts: Array, ends: Array) -> tuple[int, int]:
    """The first and the last token of the span with the highest sum of logits."""
    padded = np.pad(ends, (0, MAX_ANSWER_TOKENS - 1), constant_values=-np.inf)
    sums = starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded, MAX_ANSWER_TOKENS)
    first, more = divmod(int(sums.argmax()), MAX_ANSWER_TOKENS)
    return first, first + more
