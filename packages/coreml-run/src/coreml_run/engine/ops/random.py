"""Random tensors. The distributions are Core ML's; the numbers drawn for a seed are not."""

from __future__ import annotations

import torch
from torch import Tensor

from coreml_run.engine.opdef import Context, OpDef
from coreml_run.engine.ops.arguments import one_of


def _generator(seed: int) -> torch.Generator | None:
    """Numbers are drawn on the CPU, so that a seed means the same on every device."""
    return None if seed == -1 else torch.Generator().manual_seed(seed)


def random_bernoulli(ctx: Context, shape: list[int], prob: float = 0.5, seed: int = -1) -> Tensor:
    return (random_uniform(ctx, shape, seed=seed) < prob).float()


def random_categorical(x: Tensor, mode: str = "logits", size: int = 1, seed: int = -1) -> Tensor:
    weights = x.softmax(-1) if one_of("mode", mode, "logits", "probs") == "logits" else x
    rows = weights.reshape(-1, x.shape[-1]).cpu()
    drawn = torch.multinomial(rows, size, replacement=True, generator=_generator(seed))
    return drawn.reshape(*x.shape[:-1], size).to(x)


def random_normal(
    ctx: Context, shape: list[int], mean: float = 0.0, stddev: float = 1.0, seed: int = -1
) -> Tensor:
    return mean + stddev * torch.randn(shape, generator=_generator(seed)).to(ctx.device)


def random_uniform(
    ctx: Context, shape: list[int], low: float = 0.0, high: float = 1.0, seed: int = -1
) -> Tensor:
    return low + (high - low) * torch.rand(shape, generator=_generator(seed)).to(ctx.device)


TABLE = {
    "random_bernoulli": OpDef(random_bernoulli, pure=False),
    "random_categorical": OpDef(random_categorical, pure=False),
    "random_normal": OpDef(random_normal, pure=False),
    "random_uniform": OpDef(random_uniform, pure=False),
}
