"""An adapter as mlx-lm saves it, restated in peft's terms."""

from collections.abc import Mapping
from typing import Any

from ckpt_run.merging.adapter import SETTINGS, Adapter, Tensors
from ckpt_run.model import facts
from manifest_common import ToolError
from manifest_common.disk.json_types import wrong_type
from manifest_common.model.headers import TensorInfo

WEIGHTS = "adapters.safetensors"

_TYPES = {
    "fine_tune_type": str,
    "model": str,
    "lora_parameters": {"rank": int, "scale": float},
}
_PARTS = {"lora_a": "lora_A", "lora_b": "lora_B", "m": "lora_magnitude_vector"}
# mlx-lm multiplies constants into these families' matrices as it loads them, and trains on that.
_RESCALED = ("falcon_h1",)
# In these it holds every tensor of a layer as transformers does. Elsewhere it may add 1 to a norm,
# or transpose a matrix, and no shape would show it.
SAME_LAYERS = (
    "gemma", "gemma2", "gemma3_text", "gemma4_text", "granite", "llama", "ministral3", "mistral",
    "olmo2", "olmo3", "phi3", "qwen2", "qwen3", "smollm3",
)  # fmt: skip


def is_mlx(settings: Mapping[str, Any]) -> bool:
    return "peft_type" not in settings and bool({"fine_tune_type", "lora_parameters"} & {*settings})


def read_settings(settings: dict[str, Any], name: str) -> dict[str, Any]:
    if wrong := wrong_type(settings, _TYPES):
        raise ToolError(f"{name}: `{wrong[0]}` in {SETTINGS} must be {wrong[1]}")
    kind = settings.get("fine_tune_type") or ("dora" if settings.get("use_dora") else "lora")
    if kind not in ("lora", "dora", "full"):
        raise ToolError(f"{name} has mlx-lm's fine_tune_type {kind!r}, and not lora, dora or full")
    restated = {"base_model_name_or_path": settings.get("model"), "use_dora": kind == "dora"}
    if kind == "full":
        return restated
    lora = settings.get("lora_parameters") or {}
    if lora.get("rank") is None or lora.get("scale") is None:
        raise ToolError(f"{name}: mlx-lm's `lora_parameters` in {SETTINGS} need a rank and a scale")
    return restated | {"r": lora["rank"], "lora_alpha": lora["scale"] * lora["rank"]}


def sort_tensors(stored: Mapping[str, TensorInfo], settings: Mapping[str, Any]) -> Tensors:
    tensors = Tensors()
    for key, tensor in stored.items():
        # Of a multimodal model, mlx-lm builds the text model alone, under this name.
        key = key.removeprefix("language_model.")
        module, _, leaf = key.rpartition(".")
        if ".switch_" in key:
            raise ToolError(
                f"{tensor.file} adapts MLX's stacked experts ({module}), which are not merged; "
                "train with `keys` in `lora_parameters` that leave the experts out"
            )
        if "r" not in settings:
            tensors.whole[key] = tensor
        elif leaf in _PARTS:
            tensors.parts.setdefault(module, {})[_PARTS[leaf]] = tensor
        else:
            raise ToolError(f"{tensor.file} holds {key}, which is no part of an mlx-lm LoRA")
    return tensors


def require_same_layout(adapter: Adapter, config: facts.Config) -> None:
    family = facts.text_sizes(config).get("model_type")
    if family in _RESCALED:
        raise ToolError(
            f"mlx-lm rescales the weights of {family}, so {adapter.source.name} does not fit "
            "transformers' model; train it with peft"
        )
    if adapter.tensors.whole and family not in SAME_LAYERS:
        raise ToolError(
            f"{adapter.source.name} holds whole layers of {family} in MLX's layout, which may not "
            "be transformers'; train with --fine-tune-type lora or dora"
        )
