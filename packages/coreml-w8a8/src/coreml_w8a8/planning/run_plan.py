"""All that can be decided about a run from the graph alone, before any data is read."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from coreml_run import multiply_adds
from coreml_w8a8.planning.dataflow import Dataflow
from coreml_w8a8.planning.grids import to_tensor
from coreml_w8a8.planning.placement import Site, find_sites
from coreml_w8a8.planning.source import Source, carried_files
from coreml_w8a8.planning.weights import MIN_ELEMENTS, Kept, Weight, find_weights
from coreml_w8a8.policy import Policy, matches
from manifest_common import ToolError, UsageError
from manifest_common.disk.sizes import format_size
from manifest_common.terminal import console

_COARSE = 0.1  # The relative error of an embedding that is worth a warning.


@dataclass(frozen=True)
class Plan:
    source: Source
    policy: Policy
    weights: dict[str, Weight]
    others: list[tuple[Dataflow, dict[str, Weight]]]
    """The package's other functions. They are not calibrated, so only their weights change."""
    sites: list[Site]
    shares: dict[Site, float]
    """What each site adds to the int8 share."""
    kept: list[Kept]
    least_bytes: int
    """The output cannot be smaller than this."""

    def describe(self) -> dict[str, Any]:
        return {
            "recipe": self.policy.recipe,
            "int8_weights": len(self.weights),
            "int8_inputs": len(self.sites),
            "int8_share_at_most": round(sum(self.shares.values()), 6),
            "bytes_at_least": self.least_bytes,
            "float16": [vars(kept) for kept in self.kept],
        }


def make_plan(source: Source, policy: Policy) -> Plan:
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
        raise ToolError(
            f"{source.package.name} has nothing to quantize: no linear, conv, matmul or embedding "
            f"weight of {MIN_ELEMENTS:,} elements or more{' is left by --skip' * bool(policy.skip)}"
        )
    _warn_of_coarse_tables(weights.values())
    sites, kept_inputs = find_sites(flow, weights, policy)

    products = multiply_adds(source.package, flow.function.name)
    counts = {product.op: product.count for product in products if not product.is_head}
    total = sum(counts.values()) or 1
    shares = {site: sum(counts.get(op, 0) for op in site.layers) / total for site in sites}
    least = _least_bytes(source, [(flow, weights), *others])
    if policy.max_bytes is not None and least > policy.max_bytes:
        raise ToolError(
            f"--max-bytes {format_size(policy.max_bytes)} cannot be met: at 8 bits this model "
            f"takes at least {format_size(least)} ({least:,} bytes); raise the budget, or start "
            "from a smaller model"
        )
    return Plan(source, policy, weights, others, sites, shares, kept_weights + kept_inputs, least)


def _warn_of_coarse_tables(weights: Iterable[Weight]) -> None:
    for weight in weights:
        if weight.axis is None:
            table = to_tensor(weight.constant.array())
            step = float(table.max().clamp_min(0) - table.min().clamp_max(0)) / 255
            typical = float(table.norm(dim=1).median()) / table.shape[1] ** 0.5
            if typical and (error := step / 12**0.5 / typical) > _COARSE:
                console.warn(
                    f"outliers in {weight.name!r} cost a typical row {min(error, 1):.0%} error on "
                    "one shared grid; --embeddings per-row avoids that"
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
    beside = [(bundle.path / n).stat().st_size for n in carried_files(bundle)] if bundle else []
    return sum(sizes.values()) + sum(beside)
