"""What a run found, as the plain values that the manifest and the report both use."""

from __future__ import annotations

from typing import Any

from coreml_w8a8.planning.run_plan import Plan
from coreml_w8a8.search.smoothing import Choice
from coreml_w8a8.search.tuning import Tuned


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def describe_search(plan: Plan, tuned: Tuned) -> dict[str, Any]:
    order = {site: index for index, site in enumerate(plan.sites)}
    dropped = {choice.site for choice in tuned.dropped}
    everything = sorted([*tuned.choices, *tuned.dropped], key=lambda choice: order[choice.site])
    float16 = [
        {"name": choice.site.label, "what": "input", "reason": "too harmful at 8 bits"}
        for choice in tuned.dropped
    ]
    return {
        "int8_weights": len(plan.weights),
        "int8_inputs": len(tuned.choices),
        "float16": float16 + [vars(kept) for kept in plan.kept],
        "corrected_biases": tuned.correct_biases,
        "trials": [{**vars(trial), "strain": _short(trial.strain)} for trial in tuned.trials],
        "inputs": [_describe(c, plan, c.site not in dropped) for c in everything],
    }


def _describe(choice: Choice, plan: Plan, quantized: bool) -> dict[str, Any]:
    magnitude = choice.seen.magnitude
    smoothed = magnitude if choice.factors is None else magnitude * choice.factors
    entry = {
        "tensor": choice.site.tensor,
        "readers": choice.site.label,
        "dtype": choice.grid.dtype if quantized else "fp16",
        "share": _short(plan.shares[choice.site]),
        "min": _short(float(choice.seen.low.min())),
        "max": _short(float(choice.seen.high.max())),
        "median_channel": _short(float(magnitude.median())),
        "harm": _short(choice.harm),
        "minmax_harm": _short(choice.plain_harm),
    }
    if quantized:
        entry |= {"scale": choice.grid.scale, "zero_point": choice.grid.zero_point}
        entry["clip"] = choice.clip
    if (quantized or choice.keeps_factors) and choice.factors is not None:
        entry |= {
            "exponent": choice.exponent,
            "folded": bool(choice.fold),
            "smoothed_max": _short(float(smoothed.max())),
            "smoothed_median_channel": _short(float(smoothed.median())),
        }
    return {name: value for name, value in entry.items() if value is not None}
