"""A checkpoint's outputs on rows, in float32: what everything else is measured against."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import IO, Any

import numpy as np
import torch

from ckpt_run.measuring.cache import cached, key_of
from ckpt_run.measuring.fidelity import (
    SLAB_POSITIONS,
    Candidate,
    Fidelity,
    Task,
    compare_outputs,
    compare_scores,
    gives_scores,
    positions,
    rows_digest,
)
from ckpt_run.measuring.scoring import Siblings, scored, siblings, with_answers
from ckpt_run.measuring.vocabulary import VocabularyCut
from ckpt_run.metrics import Array
from ckpt_run.model import facts
from ckpt_run.model.pooling import Pooling, read_pooling
from ckpt_run.running import branches
from ckpt_run.running.batches import BATCH_TOKENS, group_rows, model_inputs, require_token_input
from ckpt_run.running.heads import Pooler, token_logits
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.session import CheckpointSession
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Checkpoint, Row, ToolError
from manifest_common.terminal import console

_BATCH_VALUES = 2**20  # a wide model takes fewer tokens at once, for the same memory
_WORTH_A_READ = 256  # positions


def task_of(model: Any) -> Task:
    name = type(model).__name__
    if name.endswith("ForMaskedLM"):
        return "classify-tokens"
    return facts.head_task(name) or ("causal" if model.can_generate() else "embed")


def compare_for(
    model: Any, task: Task, rows: Sequence[Row], theirs: Iterable[Array], ours: Iterable[Array]
) -> Fidelity:
    """Two streams of outputs, by the measure that suits the model's head."""
    if gives_scores(model.config.to_dict(), task):
        return compare_scores(rows, theirs, ours)
    independent = getattr(model.config, "problem_type", "") == "multi_label_classification"
    return compare_outputs(rows, task, theirs, ours, independent)


def _saved_as_half(checkpoint: Checkpoint) -> bool:
    config = checkpoint.require_config()
    if named := config.get("dtype") or config.get("torch_dtype"):
        return bool(named == "float16")
    return max(checkpoint.tensors.values(), key=lambda tensor: tensor.nbytes).dtype == "F16"


