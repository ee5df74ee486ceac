"""Normalisation layers."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from coreml_run.engine.opdef import OpDef
from coreml_run.engine.ops.arguments import along


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    # Not F.batch_norm: it refuses an epsilon of zero, which is what a small one is in float16.
    scale = torch.rsqrt(variance + epsilon)
    if gamma is not None:
        scale = scale * gamma
    return _scale_channels(x - along(mean, 1, x.dim()), scale, beta)


def instance_norm(
    x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    return _scale_channels(F.layer_norm(x, x.shape[2:], eps=epsilon), gamma, beta)


def _scale_channels(x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    if gamma is not None:
        x = x * along(gamma, 1, x.dim())
    return x if beta is None else x + along(beta, 1, x.dim())


def layer_norm(
    x: Tensor,
    axes: list[int] | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    rank = x.dim()
    if axes == [-1] or axes == [rank - 1]:
        return torch.layer_norm(x, x.shape[-1:], gamma, beta, epsilon)
    source = list(range(rank)) if axes is None else sorted(axis % rank for axis in axes)
    last = list(range(rank - len(source), rank))
    shape = [x.shape[axis] for axis in source]
    return torch.layer_norm(x.movedim(source, last), shape, gamma, beta, epsilon).movedim(
        last, source
    )


def l2_norm(x: Tensor, epsilon: float = 1e-6) -> Tensor:
    return x / torch.sqrt(x.square().sum((-3, -2, -1), keepdim=True) + epsilon)


def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    return F.local_response_norm(x, size, alpha, beta, k)


TABLE = {
    "batch_norm": OpDef(batch_norm),
    "instance_norm": OpDef(instance_norm),
    "l2_norm": OpDef(l2_norm),
    "layer_norm": OpDef(layer_norm),
    "local_response_norm": OpDef(local_response_norm),
}
