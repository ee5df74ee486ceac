"""ckpt-run: one KL from every tool, and memory that follows one block."""

import json
import shutil
from collections.abc import Iterator

from harness import LM, MIB, Bench, Result, main, measure
from models import plain_kl, transformers_logits, write_large_model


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


if __name__ == "__main__":
    main({"one-kl": one_kl, "memory": memory})
