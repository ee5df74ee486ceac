"""Measure a cut against the whole model, on rows that neither chose nor repaired it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckpt_run.measuring.fidelity import SLAB_POSITIONS, Fidelity, Task
from ckpt_run.measuring.reference import compare_for
from ckpt_run.metrics import Array
from ckpt_run.running.heads import token_logits
from ckpt_run.running.stack import Stack
from ckpt_run.running.states import States
from manifest_common import Row


class Judge:
    """`shared` is the number of leading layers that no cut to be judged will touch."""

    def __init__(self, stack: Stack, rows: Sequence[Row], task: Task, shared: int) -> None:
        self._stack, self._task, self._layers = stack, task, range(shared, len(stack.paths))
        self._rows = sorted(rows, key=lambda row: len(row.input_ids))  # as the batches will be
        self._start = States.embed(stack, self._rows).through(range(shared))
        self._whole = self._start.through(self._layers)

    def quality(self, drop: Sequence[int]) -> Fidelity:
        """Measure the model as it now stands, with the given layers skipped."""
        cut = self._start.through([i for i in self._layers if i not in drop])
        found = self._compare(cut, self._task)
        if found.cosine is None and self._task != "causal":  # reported beside a head's KL
            return replace(found, cosine=self._compare(cut, "hidden").cosine)
        return found

    def _compare(self, cut: States, task: Task) -> Fidelity:
        theirs, ours = self._outputs(self._whole, task), self._outputs(cut, task)
        return compare_for(self._stack.streamed.model, task, self._rows, theirs, ours)

    def _outputs(self, states: States, task: Task) -> Iterator[Array]:
        for batch, hidden in states:
            if task == "classify":
                yield self._stack.logits(batch, hidden).float().cpu().numpy()
                continue
            for slab in self._stack.finish(batch, hidden).flatten(0, 1).split(SLAB_POSITIONS):
                out = slab if task == "hidden" else token_logits(self._stack.streamed, slab)
                yield out.float().cpu().numpy()
