"""Our points in the chart: what a size loses on the exported package, and what that takes."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from harness import LM, Bench, Case, best_times, measure
from models import load_lm
from results import Point, Result, ratio
from small_models import INT4, budget, export, fitted, on_package, quantize

from manifest_common.disk.hashing import hash_path
from manifest_common.manifest import read_manifest

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = "Why is the sky blue? Answer in one sentence."
SERIES = {
    "blockwise": "Corefit blockwise",
    "palette": "Corefit palettes",
    "int8-coarse": "Corefit int8-coarse, zipped",
}


def point(
    bench: Bench, series: str, label: str, checkpoint: object, *flags: object, **limits: Any
) -> Point:
    """Of a stateful bundle, which stays in `bundle`. Its detail is the chat guide's answer."""
    export(checkpoint, bundle := bench.work / "bundle", *flags)
    ask = ["coreml-export-llm", "generate", bundle, QUESTION, "--max-new-tokens", 40, "--json"]
    answer = json.loads(measure(ask).stdout)["text"]
    size = hash_path(bundle.with_suffix(".zip") if "--zip" in flags else bundle).bytes
    return Point(series, label, size, on_package(bench, LM, bundle), detail=answer, **limits)


def at_budget(
    kind: str, megabytes: int, most_kl: tuple[float, float] | None, bench: Bench
) -> Iterator[Point]:
    """A size without a target may also lose more than the total allows."""
    checkpoint = fitted(bench, kind, megabytes, *([] if most_kl else ["--max-total-kl", "none"]))
    zipped = ["--zip"] if kind == "int8-coarse" else []
    limits = {"most_kl": most_kl or (None, None), "most_megabytes": megabytes}
    yield point(bench, SERIES[kind], f"{megabytes} MB", checkpoint, *zipped, **limits)


def blockwise_95(bench: Bench) -> Iterator[Point | Result]:
    yield from at_budget("blockwise", 95, (0.055, 0.037), bench)
    total = read_manifest(fitted(bench, "blockwise", 95)).results["total"]
    yield Result("Top-1 in its total", total["top1"], "%")


def _forward_seconds(bench: Bench, tokens: int) -> float:
    """Of transformers in float32, scaled from the best of three batches."""
    model, ids = load_lm(), torch.tensor(bench.lm_windows("valid", 6, 160))
    (seconds,) = best_times(torch.no_grad()(lambda: model(ids, use_cache=False)))
    return seconds * tokens / ids.numel()


def budget_speed(bench: Bench) -> Iterator[Result]:
    """From an empty cache."""
    output, cache = bench.work / "small", bench.work / "cache"
    first, manifest = quantize(LM, output, *budget("blockwise", 95), cache=cache)
    forward = _forward_seconds(bench, manifest["results"]["calibration_tokens"])
    second, _ = quantize(LM, output, *budget("blockwise", 82), cache=cache)
    yield ratio("Time of `blockwise`, over a forward pass", first.seconds, forward, "s", 4)
    yield ratio("A second size, over the first", second.seconds, first.seconds, "s", 0.35)
    yield Result("Peak", first.mib, "MiB", at_most=2560)


def palette_360m(bench: Bench) -> Iterator[Result]:
    """At the size of that model's calibrated int4 bundle."""
    checkpoint, bundle = bench.work / "small", bench.work / "bundle"

    def made(*flags: object) -> tuple[int, tuple[float, float]]:
        quantize(LARGER, checkpoint, *flags)
        export(checkpoint, bundle)
        return hash_path(bundle).bytes, on_package(bench, LARGER, bundle)

    budget_bytes, int4 = made(*INT4, *bench.only_lm_rows(128))
    size, palettes = made("--type", "palette", "--max-bytes", budget_bytes)
    names = ("SmolLM2-360M: LM KL, over calibrated int4's", "Chat KL")
    for name, ours, theirs in zip(names, palettes, int4, strict=True):
        yield ratio(name, ours, theirs, "", 0.6)
    yield ratio("Size", size / 1e6, budget_bytes / 1e6, "MB", 1)


def budget_memory(bench: Bench) -> Iterator[Result]:
    fifth, output, cache = (bench.work / name for name in ("fifth", "small", "cache"))
    measure(["ckpt-prune", "prune", LM, "--layers", 6, "-o", fifth])
    flags = (*bench.only_lm_rows(16), "--max-total-kl", "none")
    whole, few = (
        quantize(model, output, *budget("blockwise", size), *flags, cache=cache)[0].mib
        for model, size in ((LM, 95), (fifth, 40))
    )
    yield ratio("Peak with 30 layers, over 6", whole, few, "MiB", 1.2)


POINTS = {
    "blockwise-95": Case(blockwise_95, headline=True),
    "blockwise-82": Case(partial(at_budget, "blockwise", 82, (0.12, 0.08)), headline=True),
    "coarse-73": Case(partial(at_budget, "int8-coarse", 73, (0.06, 0.04)), headline=True),
    "palette-95": Case(partial(at_budget, "palette", 95, (0.026, 0.018)), headline=True),
    "palette-75": Case(partial(at_budget, "palette", 75, (0.16, 0.095)), headline=True),
    "palette-65": Case(partial(at_budget, "palette", 65, None), headline=True),
}
CASES = {
    "palette-360m": Case(palette_360m),
    "budget-speed": Case(budget_speed),
    "budget-memory": Case(budget_memory),
}
