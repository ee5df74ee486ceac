"""A saved PEFT adapter: its settings, and its tensors sorted by what they do."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpt_run.format.records import quantized_weights
from ckpt_run.weights import FLOAT_TYPES
from manifest_common import Checkpoint, ToolError, UsageError, open_checkpoint
from manifest_common.artifacts.inputs import is_stdin
from manifest_common.disk.files import StrPath
from manifest_common.disk.json_types import ANY_KEY, wrong_type
from manifest_common.disk.stamps import Unchanged
from manifest_common.model import layout
from manifest_common.model.headers import TensorInfo
from manifest_common.model.source import ModelSource, locate_model

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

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
# These steer training, or choose what is trained, which the saved tensors show.
_IDLE = {
    *("peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out", "bias", "merge_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "runtime_config"),
    *("megatron_core", "qalora_group_size", "velora_config", "eva_config", "loftq_config"),
    *("corda_config", "astra_config", "lora_ga_config"),
}
# The others, such as PiSSA, train against a base that they have changed.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_PART = re.compile(
    r"(.+?)\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(?:\.default)?(?:\.weight|(\.bias))?"
)
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|original_module)(?=\.)")


@dataclass(frozen=True)
class Adapter:
    """`parts` maps a module to its tensors by kind, such as `lora_A`.

    `whole` are parameters that were saved in full, and replace the base's. Those in `copies` were
    trained as copies, so a parameter that is tied to one keeps its value.
    """

    source: ModelSource
    settings: dict[str, Any]
    parts: dict[str, dict[str, TensorInfo]]
    whole: dict[str, TensorInfo]
    copies: dict[str, TensorInfo]
    side_files: list[str]
    as_read: Unchanged

    @property
    def files(self) -> list[str]:
        return [SETTINGS, WEIGHTS, *self.side_files]

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._setting(module, "rank_pattern", "r")
        if rank < 1:
            raise ToolError(f"{self.source.name}: the rank of {module} is {rank} in {SETTINGS}")
        alpha = self._setting(module, "alpha_pattern", "lora_alpha")
        return rank, alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _setting(self, module: str, patterns: str, default: str) -> Any:
        for pattern, value in self.settings.get(patterns, {}).items():
            try:
                if value is not None and re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                    return value
            except re.error as error:
                raise ToolError(
                    f"{self.source.name}: {pattern!r} in `{patterns}` is no regular expression "
                    f"({error})"
                ) from None
        return self.settings.get(default, 8)

    def token_ids(self, module: str) -> list[int]:
        """The rows of a table that were trained by themselves."""
        ids = self.settings.get("trainable_token_indices", [])
        if isinstance(ids, dict):
            ids = next((rows for name, rows in ids.items() if module.endswith(name)), None)
        return list(ids or ())


def open_adapter(spec: StrPath, revision: str | None = None) -> Adapter:
    source = replace(locate_model(spec, revision), file=None)
    name = source.name
    settings_file, weights = source.fetch([SETTINGS, WEIGHTS])
    as_read = Unchanged([settings_file, weights])  # a trainer may save again while the base loads
    if (settings := source.read_json(SETTINGS)) is None:
        raise ToolError(f"{name} has no {SETTINGS}; give the folder that peft saved the adapter in")
    settings = _checked(settings, name)
    if not weights.is_file():
        raise ToolError(
            f"{name} has no {WEIGHTS}; a pickle (adapter_model.bin) is never read, "
            "so save the adapter with safe_serialization=True"
        )
    adapter = Adapter(source, settings, {}, {}, {}, _side_files(source), as_read)
    copied = tuple(settings.get("modules_to_save", ()))
    for key, tensor in source.header(WEIGHTS).tensors.items():
        key = key.removeprefix("base_model.model.")
        if ".modules_to_save." in key:
            key = re.sub(r"\.modules_to_save(\.default)?(?=\.)", "", key)
        if part := _PART.fullmatch(key):
            if tensor.dtype not in FLOAT_TYPES:
                raise ToolError(f"{name}: {key} has the type {tensor.dtype}, which is not read")
            adapter.parts.setdefault(part[1], {})[part[2] + (part[3] or "")] = tensor
            continue
        plain, path = _WRAPPERS.sub("", key), key.split(".")
        is_copy = any(".".join(path[:end]).endswith(copied) for end in range(1, len(path)))
        (adapter.copies if is_copy and plain == key else adapter.whole)[plain] = tensor
    if not (adapter.parts or adapter.whole or adapter.copies):
        raise ToolError(f"{name}: {WEIGHTS} holds no tensors; save the adapter again")
    return adapter


def _checked(settings: dict[str, Any], name: str) -> dict[str, Any]:
    if (kind := settings.get("peft_type")) != "LORA":
        raise ToolError(f"{name} has the peft_type {kind!r}, and only LORA is merged")
    if wrong := wrong_type(settings, _APPLIED):
        raise ToolError(f"{name}: `{wrong[0]}` in {SETTINGS} must be {wrong[1]}")
    for key, value in settings.items():
        if value and key not in _APPLIED and key not in _IDLE:
            raise ToolError(f"{name} sets `{key}` in {SETTINGS}, which the merge does not apply")
    if (start := settings.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise ToolError(
            f"{name} has `init_lora_weights` {start!r}, which changes the base model before "
            "training; save it as plain LoRA, with peft's path_initial_model_for_weight_conversion"
        )
    return {key: value for key, value in settings.items() if value is not None}


def _side_files(source: ModelSource) -> list[str]:
    """The tokenizer and whatever else was saved with the adapter. No trained weight is lost."""
    names = replace(source, without_adapter=True).side_files(("*", "*/*", "*/*/*"))
    parts = layout.fixed_parts(source.folder, names)
    loose = layout.loose_weights(source.folder, names)
    if extra := [*loose, *(name for name in parts if name.endswith(layout.PICKLES))]:
        raise ToolError(
            f"{source.name}: {extra[0]} may hold trained weights, which the merge would lack; "
            "save them with `modules_to_save`, or move the file away to go without them"
        )
    return parts


def open_base(adapter: Adapter, base: StrPath | None, revision: str | None) -> Checkpoint:
    """`base`, or else the model in the adapter's folder, or else the one that it names."""
    name, beside = adapter.source.name, replace(adapter.source, without_adapter=True)
    named = adapter.settings.get("base_model_name_or_path")
    if base is not None:
        return _open_plain(locate_model(base, revision))
    if revision is not None:
        raise UsageError("--base-revision needs --base")
    if beside.side_files((layout.WEIGHTS, layout.INDEX)):
        return _open_plain(beside)
    if not named or is_stdin(named):
        raise ToolError(f"{name} does not name its base model; give it with --base")
    try:
        pinned = None if Path(named).exists() else adapter.settings.get("revision")
        source = locate_model(named, pinned)
    except ToolError as error:
        raise ToolError(f"the base of {name}: {error}; --base names another") from error
    return _open_plain(source)


def _open_plain(source: ModelSource) -> Checkpoint:
    """QLoRA's adapters name a quantized base, which its config shows before any download."""
    if not source.require_config().get("quantization_config"):
        checkpoint = open_checkpoint(source)
        if not quantized_weights(checkpoint):
            return checkpoint
    raise ToolError(
        f"the base {source.name} is quantized; give the model that it was made from with --base"
    )
