"""What a model's outputs mean, and so how two versions of them are compared."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from coreml_run import metadata
from manifest_common import ToolError

from .dataflow import FLOATS, Array, Dataflow
from .policy import Metric
from .source import Source

_PASSES_THROUGH = ("cast", "identity", "reshape", "squeeze", "expand_dims")
_SMALLEST_PROBABILITY = 1e-7  # About the least that float16 tells from zero.


@dataclass(frozen=True)
class Target:
    """A float output, or the scores that a classifier's outputs are made from."""

    name: str
    tensor: str
    kind: Literal["logits", "probabilities", "vectors"]

    @property
    def metric(self) -> str:
        return "cosine" if self.kind == "vectors" else "kl"

    def vectors(self, value: Tensor, real: Array | None) -> Tensor:
        """[N, D] logits or embeddings, without those of padding."""
        value = torch.atleast_2d(value)
        if real is not None and value.ndim == 3 and math.prod(value.shape[:2]) == real.size:
            value = real_rows(value.flatten(0, 1), real)
        elif self.kind == "vectors":
            value = value.flatten(1)
        else:
            # Maps of classes, as in segmentation, keep them on the channel axis.
            value = (value.movedim(1, -1) if value.ndim > 3 else value).flatten(0, -2)
        if self.kind == "probabilities":
            value = value.clamp_min(_SMALLEST_PROBABILITY).log()
        if value.shape[1] == 1:
            # One score has no KL or cosine of its own. Beside a constant it has both: a logit
            # beside 0 is its sigmoid.
            constant = torch.full_like(value, 1.0 if self.kind == "vectors" else 0.0)
            value = torch.cat([value, constant], 1)
        return value


def real_rows(rows: Tensor, real: Array) -> Tensor:
    """The rows of real tokens: a view, if all the padding is on the right."""
    flat, count = real.reshape(-1), int(real.sum())
    return rows[:count] if flat[:count].all() else rows[torch.from_numpy(flat)]


def find_outputs(source: Source, metric: Metric) -> list[Target]:
    flow, function = source.flow, source.flow.function
    task = source.package.metadata.get(metadata.TASK, "")
    scores = task.startswith("classify") or bool(source.layout and source.layout.is_language_model)
    targets: dict[str, Target] = {}
    for name in function.block.outputs:
        op, tensor = flow.producer(name), name
        classifies = op is not None and op.type == "classify"
        if op is not None and classifies:
            name, tensor = op.outputs[1].name, str(op.input("probabilities"))
        declared = function.types[tensor]
        if declared.kind != "tensor" or declared.dtype not in FLOATS:
            continue
        only = len(function.outputs) == 1
        if metric == "cosine":
            targets[name] = Target(name, tensor, "vectors")
        elif _is_softmax(flow, tensor):
            targets[name] = Target(name, tensor, "probabilities")
        elif metric == "kl" or classifies or "logit" in name.lower() or (scores and only):
            targets[name] = Target(name, tensor, "logits")
        else:
            targets[name] = Target(name, tensor, "vectors")
    if not targets:
        raise ToolError(
            f"{source.package.name} has no float output, so the loss cannot be measured; "
            "convert it with its scores as an output"
        )
    return list(targets.values())


def _is_softmax(flow: Dataflow, tensor: str) -> bool:
    op = flow.producer(tensor)
    while op is not None and op.type in _PASSES_THROUGH:
        op = flow.producer(str(op.input("x")))
    return op is not None and op.type == "softmax"
