"""All that can be decided about a run from the graph alone, before any data is read."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from coreml_run import multiply_adds
from coreml_run.mlpackage.graph import Op
from coreml_run.publishing.bundles import carried_bytes
from coreml_w8a8.planning.dataflow import Dataflow
from coreml_w8a8.planning.placement import Site, find_output_sites, find_sites
from coreml_w8a8.planning.source import Source
from coreml_w8a8.planning.weights import MIN_ELEMENTS, Kept, Weight, find_weights
from coreml_w8a8.policy import Policy, matches
from manifest_common import ToolError, UsageError
from manifest_common.disk.sizes import format_size


@dataclass(frozen=True)
class QuantizationPlan:
    source: Source
    policy: Policy
    weights: dict[str, Weight]
    others: list[tuple[Dataflow, dict[str, Weight]]]
    """The package's other functions. They are not calibrated, so only their weights change."""
    sites: list[Site]
    outputs: dict[Op, Site]
    """The layers whose output may get a pair of its own."""
    shares: dict[Op, float]
    """What each layer of a site adds to the int8 share."""
    kept: list[Kept]
    least_bytes: int
    """The output cannot be smaller than this."""

    @property
    def all_sites(self) -> list[Site]:
        return [*self.sites, *self.outputs.values()]

    def describe(self) -> dict[str, Any]:
        return {
            "recipe": self.policy.recipe,
            "int8_weights": len(self.weights),
            "int8_inputs": len(self.sites),
            "int8_share_at_most": round(sum(self.shares.values()), 6),
            "bytes_at_least": self.least_bytes,
            "float16": [vars(kept) for kept in self.kept],
        }


def make_plan(source: Source, policy: Policy) -> QuantizationPlan:
    flow, other_flows = source.flow, source.other_flows
    ops = [op for each in (flow, *other_flows) for op in each.ops if op.type != "const"]
    for pattern in policy.skip:
        if not any(matches(pattern, op) for op in ops):
            example = next((op.name for op in ops if op.type in ("linear", "conv")), "name")
            raise UsageError(
                f"--skip {pattern!r} matches no op. It must fit a whole name, such as "
                f"{example!r}; use * for the rest"
            )
    elsewhere = {blob for other in other_flows for blob in _blobs(other)}
    weights, kept_weights = find_weights(flow, policy, elsewhere)
    here = _blobs(flow)
    others = [(other, find_weights(other, policy, here | elsewhere)[0]) for other in other_flows]
    if not weights:
        skipped = " is left by --skip" if policy.skip else ""
        raise ToolError(
            f"{source.package.name} has nothing to quantize: no linear, conv, matmul or embedding "
            f"weight of {MIN_ELEMENTS:,} elements or more{skipped}"
        )
    if policy.recipe != "weights-only":
        _require_float16(source, weights)
    other_weights = [weight for _, found in others for weight in found.values()]
    _require_table(policy, [*weights.values(), *other_weights])
    sites, kept_inputs = find_sites(flow, weights, policy)

    products = multiply_adds(source.package, flow.function.name)
    counts = {product.op: product.count for product in products if not product.is_head}
    total = sum(counts.values()) or 1
    shares = {op: counts.get(op, 0) / total for site in sites for op in site.layers}
    most = sum(shares.values())
    if policy.min_int8_share != Policy.min_int8_share and most < policy.min_int8_share - 1e-9:
        raise UsageError(
            f"--min-int8-share {policy.min_int8_share:g} cannot be met: with these options at most "
            f"{most:.1%} can be int8; lower it, or leave it out"
        )
    least = _least_bytes(source, [(flow, weights), *others])
    if policy.max_bytes is not None and least > policy.max_bytes:
        raise ToolError(
            f"--max-bytes {format_size(policy.max_bytes)} cannot be met: at 8 bits this model "
            f"takes at least {format_size(least)} ({least:,} bytes); raise the budget, or start "
            "from a smaller model"
        )
    outputs, kept = find_output_sites(flow, sites, policy), kept_weights + kept_inputs
    return QuantizationPlan(source, policy, weights, others, sites, outputs, shares, kept, least)


def _require_float16(source: Source, weights: Iterable[str]) -> None:
    """The Neural Engine, which W8A8 is for, runs no float32."""
    for op in (op for name in weights for op in source.flow.readers[name]):
        if op.type != "gather" and op.outputs[0].type.dtype == "fp32":
            raise ToolError(
                f"{source.package.name} computes {op.type} {op.name!r} in float32, which the "
                "Neural Engine does not run; convert it with compute_precision=FLOAT16, "
                "or --skip the ops that must stay float32"
            )


def _require_table(policy: Policy, weights: Iterable[Weight]) -> None:
    roles = {"per-tensor": {"embedding"}, "per-row": {"embedding", "tied"}}.get(policy.embeddings)
    if roles and not any(weight.role in roles for weight in weights):
        raise UsageError(
            f"--embeddings {policy.embeddings} has no effect: no table is quantized, except one "
            "that is tied to the output head and so is per-row; leave it out"
        )


def _blobs(flow: Dataflow) -> set[tuple[str, int]]:
    return {constant.blob for constant in flow.function.constants.values() if constant.blob}


def _least_bytes(source: Source, functions: list[tuple[Dataflow, dict[str, Weight]]]) -> int:
    sizes: dict[object, int] = {}
    for flow, weights in functions:
        for name, constant in flow.function.constants.items():
            if name in weights:
                axis = weights[name].axis
                scales = 0 if axis is None else 2 * (constant.type.shape[axis] or 0)
                sizes[constant.blob or constant, "int8"] = constant.type.size + scales
            elif flow.readers[name]:
                sizes[constant.blob or constant] = constant.nbytes
    bundle = source.package.bundle
    return sum(sizes.values()) + (carried_bytes(bundle) if bundle else 0)
