"""torchao-ckpt: agreement with torchao, fidelity on the LM protocol, and speed and memory."""

import json
import math
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import budgets
import chart
import tool_calls
from harness import LM, MIB, Bench, Result, Run, main, measure

from torchao_ckpt import Recipe, inspect_checkpoint, quantize_checkpoint

TOOL = Path(sys.executable).with_name("torchao-ckpt")
INT4 = ("--type", "int4-weight-only", "--group-size", 32)

# What one writes without this tool. The head stays plain, as in the core profile.
BASELINE = """
import sys
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
quantize_(model.model.layers, Int8WeightOnlyConfig())
tensors, metadata = flatten_tensor_state_dict(model.state_dict())
save_file(tensors, sys.argv[2], metadata)
"""


def quantize(bench: Bench, *flags: object, name: str = "quantized") -> dict[str, Any]:
    """The results of quantizing the protocol's model and comparing it on the protocol's rows."""
    test = bench.lm_rows("test", 16)
    output = bench.work / name
    run = measure([TOOL, "quantize", LM, "-o", output, "--force", "--eval", test, *flags])
    return json.loads(run.stdout)["results"] | {"run": run}


def fidelity(name: str, results: dict[str, Any], at_most: float | None = None) -> Result:
    figures = results["fidelity"]
    detail = (
        f"top-1 {figures['top1']:.3f}, perplexity {figures['perplexity']:.2f} "
        f"({figures['reference_perplexity']:.2f}), {results['bytes'] / 1e6:.1f} MB, "
        f"{results['run'].seconds:.0f} s"
    )
    return Result(f"KL, {name}", figures["kl"], at_most=at_most, detail=detail)


def identical(bench: Bench) -> Iterator[Result]:
    """float8-dynamic is left to the tests: `quantize_` refuses it on a CPU."""
    import torch
    from safetensors.torch import load_file
    from torchao import quantization as ao
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from transformers import AutoModelForCausalLM

    configs = {
        "int8-weight-only": ao.Int8WeightOnlyConfig(),
        "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
        "float8-weight-only": ao.Float8WeightOnlyConfig(),
    }
    for kind, config in configs.items():
        model = AutoModelForCausalLM.from_pretrained(LM).model
        ao.quantize_(model, config)
        theirs, _ = flatten_tensor_state_dict(model.state_dict(prefix="model."))
        quantize_checkpoint(LM, bench.work / "quantized", Recipe(kind), force=True)
        ours = load_file(bench.work / "quantized/model.safetensors")
        different = len(ours.keys() ^ theirs.keys()) + sum(
            not torch.equal(ours[name].view(torch.uint8), theirs[name].view(torch.uint8))
            for name in ours.keys() & theirs.keys()
        )
        yield Result(
            f"tensors unlike quantize_'s, {kind}", different, 0, detail=f"of {len(theirs)}"
        )


def int8(bench: Bench) -> Iterator[Result]:
    yield fidelity("int8 weight-only", quantize(bench), at_most=0.006)
    yield fidelity("int8 weight-only and table", quantize(bench, "--embeddings", "int8"))


def int4_share(checkpoint: Path) -> float:
    """The bytes of the int4 layers, over those of the same layers in bfloat16."""
    layers = [t for t in inspect_checkpoint(checkpoint).tensors if t.storage == "int4-weight-only"]
    return sum(t.bytes for t in layers) / sum(2 * math.prod(t.shape) for t in layers)


def int4(bench: Bench) -> Iterator[Result]:
    """With the int8 table too, as it goes on to Core ML."""
    flags = (*INT4, "--embeddings", "int8", *bench.only_lm_rows(128))
    results = quantize(bench, *flags, name="int4-gptq")  # the chart's too
    yield fidelity("int4 with GPTQ, and int8 table", results, at_most=0.095)
    yield Result("int4 layers' bytes / bf16", int4_share(bench.work / "int4-gptq"), at_most=0.30)


def other_types(bench: Bench) -> Iterator[Result]:
    yield fidelity("int4, rounded", quantize(bench, *INT4))
    for kind in ("int8-dynamic", "float8-weight-only", "float8-dynamic"):
        yield fidelity(kind, quantize(bench, "--type", kind))


def random_llama(bench: Bench, layers: int) -> Path:
    """A bfloat16 Llama with TinyLlama's layer sizes: 2.0 GB at 20 layers."""
    folder = bench.work / f"llama-{layers}"
    if not (folder / "config.json").exists():
        import torch
        from safetensors.torch import save_file
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            hidden_size=2048,
            intermediate_size=5632,
            num_hidden_layers=layers,
            num_key_value_heads=4,
            dtype="bfloat16",
            architectures=["LlamaForCausalLM"],
        )
        with torch.device("meta"):
            shapes = {name: t.shape for name, t in LlamaForCausalLM(config).state_dict().items()}
        torch.manual_seed(0)
        values = {shape: (0.02 * torch.randn(shape)).bfloat16() for shape in set(shapes.values())}
        folder.mkdir(exist_ok=True)
        tensors = {name: values[shape].clone() for name, shape in shapes.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config.save_pretrained(folder)
    return folder


def speed(bench: Bench) -> Iterator[Result]:
    """Whole processes, imports included. Ours also hashes both checkpoints and reads back."""
    large, small = random_llama(bench, 20), random_llama(bench, 5)
    output = bench.work / "speed"

    def run(*command: object) -> Run:
        output.mkdir()
        try:
            return measure(command)
        finally:
            shutil.rmtree(output)

    pairs = [
        (
            run(TOOL, "quantize", large, "-o", output / "ours"),
            run(sys.executable, "-c", BASELINE, large, output / "model.safetensors"),
        )
        for _ in range(3)
    ]
    ours, theirs = (min(runs, key=lambda r: r.seconds) for runs in zip(*pairs, strict=True))
    size = (large / "model.safetensors").stat().st_size
    yield Result(
        "speed / load + quantize_ + save",
        theirs.seconds / ours.seconds,
        at_least=1.5,
        detail=f"{ours.seconds:.1f} s against {theirs.seconds:.1f} s, on {size / 1e9:.2f} GB",
    )
    yield Result(
        "peak memory / load + quantize_ + save",
        ours.peak_bytes / theirs.peak_bytes,
        at_most=0.25,
        detail=f"{ours.peak_bytes // MIB} MiB against {theirs.peak_bytes // MIB} MiB",
    )
    fewer = run(TOOL, "quantize", small, "-o", output / "ours")
    yield Result(
        "peak memory, 20 layers / 5 layers",
        ours.peak_bytes / fewer.peak_bytes,
        at_most=1.1,
        detail=f"{ours.peak_bytes // MIB} MiB against {fewer.peak_bytes // MIB} MiB",
    )


if __name__ == "__main__":
    main(
        {
            "identical": identical,
            "int8": int8,
            "int4": int4,
            "other-types": other_types,
            "speed": speed,
            **budgets.CASES,
            **tool_calls.CASES,
            "chart": chart.size_against_loss,
        }
    )
