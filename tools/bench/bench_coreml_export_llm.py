"""coreml-export-llm: how true its packages are, and how large."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import export_costs
import numpy as np
from harness import LM, Bench, Case, measure, write_rows
from models import plain_kl, transformers_logits
from results import Result, figure, ratio
from small_models import export, fitted
from tool_calls import GRANITE

import coreml_export_llm
import coreml_run

INTERFACES = ("stateful", "swift-transformers", "logits")
STEPS = 4


@cache
def reference() -> Any:
    return transformers_logits(LM)


def in_calls(session: coreml_run.Session, calls: list[list[int]]) -> np.ndarray:
    """The logits of a row, which a package with no state takes whole."""
    session.reset()
    if not session.layout.is_stateful:
        calls = [[token for call in calls for token in call]]
    return np.concatenate([session.feed(call) for call in calls])


def lm_protocol(bench: Bench, *bundles: Path) -> list[coreml_run.LogitMetrics]:
    """A stateful package takes each window as a prefill, a second chunk and single steps."""
    sessions = [coreml_run.Session(coreml_run.load(bundle)) for bundle in bundles]
    found = [coreml_run.LogitMetrics() for _ in bundles]
    for row in bench.lm_windows("test", 16):
        calls = [row[:64], row[64:-STEPS], *([token] for token in row[-STEPS:])]
        expected = reference()(row).numpy()
        for session, metrics in zip(sessions, found, strict=True):
            metrics.add(expected, in_calls(session, calls), row)
    return found


def each_interface(bench: Bench, context: int) -> Iterator[Path]:
    for interface in INTERFACES:
        export(LM, bench.work / interface, "--interface", interface, "--context", context)
        yield bench.work / interface


def worst(name: str, found: list[coreml_run.LogitMetrics]) -> Iterator[Result]:
    yield Result(name, np.max([metrics.kl for metrics in found]), at_most=0.001)
    yield Result("Top-1", min(metrics.top1 for metrics in found), "%", at_least=0.98)


def fidelity(bench: Bench) -> Iterator[Result]:
    return worst("KL in float16", lm_protocol(bench, *each_interface(bench, 128)))


def long_context(bench: Bench) -> Iterator[Result]:
    """With single steps from position 2,000."""
    (row,) = bench.lm_windows("test", 1, 2048)
    calls = [row[:1024], row[1024:2000], *([token] for token in row[2000:2008]), row[2008:]]
    expected, found = reference()(row)[-256:].numpy(), []
    for bundle in each_interface(bench, 2048):
        logits = in_calls(coreml_run.Session(coreml_run.load(bundle)), calls)
        found.append(coreml_run.LogitMetrics())
        found[-1].add(expected, logits[-256:])
    return worst("KL in the last 256 positions of 2,048", found)


def families(bench: Bench) -> Iterator[Result]:
    """Export's own check, in the worst interface: real weights, then the tests' tiny models."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "packages/coreml-export-llm/tests"))
    import export_models

    def kl(model: str | Path, interface: Any) -> float:
        options = coreml_export_llm.ExportOptions(
            interface, 256, compile=False, max_kl=1e9, max_total_kl="none"
        )
        manifest = coreml_export_llm.export(model, bench.work / "bundle", options, force=True)
        return manifest.results["fidelity"]["kl"]

    for model in (GRANITE, "distilbert/distilgpt2", "openai-community/gpt2"):
        largest = np.max([kl(model, interface) for interface in INTERFACES])
        yield Result(f"KL of `{model.partition('/')[2]}`", largest, at_most=0.001)
    tiny = []
    for name in export_models.FAMILIES:
        folder = export_models.save(export_models.make_model(name), bench.work / f"tiny-{name}")
        interfaces = ("stateful", "logits") if name == "qwen3.5" else INTERFACES
        tiny.append(np.max([kl(folder, interface) for interface in interfaces]))
    yield Result(f"The worst of {len(tiny)} tiny seeded models", np.max(tiny), at_most=0.001)


