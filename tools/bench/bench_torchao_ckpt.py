"""torchao-ckpt: agreement with torchao, fidelity on the LM protocol, and speed and memory."""

import math
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import budgets
import peers
import tool_calls
from harness import LM, Bench, Case, Run, measure
from results import Point, Result, figure, ratio
from small_models import INT4, quantize

from manifest_common.disk.hashing import hash_path
from torchao_ckpt import Recipe, inspect_checkpoint, quantize_checkpoint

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


def checkpoint_kl(bench: Bench, *flags: object) -> float:
    """On the LM protocol. The checkpoint stays in `quantized`."""
    judged = ("--eval", bench.lm_rows("test", 16))
    return quantize(LM, bench.work / "quantized", *judged, *flags)[1]["results"]["fidelity"]["kl"]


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
    different = tensors = 0
    for kind, config in configs.items():
        model = AutoModelForCausalLM.from_pretrained(LM).model
        ao.quantize_(model, config)
        theirs, _ = flatten_tensor_state_dict(model.state_dict(prefix="model."))
        quantize_checkpoint(LM, bench.work / "quantized", Recipe(kind), force=True)
        ours = load_file(bench.work / "quantized/model.safetensors")
        tensors += len(theirs)
        different += len(ours.keys() ^ theirs.keys()) + sum(
            not torch.equal(ours[name].view(torch.uint8), theirs[name].view(torch.uint8))
            for name in ours.keys() & theirs.keys()
        )
    name = "Tensors unlike `quantize_`'s, three 8-bit types"
    yield Result(name, different, at_most=0, baseline=figure(tensors))


def int8(bench: Bench) -> Iterator[Result]:
    yield Result("KL of `int8-weight-only`", checkpoint_kl(bench), at_most=0.006)
    yield Result("With an int8 table", checkpoint_kl(bench, "--embeddings", "int8"))


def int4_share(checkpoint: Path) -> float:
    """The bytes of the int4 layers, over those of the same layers in bfloat16."""
    layers = [t for t in inspect_checkpoint(checkpoint).tensors if t.storage == "int4-weight-only"]
    return sum(t.bytes for t in layers) / sum(2 * math.prod(t.shape) for t in layers)


def int4(bench: Bench) -> Iterator[Result | Point]:
    kl, checkpoint = checkpoint_kl(bench, *INT4, *bench.only_lm_rows(128)), bench.work / "quantized"
    yield Result("KL, calibrated", kl, at_most=0.095)
    yield Result("Its layers' bytes, over bfloat16", int4_share(checkpoint), "×", at_most=0.3)
    yield budgets.point(bench, "Corefit int4", "calibrated", checkpoint, most_kl=(0.1, None))
    (package,) = (bench.work / "bundle").glob("*.mlpackage")
    yield Result("Its package", hash_path(package).bytes / 1e6, "MB", at_most=95)
    yield budgets.point(bench, "Corefit int4", "rounded", LM, "--weights", "int4")


def other_types(bench: Bench) -> Iterator[Result]:
    for kind in ("int8-dynamic", "float8-weight-only", "float8-dynamic"):
        yield Result(f"KL of `{kind}`", checkpoint_kl(bench, "--type", kind))


def random_llama(bench: Bench, layers: int) -> Path:
    """A bfloat16 Llama with TinyLlama's layer sizes: 2.0 GB at 20 layers."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = bench.work / f"llama-{layers}"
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
    folder.mkdir()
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
            run("torchao-ckpt", "quantize", large, "-o", output / "ours"),
            run(sys.executable, "-c", BASELINE, large, output / "model.safetensors"),
        )
        for _ in range(3)
    ]
    ours, theirs = (min(runs, key=lambda r: r.seconds) for runs in zip(*pairs, strict=True))
    fewer = run("torchao-ckpt", "quantize", small, "-o", output / "ours")
    name = "Time of int8 on 2 GB, over load, `quantize_` and save"
    yield ratio(name, ours.seconds, theirs.seconds, "s", 1 / 1.5)
    yield ratio("Peak, over the same", ours.mib, theirs.mib, "MiB", 0.25)
    yield ratio("Peak with 20 layers, over 5", ours.mib, fewer.mib, "MiB", 1.1)


CASES = {
    **tool_calls.CASES,
    **budgets.POINTS,
    "int4": Case(int4, headline=True),
    **peers.CASES,
    **budgets.CASES,
    "identical": Case(identical),
    "int8": Case(int8),
    "other-types": Case(other_types),
    "speed": Case(speed, alone=True),
}
