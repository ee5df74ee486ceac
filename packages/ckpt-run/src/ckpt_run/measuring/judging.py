"""A model against its original on one kind of text, with all the figures that the total shows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from ckpt_run.measuring.fidelity import Candidate, Fidelity, Observer, compare_outputs
from ckpt_run.measuring.kept_calls import CallCounter
from ckpt_run.measuring.respelled import by_words
from ckpt_run.measuring.scoring import scored, targets, with_answers
from ckpt_run.measuring.texts import TOOLS
from ckpt_run.measuring.vocabulary import VocabularyCut
from ckpt_run.metrics import Array
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Row

if TYPE_CHECKING:
    from ckpt_run.measuring.reference import Reference


def judge(
    original: Reference,
    kind: str,
    rows: Sequence[Row],
    candidate: Candidate,
    observe: Observer | None = None,
) -> Fidelity:
    """`observe` is as for `compare_outputs`, and is for a language model."""
    if original.labels_respelled_words:
        return by_words(original, rows, candidate)
    if original.task != "causal":
        return original.measure(rows, candidate)
    rows, cut = with_answers(rows), original.cut
    theirs, ours = _Choices(cut), _Choices(None)
    in_own_ids = [cut.for_original(row, own_tokenizer=False) for row in rows] if cut else rows
    expected = theirs.watch(original.through(None).outputs(in_own_ids))
    found = compare_outputs(rows, "causal", expected, ours.watch(candidate(rows)), observe=observe)

    predicted = sum(len(targets(row)) for row in rows)
    nats = _nats(found.perplexity, predicted)
    original_nats = _nats(found.reference_perplexity, predicted)
    if cut:
        found = replace(
            found,
            top1=_rounded(float(np.equal(theirs.top, ours.top).mean())),
            probability_lost=_rounded(theirs.probability_lost / len(theirs.top)),
        )
    if cut and predicted:
        original_nats, tokens = _own_loss(original, cut, rows)
        found = _with_rise(found, nats, original_nats, tokens)

    tokenizer = cut.tokenizer if cut else original.tokenizer
    if tokenizer and (size := _bytes(tokenizer, rows)):
        found = replace(
            found,
            bits_per_byte=_rounded(nats / math.log(2) / size),
            reference_bits_per_byte=_rounded(original_nats / math.log(2) / size),
        )
    if tokenizer and kind == TOOLS:
        calls = CallCounter(tokenizer).count(rows, theirs.by_row(rows), ours.by_row(rows))
        found = replace(found, calls=calls)
    return found


class _Choices:
    """A model's top choices. Through a `cut` they have its ids, and -1 for a token that went."""

    def __init__(self, cut: VocabularyCut | None) -> None:
        self._kept = np.array(cut.kept) if cut else None
        self.top: list[int] = []
        self.probability_lost = 0.0

    def watch(self, slabs: Iterable[Array]) -> Iterator[Array]:
        return map(self._add, slabs)

    def _add(self, logits: Array) -> Array:
        if self._kept is None:
            self.top += logits.argmax(-1).tolist()
            return logits
        kept = logits.take(self._kept, axis=1)
        exists = kept.max(-1) == logits.max(-1)
        self.top += np.where(exists, kept.argmax(-1), -1).tolist()
        for some, whole in zip(kept, logits, strict=True):
            self.probability_lost += max(0.0, -math.expm1(_log_sum(some) - _log_sum(whole)))
        return kept

    def by_row(self, rows: Sequence[Row]) -> list[list[int]]:
        choices = iter(self.top)
        return [list(islice(choices, scored(row).sum())) for row in rows]


def _own_loss(original: Reference, cut: VocabularyCut, rows: Sequence[Row]) -> tuple[float, int]:
    """The original's nats on the same text as its own tokenizer splits it, and its tokens."""
    own = [row for row in map(cut.same_text, rows) if targets(row)]
    if not own:
        return 0.0, 0
    following: list[int | None] = []
    for row in own:
        following += targets(row)
        if scored(row)[-1]:
            following.append(None)
    each = (logits for slab in original.through(None).outputs(own) for logits in slab)
    losses = [
        _log_sum(logits) - float(logits[target])
        for logits, target in zip(each, following, strict=True)
        if target is not None
    ]
    return sum(losses), len(losses)


def _with_rise(found: Fidelity, nats: float, original_nats: float, tokens: int) -> Fidelity:
    """Text that takes more tokens after a cut costs more, which no KL over the kept ones shows."""
    if tokens == 0 or found.kl is None:
        return found
    rise = _rounded((nats - original_nats) / tokens)
    found = replace(found, kl_over_kept=found.kl, cross_entropy_rise=rise)
    return replace(found, kl=rise, stderr=None) if rise > (found.kl or 0) else found


def _bytes(tokenizer: ModelTokenizer, rows: Sequence[Row]) -> int:
    return sum(len(tokenizer.backend.decode(targets(row)).encode()) for row in rows)


def _nats(perplexity: float | None, tokens: int) -> float:
    return math.log(perplexity) * tokens if perplexity else 0.0


def _log_sum(logits: Array) -> float:
    top = logits.max()
    return float(top) + math.log(np.exp(logits - top).sum(dtype=np.float64))


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
