"""The tensors of a graph that stand for its outputs, and what kind each is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ckpt_run.measuring.differences import JudgedOutput
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.graph import Op
from coreml_w8a8.planning.dataflow import FLOATS, Array, Dataflow, key
from coreml_w8a8.planning.source import Source
from coreml_w8a8.policy import Metric
from manifest_common import ToolError, UsageError

_PASSES_THROUGH = ("cast", "identity", "reshape", "squeeze", "expand_dims")
_KEEPS_POSITIONS = ("add", "gather", "select", "slice_by_index", "softmax")
_SMALLEST_PROBABILITY = 1e-7  # About the least that float16 tells from zero.


@dataclass(frozen=True)
class Target(JudgedOutput):
    """A float output, or the scores that a classifier's outputs are made from."""

    tensor: str
    class_axis: int | None = None
    """Where a softmax shows it. Otherwise it is guessed from the rank."""
    over_tokens: bool = False
    """The output is [batch, tokens], as an extractive model's start and end logits are."""

    def vectors(self, value: Tensor, real: Array | None) -> Tensor:
        """[N, D] logits or embeddings, without those of padding."""
        if self.class_axis is not None:
            value = value.movedim(self.class_axis, -1)
        elif self.metric == "kl" and value.ndim > 3:
            value = value.movedim(1, -1)  # Maps of classes keep them on the channel axis.
        value = torch.atleast_2d(value)
        if real is not None and self.over_tokens and value.shape[1] == real.size:
            value = real_rows(value.T, real).T
        elif real is not None and value.ndim == 3 and value.shape[1] == real.size:
            value = real_rows(value.transpose(0, 1), real).flatten(0, 1)
        elif real is not None and value.ndim == 3 and value.shape[:2] == real.shape:
            value = real_rows(value.flatten(0, 1), real)
        else:
            value = value.flatten(1) if self.kind == "vectors" else value.flatten(0, -2)
        if self.kind == "probabilities":
            value = value.clamp_min(_SMALLEST_PROBABILITY).log()
        return value


def with_spreads(targets: Sequence[Target], outputs: Sequence[Sequence[Tensor]]) -> list[Target]:
    """`outputs` holds each sample's vectors for each target."""
    found = list(targets)
    for index, target in enumerate(targets):
        if target.kind == "scores":
            scores = torch.cat([sample[index] for sample in outputs])
            spread = float(scores.std(correction=0)) or float(scores.abs().max()) or 1.0
            found[index] = replace(target, spread=spread)
    return found


def real_rows(rows: Tensor, real: Array) -> Tensor:
    """The rows of real tokens: a view, if all the padding is on the right."""
    flat, count = real.reshape(-1), int(real.sum())
    return rows[:count] if flat[:count].all() else rows[torch.from_numpy(flat)]


def find_outputs(source: Source, metric: Metric) -> list[Target]:
    flow, function = source.flow, source.flow.function
    task = source.package.metadata.get(metadata.TASK, "")
    scores = task.startswith("classify") or bool(source.layout and source.layout.is_language_model)
    problem = source.package.metadata.get(metadata.PROBLEM_TYPE)
    targets: dict[str, Target] = {}
    for name in function.block.outputs:
        op, tensor = flow.producer(name), name
        classifies = op is not None and op.type == "classify"
        if op is not None and classifies:
            name, tensor = op.outputs[1].name, str(op.input("probabilities"))
        declared = function.types[tensor]
        if declared.kind != "tensor" or declared.dtype not in FLOATS:
            continue
        softmax, single = _softmax_behind(flow, tensor), declared.shape[-1:] in ((), (1,))
        # What our own converter made is known; in a foreign model a width may equal the length.
        over_tokens = task == "answer" or (
            source.layout is not None and not task and _is_over_tokens(flow, tensor)
        )
        is_logits = classifies or "logit" in name.lower() or (scores and len(function.outputs) == 1)
        single = single and (declared.size == 1 or len(declared.shape) <= 3)
        if metric != "kl" and (single or problem == "regression"):
            targets[name] = Target(name, "scores", tensor)
        elif softmax is not None and metric != "cosine":
            axis = int(flow.setting(softmax, "axis", -1))
            targets[name] = Target(name, "probabilities", key(softmax), axis, over_tokens)
        elif metric == "kl" or (metric == "auto" and is_logits):
            apart = problem == "multi_label_classification"
            targets[name] = Target(name, "logits", tensor, None, over_tokens, independent=apart)
        else:
            targets[name] = Target(name, "vectors", tensor, over_tokens=over_tokens)
    if not targets:
        raise ToolError(
            f"{source.package.name} has no float output, so the loss cannot be measured; "
            "convert it with its scores as an output"
        )
    return list(targets.values())


def require_limits_apply(
    targets: Sequence[Target], max_kl: float | None, min_cosine: float | None, advice: str = ""
) -> None:
    """A limit that the user set and no output is judged by would be a check that cannot fail."""
    given = {name for name, limit in (("kl", max_kl), ("cosine", min_cosine)) if limit is not None}
    if given and given.isdisjoint(target.metric for target in targets):
        idle, apt = ("--max-kl", "--min-cosine") if "kl" in given else ("--min-cosine", "--max-kl")
        raise UsageError(
            f"{idle} applies to no output: {targets[0].name!r} is judged by {targets[0].metric}; "
            f"use {apt}{advice}"
        )


def _softmax_behind(flow: Dataflow, tensor: str) -> Op | None:
    op = flow.producer(tensor)
    while op is not None and op.type in _PASSES_THROUGH:
        op = flow.producer(str(op.input("x")))
    return op if op is not None and op.type == "softmax" else None


def _is_over_tokens(flow: Dataflow, tensor: str) -> bool:
    """Whether a rank-2 tensor was squeezed out of a [batch, tokens, 1 or 2] one."""
    shape = flow.shape(tensor)
    if len(shape) != 2:
        return False
    pending, seen = [tensor], {tensor}
    while pending:
        name = pending.pop()
        if flow.shape(name) in ((*shape, 1), (*shape, 2)):
            return True
        op = flow.producer(name)
        if op is not None and op.type in (*_PASSES_THROUGH, *_KEEPS_POSITIONS):
            pending += [read for read in op.reads() if read not in seen]
            seen.update(op.reads())
    return False
