"""How much an error in each activation costs at the output, from one backward pass per sample.

Near the float16 result, KL and 1 - cosine are quadratic in the output's error: half the mean of
(v . error)^2 over suitable random vectors v. The gradient g of v . output therefore prices an
error e anywhere in the model at sum(g^2 e^2) / 2, for all layers at once. g^2 is kept as a
product of one weight per position and one per channel.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ckpt_run.running import products
from coreml_run.mlpackage.graph import Op
from coreml_w8a8.measuring.calibration import Sample
from coreml_w8a8.measuring.execution import Runner
from coreml_w8a8.measuring.ranges import positions
from coreml_w8a8.measuring.targets import Target
from coreml_w8a8.planning.dataflow import Dataflow, key
from coreml_w8a8.planning.placement import Site, is_projection
from manifest_common.terminal import console

MAX_POSITIONS = 2048  # Kept per site, over all samples.


@dataclass(frozen=True)
class Probe:
    values: Tensor
    """[T, C] float16: the activation at some positions."""
    position_cost: Tensor
    """[T], summing to about 1."""
    channel_cost: Tensor
    """[C]: the loss per unit of squared error in a channel."""
    output_cost: dict[Op, Tensor]
    """The same for the output channels of each layer that reads the site."""


@dataclass
class _Totals:
    values: list[Tensor] = field(default_factory=list)
    position_cost: list[Tensor] = field(default_factory=list)
    costs: dict[Op | None, Tensor] = field(default_factory=dict)

    def add_cost(self, layer: Op | None, squared: Tensor) -> None:
        self.costs[layer] = squared.sum(0).cpu() + self.costs.get(layer, 0)


def measure_sensitivity(
    runner: Runner,
    flow: Dataflow,
    sites: Sequence[Site],
    samples: Iterable[Sample],
    count: int,
    seed: int,
) -> dict[Site, Probe]:
    """`runner` must not round to float16, which would flush small gradients to zero."""
    random = torch.Generator().manual_seed(seed)
    totals: dict[Site, _Totals] = defaultdict(_Totals)
    names = [site.tensor for site in sites] + [key(op) for site in sites for op in site.layers]
    vectors, warned = 0, False
    for sample in samples:
        values, gradients, scored = _gradients(runner, sample, list(dict.fromkeys(names)), random)
        if not gradients and not warned:
            console.warn("no gradient flows through this model; ranking layers by their own error")
            warned = True
        vectors += scored
        real = sample.steps[0].real
        for name, value in values.items():
            if name not in gradients:  # Then an error counts relative to the tensor's own size.
                gradients[name] = torch.ones_like(value) / value.norm().clamp_min(1e-6)
        for site in sites:
            x = positions(values[site.tensor], site.axis, real)
            cost = positions(_through_readers(runner, flow, site, gradients), site.axis, real) ** 2
            if flow.shape(site.tensor)[site.axis] is None:
                x, cost = x.reshape(-1, 1), cost.reshape(-1, 1)
            total = totals[site]
            total.add_cost(None, cost)
            for op in site.layers:
                axis = 1 if op.type == "conv" else -1
                total.add_cost(op, positions(gradients[key(op)], axis, real) ** 2)
            kept, stands_for = _thin(x.cpu(), MAX_POSITIONS // count, random)
            total.values.append(x.cpu()[kept].half())
            total.position_cost.append(cost.sum(1).cpu()[kept] * stands_for)

    probes = {}
    for site in sites:
        total = totals.pop(site)
        channel_cost = total.costs[None]
        probes[site] = Probe(
            torch.cat(total.values),
            torch.cat(total.position_cost) / channel_cost.sum().clamp_min(1e-30),
            channel_cost / (2 * vectors),
            {op: total.costs[op] / (2 * vectors) for op in site.layers},
        )
    return probes


def _gradients(
    runner: Runner, sample: Sample, names: list[str], random: torch.Generator
) -> tuple[dict[str, Tensor], dict[str, Tensor], int]:
    """The named values, their gradients, and how many output vectors were scored."""
    values: dict[str, Tensor] = {}

    def observe(op: Op | None, name: str, value: Tensor) -> Tensor:
        values[name] = value if value.requires_grad else value.detach().requires_grad_()
        return values[name]

    repeatable = products.exact_convolutions(runner.model.device)  # for the backward pass
    with torch.inference_mode(False), torch.enable_grad(), repeatable:
        wanted = [*(target.tensor for target in runner.targets), *names]
        step, results = next(runner.run(sample, wanted, observe=observe, watch=names))
        outputs = [t.vectors(results[t.tensor], step.real) for t in runner.targets]
        directions = [
            _direction(target, output.detach(), random)
            for target, output in zip(runner.targets, outputs, strict=True)
        ]
        objective = torch.stack([(o * d).sum() for o, d in zip(outputs, directions, strict=True)])
        try:
            found = torch.autograd.grad(objective.sum(), list(values.values()), allow_unused=True)
        except RuntimeError:  # An op with no derivative.
            found = ()
    gradients = {
        name: gradient.nan_to_num(0.0, 0.0, 0.0)
        for name, gradient in zip(values, found, strict=False)
        if gradient is not None
    }
    return {name: value.detach() for name, value in values.items()}, gradients, len(outputs[0])


def _direction(target: Target, output: Tensor, random: torch.Generator) -> Tensor:
    """Random vectors whose covariance is the curvature of the target's loss."""
    signs = torch.empty(output.shape).bernoulli_(generator=random).mul_(2).sub_(1).to(output.device)
    if target.metric == "kl" and (target.independent or output.shape[1] == 1):
        return signs * (output.sigmoid() * (-output).sigmoid()).sqrt()
    if target.metric == "kl":
        probabilities = output.softmax(1)
        direction = signs.mul_(probabilities.sqrt())
        return direction - probabilities * direction.sum(1, keepdim=True)
    if target.kind == "scores":
        return signs / ((target.spread or 1.0) * math.sqrt(output.shape[1]))
    norm: Tensor = output.norm(dim=1, keepdim=True).clamp_min(1e-12)
    unit = output / norm
    return (signs - unit * (signs * unit).sum(1, keepdim=True)) / norm


def _through_readers(
    runner: Runner, flow: Dataflow, site: Site, gradients: dict[str, Tensor]
) -> Tensor:
    """The gradient, less what reaches the tensor by a path that stays float16 (the residual)."""
    projected = site.readers == site.layers and all(is_projection(flow, op) for op in site.layers)
    if site.in_block or not projected or flow.read_only_by(site.tensor, list(site.readers)):
        return gradients[site.tensor]
    parts = [
        products.matmul(
            gradients[key(op)].movedim(site.axis, -1),
            runner.model.constant(str(op.input("weight"))).flatten(1),
        )
        for op in site.layers
    ]
    return torch.stack(parts).sum(0).movedim(-1, site.axis)


def _thin(x: Tensor, quota: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Positions to keep, and how many each stands for. The largest decide clipping, so all stay."""
    if len(x) <= quota:
        return torch.arange(len(x)), torch.ones(len(x))
    order, top = x.abs().amax(1).argsort(descending=True, stable=True), quota // 4
    rest = order[top:][torch.randperm(len(x) - top, generator=random)[: quota - top]]
    stands_for = torch.full((quota,), (len(x) - top) / (quota - top))
    stands_for[:top] = 1
    return torch.cat([order[:top], rest]), stands_for
