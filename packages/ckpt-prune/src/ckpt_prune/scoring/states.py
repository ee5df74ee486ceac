"""Rows on their way through a model. Memory holds one layer and one wave of rows; the hidden
states of the others wait in temporary files."""

import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from ckpt_prune.scoring.calibration import judged_task
from ckpt_prune.structure.anatomy import Anatomy
from ckpt_run.running.batches import group_rows, model_inputs
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.stack import Batch, NotAStack, Stack
from manifest_common import Row, UsageError, open_checkpoint
from manifest_common.terminal import console

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# So many tokens pass a layer each time that it is loaded, which then takes little of the time.
WAVE_TOKENS = 2048


def open_stack(anatomy: Anatomy, device: str, dtype: str) -> Stack:
    if dtype not in DTYPES:
        raise UsageError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    task = judged_task(anatomy)
    checkpoint = anatomy.checkpoint
    if checkpoint.source.hub_id:  # only its headers may be here so far
        checkpoint = open_checkpoint(checkpoint.source)
    streamed = StreamedModel(
        checkpoint,
        device,
        task="embed" if task == "hidden" else task,
        dtype=DTYPES[dtype],
        keep=device != "cpu",
    )
    if task == "classify" and getattr(streamed.model.config, "pad_token_id", None) is None:
        streamed.model.config.pad_token_id = -1  # or it refuses a batch, though none is padded
    try:
        stack = Stack(streamed)
        ids = torch.ones(2, 3, dtype=torch.long, device=streamed.device)
        if stack.record({"input_ids": ids}).embedded.shape[:-1] != ids.shape:
            raise NotAStack(f"{anatomy.family} layers do not pass on one vector for each token")
        if len(stack.paths) != anatomy.depth:
            raise NotAStack(f"{anatomy.family} runs {len(stack.paths)} of {anatomy.depth} layers")
    except NotAStack as error:
        raise NotAStack(f"{error}, so they cannot be scored or repaired") from None
    return stack


class Spool:
    """A list of tensors in a temporary file. They are read back flat, whole or in part."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._entries: list[tuple[int, int, torch.dtype]] = []

    def append(self, tensor: Tensor) -> None:
        self._entries.append((self._file.seek(0, 2), tensor.numel(), tensor.dtype))
        self._file.write(tensor.cpu().flatten().view(torch.uint8).numpy().data)

    def read(self, index: int, part: slice = slice(None)) -> Tensor:
        offset, count, dtype = self._entries[index]
        span = range(count)[part]
        values = torch.empty(len(span), dtype=dtype)
        self._file.seek(offset + span.start * dtype.itemsize)
        self._file.readinto(values.view(torch.uint8).numpy().data)
        return values


@dataclass(frozen=True)
class States:
    """Each batch's hidden states at one depth. `waves` holds the batches' numbers."""

    stack: Stack
    waves: Sequence[Sequence[int]]
    record: Callable[[int], Batch]
    spool: Spool | None = None  # None before the first layer

    @classmethod
    def embed(cls, stack: Stack, rows: Sequence[Row]) -> "States":
        model, groups = stack.streamed.model, group_rows(rows)
        waves: list[list[int]] = []
        room = 0
        for number, group in enumerate(groups):
            tokens = len(group) * len(rows[group[0]].input_ids)
            if tokens > room:
                waves.append([])
                room = WAVE_TOKENS
            waves[-1].append(number)
            room -= tokens

        def record(number: int) -> Batch:
            return stack.record(model_inputs(rows, groups[number], model))

        # Such layers leave keys and values in a batch's arguments for later ones to find.
        shares = getattr(model.config.get_text_config(), "num_kv_shared_layers", 0)
        return cls(stack, waves, cache(record) if shares else record)

    def __iter__(self) -> Iterator[tuple[Batch, Tensor]]:
        return (self._load(number) for wave in self.waves for number in wave)

    def trace(self, wave: Sequence[int], layers: Iterable[int]) -> Iterator[list[Tensor]]:
        """Yield a wave's states as they are, and then after each layer."""
        pairs = [self._load(number) for number in wave]
        yield [hidden for _, hidden in pairs]
        for index in layers:
            pairs = [(batch, self.stack.run(batch, hidden, [index])) for batch, hidden in pairs]
            yield [hidden for _, hidden in pairs]

    def through(self, layers: Sequence[int], label: str | None = None) -> "States":
        if not layers:
            return self
        spool = Spool()
        for wave in console.track(self.waves, label, len(self.waves)) if label else self.waves:
            for hidden in deque(self.trace(wave, layers), maxlen=1).pop():
                spool.append(hidden)
        return replace(self, spool=spool)

    def _load(self, number: int) -> tuple[Batch, Tensor]:
        batch = self.record(number)
        if self.spool is None:
            return batch, batch.embedded
        hidden = self.spool.read(number).view(*batch.embedded.shape[:-1], -1)
        return batch, hidden.to(batch.embedded.device)
