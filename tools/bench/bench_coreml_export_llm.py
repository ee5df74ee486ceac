"""coreml-export-llm: fidelity, size, speed and memory."""

import json
import math
import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from harness import LM, MIB, Bench, Result, Run, best_times, main, measure, write_rows
from models import plain_kl, transformers_logits, write_large_model

import coreml_run
from coreml_export_llm import ExportOptions, export
from manifest_common.model.source import locate_model

INTERFACES = ("stateful", "swift-transformers", "logits")
STEPS = 4


def run_export(model: object, output: Path, *flags: object) -> tuple[Run, dict[str, Any]]:
    """The installed command, with no check and no compilation. Returns its manifest's results."""
    shutil.rmtree(output, ignore_errors=True)
    run = measure(
        ["coreml-export-llm", "export", model, "-o", output, "--no-verify", "--no-compile", *flags]
    )
    return run, json.loads(run.stdout)["results"]


@cache
def reference_model() -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(LM, dtype=torch.float32)


def reference(bench: Bench, rows: list[list[int]], last: int) -> np.ndarray:
    """transformers' float32 logits at the last positions of each row."""
    path = bench.work / f"reference-{len(rows)}x{len(rows[0])}.npy"
    if not path.exists():
        import torch

        with torch.inference_mode():
            outputs = [reference_model()(torch.tensor([r]), logits_to_keep=last) for r in rows]
        np.save(path, np.concatenate([output.logits.numpy() for output in outputs]))
    return np.load(path, mmap_mode="r")


def lm_protocol(bench: Bench, bundle: Path) -> coreml_run.LogitMetrics:
    """A stateful package takes each window as a prefill, a second chunk and single steps."""
    rows = bench.lm_windows("test", 16)
    expected = reference(bench, rows, 128)
    session, metrics = coreml_run.Session(coreml_run.load(bundle)), coreml_run.LogitMetrics()
    for row, logits in zip(rows, expected, strict=True):
        calls = [row[:64], row[64:-STEPS], *([token] for token in row[-STEPS:])]
        session.reset()
        got = [session.feed(call) for call in (calls if session.layout.is_stateful else [row])]
        metrics.add(logits, np.concatenate(got), row)
    return metrics


def describe(metrics: coreml_run.LogitMetrics) -> str:
    return (
        f"top-1 {metrics.top1:.2%}, perplexity {metrics.perplexity:.2f} "
        f"against {metrics.reference_perplexity:.2f}"
    )


def fidelity(bench: Bench) -> Iterator[Result]:
    for interface in INTERFACES:
        bundle = bench.work / "bundle"
        run_export(LM, bundle, "--interface", interface, "--context", 128)
        metrics = lm_protocol(bench, bundle)
        yield Result(f"{interface}: KL", metrics.kl, at_most=0.001, detail=describe(metrics))
        yield Result(f"{interface}: top-1", metrics.top1, at_least=0.98)


def long_context(bench: Bench) -> Iterator[Result]:
    """The last 256 positions of a full context, with single steps from position 2,000."""
    (row,) = bench.lm_windows("test", 1, 2048)
    (expected,) = reference(bench, [row], 256)
    steps = [[token] for token in row[2000:2008]]
    for interface in INTERFACES:
        bundle = bench.work / "bundle"
        run_export(LM, bundle, "--interface", interface, "--context", 2048)
        session, metrics = coreml_run.Session(coreml_run.load(bundle)), coreml_run.LogitMetrics()
        calls = [row[:1024], row[1024:2000], *steps, row[2008:]]
        got = [session.feed(call) for call in (calls if session.layout.is_stateful else [row])]
        logits = np.concatenate(got)[-256:]
        metrics.add(expected, logits)
        one = float(coreml_run.kl_divergence(expected[2000 - 2048], logits[2000 - 2048]))
        yield Result(f"{interface}: KL", metrics.kl, at_most=0.001, detail=f"{one:.2g} at 2,000")
        yield Result(f"{interface}: top-1", metrics.top1, at_least=0.98)


# The usual route, with the repairs that it needs to convert at all.
BASELINE = """
import sys
import coremltools as ct, numpy as np, torch, transformers
from coremltools.converters.mil.frontend.torch.torch_op_registry import register_torch_op

@register_torch_op(override=True)
def alias(context, node):
    context.add(context[node.inputs[0]], node.name)

class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            sys.argv[1], dtype=torch.float32, attn_implementation="eager")
        self.register_buffer("causal", torch.ones(128, 128).tril()[None, None])

    def forward(self, input_ids, attention_mask):
        mask = (1 - self.causal * attention_mask[:, None, None].float()) * -3e4
        return self.model(input_ids, attention_mask=mask, use_cache=False).logits

example = tuple(torch.ones(1, 128, dtype=torch.int32) for _ in range(2))
program = torch.export.export(Logits().eval(), example).run_decompositions({})
model = ct.convert(program, minimum_deployment_target=ct.target.iOS17, skip_model_load=True)
model.save(sys.argv[2])
"""


