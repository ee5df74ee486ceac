"""Rows on their way through a model. Memory holds one layer and one wave of rows; the hidden
states of the others wait in temporary files."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from torch import Tensor

from ckpt_run.running.batches import group_rows, model_inputs
from ckpt_run.running.spool import Spool
from ckpt_run.running.stack import Batch, Stack
from manifest_common import Row
from manifest_common.terminal import console

# So many tokens pass a layer each time that it is loaded, which then takes little of the time.
WAVE_TOKENS = 2048


@dataclass(frozen=True)
class States:
    """Each batch's hidden states at one depth. `waves` holds the batches' numbers."""

    stack: Stack
    waves: Sequence[Sequence[int]]
    record: Callable[[int], Batch]
    scratch: Path | None
    spool: Spool | None = None  # None before the first layer

    @classmethod
    def embed(
        cls, stack: Stack, rows: Sequence[Row], scratch: Path | None = None, keep: bool = False
    ) -> "States":
        """`scratch` is the files' folder. `keep` holds each batch's embeddings and masks in
        memory, for a caller that stops at every layer."""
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
        return cls(stack, waves, cache(record) if keep or shares else record, scratch)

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
        spool = Spool(self.scratch)
        waves = console.track(self.waves, label, len(self.waves)) if label else self.waves
        for wave in waves:
            (last,) = deque(self.trace(wave, layers), maxlen=1)
            for hidden in last:
                spool.append(hidden)
        return replace(self, spool=spool)

    def _load(self, number: int) -> tuple[Batch, Tensor]:
        batch = self.record(number)
        if self.spool is None:
            return batch, batch.embedded
        return batch, self.spool.read(number)