def total(bench: Bench) -> Iterator[Result]:
    """Three layers dropped, calibrated int4, export."""
    cut, small, bundle = (bench.work / name for name in ("cut", "small", "bundle"))
    calib, lifted = bench.only_lm_rows(32), ("--max-total-kl", "none")
    measure(["ckpt-prune", "prune", LM, "--drop", 3, *calib, "-o", cut, *lifted])
    flags = ["--type", "int4-weight-only", "--group-size", 32, *calib, *lifted]
    measure(["torchao-ckpt", "quantize", cut, "-o", small, *flags])
    chats = bench.chats()
    data = write_rows(bench.work / "chats.jsonl", chats)
    shown, on_data = (
        export_costs.checked_export(bench, small, *lifted, *flags)[1]["total"]["kl"]
        for flags in ((), ("--data", data))
    )
    export(small, bundle)
    package = coreml_run.load(bundle)
    true = plain_kl(reference(), lambda row: coreml_run.Session(package).feed(row), chats)
    name, apart = "Factor from the Chat protocol's KL", max(shown / true, true / shown)
    yield Result(name, apart, "×", at_most=2, baseline=figure(true), detail=figure(shown))
    yield Result("Their difference with `--data`", abs(on_data / true - 1), "%", at_most=0.03)


def compression(bench: Bench) -> Iterator[Result]:
    bundle = bench.work / "bundle"
    half, size = (export(LM, bundle, "--weights", w)[1]["package_bytes"] for w in ("fp16", "int8"))
    yield Result("KL in int8", lm_protocol(bench, bundle)[0].kl, at_most=0.006)
    yield ratio("Its package, over float16", size / 1e6, half / 1e6, "MB", 0.51)


def _computing_ops(bench: Bench, model: object) -> tuple[int, int]:
    """In all, and in the largest layer after the first, which also makes what all layers share."""
    export(model, bench.work / "bundle")
    block = coreml_run.open_package(bench.work / "bundle").function().block
    names = [op.name for op in block.ops if not op.type.startswith("const")]
    layers = Counter(found[0] for name in names if (found := re.match(r"layers_[1-9]\d*_", name)))
    return len(names), max(layers.values())


def ops(bench: Bench) -> Iterator[Result]:
    plain, plain_layer = _computing_ops(bench, LM)
    blocks, _ = _computing_ops(bench, fitted(bench, "blockwise", 95))
    _, layer = _computing_ops(bench, fitted(bench, "palette", 95))
    yield ratio("Ops of `blockwise`, over float16", blocks, plain, "", 1.15)
    name = "Ops in a later `palette` layer"
    yield Result(name, layer, at_most=75, baseline=str(plain_layer))


def _anemll(bench: Bench, name: str, model: object, most_kl: float) -> Iterator[Result]:
    bundle = bench.work / "anemll"
    flags = ("--interface", "anemll", "-o", bundle, "--no-compile")
    manifest = json.loads(measure(["coreml-export-llm", "export", model, *flags]).stdout)
    checks = {check["name"]: check["value"] for check in manifest["checks"]}
    yield Result(name, lm_protocol(bench, bundle)[0].kl, at_most=most_kl)
    yield Result("Ops breaking rules", checks["rule_violations"], at_most=0)
    yield Result("Largest product", checks["product_peak"], at_most=16384)
    yield Result("Its parts", manifest["results"]["package_bytes"] / 1e6, "MB")


def anemll(bench: Bench) -> Iterator[Result]:
    return _anemll(bench, "KL in float16", LM, 0.001)


def anemll_palette(bench: Bench) -> Iterator[Result]:
    flags = ("--type", "palette", "--target", "neural-engine", "--bits", 6)
    checkpoint = bench.made("six-bits", "torchao-ckpt", "quantize", LM, *flags)
    return _anemll(bench, "KL in 6-bit palettes", checkpoint, 0.02)


CASES = {
    **export_costs.CASES,
    "fidelity": Case(fidelity, headline=True),
    "long-context": Case(long_context),
    "families": Case(families),
    "compression": Case(compression),
    "total": Case(total),
    "ops": Case(ops),
    "anemll": Case(anemll),
    "anemll-palette": Case(anemll_palette),
}
