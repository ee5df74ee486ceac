"""The time and memory of an export, with its check and without."""

import json
import math
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import LM, MIB, Bench, Case, Run, best_times, measure
from models import write_large_model
from results import Result, ratio
from small_models import export

import coreml_run
from manifest_common.model.source import locate_model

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
    folder, bundle = locate_model(LM).folder, bench.work / "bundle"
    flags = ("--interface", "logits", "--context", 128)
    export(LM, bundle, *flags)  # downloads, and warms the file cache for both
    theirs = measure([sys.executable, "-c", BASELINE, folder, bench.work / "baseline.mlpackage"])
    ours, _ = export(folder, bundle, *flags)
    name = "Unchecked time, over `torch.export` and `ct.convert`"
    yield ratio(name, ours.seconds, theirs.seconds, "s", 0.25)


def compression_speed(bench: Bench) -> Iterator[Result]:
    folder, found = locate_model(LM).folder, []
    for interface in ("stateful", "logits"):
        best = dict.fromkeys(("fp16", "int8", "int4"), math.inf)
        for weights in [*best] * 2:
            flags = ("--interface", interface, "--weights", weights)
            run, _ = export(folder, bench.work / "bundle", *flags)
            best[weights] = min(best[weights], run.seconds)
        slower = max(best["int8"], best["int4"])
        found.append(ratio("Time of int8 or int4, over float16", slower, best["fp16"], "s", 1.5))
    yield max(found, key=lambda result: result.value)


def memory(bench: Bench) -> Iterator[Result]:
    """In float16 and in int4. The one that is nearer to its limit is shown."""
    large = write_large_model(bench.work / "large", 2048, 5632, 30, 49152, 256)
    for name, model in (("Unchecked peak", LM), ("With 1.42 B parameters", large)):
        found = []
        for weights in ("fp16", "int4"):
            run, results = export(model, bench.work / "bundle", "--weights", weights)
            limit = 1.25 * results["package_bytes"] / MIB + 500
            found.append(Result(name, run.mib, "MiB", at_most=limit, detail=weights))
        yield max(found, key=lambda result: result.value / result.at_most)


def checked_export(bench: Bench, model: object, *flags: object) -> tuple[Run, dict[str, Any]]:
    """The installed command with its check and the total, on an empty cache."""
    cache, output = bench.work / "cache", bench.work / "checked"
    shutil.rmtree(cache, ignore_errors=True)
    command = ["coreml-export-llm", "export", model, "-o", output, "--no-compile"]
    run = measure(["env", f"COREFIT_CACHE={cache}", *command, *flags])
    shutil.rmtree(output)
    results = json.loads(run.stdout)["results"]
    if "kl" not in results["total"]:
        raise RuntimeError(f"the total was not measured: {results['total']['skipped']}")
    return run, results


def check_memory(bench: Bench) -> Iterator[Result]:
    """The shape of Llama 3.2 1B."""

    def peak(model: Path, *flags: object) -> float:
        return checked_export(bench, model, *flags)[0].mib

    folder = bench.work / "large"
    fifth = peak(write_large_model(folder, 2048, 8192, 3, 128256, 512))
    whole = peak(write_large_model(folder, 2048, 8192, 16, 128256, 512))
    few, many = (peak(folder, "--data", bench.lm_rows("test", count)) for count in (2, 20))
    yield Result("Checked peak, 1.24 B parameters", whole, "MiB", at_most=2048)
    yield ratio("With 16 layers, over 3", whole, fifth, "MiB", 1.2)
    yield ratio("With 20 rows, over 2", many, few, "MiB", 1.15)


def check_memory_8b(bench: Bench) -> Iterator[Result]:
    """The shape of Llama 3.1 8B. The model and its bundle take 32 GB of disk."""
    bench.require_disk(38e9)  # the other lane writes too
    folder = write_large_model(bench.work / "large", 4096, 14336, 32, 128256, 1024, tied=False)
    run, _ = checked_export(bench, folder)
    yield Result("Checked peak, 8.03 B parameters", run.mib, "MiB", at_most=4096)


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
        bare, _ = export(folder, bench.work / "bundle")
        run, results = checked_export(bench, folder)
        own = sum(phase["tokens"] for phase in results["fidelity"]["phases"].values())
        tokens = own + results["total"]["tokens"]
        one_pass = float(measure([sys.executable, "-c", FORWARD, folder, tokens]).stdout)
        turns.append((bare.seconds, run.seconds, one_pass))
    unchecked, checked, forward = map(min, zip(*turns, strict=True))
    name = "Checked time, over unchecked plus two passes"
    yield ratio(name, checked, unchecked + 2 * forward, "s", 1.5)


def last_logits(bench: Bench) -> Iterator[Result]:
    """One call of 512 tokens on a fresh state, as an app makes it for an answer's first token."""
    ids, calls = bench.lm_windows("test", 1, 512)[0], []
    for logits in ("last", "all"):
        export(LM, bench.work / logits, "--logits", logits)
        model = coreml_run.load(bench.work / logits)
        inputs = coreml_run.Session(model).layout.call(ids).inputs
        calls.append(lambda m=model, given=inputs: m.predict(given, m.make_state()))
    name = "First token after 512: `last` over `all`"
    yield ratio(name, *best_times(*calls, repeats=5), "s", 0.85)


CASES = {
    "check-memory-8b": Case(check_memory_8b),
    "check-memory": Case(check_memory),
    "memory": Case(memory),
    "speed": Case(speed, headline=True, alone=True),
    "check-speed": Case(check_speed, alone=True),
    "compression-speed": Case(compression_speed, alone=True),
    "last-logits": Case(last_logits, alone=True),
}