def speed(bench: Bench) -> Iterator[Result]:
    folder = locate_model(LM).folder
    flags = ("--interface", "logits", "--context", 128)
    run_export(LM, bench.work / "bundle", *flags)  # downloads, and warms the file cache for both
    theirs = measure([sys.executable, "-c", BASELINE, folder, bench.work / "baseline.mlpackage"])
    ours, _ = run_export(folder, bench.work / "bundle", *flags)
    yield Result(
        "export time / torch.export + ct.convert",
        ours.seconds / theirs.seconds,
        at_most=0.25,
        detail=f"{ours.seconds:.1f} s, {ours.peak_bytes / MIB:.0f} MiB against "
        f"{theirs.seconds:.1f} s, {theirs.peak_bytes / MIB:.0f} MiB",
    )


def compression_speed(bench: Bench) -> Iterator[Result]:
    folder = locate_model(LM).folder
    for interface in ("stateful", "logits"):
        best = dict.fromkeys(("fp16", "int8", "int4"), math.inf)
        for weights in [*best] * 2:
            flags = ("--interface", interface, "--weights", weights)
            run, _ = run_export(folder, bench.work / "bundle", *flags)
            best[weights] = min(best[weights], run.seconds)
        for weights in ("int8", "int4"):
            yield Result(
                f"{interface}: {weights} time / fp16",
                best[weights] / best["fp16"],
                at_most=1.5,
                detail=f"{best[weights]:.1f} s against {best['fp16']:.1f} s",
            )


def memory(bench: Bench) -> Iterator[Result]:
    large, bundle = bench.work / "large", bench.work / "bundle"
    write_large_model(large, 2048, 5632, 30, 49152, 256)
    for name, model in (("SmolLM2", LM), ("synthetic", large)):
        for weights in ("fp16", "int4"):
            run, results = run_export(model, bundle, "--weights", weights)
            size = results["package_bytes"] / MIB
            yield Result(
                f"{name}, {weights}: peak MiB",
                run.peak_bytes / MIB,
                at_most=1.25 * size + 500,
                detail=f"{results['parameters']:,} parameters, {size:.0f} MiB, {run.seconds:.0f} s",
            )
    shutil.rmtree(large)
    shutil.rmtree(bundle)


def checked_export(bench: Bench, model: object, *flags: object) -> tuple[Run, dict[str, Any]]:
    """The installed command with its check and the total, on an empty cache."""
    cache = bench.work / "cache"
    shutil.rmtree(cache, ignore_errors=True)
    export = ["coreml-export-llm", "export", model, "-o", bench.work / "checked", "--no-compile"]
    run = measure(["env", f"COREFIT_CACHE={cache}", *export, *flags])
    shutil.rmtree(bench.work / "checked")
    results = json.loads(run.stdout)["results"]
    if "kl" not in results["total"]:
        sys.exit(f"error: the total was not measured: {results['total']['skipped']}")
    return run, results


def checked_peak(bench: Bench, model: Path, *flags: object) -> tuple[float, str]:
    run, results = checked_export(bench, model, *flags)
    peak, tokens = run.peak_bytes / MIB, results["total"]["tokens"]
    return peak, f"{results['parameters']:,} parameters, {tokens:,} tokens, {run.seconds:.0f} s"


def check_memory(bench: Bench) -> Iterator[Result]:
    """The shape of Llama 3.2 1B."""
    folder = bench.work / "large"
    fifth, _ = checked_peak(bench, write_large_model(folder, 2048, 8192, 3, 128256, 512))
    whole, detail = checked_peak(bench, write_large_model(folder, 2048, 8192, 16, 128256, 512))
    yield Result("1 B: peak MiB", whole, at_most=2048, detail=detail)
    yield Result("16 layers / 3", whole / fifth, at_most=1.2, detail=f"{fifth:.0f} MiB with 3")
    few, many = (
        checked_peak(bench, folder, "--data", bench.lm_rows("test", count))[0] for count in (2, 20)
    )
    yield Result("20 rows / 2", many / few, at_most=1.15, detail=f"{many:.0f} and {few:.0f} MiB")
    shutil.rmtree(folder)


def check_memory_8b(bench: Bench) -> Iterator[Result]:
    """The shape of Llama 3.1 8B. The model and its bundle take 32 GB of disk."""
    folder = write_large_model(bench.work / "large", 4096, 14336, 32, 128256, 1024, tied=False)
    peak, detail = checked_peak(bench, folder)
    shutil.rmtree(folder)
    yield Result("8 B: peak MiB", peak, at_most=4096, detail=detail)


