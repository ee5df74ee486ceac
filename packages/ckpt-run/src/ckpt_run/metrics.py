"""Fidelity measures, accumulated row by row in constant memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from manifest_common.errors import InputError

Array = NDArray[Any]

# Logits are taken this many elements at a time, so that the temporaries stay in the cache.
_CHUNK = 2**17


def kl_divergence(reference: ArrayLike, candidate: ArrayLike) -> Array:
    """KL(reference || candidate) of each row of logits; infinite where either is broken."""
    return _scores(*_pair(reference, candidate))[0].reshape(np.shape(reference)[:-1])


def cosine(reference: ArrayLike, candidate: ArrayLike) -> Array:
    """The cosine along the last axis: 1 for two zero vectors, and -1 where one is not finite."""
    a, b = (array.astype(np.float64) for array in _pair(reference, candidate))
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
        values = np.where(norms == 0, (a == b).all(-1), (a * b).sum(-1) / norms)
    return np.asarray(np.nan_to_num(values, nan=-1)).clip(-1, 1).reshape(np.shape(reference)[:-1])


def as_logits(probabilities: Array, activation: str) -> Array:
    """Undo a softmax or a sigmoid. Float16 rounds to exactly 0 and 1, whose KL is infinite."""
    odds = probabilities.clip(2.0**-25)
    if activation == "sigmoid":
        odds /= (1 - probabilities).clip(2.0**-12)
    return np.asarray(np.log(odds))


class LogitMetrics:
    """Mean KL divergence, top-1 agreement and perplexity of a candidate against a reference.

    `independent` logits, as of a multi-label head, are each the odds of yes against no, and their
    divergences add up. So is a single logit, of which a softmax would always be 1.
    """

    def __init__(self, *, independent: bool = False) -> None:
        self._independent = independent
        self.count = 0
        self._kl = 0.0
        self._agreed = 0
        self._predicted = 0
        self._reference_loss = 0.0
        self._loss = 0.0

    def add(
        self,
        reference: ArrayLike,
        candidate: ArrayLike,
        ids: ArrayLike | None = None,
        *,
        targets: ArrayLike | None = None,
    ) -> Array:
        """Add [positions, classes] logits, and return the KL at each position.

        For perplexity, give the input `ids` of these positions, or the `targets` that follow them.
        """
        a, b = _pair(reference, candidate)
        if self._independent or a.shape[1] == 1:
            kl, normalisers = _scores(*(np.pad(x.reshape(-1, 1), ((0, 0), (1, 0))) for x in (a, b)))
            kl, agreed = kl.reshape(a.shape).sum(-1), ((a > 0) == (b > 0)).all(-1)
        else:
            (kl, normalisers), agreed = _scores(a, b), a.argmax(-1) == b.argmax(-1)
        self.count += len(a)
        self._kl += float(kl.sum())
        self._agreed += int((agreed & np.isfinite(kl)).sum())
        if targets is None and ids is not None:
            targets = np.ravel(ids)[1:]
        if targets is not None:
            following = np.ravel(targets).astype(np.int64)
            rows = np.arange(len(following))
            with np.errstate(invalid="ignore"):
                self._reference_loss += float((normalisers[0, rows] - a[rows, following]).sum())
                self._loss += float((normalisers[1, rows] - b[rows, following]).sum())
            self._predicted += len(following)
        return kl

    @property
    def kl(self) -> float:
        return self._kl / self.count if self.count else math.nan

    @property
    def top1(self) -> float:
        return self._agreed / self.count if self.count else math.nan

    @property
    def perplexity(self) -> float | None:
        return self._perplexity(self._loss)

    @property
    def reference_perplexity(self) -> float | None:
        return self._perplexity(self._reference_loss)

    def as_dict(self) -> dict[str, float]:
        names = ("kl", "top1", "perplexity", "reference_perplexity")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _perplexity(self, loss: float) -> float | None:
        if not self._predicted:
            return None
        mean = loss / self._predicted
        return math.exp(mean) if mean < 700 else math.inf


class CosineMetrics:
    """The mean and the least cosine between a candidate's vectors and a reference's."""

    def __init__(self) -> None:
        self.count = 0
        self._sum = 0.0
        self._least = 1.0

    def add(self, reference: ArrayLike, candidate: ArrayLike) -> Array:
        values = cosine(reference, candidate)
        self.count += values.size
        self._sum += float(values.sum())
        self._least = float(values.min(initial=self._least))
        return values

    @property
    def mean(self) -> float:
        return self._sum / self.count if self.count else math.nan

    @property
    def minimum(self) -> float:
        return self._least if self.count else math.nan

    def as_dict(self) -> dict[str, float]:
        return {"cosine": self.mean, "min_cosine": self.minimum}


class ScoreMetrics(CosineMetrics):
    """1 - mean squared error / (2 * variance of the reference), over all single scores.

    For small errors that is the cosine of the centred scores, but it also sees offset and scale.
    """

    def __init__(self, spread: float | None = None) -> None:
        super().__init__()
        self._spread = spread
        self._sums = np.zeros(3)  # of the reference, its square and the squared error

    def add(self, reference: ArrayLike, candidate: ArrayLike) -> Array:
        a, b = np.asarray(reference, np.float64), np.asarray(candidate, np.float64)
        self.count += a.size
        self._sums += (a.sum(), (a * a).sum(), ((a - b) ** 2).sum())
        return np.square(a - b)

    @property
    def mean(self) -> float:
        centre, square, error = (float(total) / self.count for total in self._sums)
        variance = self._spread**2 if self._spread else square - centre**2
        if variance <= 1e-12 * square:  # One score, or all alike: their size must do.
            variance = square or 1.0
        return 1 - error / (2 * variance) if math.isfinite(error) else -1.0

    def as_dict(self) -> dict[str, float]:
        return {"cosine": self.mean}


def _pair(reference: ArrayLike, candidate: ArrayLike) -> tuple[Array, Array]:
    a, b = np.asarray(reference), np.asarray(candidate)
    if a.shape != b.shape or not a.ndim or not a.shape[-1]:
        raise InputError(f"cannot compare outputs of shapes {list(a.shape)} and {list(b.shape)}")
    return a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])


def _scores(reference: Array, candidate: Array) -> tuple[Array, Array]:
    """Each row's KL divergence, and the log of the softmax denominator on both sides."""
    kl, normalisers = np.empty(len(reference)), np.empty((2, len(reference)))
    step = max(_CHUNK // reference.shape[1], 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(reference), step):
            rows = slice(start, start + step)
            a, b = reference[rows].astype(np.float32), candidate[rows].astype(np.float32)
            tops = a.max(-1), b.max(-1)
            a -= tops[0][:, None]
            b -= tops[1][:, None]
            weights = np.exp(a)
            totals = np.array([weights.sum(-1), np.exp(b).sum(-1)], np.float64)
            a -= b
            a[weights == 0] = 0  # a class that the reference rules out adds nothing
            kl[rows] = (weights * a).sum(-1) / totals[0] + np.log(totals[1] / totals[0])
            normalisers[:, rows] = np.log(totals) + tops
    return np.where(np.isnan(kl), np.inf, np.maximum(kl, 0)), normalisers
