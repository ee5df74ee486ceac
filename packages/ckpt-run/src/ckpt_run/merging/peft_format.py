"""An adapter as peft saves it."""

import re
from collections.abc import Mapping
from typing import Any

from ckpt_run.merging.adapter import SETTINGS, Tensors
from ckpt_run.model.foreign import WRAPPER
from manifest_common import ToolError
from manifest_common.disk.json_types import ANY_KEY, wrong_type
from manifest_common.model.headers import TensorInfo

WEIGHTS = "adapter_model.safetensors"

_APPLIED = {
    **dict.fromkeys(("peft_type", "task_type", "base_model_name_or_path", "revision"), str),
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias"), bool),
    "r": int,
    "lora_alpha": float,
    "rank_pattern": {ANY_KEY: int},
    "alpha_pattern": {ANY_KEY: float},
    "modules_to_save": [str],
    "trainable_token_indices": ([int], {ANY_KEY: [int]}),
    "init_lora_weights": (bool, str),
    "auto_mapping": {"base_model_class": str},
}
# peft's other settings steer training or choose what is trained, and it ignores unknown ones.
NOT_APPLIED = (
    "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication",
    "megatron_config", "monteclora_config", "target_parameters", "use_bdlora", "use_qalora",
)  # fmt: skip
# A later peft than this may have new variants of LoRA, which it turns on under such names.
_KNOWN_VERSION = (0, 22)
_VARIANT = re.compile(r"use_\w+|\w+_config")
_KNOWN = re.compile(r"use_(rslora|dora)|(runtime|velora|eva|loftq|corda|astra|lora_ga)_config")
# The others, such as PiSSA, train against a base that they have changed.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_PART = re.compile(
    r"(.+?)\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(?:\.default)?(?:\.weight|(\.bias))?"
)
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|original_module)(?=\.)")


def read_settings(settings: dict[str, Any], name: str) -> dict[str, Any]:
    if (kind := settings.get("peft_type")) != "LORA":
        raise ToolError(f"{name} has the peft_type {kind!r}, and only LORA is merged")
    if wrong := wrong_type(settings, _APPLIED):
        raise ToolError(f"{name}: `{wrong[0]}` in {SETTINGS} must be {wrong[1]}")
    version = re.findall(r"\d{1,9}", str(settings.get("peft_version")))
    is_later = tuple(map(int, version[:2])) > _KNOWN_VERSION
    for key, value in settings.items():
        is_new = is_later and _VARIANT.fullmatch(key) and not _KNOWN.fullmatch(key)
        if value and (key in NOT_APPLIED or is_new):
            raise ToolError(f"{name} sets `{key}` in {SETTINGS}, which the merge does not apply")
    if (start := settings.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise ToolError(
            f"{name} has `init_lora_weights` {start!r}, which changes the base model before "
            "training; save it as plain LoRA, with peft's path_initial_model_for_weight_conversion"
        )
    return {key: value for key, value in settings.items() if key in _APPLIED and value is not None}


def sort_tensors(stored: Mapping[str, TensorInfo], settings: Mapping[str, Any]) -> Tensors:
    tensors, copied = Tensors(), tuple(settings.get("modules_to_save", ()))
    for key, tensor in stored.items():
        key = re.sub(r"\.modules_to_save(\.default)?(?=\.)", "", key)
        is_inner = _WRAPPERS.search(key) is not None
        while (bare := WRAPPER.sub("", key)) != key:
            key = bare
        if part := _PART.fullmatch(key):
            tensors.parts.setdefault(part[1], {})[part[2] + (part[3] or "")] = tensor
            continue
        path = key.split(".")
        is_copy = any(".".join(path[:end]).endswith(copied) for end in range(1, len(path)))
        if is_copy and not is_inner:
            tensors.copies[key] = tensor
        else:
            tensors.whole[_WRAPPERS.sub("", key)] = tensor
    return tensors
