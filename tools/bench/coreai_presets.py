"""SmolLM2 under the presets of Apple's `coreai-opt`, which take no data."""

from typing import Any

from models import load_lm

# The bits of a weight, and how many weights share a float16 scale. 0 stands for a row.
PRESETS = {"w4": (4, 0), "w4_per_block": (4, 32)}


def compressed(preset: str) -> tuple[Any, int]:
    """The model with its linears and its table rounded, and the bytes of its weights."""
    import torch
    from coreai_opt.quantization import ExecutionMode, Quantizer, QuantizerConfig

    model = load_lm()
    (bits, block), size = PRESETS[preset], 0
    for weight in model.parameters():
        if weight.ndim == 2:
            size += weight.numel() * bits // 8 + 2 * weight.numel() // (block or weight.shape[1])
        else:
            size += 2 * weight.numel()
    config = getattr(QuantizerConfig.presets, preset)(execution_mode=ExecutionMode.EAGER)
    config = config.only_for(torch.nn.Linear, torch.nn.Embedding)
    rounded = Quantizer(model, config).prepare((torch.tensor([[1, 2, 3]]),))
    # It would round every weight again on each call.
    plain = load_lm()
    for name, weight in plain.named_parameters():
        weight.data = rounded.get_submodule(name.removesuffix(".weight")).weight.detach()
    return plain, size
