"""Measure a cut against the whole model, on rows that neither chose nor repaired it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ckpt_prune.scoring.quality import Quality
from ckpt_prune.scoring.stack import Batch, Stack

# Logits are computed this many positions at a time: a row of them can be a megabyte.
_HEAD_TOKENS = 128
# exp() of more overflows, and JSON has no infinity.
_MAX_LOSS = 700.0


class Judge:
    """Held-out batches, with the whole model's last hidden states for them."""

    def __init__(self, stack: Stack, batches: Sequence[Batch], shared: int) -> None:
        """`shared` is the number of leading layers that no cut to be judged will touch."""
        self._stack, self._batches, self._shared = stack, batches, shared
        self._starts = [stack.run(batch, batch.embedded, range(shared)) for batch in batches]
        self.reference = self.states(())

    def states(self, drop: Sequence[int]) -> list[Tensor]:
        """Return the last hidden states with the given layers skipped."""
        layers = [i for i in range(self._shared, len(self._stack.layers)) if i not in drop]
        pairs = zip(self._batches, self._starts, strict=True)
        return [self._stack.run(batch, start, layers) for batch, start in pairs]

    def quality(self, drop: Sequence[int]) -> Quality:
        """Measure the model as it now stands, with the given layers skipped."""
        states = self.states(drop) if drop else self.reference
        return compare(self._stack, self._batches, self.reference, states)


def compare(
    stack: Stack, batches: Sequence[Batch], reference: Sequence[Tensor], states: Sequence[Tensor]
) -> Quality:
    """Compare two sets of last hidden states, through the model's head if it has one."""
    if not stack.causal:
        cosines = [
            torch.cosine_similarity(ours.float(), theirs.float(), dim=-1).flatten()
            for ours, theirs in zip(states, reference, strict=True)
        ]
        return Quality(cosine=_finite(torch.cat(cosines).mean(), worst=-1.0))
    sums, tokens = torch.zeros(3, dtype=torch.float64), 0
    for batch, theirs, ours in zip(batches, reference, states, strict=True):
        for targets, expected, actual in zip(
            batch.ids[:, 1:].flatten().split(_HEAD_TOKENS),
            theirs[:, :-1].flatten(0, 1).split(_HEAD_TOKENS),
            ours[:, :-1].flatten(0, 1).split(_HEAD_TOKENS),
            strict=True,
        ):
            p = stack.log_probs(expected)
            q = p if states is reference else stack.log_probs(actual)
            loss = -q.gather(-1, targets[:, None]).sum()
            kl = (p.exp() * (p - q)).sum()
            agree = (p.argmax(-1) == q.argmax(-1)).sum()
            sums += torch.stack([loss, kl, agree]).cpu()
            tokens += len(targets)
    loss, kl, agree = sums / tokens
    return Quality(
        perplexity=_finite(loss.clamp(max=_MAX_LOSS).exp(), worst=1e304),
        kl=_finite(kl.clamp(min=0), worst=1e304),
        top1=_finite(agree, worst=0.0),
    )


def _finite(value: Tensor, worst: float) -> float:
    return float(f"{float(value):.6g}") if value.isfinite() else worst
