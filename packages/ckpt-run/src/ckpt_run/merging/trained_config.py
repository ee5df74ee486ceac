"""The config and the class that an adapter was trained with, where they are not its base's."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from ckpt_run.merging.adapter import Adapter
from ckpt_run.model import facts
from manifest_common import Checkpoint, ToolError
from manifest_common.model.config import WEIGHTS_FIELD
from manifest_common.model.layout import CONFIG

# peft's task type: how such a class is named, and the class of each model type.
_HEADS = {
    "SEQ_CLS": ("ForSequenceClassification", auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    "TOKEN_CLS": ("ForTokenClassification", auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES),
    "QUESTION_ANS": ("ForQuestionAnswering", auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES),
}
_PRETRAINED = ("ForMaskedLM", "ForPreTraining", "ForCausalLM", "LMHeadModel")
# These say how the base is stored or called. The tensors decide the vocabulary and the labels.
_OF_THE_BASE = (
    "_name_or_path", "architectures", "auto_map", "dtype", "id2label", "label2id", "model_type",
    "num_labels", "quantization", "quantization_config", "tie_word_embeddings", "torch_dtype",
    "use_cache", "vocab_size", WEIGHTS_FIELD,
)  # fmt: skip
_ROPE = {"rope_parameters", "rope_scaling"}


def trained_config(adapter: Adapter, base: Checkpoint) -> dict[str, Any]:
    config = _with_own_config(adapter, base)
    name = _with_head(adapter, config) or _without_head(adapter, config)
    return config | ({"architectures": [name]} if name else {})


def _with_own_config(adapter: Adapter, base: Checkpoint) -> dict[str, Any]:
    """A config beside the adapter may be that of the whole model, or of its text part."""
    config, own = base.require_config(), adapter.source.read_json(CONFIG) or {}
    kind = _family(own)
    if kind in (None, _family(config)):
        return _overlaid(config, own)
    if kind == _family(facts.text_sizes(config)):
        return _overlaid(config, {"text_config": own})
    if _family(facts.text_sizes(own)) == _family(config):
        return _overlaid(config, facts.text_config(own))
    raise ToolError(
        f"the {CONFIG} of {adapter.source.name} is for a {kind} model, and {base.source.name} is "
        f"a {config.get('model_type')}; --base names another base"
    )


def _family(config: facts.Config) -> str | None:
    kind = config.get("model_type")
    return "mistral" if kind == "ministral" else kind  # transformers renames it as it loads


def _overlaid(config: facts.Config, own: facts.Config) -> dict[str, Any]:
    result = dict(config)
    if own.keys() & _ROPE:  # two spellings of one setting, of which the older lacks the base
        theta = (result.pop("rope_parameters", None) or {}).get("rope_theta")
        result.pop("rope_scaling", None)
        if theta and not own.get("rope_parameters"):
            result["rope_theta"] = theta
    elif "rope_theta" in own and "rope_theta" in (config.get("rope_parameters") or {}):
        result["rope_parameters"] = config["rope_parameters"] | {"rope_theta": own["rope_theta"]}
    for key, value in own.items():
        if key in _OF_THE_BASE:
            continue
        is_part = key.endswith("_config") and isinstance(value, dict)
        if is_part and isinstance(config.get(key), dict):
            value = _overlaid(config[key], value)
        result[key] = value
    return result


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
    keys = (*adapter.tensors.parts, *adapter.tensors.saved)
    return None if any(key.startswith(inside_head) for key in keys) else bare
