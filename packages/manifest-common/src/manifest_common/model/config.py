"""Refusing a `config.json` that has wrong types, or sizes that no model has."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from manifest_common.disk.json_types import wrong_type
from manifest_common.errors import ToolError
from manifest_common.model.layout import CONFIG

WEIGHTS_FIELD = "transformers_weights"
TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "decoder")
DEPTH_FIELDS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")

# transformers builds an object for each layer, expert and label, and a table for the positions,
# before it looks at any weight. The first pattern that matches a field applies.
_LIMITS = (
    (r"(\w+_)?(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?", 2**10),
    (r"(num|n)_(\w+_)?(experts|heads?|codebooks)|moe_num_experts|\w+_attention_heads", 2**16),
    (r"num_labels", 2**20),
    (r"\w*(hidden|intermediate|vocab|embedding)_size|\w*(head|hidden|ffn)_dim|dim", 2**24),
    (r"n_embd|n_inner|d_model|d_ff|d_kv", 2**24),
    (r"max_(\w+_)?position(s|_embeddings)|n_positions|n_ctx|max_seq_len", 2**25),
)
_WIDTHS = ("hidden_size", "num_attention_heads", "num_key_value_heads", "n_embd", "n_head")
_PER_LAYER = ("intermediate_size", "head_dim", "sliding_window", *_WIDTHS)
_TYPES = {
    **dict.fromkeys((*DEPTH_FIELDS, "vocab_size", "type_vocab_size", "num_labels"), int),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), int),
    **dict.fromkeys((*_PER_LAYER, "bos_token_id", "eos_token_id", "pad_token_id"), (int, [int])),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"), float),
    **dict.fromkeys(("model_type", "problem_type", "hidden_act", WEIGHTS_FIELD), str),
    **dict.fromkeys(("dtype", "torch_dtype"), (str, dict)),
    **dict.fromkeys(("architectures", "layer_types"), [str]),  # noqa: RUF024
    **dict.fromkeys(("quantization_config", "rope_scaling", "rope_parameters"), dict),
    **dict.fromkeys(("auto_map", "id2label", "label2id", "vision_config", *TEXT_CONFIGS[:3]), dict),
    "rope_theta": (float, [float]),
    "tie_word_embeddings": bool,
}
_OTHER_TYPES: dict[str, dict[str, type]] = {
    "lxmert": {"num_hidden_layers": dict},
    "musicflamingo": {"max_position_embeddings": float},
}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's part of a multimodal config, or the config itself."""
    return next((config[n] for n in TEXT_CONFIGS if isinstance(config.get(n), dict)), config)


def check_config(config: dict[str, Any], model: str) -> None:
    """Raise an error that names the first bad field. Another library's config is left alone."""
    if not config.keys() & {"model_type", "architectures", WEIGHTS_FIELD}:
        return
    for field, fault in _faults(config):
        raise ToolError(f"{model}: {field} in {CONFIG} {fault}")


def _faults(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    types = _TYPES | _OTHER_TYPES.get(str(config.get("model_type")), {})
    for part in (config, dict(text_config(config))):
        if wrong := wrong_type(part, types):
            yield wrong[0], f"must be {wrong[1]}, not {part[wrong[0]]!r:.60}"
        for field in (*DEPTH_FIELDS, *_WIDTHS):
            # Some state-space models write 0 for the attention heads that they lack.
            least = 1 if field == "hidden_size" else 0
            if type(part.get(field)) is int and part[field] < least:
                yield field, f"cannot be {part[field]}"
    for field, value in _integers(config):
        limit = next((n for pattern, n in _LIMITS if re.fullmatch(pattern, field)), value)
        if value > limit:
            yield field, f"is {value:,}, over the limit of {limit:,}; correct it"


def _integers(value: object, field: str = "") -> Iterator[tuple[str, int]]:
    """Each integer large enough to pass a limit, with the name of its field, at any depth."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key != "label2id" and len(key) < 100:  # labels are anybody's words
                yield from _integers(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _integers(item, field)
    elif isinstance(value, int) and value > _LIMITS[0][1]:
        yield field, value