def _as_half(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return torch.where(value.half().isinf(), value * torch.inf, value)
    return value


class Reference:
    """By default `task` is what the checkpoint was saved for, and `pooling` its own or the mean.

    Once `sha256` holds the checkpoint's hash, its states are cached between runs.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: object = "cpu",
        task: Task | None = None,
        pooling: Pooling | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        task = task or ("embed" if checkpoint.is_pooled_decoder else None)
        self.streamed = StreamedModel(
            checkpoint, device, task="embed" if task == "hidden" else task
        )
        self.model, self._small = self.streamed.model, self.streamed.keep
        require_token_input(self.model)
        self.task = task or task_of(self.model)
        self.gives_scores = gives_scores(self.model.config.to_dict(), self.task)
        self.gives_kl = self.task not in ("embed", "hidden") and not self.gives_scores
        self.sha256: str | None = None
        self.cut: VocabularyCut | None = None
        self._given = task, pooling
        if self.task == "embed":
            self._pool = Pooler(pooling or read_pooling(checkpoint.source) or Pooling())

    def through(self, cut: VocabularyCut | None) -> "Reference":
        """The same model for rows in the ids of a cut vocabulary, with logits for its tokens."""
        view = copy.copy(self)
        view.cut = cut
        return view

    @cached_property
    def tokenizer(self) -> ModelTokenizer | None:
        """Rows of ids can be measured without one."""
        try:
            return ModelTokenizer(self.checkpoint.source)
        except ToolError:
            return None

    @property
    def vocabulary(self) -> int | None:
        return self.cut.size if self.cut else facts.vocabulary(self.model.config.to_dict())

    @property
    def scores_vocabulary(self) -> bool:
        return self.task == "causal" or type(self.model).__name__.endswith("ForMaskedLM")

    @property
    def labels_respelled_words(self) -> bool:
        """Whether its outputs are about words, which its `cut` may spell with other tokens."""
        by_token = self.task in ("classify-tokens", "answer") and not self.scores_vocabulary
        return by_token and self.cut is not None

    def counterpart(self, checkpoint: Checkpoint) -> "Reference":
        """Another checkpoint, run alike. One that was converted to float16 gets that type's range,
        since whoever loads it will compute in it."""
        other = Reference(checkpoint, self.streamed.device, *self._given)
        if len({(side.task, side.vocabulary) for side in (self, other)}) > 1:
            raise ToolError(
                f"{self.checkpoint.source.name} and {checkpoint.source.name} are different kinds "
                "of model, or differ in vocabulary size"
            )
        if _saved_as_half(checkpoint) and not _saved_as_half(self.checkpoint):
            for module in other.model.modules():
                if not any(module.children()):
                    module.register_forward_pre_hook(lambda _, args: tuple(map(_as_half, args)))
                    module.register_forward_hook(lambda _, __, output: _as_half(output))
        return other

    def session(self) -> CheckpointSession:
        """For decoding. A small model's weights then stay, or each token would read them all."""
        self.streamed.keep = self._small
        return CheckpointSession(self.streamed)

    def measure(self, rows: Sequence[Row], candidate: Candidate) -> Fidelity:
        if self.task == "causal":
            rows = with_answers(rows)
        return compare_for(self.model, self.task, rows, self.outputs(rows), candidate(rows))

    def outputs(self, rows: Sequence[Row]) -> Iterator[Array]:
        """A `Candidate`. All rows pass the blocks first; the head then takes a slab at a time."""
        if self.cut is None:
            return self._outputs(rows)
        own_tokenizer = self.task in ("classify", "embed")
        found = self._outputs([self.cut.for_original(row, own_tokenizer) for row in rows])
        if self.scores_vocabulary:
            return map(partial(np.take, indices=np.array(self.cut.kept), axis=1), found)
        return found

    def _outputs(self, rows: Sequence[Row]) -> Iterator[Array]:
        count = sum(positions(row, self.task) for row in rows)
        if count == 0:
            return
        with cached(self._key(rows), partial(self._write_states, rows)) as file:
            width = os.fstat(file.fileno()).st_size // (4 * count)
            while data := file.read(4 * width * SLAB_POSITIONS):
                states = np.frombuffer(bytearray(data), np.float32).reshape(-1, width)
                if self.task in ("causal", "classify-tokens", "answer"):
                    yield token_logits(self.streamed, torch.from_numpy(states)).cpu().numpy()
                else:
                    yield states

    def _key(self, rows: Sequence[Row]) -> str | None:
        pooling = self._given[1] if self.task == "embed" else None
        how = self.task, pooling, self.streamed.device.type
        return self.sha256 and key_of("states", self.sha256, rows_digest(rows), how)

    @torch.no_grad()
    def _write_states(self, rows: Sequence[Row], file: IO[bytes]) -> None:
        starts = [0, *accumulate(positions(row, self.task) for row in rows)]

        def write(index: int, states: torch.Tensor) -> None:
            values = states.float().cpu().numpy()
            if self.task == "causal":  # a shared prompt's states are not among them
                values = values[scored(rows[index])[-len(values) :]]
            file.seek(starts[index] * 4 * values.shape[-1])
            file.write(values.tobytes())

        done = set()
        self.streamed.keep = False
        for family in siblings(rows) if self.task == "causal" else ():
            for index, states in self._after_one_prompt(rows, family):
                write(index, states)
                done.add(index)
        # A classifier with no pad token refuses more than one row at a time.
        alone = self.task == "classify" and getattr(self.model.config, "pad_token_id", None) is None
        width = getattr(self.model.config.get_text_config(), "hidden_size", None) or 1
        batches = group_rows(rows, 1 if alone else min(BATCH_TOKENS, _BATCH_VALUES // width))
        groups = [left for batch in batches if (left := [i for i in batch if i not in done])]
        # Reading the weights again costs little beside a large batch.
        self.streamed.keep = self._small and starts[-1] < _WORTH_A_READ * len(groups)
        for group in console.track(groups, "Running the checkpoint"):
            inputs = model_inputs(rows, group, self.model)
            if self.task == "classify":
                states = self.model(**inputs, use_cache=False).logits
            else:
                states = self.streamed.body(**inputs, use_cache=False)[0]
            states = self._pool(states) if self.task == "embed" else states
            for index, values in zip(group, states, strict=True):
                write(index, values)
        self.streamed.keep = False
        self.streamed.release()
        self.checkpoint.require_unchanged()

    def _after_one_prompt(
        self, rows: Sequence[Row], family: Siblings
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """The states of as many of the rows as can be run without repeating their prompt."""
        if not family.shared:
            return
        prompt = rows[family.numbers[0]].unpadded().input_ids[: family.shared]
        passes: list[list[int]] = [[]]
        used = family.shared
        for index in family.numbers:
            size = sum(rows[index].attention_mask) - family.shared
            if used + size > branches.MAX_TOKENS:
                passes.append([])
                used = family.shared
            passes[-1].append(index)
            used += size
        for group in (group for group in passes if len(group) > 1):
            endings = [rows[index].unpadded().input_ids[family.shared :] for index in group]
            if (found := branches.run_branches(self.streamed, prompt, endings)) is None:
                return
            yield from zip(group, found, strict=True)
