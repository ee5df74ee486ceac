"""ckpt-run: one KL from every tool, memory that follows one block, and merges."""

import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import LM, MIB, Bench, Result, main, measure
from models import plain_kl, transformers_logits, write_large_model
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
    for tool, report in reports.items():
        kl = report.get("results", report).get("total", report)["kl"]
        yield Result(f"{tool} / transformers", kl / true, 1.005, 0.995, f"{kl} against {true:.5f}")


def memory(bench: Bench) -> Iterator[Result]:
    """`compare` of a Llama with itself, which `torchao-ckpt compare` is too."""

    def peak(layers: int, rows: int) -> float:
        model = write_large_model(bench.work / "large", 1024, 4096, layers, 49152, 256)
        command = ["ckpt-run", "compare", model, model, "--data", bench.lm_rows("test", rows)]
        return measure(command).peak_bytes / MIB

    base, deep, long = peak(3, 8), peak(15, 8), peak(3, 80)
    shutil.rmtree(bench.work / "large")
    yield Result("15 layers / 3", deep / base, 1.2, detail=f"{deep:.0f} and {base:.0f} MiB")
    yield Result("80 rows / 8", long / base, 1.15, detail=f"{long:.0f} and {base:.0f} MiB")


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

    for model in (LM, GRANITE):
        measure(["coreml-export-llm", "export", model, "--no-verify", "-o", bundle, "--force"])
        reference = Reference(open_checkpoint(model))
        built_in = seconds(reference, standing_rows(reference, None, None))
        plain = seconds(reference, {"data": read_rows(bench.lm_rows("test", 18))})
        yield Result(model, built_in / plain, 2, detail=f"{built_in:.0f} and {plain:.0f} CPU s")


def _adapt(base: object, folder: Path, **settings: object) -> Any:
    """An adapter of every linear layer, with random values where training would put its own."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **settings))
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
    yield Result("largest difference / largest weight", worst, 1e-5)
    del wanted, made

    def peak(layers: int) -> float:
        _adapt(write_large_model(bench.work / "large", 1024, 4096, layers, 49152, 256), adapter)
        return measure(command).peak_bytes / MIB

    base, deep = peak(3), peak(30)
    shutil.rmtree(bench.work / "large")
    yield Result("30 layers / 3", deep / base, 1.1, detail=f"{deep:.0f} and {base:.0f} MiB")


if __name__ == "__main__":
    main({"one-kl": one_kl, "memory": memory, "total-cost": total_cost, "merge": merge})
