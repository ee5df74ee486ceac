"""What a run found, as the plain values that the manifest and the report both use."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coreml_run import multiply_adds, open_package
from coreml_run.mlpackage.graph import Op
from coreml_w8a8.planning.dataflow import Dataflow
from coreml_w8a8.planning.placement import after_activation
from coreml_w8a8.planning.run_plan import QuantizationPlan
from coreml_w8a8.search.smoothing import Choice
from coreml_w8a8.search.tuning import Tuned


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def paired_share(path: Path, function: str) -> float:
    """The int8 share, counting only layers whose output goes to a `quantize` and nowhere else."""
    package = open_package(path)
    flow = Dataflow(package.function(function))

    def is_paired(op: Op) -> bool:
        return {reader.type for reader in flow.readers[after_activation(flow, op)]} == {"quantize"}

    products = [product for product in multiply_adds(package, function) if not product.is_head]
    paired = sum(product.count for product in products if product.int8 and is_paired(product.op))
    return paired / (sum(product.count for product in products) or 1)


def summarize_pairs(results: Mapping[str, Any]) -> dict[str, str]:
    """The summary's lines on what became 8-bit."""
    inputs = f"{results['int8_inputs']} of {len(results['inputs'])} inputs"
    if rotated := results["rotated_inputs"]:
        inputs += f", {rotated} rotated"
    lines = {"int8 share": f"{results['int8_share']:.1%} ({inputs})"}
    if results["int8_inputs"]:
        lines["paired share"] = (
            f"{results['paired_share']:.1%} also has 8-bit outputs, as Apple's tool gives; "
            "only a device can show int8 arithmetic"
        )
    return lines


def describe_search(plan: QuantizationPlan, tuned: Tuned) -> dict[str, Any]:
    order = {site: index for index, site in enumerate(plan.sites)}
    choices, dropped = tuned.selection.choices, tuned.selection.dropped
    everything = sorted([*choices, *dropped], key=lambda choice: order[choice.site])
    quantized, counts = {choice.site for choice in choices}, tuned.selection.counts()
    paired = {op for choice in choices for op in choice.outputs}
    reason = "too harmful at 8 bits"
    float16 = [{"name": choice.site.label, "what": "input", "reason": reason} for choice in dropped]
    float16 += [
        {"name": op.name, "what": "output", "reason": reason}
        for choice in choices
        for op in choice.site.layers
        if op in plan.outputs and op not in paired
    ]
    trials = [
        {**t.counts, "corrected_biases": t.corrected_biases, "strain": _short(t.strain)}
        for t in tuned.trials
    ]
    return {
        "int8_weights": len(plan.weights),
        "int8_inputs": len(choices),
        "rotated_inputs": counts["rotated_inputs"],
        "output_pairs": counts["output_pairs"],
        "float16": float16 + [vars(kept) for kept in plan.kept],
        "corrected_biases": tuned.correct_biases,
        "trials": trials,
        "inputs": [_describe(c, plan, c.site in quantized) for c in everything],
    }


def _describe(choice: Choice, plan: QuantizationPlan, quantized: bool) -> dict[str, Any]:
    magnitude = choice.seen.magnitude
    smoothed = magnitude if choice.factors is None else magnitude * choice.factors
    entry = {
        "tensor": choice.site.tensor,
        "readers": choice.site.label,
        "dtype": choice.grid.dtype if quantized else "fp16",
        "share": _short(sum(plan.shares[op] for op in choice.site.layers)),
        "min": _short(float(choice.seen.low.min())),
        "max": _short(float(choice.seen.high.max())),
        "median_channel": _short(float(magnitude.median())),
        "harm": None if choice.harm is None else _short(max(choice.harm, 0.0)),
        "minmax_harm": _short(choice.plain_harm),
    }
    if quantized:
        entry |= {"scale": choice.grid.scale, "zero_point": choice.grid.zero_point}
        entry["clip"] = choice.clip
        entry["rotation"] = choice.rotation or None
    if (quantized or choice.keeps_factors) and choice.factors is not None:
        entry |= {
            "exponent": choice.exponent,
            "folded": bool(choice.fold),
            "smoothed_max": _short(float(smoothed.max())),
            "smoothed_median_channel": _short(float(smoothed.median())),
        }
    return {name: value for name, value in entry.items() if value is not None}
