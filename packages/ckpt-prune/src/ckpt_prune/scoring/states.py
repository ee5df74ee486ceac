"""Rows on their way through a model. All pass one layer before the next is loaded."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ckpt_prune.structure.anatomy import Anatomy
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.stack import Batch, NotAStack, Stack
from manifest_common import Row, UsageError, open_checkpoint

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def open_stack(anatomy: Anatomy, device: str, dtype: str) -> Stack:
    if dtype not in DTYPES:
        raise UsageError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    task = "causal" if anatomy.is_generative else "embed"
    checkpoint = anatomy.checkpoint
    if checkpoint.source.hub_id:  # only its headers may be here so far
        checkpoint = open_checkpoint(checkpoint.source)
    try:
        return Stack(StreamedModel(checkpoint, device, task=task, dtype=DTYPES[dtype]))
    except NotAStack as error:
        raise NotAStack(f"{error}, so it can only be cut by position, without --calib") from None


@dataclass(frozen=True)
class States:
    """Each batch's hidden states at one depth."""

    stack: Stack
    batches: list[Batch]
    hidden: list[Tensor]

    @classmethod
    def embed(cls, stack: Stack, rows: Sequence[Row]) -> "States":
        batches = list(stack.batches(rows))
        return cls(stack, batches, [batch.embedded for batch in batches])

    def __iter__(self) -> Iterator[tuple[Batch, Tensor]]:
        return zip(self.batches, self.hidden, strict=True)

    def through(self, layers: Iterable[int]) -> "States":
        for index in layers:
            self = replace(self, hidden=[self.stack.run(b, x, [index]) for b, x in self])
        return self
