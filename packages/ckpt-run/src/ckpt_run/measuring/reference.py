"""A checkpoint's outputs on rows, in float32: what everything else is measured against."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import IO, Any

import numpy as np
import torch

from ckpt_run.measuring.fidelity import (
    SLAB_POSITIONS,
    Candidate,
    Fidelity,
    Task,
    compare_outputs,
    positions,
)
from ckpt_run.metrics import Array
from ckpt_run.running.batches import BATCH_TOKENS, group_rows, model_inputs, require_token_input
from ckpt_run.running.heads import Pooler, token_logits
from ckpt_run.running.loading import StreamedModel
from manifest_common import Checkpoint, Row
from manifest_common.model.pooling import Pooling, read_pooling
from manifest_common.terminal import console


def task_of(model: Any) -> Task:
    name = type(model).__name__
    if name.endswith("ForSequenceClassification"):
        return "classify"
    if name.endswith(("ForTokenClassification", "ForMaskedLM")):
        return "classify-tokens"
    return "causal" if model.can_generate() else "embed"


class Reference:
    """By default `task` is what the checkpoint was saved for, and `pooling` its own or the mean."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: object = "cpu",
        task: Task | None = None,
        pooling: Pooling | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.streamed = StreamedModel(
            checkpoint, device, task="embed" if task == "hidden" else task
        )
        self.model = self.streamed.model
        require_token_input(self.model)
        self.task = task or task_of(self.model)
        if self.task == "embed":
            self._pool = Pooler(pooling or read_pooling(checkpoint.source) or Pooling())

    def measure(self, rows: Sequence[Row], candidate: Candidate) -> Fidelity:
        independent = getattr(self.model.config, "problem_type", "") == "multi_label_classification"
        return compare_outputs(rows, self.task, self.outputs(rows), candidate(rows), independent)

    def outputs(self, rows: Sequence[Row]) -> Iterator[Array]:
        """A `Candidate`. All rows pass the blocks first; the head then takes a slab at a time."""
        count = sum(positions(row, self.task) for row in rows)
        with tempfile.TemporaryFile() as file:
            self._write_states(rows, file)
            width = os.fstat(file.fileno()).st_size // (4 * count)
            while data := file.read(4 * width * SLAB_POSITIONS):
                states = np.frombuffer(bytearray(data), np.float32).reshape(-1, width)
                if self.task in ("causal", "classify-tokens"):
                    yield token_logits(self.streamed, torch.from_numpy(states)).cpu().numpy()
                else:
                    yield states

    @torch.no_grad()
    def _write_states(self, rows: Sequence[Row], file: IO[bytes]) -> None:
        starts = [0, *accumulate(positions(row, self.task) for row in rows)]
        # A classifier with no pad token refuses more than one row at a time.
        alone = self.task == "classify" and getattr(self.model.config, "pad_token_id", None) is None
        groups = group_rows(rows, 1 if alone else BATCH_TOKENS)
        for group in console.track(groups, "Running the checkpoint"):
            inputs = model_inputs(rows, group, self.model)
            if self.task == "classify":
                states = self.model(**inputs, use_cache=False).logits
            else:
                states = self.streamed.body(**inputs, use_cache=False)[0]
            states = self._pool(states) if self.task == "embed" else states
            for index, values in zip(group, states.float().cpu().numpy(), strict=True):
                file.seek(starts[index] * 4 * values.shape[-1])
                file.write(values.tobytes())
        self.streamed.release()
        file.seek(0)