# Prints the seconds of one float32 pass over so many tokens, in rows of 128, less all loading.
FORWARD = """
import sys, time, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
rows = torch.randint(model.config.vocab_size, (int(sys.argv[2]),)).split(128)
with torch.inference_mode():
    model(rows[0][None], use_cache=False)
    start = time.perf_counter()
    for row in rows:
        model(row[None], use_cache=False)
print(time.perf_counter() - start)
"""


def check_speed(bench: Bench) -> Iterator[Result]:
    """The best of three for each of the three times, taken in turns."""
    folder, turns = locate_model(LM).folder, []
    for _ in range(3):
        bare, _ = run_export(folder, bench.work / "bundle")
        run, results = checked_export(bench, folder)
        own = sum(phase["tokens"] for phase in results["fidelity"]["phases"].values())
        tokens = own + results["total"]["tokens"]
        one_pass = float(measure([sys.executable, "-c", FORWARD, folder, tokens]).stdout)
        turns.append((bare.seconds, run.seconds, one_pass))
    unchecked, checked, forward = map(min, zip(*turns, strict=True))
    yield Result(
        "checked / (--no-verify + two passes)",
        checked / (unchecked + 2 * forward),
        at_most=1.5,
        detail=f"{checked:.1f} s; {unchecked:.1f} s, and {forward:.1f} s for {tokens:,} tokens",
    )


def total(bench: Bench) -> Iterator[Result]:
    """Three layers dropped, calibrated int4, export."""

    cut, small = bench.work / "cut", bench.work / "cut-int4"
    calib = bench.only_lm_rows(32)
    lifted = ("--max-total-kl", "none")
    if not small.exists():
        measure(["ckpt-prune", "prune", LM, "--drop", 3, *calib, "-o", cut, *lifted])
        flags = ["--type", "int4-weight-only", "--group-size", 32, *calib, *lifted]
        measure(["torchao-ckpt", "quantize", cut, "-o", small, *flags])
    chats = bench.chats()
    data = write_rows(bench.work / "chats.jsonl", chats)
    shown, on_data = (
        checked_export(bench, small, *lifted, *flags)[1]["total"]
        for flags in ((), ("--data", data))
    )
    run_export(small, bench.work / "bundle")
    package = coreml_run.load(bench.work / "bundle")
    true = plain_kl(
        transformers_logits(reference_model()),
        lambda row: coreml_run.Session(package).feed(row),
        chats,
    )
    detail = f"{shown['kl']:.3f} on {shown['worst']}, against {true:.3f}"
    yield Result("shown / Chat protocol", shown["kl"] / true, 2, 0.5, detail)
    yield Result("with --data / independent", on_data["kl"] / true, 1.03, 0.97)


def compression(bench: Bench) -> Iterator[Result]:
    bundle = bench.work / "bundle"
    fp16 = run_export(LM, bundle)[1]["package_bytes"]
    size = run_export(LM, bundle, "--weights", "int8")[1]["package_bytes"]
    metrics = lm_protocol(bench, bundle)
    yield Result("int8: KL", metrics.kl, at_most=0.006, detail=describe(metrics))
    yield Result("int8: size / fp16", size / fp16, at_most=0.51, detail=f"{size:,} of {fp16:,} B")
    size = run_export(LM, bundle, "--weights", "int4")[1]["package_bytes"]
    metrics = lm_protocol(bench, bundle)
    yield Result("rounded int4: KL", metrics.kl, detail=f"{describe(metrics)}, {size:,} B")


def calibrated(bench: Bench) -> Iterator[Result]:
    checkpoint, bundle = bench.work / "int4-gptq", bench.work / "bundle"
    if not checkpoint.exists():
        flags = ["--type", "int4-weight-only", "--group-size", 32, "--embeddings", "int8"]
        measure(
            ["torchao-ckpt", "quantize", LM, "-o", checkpoint, *flags, *bench.only_lm_rows(128)]
        )
    size = run_export(checkpoint, bundle)[1]["package_bytes"]
    whole = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
    metrics = lm_protocol(bench, bundle)
    yield Result("calibrated int4: KL", metrics.kl, at_most=0.10, detail=describe(metrics))
    yield Result(
        "calibrated int4: package MB",
        size / 1e6,
        at_most=95,
        detail=f"{whole / 1e6:.1f} MB with the tokenizer",
    )


