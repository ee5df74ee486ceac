"""The types that fill a budget: what a size loses on the exported package, and what that takes."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from harness import LM, MIB, Bench, Result, Run, best_times, measure
from models import plain_kl, transformers_logits

import coreml_run
from manifest_common.disk.hashing import hash_path

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
PALETTE = ("--type", "palette", "--max-bytes")
BLOCKWISE = ("--type", "blockwise", "--max-bytes")
COARSE = ("--type", "int8-coarse", "--max-download")


def quantize(
    model: object, output: Path, *flags: object, cache: Path | None = None
) -> tuple[Run, dict[str, Any]]:
    """`cache` takes the place of the user's own."""
    shutil.rmtree(output, ignore_errors=True)
    apart = ["env", f"COREFIT_CACHE={cache}"] if cache else []
    run = measure([*apart, "torchao-ckpt", "quantize", model, "-o", output, *flags])
    return run, json.loads(run.stdout)


@lru_cache(1)
def _reference(model: str) -> Callable[[list[int]], Any]:
    forward = transformers_logits(model)
    remembered = cache(lambda row: forward(list(row)))
    return lambda row: remembered(tuple(row))


def on_protocols(
    bench: Bench, model: str, candidate: Callable[[list[int]], Any]
) -> dict[str, float]:
    rows = {"LM": bench.lm_windows("test", 16), "Chat": bench.chats()}
    return {name: plain_kl(_reference(model), candidate, some) for name, some in rows.items()}


def on_package(bench: Bench, model: str, path: Path) -> dict[str, float]:
    package = coreml_run.load(path)
    return on_protocols(bench, model, lambda row: coreml_run.Session(package).feed(row))


def exported(
    bench: Bench, model: str, checkpoint: object, *flags: object
) -> tuple[dict[str, float], int]:
    """The KL on both protocols of a stateful package, which stays in `bundle`, and its size."""
    bundle = bench.work / "bundle"
    flags = (*flags, "-o", bundle, "--force", "--no-verify", "--no-compile")
    run = measure(["coreml-export-llm", "export", checkpoint, *flags])
    return on_package(bench, model, bundle), json.loads(run.stdout)["results"]["package_bytes"]


def at_budget(
    bench: Bench, flags: tuple[str, ...], megabytes: int, targets: tuple[float, float]
) -> Iterator[Result]:
    output, zipped = bench.work / f"{flags[1]}-{megabytes}", flags == COARSE
    results = quantize(LM, output, *flags, f"{megabytes}MB")[1]["results"]
    found, size = exported(bench, LM, output, *(["--zip"] if zipped else []))
    for (name, kl), target in zip(found.items(), targets, strict=True):
        yield Result(f"{name} protocol: KL", kl, at_most=target)
    yield Result("total shown", results["total"]["kl"], detail=f"on {results['total']['worst']}")
    made = "bundle.zip" if zipped else "bundle"
    detail = f"package {size / 1e6:.1f}; {results['bits']} bits a weight"
    yield Result(f"{made} MB", hash_path(bench.work / made).bytes / 1e6, megabytes, detail=detail)


def _forward_seconds(bench: Bench, tokens: int) -> float:
    """Of transformers in float32, scaled from the best of three batches."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(LM, dtype=torch.float32)
    ids = torch.tensor(bench.lm_windows("valid", 6, 160))
    (seconds,) = best_times(torch.no_grad()(lambda: model(ids, use_cache=False)))
    return seconds * tokens / ids.numel()


def budget_speed(bench: Bench) -> Iterator[Result]:
    """From an empty cache."""
    with tempfile.TemporaryDirectory(dir=bench.work) as cache:
        (first, manifest), (second, _) = (
            quantize(
                LM, bench.work / f"blockwise-{size}", *BLOCKWISE, f"{size}MB", cache=Path(cache)
            )
            for size in (95, 82)
        )
    forward = _forward_seconds(bench, manifest["results"]["calibration_tokens"])
    detail = f"{first.seconds:.0f} s against {forward:.0f} s"
    yield Result("time / a forward pass over its rows", first.seconds / forward, 4, detail=detail)
    detail = f"{second.seconds:.0f} s"
    yield Result("a second size / the first", second.seconds / first.seconds, 0.35, detail=detail)
    yield Result("peak MiB", first.peak_bytes / MIB, 2560)


def palette_360m(bench: Bench) -> Iterator[Result]:
    """At the size of that model's calibrated int4 checkpoint, with its table in int8."""
    int4, ours = bench.work / "int4-360m", bench.work / "palette-360m"
    flags = ("--type", "int4-weight-only", "--group-size", 32, "--embeddings", "int8")
    size = quantize(LARGER, int4, *flags, *bench.only_lm_rows(128))[1]["output"]["bytes"]
    run, _ = quantize(LARGER, ours, *PALETTE, size)
    theirs, found = (exported(bench, LARGER, checkpoint)[0] for checkpoint in (int4, ours))
    for name, kl in found.items():
        detail = f"{kl:.4f} against {theirs[name]:.4f}"
        yield Result(f"{name} protocol: KL / int4's", kl / theirs[name], 0.6, detail=detail)
    yield Result("seconds", run.seconds, detail=f"{size / 1e6:.1f} MB, {run.peak_bytes // MIB} MiB")


def budget_memory(bench: Bench) -> Iterator[Result]:
    fifth, flags = bench.work / "fifth", (*bench.only_lm_rows(16), "--max-total-kl", "none")
    measure(["ckpt-prune", "prune", LM, "--layers", 6, "-o", fifth, "--force"])
    with tempfile.TemporaryDirectory(dir=bench.work) as cache:
        runs = [
            quantize(model, bench.work / "budget", *BLOCKWISE, size, *flags, cache=Path(cache))[0]
            for model, size in ((LM, "95MB"), (fifth, "40MB"))
        ]
    whole, few = (run.peak_bytes / MIB for run in runs)
    yield Result("peak, 30 layers / 6", whole / few, 1.2, detail=f"{whole:.0f} and {few:.0f} MiB")


CASES = {
    "blockwise-95": lambda bench: at_budget(bench, BLOCKWISE, 95, (0.055, 0.037)),
    "blockwise-82": lambda bench: at_budget(bench, BLOCKWISE, 82, (0.12, 0.08)),
    "coarse-73": lambda bench: at_budget(bench, COARSE, 73, (0.06, 0.04)),
    "palette-95": lambda bench: at_budget(bench, PALETTE, 95, (0.026, 0.018)),
    "palette-75": lambda bench: at_budget(bench, PALETTE, 75, (0.16, 0.095)),
    "palette-360m": palette_360m,
    "budget-speed": budget_speed,
    "budget-memory": budget_memory,
}
