"""The forms of SmolLM2 that several cases use, and a model's loss on the two protocols."""

import json
import shutil
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from harness import LM, Bench, Run, measure
from models import plain_kl, transformers_logits

import coreml_run

UNCHECKED = ("--no-verify", "--no-compile")
INT4 = ("--type", "int4-weight-only", "--group-size", 32, "--embeddings", "int8")
_BUDGETS = {"blockwise": "--max-bytes", "palette": "--max-bytes", "int8-coarse": "--max-download"}


def budget(kind: str, megabytes: float) -> tuple[str, ...]:
    return "--type", kind, _BUDGETS[kind], f"{megabytes}MB"


def fitted(bench: Bench, kind: str, megabytes: int, *flags: object) -> Path:
    command = ("torchao-ckpt", "quantize", LM, *budget(kind, megabytes), *flags)
    return bench.made(f"{kind}-{megabytes}", *command)


def float16_bundle(bench: Bench) -> Path:
    return bench.made("float16", "coreml-export-llm", "export", LM, *UNCHECKED)


def quantize(
    model: object, output: Path, *flags: object, cache: Path | None = None
) -> tuple[Run, dict[str, Any]]:
    """The installed command, and its manifest. `cache` takes the place of the run's."""
    shutil.rmtree(output, ignore_errors=True)
    apart = ["env", f"COREFIT_CACHE={cache}"] if cache else []
    run = measure([*apart, "torchao-ckpt", "quantize", model, "-o", output, *flags])
    return run, json.loads(run.stdout)


def export(model: object, output: Path, *flags: object) -> tuple[Run, dict[str, Any]]:
    """The installed command, with no check and no compilation, and its manifest's results."""
    shutil.rmtree(output, ignore_errors=True)
    run = measure(["coreml-export-llm", "export", model, "-o", output, *UNCHECKED, *flags])
    return run, json.loads(run.stdout)["results"]


@lru_cache(1)
def _reference(model: str) -> Callable[[list[int]], Any]:
    forward = transformers_logits(model)
    remembered = cache(lambda row: forward(list(row)))
    return lambda row: remembered(tuple(row))


def on_protocols(
    bench: Bench, model: str, candidate: Callable[[list[int]], Any]
) -> tuple[float, float]:
    """The KL on the LM protocol, and on the Chat protocol."""
    rows = bench.lm_windows("test", 16), bench.chats()
    lm, chat = (plain_kl(_reference(model), candidate, some) for some in rows)
    return lm, chat


def on_package(bench: Bench, model: str, path: Path) -> tuple[float, float]:
    package = coreml_run.load(path)
    return on_protocols(bench, model, lambda row: coreml_run.Session(package).feed(row))
