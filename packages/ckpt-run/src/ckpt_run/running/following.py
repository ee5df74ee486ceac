"""Run texts through a language model so that the start which they share is run once."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np

from ckpt_run.metrics import Array

NO_TOKEN = -1  # the choice among scores that are not numbers


class Session(Protocol):
    """One text in a model's cache: a checkpoint's, or a package's."""

    context: int
    rope_switch: int | None
    """Past this length LongRoPE turns all keys by other frequencies."""

    @property
    def tokens(self) -> tuple[int, ...]: ...

    @property
    def rewinds_freely(self) -> bool:
        """If not, `rewind` goes back to the `mark`, or to the start."""

    def reset(self) -> None: ...
    def mark(self) -> None: ...
    def rewind(self, position: int) -> None: ...

    def logits(self, ids: Sequence[int], skip: int = 0) -> Iterator[Array]:
        """Append tokens, and give the logits of all but the first `skip`, in consecutive parts."""


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How many tokens two texts begin with alike."""
    differing = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def sharing_order(count: int, text: Callable[[int], Sequence[int]]) -> list[tuple[int, int]]:
    """The texts' numbers with like starts together, each with the length that later ones share."""
    order = sorted(range(count), key=lambda number: np.array(text(number), ">i4").tobytes())
    lasting = [shared_length(a, b) for a, b in pairwise(map(text, order))] + [0]
    # A model with one mark is better served by a start that many share than by the longest.
    for at in reversed(range(count - 1)):
        if lasting[at] <= 2 * lasting[at + 1]:
            lasting[at] = min(lasting[at], lasting[at + 1])
    return list(zip(order, lasting, strict=False))


def logits_from(
    session: Session, ids: Sequence[int], first: int, lasting: int = 0
) -> Iterator[Array]:
    """For each of `ids` from `first` on. Of those before it, only what the cache lacks is run.

    The next text will begin with the same `lasting` tokens.
    """
    if switch := session.rope_switch:
        if (len(session.tokens) > switch) != (len(ids) > switch):
            session.reset()
        if len(ids) > switch:
            lasting = 0
    if (shared := min(shared_length(session.tokens, ids), first)) < len(session.tokens):
        session.rewind(shared)
    held, lasting = len(session.tokens), min(lasting, first)
    if held < lasting and not session.rewinds_freely:
        session.logits(ids[held:lasting], skip=lasting - held)
        session.mark()
        held = lasting
    return session.logits(ids[held:], skip=first - held)


def top_choices(logits: Array) -> list[int]:
    return list(np.where(np.isfinite(logits.max(1)), logits.argmax(1), NO_TOKEN).tolist())


def greedy(session: Session, prompt: Sequence[int], lasting: int = 0) -> Iterator[int]:
    """The likeliest token, again and again until the context is full."""
    ids = list(prompt)
    while len(ids) <= session.context and ids[-1] != NO_TOKEN:
        (logits,) = logits_from(session, ids, len(ids) - 1, lasting)
        ids += top_choices(logits)
        yield ids[-1]
