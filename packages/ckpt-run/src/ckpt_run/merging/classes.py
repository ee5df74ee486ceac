"""The class that an adapter was trained in, where that is not the one that its base names."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from ckpt_run.merging.adapter import Adapter
from manifest_common import ToolError

# peft's task type: how such a class is named, and the class of each model type.
_HEADS = {
    "SEQ_CLS": ("ForSequenceClassification", auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    "TOKEN_CLS": ("ForTokenClassification", auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES),
    "QUESTION_ANS": ("ForQuestionAnswering", auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES),
}
_PRETRAINED = ("ForMaskedLM", "ForPreTraining", "ForCausalLM", "LMHeadModel")


def with_trained_class(adapter: Adapter, config: dict[str, Any]) -> dict[str, Any]:
    name = _with_head(adapter, config) or _without_head(adapter, config)
    return config | ({"architectures": [name]} if name else {})


def _with_head(adapter: Adapter, config: dict[str, Any]) -> str | None:
    trained = adapter.settings.get("auto_mapping", {}).get("base_model_class") or ""
    task = adapter.settings.get("task_type") or next(
        (task for task, (ending, _) in _HEADS.items() if trained.endswith(ending)), None
    )
    if task not in _HEADS:
        return None
    classes, model_type = _HEADS[task][1], config.get("model_type", "")
    if model_type not in classes:
        raise ToolError(f"transformers has no {task} class for the model type {model_type!r}")
    return str(classes[model_type])


def _without_head(adapter: Adapter, config: dict[str, Any]) -> str | None:
    """An embedder that was tuned from a pretrained model never had that model's head."""
    embeds = adapter.settings.get("task_type") == "FEATURE_EXTRACTION" or adapter.source.modules
    named = (config.get("architectures") or [""])[0]
    bare = auto.MODEL_MAPPING_NAMES.get(config.get("model_type", ""))
    if not (embeds and named.endswith(_PRETRAINED) and isinstance(bare, str)):
        return None
    inside_head = f"{getattr(transformers, bare).base_model_prefix}."
    keys = (*adapter.parts, *adapter.whole, *adapter.copies)
    return None if any(key.startswith(inside_head) for key in keys) else bare
