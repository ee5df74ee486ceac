"""From scores for each token to places in the text: labelled entities, and an answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt_run.measuring.tags import Tag, entities_of, in_word
from coreml_run.mlpackage.graph import Array

if TYPE_CHECKING:
    from ckpt_run.tokenizer.texts import Token

MAX_ANSWER_TOKENS = 30
_SPACES = ("▁", "Ġ", " ")  # as SentencePiece, byte-level and plain vocabularies spell one


def place(text: str, start: int, end: int) -> dict[str, Any]:
    """Without the spaces that some tokenizers count as a token's."""
    start = max(start, 0)
    piece = text[start : max(end, 0)]
    start += len(piece) - len(piece.lstrip())
    return {"text": piece.strip(), "start": start, "end": start + len(piece.strip())}


def labelled_tokens(
    text: str, tokens: Sequence[Token], probabilities: Array, names: Sequence[str]
) -> list[dict[str, Any]]:
    """A token of spaces alone, or of the prompt, has the empty text."""
    return [
        place(text, token.start, token.end) | {"label": names[row.argmax()], "score": row.max()}
        for token, row in zip(tokens, probabilities, strict=True)
    ]


def labelled_words(
    text: str, tokens: Sequence[dict[str, Any]], pieces: Sequence[str]
) -> list[dict[str, Any]]:
    """A word has its first token's label, which is the one that taggers are trained on.

    `pieces` are the tokens as the vocabulary spells them. Where it has no piece for a word's first
    letters with their space, the bare space is that first token.
    """
    words: list[dict[str, Any]] = []
    for index, token in enumerate(tokens):
        if not token["text"]:
            continue
        start = token["start"]
        end_of_last = words[-1]["end"] if words else -1
        if start < end_of_last or (start == end_of_last and in_word(text, start)):
            words[-1]["end"] = token["end"]
            continue
        follows_space = index > 0 and pieces[index - 1] in _SPACES
        if follows_space and not pieces[index].startswith(_SPACES):
            first = tokens[index - 1]
        else:
            first = token
        words.append(token | {"label": first["label"], "score": first["score"]})
    return words


def entities(
    text: str, words: Sequence[dict[str, Any]], tags: Mapping[str, Tag]
) -> list[dict[str, Any]]:
    found = entities_of(tags.get(word["label"]) for word in words)
    return [
        place(text, words[start]["start"], words[stop - 1]["end"])
        | {"label": kind, "score": np.mean([word["score"] for word in words[start:stop]])}
        for start, stop, kind in found
    ]


def whole_words(text: str, start: int, end: int) -> dict[str, Any]:
    """The place, widened where it would begin or end inside a word."""
    found = place(text, start, end)
    start, end = found["start"], found["end"]
    while 0 < start < len(text) and in_word(text, start):
        start -= 1
    while 0 < end < len(text) and in_word(text, end):
        end += 1
    return place(text, start, end)


def best_span(starts: Array, ends: Array) -> tuple[int, int]:
    """The first and the last token of the span with the highest sum of logits."""
    padded = np.pad(ends, (0, MAX_ANSWER_TOKENS - 1), constant_values=-np.inf)
    sums = starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded, MAX_ANSWER_TOKENS)
    first, more = divmod(int(sums.argmax()), MAX_ANSWER_TOKENS)
    return first, first + more
