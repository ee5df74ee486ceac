"""Rewrite ckpt-run's table of what transformers' config classes assume. Run it after an upgrade."""

import json
from collections.abc import Iterator
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from ckpt_prune.structure.schedules import IMPLIED_FIELDS
from ckpt_run.model import facts

FIELDS = (
    *facts.DEPTH_FIELDS, *facts.POSITION_FIELDS, "vocab_size", "vocab_size_per_layer_input",
    "type_vocab_size", "tie_word_embeddings",
)  # fmt: skip
TOKEN_FIELDS = tuple(f"{role}_token_id" for role in ("bos", "eos", "pad", "cls", "sep"))


def defaults_of(model_type: str) -> dict[str, Any]:
    """Of a multimodal class, `text_config` is the model type that its text part has by default."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    if "text_config" in config_class.sub_configs:
        try:
            config = config_class(text_config={})
        except (KeyError, ValueError):  # it has to be told
            return {}
        outer = {"text_config": config.text_config.model_type}
        return outer | {"tie_word_embeddings": getattr(config, "tie_word_embeddings", False)}
    values = config_class().to_dict()
    found = {name: values[name] for name in FIELDS if isinstance(values.get(name), int)}
    found |= {name: values[name] for name in IMPLIED_FIELDS if values.get(name)}
    ids = {name: values[name] for name in TOKEN_FIELDS if isinstance(values.get(name), int)}
    return found | {name: i for name, i in ids.items() if i >= facts.FIRST_IDS}


def rows() -> Iterator[tuple[str, dict[str, Any]]]:
    types = {
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    for model_type in sorted(types):
        try:
            found = defaults_of(model_type)
        except Exception as error:  # some classes have no defaults, or need another library
            print(f"left out {model_type}: {type(error).__name__}")
            continue
        if found:
            yield model_type, found
        if (text := found.get("text_config")) in transformers.CONFIG_MAPPING:
            yield text, defaults_of(text)


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in sorted(dict(rows()).items()))
    facts.CLASS_DEFAULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
