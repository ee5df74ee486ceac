"""Safetensors checkpoints that another library laid out, or quantized, in its own way."""

import re
from collections.abc import Collection, Mapping

from ckpt_run.model import facts
from manifest_common import Checkpoint, ToolError
from manifest_common.model.headers import TensorInfo

TORCHAO = "torchao"
_TITLES = {"gptq": "GPTQ", "awq": "AWQ", "hqq": "HQQ", "aqlm": "AQLM"}
# Older tools leave no trace in config.json, so their tensors have to tell.
_PACKED = {
    ".g_idx": "GPTQ",
    ".qweight": "GPTQ or AWQ",
    ".absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".weight_packed": "compressed-tensors",
    ".q_weight": "ExLlama",
    ".weight_scale_2": "ModelOpt",
}
# What torch.compile, the distributed wrappers, Lightning, Opacus, TRL and peft put into a name.
WRAPPER = re.compile(
    r"(?<![^.])(?:_orig_mod|_(?:\w+_)?module|base_layer|original_module|modules_to_save)\."
    r"|^(?:module|base_model\.model|pretrained_model)\."
    r"|(?:(?<=model\.)|(?<=\d\.))module\.(?!\d)"
)
# A token table's name -> the modules that transformers has above it, besides the family's name.
_ABOVE_TABLE = {
    "embed_tokens.weight": ("model", "language_model", "decoder", "encoder", "transformer"),
    "embeddings.word_embeddings.weight": ("bert", "roberta", "deberta", "transformer"),
    "wte.weight": ("transformer",),
    "embed_in.weight": (),
}
_MLX_MODULES = re.compile(r"\.(switch_mlp|switch_glu|embed_q|unembed_out)\.")
_MLX_RENAMED = ("gpt2", "gpt_neox")


def stated_quantization(config: facts.Config) -> str | None:
    """The method that a config names, as people know it."""
    for part in (config, facts.text_config(config)):
        settings = part.get("quantization_config") or {}
        if method := settings.get("quant_method"):
            return _TITLES.get(str(method).lower(), str(method))
        if part.get("quantization"):
            return "MLX"
        if part.get("compression_config"):
            return "compressed-tensors"
        if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            return "bitsandbytes"
        if settings:
            return "an unnamed method"
    return None


def quantization(checkpoint: Checkpoint) -> str | None:
    """The method that the config names, or else another tool's that the tensors show."""
    if stated := stated_quantization(checkpoint.config or {}):
        return stated
    tensors = checkpoint.tensors
    for ending, method in _PACKED.items():
        if any(name.endswith(ending) for name in tensors):
            return method
    for name, tensor in tensors.items():
        if tensor.dtype == "U32" and f"{name.removesuffix('.weight')}.scales" in tensors:
            return "MLX"
    return None


def refuse_quantization(model: str, method: str | None) -> None:
    if method not in (None, TORCHAO):
        raise ToolError(
            f"{model} is quantized with {method}, which cannot be read; "
            "use the unquantized model that it was made from"
        )


def layout_fault(checkpoint: Checkpoint, *, towers: bool = False) -> str | None:
    """Why transformers would not load the tensors as they are meant, with the way out.

    `towers` is for a step that passes a vision or audio part on.
    """
    config = checkpoint.config or {}
    if not config.get("model_type"):  # any module's state dict, whose names are its own affair
        return None
    if prefix := _wrapper_prefix(checkpoint.tensors, config):
        return prefix_fault(prefix)
    sign = _mlx_tensor(checkpoint.tensors, checkpoint.metadata)
    if not sign and checkpoint.metadata.get("format") == "mlx":
        if config["model_type"] in _MLX_RENAMED:
            sign = "its names"
        elif towers and facts.text_config(config) is not config:
            sign = "its vision part"  # which MLX leaves out, or stores with the channels last
    if sign:
        return (
            f"the weights are in MLX's layout ({sign}), which transformers does not load; give "
            "the model that they were converted from, or merge mlx-lm's adapter into that with "
            "`ckpt-run merge`"
        )
    return None


def prefix_fault(prefix: str) -> str:
    return (
        f"tensor names have the prefix {prefix}, under which transformers does not load them; "
        "save the model itself, without what wraps it"
    )


def require_layout(checkpoint: Checkpoint, *, towers: bool = False) -> None:
    if fault := layout_fault(checkpoint, towers=towers):
        raise ToolError(f"{checkpoint.source.name}: {fault}")


def require_native(checkpoint: Checkpoint, *, towers: bool = False) -> None:
    """Refuse all but a plain or torchao checkpoint in transformers' layout."""
    refuse_quantization(checkpoint.source.name, quantization(checkpoint))
    require_layout(checkpoint, towers=towers)


def _wrapper_prefix(names: Collection[str], config: facts.Config) -> str | None:
    for name in names:
        if found := WRAPPER.search(name):
            return found[0]
    return _training_module(names, config)


def _training_module(names: Collection[str], config: facts.Config) -> str | None:
    """A whole model may have been saved as an attribute of another module, under any name."""
    family = _letters(config["model_type"].removesuffix("_text"))
    named = _letters((config.get("architectures") or [""])[0])
    if not named.startswith(family) or "auto_map" in config or not facts.class_defaults(config):
        return None  # a class of the user's own
    outermost = {name.partition(".")[0] for name in names}
    if len(outermost) > 1 or _letters(outer := outermost.pop()) == family:
        return None
    for table, usual in _ABOVE_TABLE.items():
        if outer not in usual and any(name.endswith(f".{table}") for name in names):
            return f"{outer}."
    return None


def _letters(name: str) -> str:
    return re.sub("[-_]", "", name).lower()


def _mlx_tensor(tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> str | None:
    """MLX stacks experts, splits latent attention, and stores a convolution's channels last."""
    convolutions: tuple[str, ...] = ("linear_attn.conv1d.weight", "mixer.conv1d.weight")
    if metadata.get("format") == "mlx":
        convolutions = ("conv1d.weight", "conv.weight")
    for name, tensor in tensors.items():
        channels_last = len(tensor.shape) == 3 and tensor.shape[1] > tensor.shape[2] == 1
        if _MLX_MODULES.search(name) or (name.endswith(convolutions) and channels_last):
            return name
    return None
