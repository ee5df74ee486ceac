"""Palettes: what a size loses on the exported package, and what that takes."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from harness import LM, MIB, Bench, Result, Run, measure
from models import plain_kl, transformers_logits

import coreml_run
from manifest_common.disk.hashing import hash_path

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
PALETTE = ("--type", "palette", "--max-bytes")


def quantize(model: object, output: Path, *flags: object) -> tuple[Run, dict[str, Any]]:
    shutil.rmtree(output, ignore_errors=True)
    run = measure(["torchao-ckpt", "quantize", model, "-o", output, *flags])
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


def at_budget(bench: Bench, megabytes: int, targets: tuple[float, float]) -> Iterator[Result]:
    output = bench.work / f"palette-{megabytes}"
    run, manifest = quantize(LM, output, *PALETTE, f"{megabytes}MB")
    found, size = exported(bench, LM, output)
    for (name, kl), target in zip(found.items(), targets, strict=True):
        yield Result(f"{name} protocol: KL", kl, at_most=target)
    results, folder = manifest["results"], manifest["output"]["bytes"]
    yield Result("total shown", results["total"]["kl"], detail=f"on {results['total']['worst']}")
    yield Result(
        "checkpoint MB", folder / 1e6, megabytes, detail=f"{results['bits']} bits a weight"
    )
    bundle = hash_path(bench.work / "bundle").bytes
    yield Result("bundle MB", bundle / 1e6, megabytes, detail=f"package {size / 1e6:.1f}")
    forward, rows = transformers_logits(LM), bench.lm_windows("valid", 8, 160)
    forward(rows[0])
    start = time.perf_counter()
    for row in rows:
        forward(row)
    passes = run.seconds / (time.perf_counter() - start) * 8 * 160 / results["calibration_tokens"]
    yield Result("seconds", run.seconds, 300, detail=f"{passes:.1f} forward passes over its rows")
    yield Result("peak MiB", run.peak_bytes / MIB, 2560)


def palette_95(bench: Bench) -> Iterator[Result]:
    return at_budget(bench, 95, (0.026, 0.018))


def palette_75(bench: Bench) -> Iterator[Result]:
    return at_budget(bench, 75, (0.16, 0.095))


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


def palette_memory(bench: Bench) -> Iterator[Result]:
    fifth, rows = bench.work / "fifth", bench.only_lm_rows(16)
    measure(["ckpt-prune", "prune", LM, "--layers", 6, "-o", fifth, "--force"])
    whole, few = (
        quantize(model, bench.work / "palette", *PALETTE, size, *rows, "--max-total-kl", "none")[
            0
        ].peak_bytes
        / MIB
        for model, size in ((LM, "95MB"), (fifth, "40MB"))
    )
    yield Result("peak, 30 layers / 6", whole / few, 1.2, detail=f"{whole:.0f} and {few:.0f} MiB")


CASES = {
    "palette-95": palette_95,
    "palette-75": palette_75,
    "palette-360m": palette_360m,
    "palette-memory": palette_memory,
}
