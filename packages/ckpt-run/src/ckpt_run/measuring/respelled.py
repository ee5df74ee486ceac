"""A tagger or a question answerer against its original, after a cut of its vocabulary.

On the same tokens they would agree entirely. But the cut spells some words with other tokens, so
each model reads the text with its own tokenizer, and they are compared word by word.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING

import numpy as np

from ckpt_run.measuring.fidelity import Candidate, Entities, Fidelity, Stream, compare_outputs
from ckpt_run.measuring.heads import head_from_config, is_nameless
from ckpt_run.measuring.tagging import class_tags, predicted_classes
from ckpt_run.measuring.tags import Tag, entities_of, in_word
from ckpt_run.metrics import Array
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference


def by_words(original: Reference, rows: Sequence[Row], candidate: Candidate) -> Fidelity:
    """`rows` are in the cut's ids. A word has the logits of its first token, and the chance that an
    answer starts or ends in it is that of all its tokens."""
    cut, answers = original.cut, original.task == "answer"
    assert cut
    pairs = [(cut.for_original(row, own_tokenizer=True), row) for row in map(Row.unpadded, rows)]
    words = [
        _shared_words(_Spelling(cut.original, a), _Spelling(cut.tokenizer, b), marks=answers)
        for a, b in pairs
    ]
    classes: tuple[list[Array], list[Array]] = [], []

    def of_words(side: int, model: Candidate) -> Iterator[Array]:
        own = [pair[side] for pair in pairs]
        outputs = Stream(model(own))
        for row, firsts in zip(own, words, strict=True):
            logits = outputs.take(len(row.input_ids))
            if answers:
                yield np.logaddexp.reduceat(logits, firsts[:, side])
            elif len(firsts):
                classes[side].append(predicted_classes(logits[firsts[:, side]]))
                yield logits[firsts[:, side]]

    sizes = [Row([0] * len(each), [1] * len(each)) for each in words]
    theirs, ours = of_words(0, original.through(None).outputs), of_words(1, candidate)
    found = compare_outputs(sizes, original.task, theirs, ours)
    found = replace(found, rows=len(rows), tokens=sum(len(row.input_ids) for _, row in pairs))
    if answers:
        return found
    names = head_from_config(original.model.config, original.task).names
    if is_nameless(names):  # most words are outside any entity
        names[np.bincount(np.concatenate(classes[0])).argmax()] = "O"
    return replace(found, entities=_count(class_tags(names), *classes))


def _count(tags: list[Tag | None], theirs: list[Array], ours: list[Array]) -> Entities:
    made, found = (
        {
            (row, entity)
            for row, each in enumerate(side)
            for entity in entities_of(tags[n] for n in each)
        }
        for side in (theirs, ours)
    )
    return Entities(len(made), len(made & found), len(found - made))


class _Spelling:
    """A row's text, and where in it each token starts."""

    def __init__(self, tokenizer: ModelTokenizer, row: Row) -> None:
        ids = row.input_ids
        heads = tokenizer.backend.decode_batch(
            [ids[:stop] for stop in range(len(ids) + 1)], skip_special_tokens=False
        )
        self.text = heads[-1]
        # A token that ends inside a character leaves a replacement character for the time being.
        ends = accumulate(
            (len(head.rstrip("\N{REPLACEMENT CHARACTER}")) for head in heads[:-1]), max
        )
        self.starts = [len(self.text) - len(self.text[end:].lstrip()) for end in ends]
        frames = (*tokenizer.single.specials, *tokenizer.pair.specials)
        self.is_mark = [any(token in frame for frame in frames) for token in ids]

    def token_at(self, place: int) -> int:
        """The first that starts there, which may be a bare space, or else the one that holds it."""
        at = bisect_left(self.starts, place)
        return at if self.starts[at : at + 1] == [place] else max(at - 1, 0)


def _shared_words(theirs: _Spelling, ours: _Spelling, marks: bool) -> Array:
    """For each word that both rows reach, its first token in each. `marks` counts special tokens.

    The texts differ where the cut has only its unknown token, and where one row ends sooner.
    """
    moved = _moved_places(theirs.text, ours.text)
    found = []
    for at, start in enumerate(theirs.starts):
        if at and (start == theirs.starts[at - 1] or in_word(theirs.text, start)):
            continue
        if start in moved:
            other = ours.token_at(moved[start])
            if theirs.is_mark[at] == ours.is_mark[other] and (marks or not theirs.is_mark[at]):
                found.append((at, other))
    return np.array(found, int).reshape(-1, 2)


def _moved_places(text: str, other: str) -> dict[int, int]:
    # The matcher's time grows with the square of what it is given.
    same = len(list(takewhile(bool, map(str.__eq__, text, other))))
    moved = {place: place for place in range(same)}
    changes = SequenceMatcher(None, text[same:], other[same:], autojunk=False).get_opcodes()
    for change, start, stop, to, _ in changes:
        for step in range(stop - start) if change in ("equal", "replace") else ():
            moved[same + start + step] = same + to + (step if change == "equal" else 0)
    return moved
