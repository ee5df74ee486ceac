"""ckpt-run: one KL from every tool, memory that follows one block, and merges."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import LM, Bench, Case, measure
from models import load_lm, plain_kl, transformers_logits, write_large_model
from results import Result, figure, ratio
from small_models import export
from tool_calls import GRANITE


def one_kl(bench: Bench) -> Iterator[Result]:
    """SmolLM2 against itself without layer 12, as each tool reports it."""
    cut, bundle, data = (
        bench.work / "cut",
        bench.work / "bundle",
        ("--data", bench.lm_rows("test", 8)),
    )
    lifted = (*data, "--max-total-kl", "none", "--force")
    commands = {
        "ckpt-prune": ["prune", LM, "--drop-layers", 12, "-o", cut, *lifted],
        "ckpt-run": ["compare", LM, cut, *data],
        "torchao-ckpt": ["compare", LM, cut, *data],
        "coreml-export-llm": ["export", cut, "-o", bundle, "--no-compile", *lifted],
        "coreml-run": ["compare", LM, bundle, *data],
    }
    reports = {tool: json.loads(measure([tool, *rest]).stdout) for tool, rest in commands.items()}
    true = plain_kl(transformers_logits(LM), transformers_logits(cut), bench.lm_windows("test", 8))
    shown = [
        report.get("results", report).get("total", report)["kl"] for report in reports.values()
    ]
    name = "Five tools' largest difference from transformers"
    apart = np.max([abs(kl / true - 1) for kl in shown])
    yield Result(name, apart, "%", at_most=0.005, baseline=figure(true))


def memory(bench: Bench) -> Iterator[Result]:
    """`compare` of a Llama with itself, which `torchao-ckpt compare` is too."""

    def peak(layers: int, rows: int) -> float:
        model = write_large_model(bench.work / "large", 1024, 4096, layers, 49152, 256)
        command = ["ckpt-run", "compare", model, model, "--data", bench.lm_rows("test", rows)]
        return measure(command).mib

    base, deep, long = peak(3, 8), peak(15, 8), peak(3, 80)
    yield ratio("Peak of `compare` with 15 layers, over 3", deep, base, "MiB", 1.2)
    yield ratio("With 80 rows, over 8", long, base, "MiB", 1.15)


def total_cost(bench: Bench) -> Iterator[Result]:
    """The built-in text against 18 plain rows of 128 tokens, on a float16 bundle with no cache."""
    import coreml_run
    from ckpt_run.measuring.judging import judge
    from ckpt_run.measuring.reference import Reference
    from ckpt_run.measuring.texts import Kinds, standing_rows
    from manifest_common import open_checkpoint, read_rows

    bundle = bench.work / "bundle"

    def seconds(reference: Reference, kinds: Kinds) -> float:
        package, start = coreml_run.package_outputs(bundle), time.process_time()
        for kind, rows in kinds.items():
            judge(reference, kind, rows, package)
        return time.process_time() - start

    names = {LM: "CPU time, over 18 plain rows", GRANITE: "Granite 4.0 350M"}
    for model, name in names.items():
        export(model, bundle)
        reference = Reference(open_checkpoint(model))
        built_in = seconds(reference, standing_rows(reference, None, None))
        plain = seconds(reference, {"data": read_rows(bench.lm_rows("test", 18))})
        yield ratio(name, built_in, plain, "s", 2)


def _adapt(base: object, folder: Path, **settings: object) -> Any:
    """An adapter of every linear layer, with random values where training would put its own."""
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", **settings)
    model = peft.get_peft_model(load_lm(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    return model


def merge(bench: Bench) -> Iterator[Result]:
    """A DoRA of SmolLM2 against peft's merge in float32, and the peak on larger Llamas."""
    from safetensors.torch import load_file

    adapter, merged = bench.work / "adapter", bench.work / "merged"
    command = ["ckpt-run", "merge", adapter, "-o", merged, "--force"]
    wanted = _adapt(LM, adapter, use_dora=True, use_rslora=True).merge_and_unload().state_dict()
    measure([*command, "--dtype", "float32"])
    made = load_file(merged / "model.safetensors")
    worst = max(float((v - wanted[k]).abs().max() / wanted[k].abs().max()) for k, v in made.items())
    yield Result("A DoRA: largest relative difference from `peft`", worst, at_most=1e-5)
    del wanted, made

    def peak(layers: int) -> float:
        _adapt(write_large_model(bench.work / "large", 1024, 4096, layers, 49152, 256), adapter)
        return measure(command).mib

    yield ratio("Peak with 30 layers, over 3", peak(30), peak(3), "MiB", 1.1)


CASES = {
    "total-cost": Case(total_cost),
    "one-kl": Case(one_kl),
    "memory": Case(memory),
    "merge": Case(merge),
}
