"""Repair a cut without training.

For each gap, a ridge regression predicts what the hidden state now lacks from the input of the
last projection before the gap, and is added to that projection's weight. Gaps are fitted in
order, on the states that the earlier repairs produce, so each also corrects what those left.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ckpt_prune.layer_lists import runs
from ckpt_run.running import products
from ckpt_run.running.stack import Stack
from ckpt_run.running.states import States

# (layer, parameter name inside it) -> a new value, or the dtype in which it is stored.
Weights = dict[tuple[int, str], Tensor]
Stored = Mapping[tuple[int, str], torch.dtype]

# The projections that write into the residual stream, best first. Routed experts see only some
# tokens, so an MoE layer falls back on its shared expert or on its attention's output.
PROJECTIONS = (
    "mlp.down_proj",
    "mlp.c_proj",
    "mlp.dense_4h_to_h",
    "mlp.fc2",
    "mlp.fc_out",
    "fc2",
    "ffn.down_proj",
    "feed_forward.down_proj",
    "feed_forward.w2",
    "shared_mlp.output_linear",
    "mlp.shared_experts.down_proj",
    "self_attn.o_proj",
    "linear_attn.out_proj",
    "mixer.out_proj",
    "output.dense",
)
# An RMSNorm between the projection and the residual stream (Gemma, OLMo 2 and 3, EXAONE 4).
OUTPUT_NORM = "post_feedforward_layernorm"

# Relative to the features' mean energy. Less fits the calibration text no better, and carries
# over to other text worse.
RIDGE = 0.3


@dataclass(frozen=True)
class _Site:
    """Where one gap's fit is folded."""

    index: int
    name: str
    projection: Any
    norm: Any | None
    branch_scale: float  # Granite and MiniCPM scale each branch, and Gemma 4 a layer's output


def fit_repair(start: States, shared: int, drop: Sequence[int], stored: Stored) -> Weights:
    """Return new weights for the layer before each gap. `start` is the input of layer `shared`."""
    stack, position = start.stack, shared
    whole = cut = start
    repaired: Weights = {}
    for gap in runs(drop):
        kept = range(position, gap.start)
        before, last = cut.through(kept[:-1]), kept[-1:]
        if whole is cut:
            whole = before.through([*last, *gap])
        else:
            whole = whole.through(range(position, gap.stop))
        if site := _find_site(stack, gap.start - 1, stored):
            repaired |= _fold(site, _moments(site, before, whole), stored)
        if gap.stop <= max(drop):
            with substituted(stack, repaired):
                cut = before.through(last)
        position = gap.stop
    return repaired


def substituted(stack: Stack, weights: Weights) -> AbstractContextManager[None]:
    named = {f"{stack.paths[index]}.{name}": value for (index, name), value in weights.items()}
    return stack.streamed.replacing(named)


class _Moments:
    """The sums that a regression needs, so that no token's features are kept."""

    def __init__(self) -> None:
        self.gram: Any = 0  # [features, features]
        self.cross: Any = 0  # [features, hidden]
        self.total_weight = 0.0
        self.tokens = 0

    def add(self, features: Tensor, target: Tensor, output: Tensor) -> None:
        target, output = target.flatten(0, 1).float(), output.flatten(0, 1).float()
        # Later layers normalise their input, so the error that counts is the relative one. This
        # also keeps the huge activations of attention sinks from taking over the fit.
        weight = 1 / target.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        weighted = features * weight
        self.gram += products.matmul(weighted.T, weighted)
        self.cross += products.matmul(weighted.T, (target - output) * weight)
        self.total_weight += float(weight.square().sum())
        self.tokens += len(target)

    def solve(self) -> Tensor:
        """Return the `[hidden, features]` map from features to what the output lacks."""
        gram = self.gram.cpu().double()
        # With few tokens per feature the fit would be mostly noise, so it is damped further.
        ridge = (RIDGE + len(gram) / self.tokens) * gram.diagonal().mean()
        gram.diagonal().add_(ridge.clamp(min=1e-30))
        factor, _ = torch.linalg.cholesky_ex(gram)
        return torch.cholesky_solve(self.cross.cpu().double(), factor).T.float()


def _find_site(stack: Stack, index: int, stored: Stored) -> _Site | None:
    if index < 0:
        return None
    layer = stack.streamed.load(stack.paths[index])
    modules = dict(layer.named_modules())
    for name in PROJECTIONS:
        if name in modules and (index, f"{name}.weight") in stored:
            scale = getattr(layer, "residual_multiplier", getattr(layer, "residual_scale", 1.0))
            if type(scale) is not float:
                scale = 1.0
            scale *= float(getattr(layer, "layer_scalar", 1))
            normed = name == "mlp.down_proj" and (index, f"{OUTPUT_NORM}.weight") in stored
            norm = modules[OUTPUT_NORM] if normed else None
            return _Site(index, name, modules[name], norm, scale)
    return None


def _moments(site: _Site, inputs: States, targets: States) -> _Moments:
    moments, seen = _Moments(), []
    for (batch, hidden), (_, target) in zip(inputs, targets, strict=True):
        with site.projection.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            output = inputs.stack.run(batch, hidden, [site.index])
        moments.add(_as_seen(site, seen.pop()), target, output)
    return moments


def _as_seen(site: _Site, features: Tensor) -> Tensor:
    """Return the features in which the branch's output is linear, one row per token."""
    features = features.reshape(-1, features.shape[-1])
    if site.norm is None:
        return features.float()
    rms: Tensor = site.projection(features).float().square().mean(-1, keepdim=True).sqrt()
    return features.float() / rms.clamp(min=1e-12)


def _fold(site: _Site, moments: _Moments, stored: Stored) -> Weights:
    delta = moments.solve() / site.branch_scale
    weight = site.projection.weight.float().cpu()
    if not isinstance(site.projection, nn.Linear):  # GPT-2's Conv1D is [features, hidden]
        new = {site.name: weight + delta.T}
    elif site.norm is None:
        new = {site.name: weight + delta}
    else:
        new = _fold_through_norm(site, site.norm, weight, delta, moments)
    # Rounded now, so that what is judged is what will be written.
    keyed = {(site.index, f"{name}.weight"): value for name, value in new.items()}
    return {key: value.to(stored[key]).contiguous() for key, value in keyed.items()}


def _fold_through_norm(
    site: _Site, norm: Any, weight: Tensor, delta: Tensor, moments: _Moments
) -> dict[str, Tensor]:
    """Split the wanted map into a projection with outputs of unit size, and the norm's gain."""
    covariance = moments.gram.cpu() / moments.total_weight

    def energy(matrix: Tensor) -> Tensor:
        squares: Tensor = ((matrix @ covariance) * matrix).sum(-1)
        return squares.clamp(min=0)

    # Read from its output, as the gain is `weight` in some families and `1 + weight` in others.
    gain = norm(torch.ones_like(norm.weight)).float().cpu()
    new_gain = (gain.square() + energy(delta)).sqrt().clamp(min=1e-6)
    projection = (gain[:, None] * weight + delta) / new_gain[:, None]
    new_gain *= energy(projection).mean().sqrt()
    return {site.name: projection, OUTPUT_NORM: norm.weight.float().cpu() + new_gain - gain}