def families(bench: Bench) -> Iterator[Result]:
    """Export's own check, in the worst interface: real weights, then the tests' tiny models."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "packages/coreml-export-llm/tests"))
    import export_models

    def worst(model: str | Path, interfaces: tuple[Any, ...]) -> float:
        options = (
            ExportOptions(i, 256, compile=False, max_kl=1e9, max_total_kl="none")
            for i in interfaces
        )
        manifests = (export(model, bench.work / "bundle", o, force=True) for o in options)
        return max(manifest.results["fidelity"]["kl"] for manifest in manifests)

    for model in ("distilbert/distilgpt2", "openai-community/gpt2", "ibm-granite/granite-4.0-350m"):
        yield Result(f"{model}: KL", worst(model, INTERFACES), at_most=0.001)
    for name in export_models.FAMILIES:
        folder = export_models.save(export_models.make_model(name), bench.work / f"tiny-{name}")
        interfaces = ("stateful", "logits") if name == "qwen3.5" else INTERFACES
        yield Result(f"tiny {name}: KL", worst(folder, interfaces), at_most=0.001)


def last_logits(bench: Bench) -> Iterator[Result]:
    """One call of 512 tokens on a fresh state, as an app makes it for an answer's first token."""
    ids, calls = bench.lm_windows("test", 1, 512)[0], []
    for logits in ("last", "all"):
        run_export(LM, bench.work / logits, "--logits", logits)
        model = coreml_run.load(bench.work / logits)
        inputs = coreml_run.Session(model).layout.call(ids).inputs
        calls.append(lambda m=model, given=inputs: m.predict(given, m.make_state()))
    last, every = best_times(*calls, repeats=5)
    detail = f"{last:.2f} s against {every:.2f} s"
    yield Result("first token: last / all", last / every, at_most=0.85, detail=detail)


def _fitted(bench: Bench, kind: str, *budget: str) -> Path:
    checkpoint = bench.work / f"{kind}-{budget[-1]}"
    if not checkpoint.exists():
        measure(["torchao-ckpt", "quantize", LM, "--type", kind, *budget, "-o", checkpoint])
    return checkpoint


def _computing_ops(bench: Bench, model: object) -> tuple[int, int]:
    """In all, and in the largest layer after the first, which also makes what all layers share."""
    run_export(model, bench.work / "bundle")
    block = coreml_run.open_package(bench.work / "bundle").function().block
    names = [op.name for op in block.ops if not op.type.startswith("const")]
    layers = Counter(found[0] for name in names if (found := re.match(r"layers_[1-9]\d*_", name)))
    return len(names), max(layers.values())


def ops(bench: Bench) -> Iterator[Result]:
    plain, plain_layer = _computing_ops(bench, LM)
    blocks, _ = _computing_ops(bench, _fitted(bench, "blockwise", "--max-bytes", "95MB"))
    _, layer = _computing_ops(bench, _fitted(bench, "palette", "--max-bytes", "95MB"))
    yield Result("blockwise / float16", blocks / plain, at_most=1.15, detail=f"{blocks} of {plain}")
    yield Result("palette: ops in a layer", layer, at_most=75, detail=f"float16 has {plain_layer}")


def _anemll(bench: Bench, model: object, most_kl: float) -> Iterator[Result]:
    bundle = bench.work / "anemll"
    flags = ("--interface", "anemll", "-o", bundle, "--force", "--no-compile")
    run = measure(["coreml-export-llm", "export", model, *flags])
    manifest, metrics = json.loads(run.stdout), lm_protocol(bench, bundle)
    checks = {check["name"]: check["value"] for check in manifest["checks"]}
    yield Result("LM protocol: KL", metrics.kl, at_most=most_kl, detail=describe(metrics))
    yield Result("ops that break a rule", checks["rule_violations"], at_most=0)
    yield Result("largest product", checks["product_peak"], at_most=16384)
    yield Result("parts MB", manifest["results"]["package_bytes"] / 1e6)
    yield Result("export seconds", run.seconds, detail=f"{run.peak_bytes // MIB} MiB, checked")


def anemll(bench: Bench) -> Iterator[Result]:
    return _anemll(bench, LM, 0.001)


def anemll_palette(bench: Bench) -> Iterator[Result]:
    checkpoint = bench.work / "six-bits"
    if not checkpoint.exists():
        flags = ("--type", "palette", "--target", "neural-engine", "--bits", 6)
        measure(["torchao-ckpt", "quantize", LM, *flags, "-o", checkpoint])
    return _anemll(bench, checkpoint, 0.02)


if __name__ == "__main__":
    cases = (
        fidelity,
        long_context,
        speed,
        memory,
        check_memory,
        check_memory_8b,
        check_speed,
        total,
        compression,
        compression_speed,
        calibrated,
        families,
        last_logits,
        ops,
        anemll,
        anemll_palette,
    )
    main({case.__name__.replace("_", "-"): case for case in cases})
