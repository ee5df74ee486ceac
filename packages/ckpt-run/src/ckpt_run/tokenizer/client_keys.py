"""The keys of a tokenizer's JSON files that a client reads. A bundle holds no other.

The clients are transformers, swift-transformers, ANEMLL's apps and these tools. Training code
saves its own arguments in the same files: paths, prompts and access tokens.

A key such as `image_token` stays if its value is a marker like `<image>`, or a template reads it.
"""

import json
import math
from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer

from ckpt_run.model.facts import POSITION_FIELDS, TEXT_CONFIGS
from ckpt_run.tokenizer.settings import ROLES, SWITCHES, TOKEN_FLAGS, Config

_TOKENIZER_NUMBERS = (
    *SWITCHES, *POSITION_FIELDS, "add_bos_token", "add_eos_token", "clean_text",
    "clean_up_tokenization_spaces", "extra_ids", "fix_mistral_regex", "fuse_unk",
    "handle_chinese_chars", "legacy", "legacy_behaviour", "max_len", "remove_space",
    "sanitize_control_tokens", "trim_offsets", "unk_id", "use_default_system_prompt",
)  # fmt: skip
_TOKENIZER_TEXTS = (
    "chat_control_tokens", "model_input_names", "padding_side", "src_lang", "tgt_lang",
    "tokenizer_class", "truncation_side", "wordpieces_prefix",
)  # fmt: skip
_TOKEN_GROUPS = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")
_KEPT_WHOLE = ("chat_template", "response_schema", "response_template")
_MODEL_NUMBERS = (
    *POSITION_FIELDS, *(f"{role}_id" for role in ROLES), "type_vocab_size", "vocab_size",
)  # fmt: skip
_MODEL_TEXTS = ("model_type", "tokenizer_class", "transformers_version")
_OLDER_METASPACE = ("add_prefix_space", "str_rep")  # read, but no longer written


def tokenizer_config(stored: Config, named_tokens: Collection[str]) -> dict[str, Any]:
    """Of `tokenizer_config.json`, `special_tokens_map.json` or `chat_template.json`."""
    kept: dict[str, Any] = {}
    for key, value in stored.items():
        if key in ROLES or key in named_tokens:
            kept[key] = _token(value)
        elif key in _TOKEN_GROUPS and isinstance(value, list):
            kept[key] = [_token(token) for token in value]
        elif key in _TOKEN_GROUPS and isinstance(value, dict):
            kept[key] = {name: _token(token) for name, token in value.items()}
        elif key == "chat_template" and isinstance(value, list):
            kept[key] = [_only(entry, ("name", "template")) for entry in value]
        elif key in _KEPT_WHOLE or _is_setting(key, value, _TOKENIZER_NUMBERS, _TOKENIZER_TEXTS):
            kept[key] = value
    return kept


def model_config(stored: Config) -> dict[str, Any]:
    """Of `config.json`: what chooses the tokenizer's class, its special ids and its limits."""
    kept = {}
    for key, value in stored.items():
        if key in TEXT_CONFIGS and isinstance(value, dict):
            kept[key] = model_config(value)
        elif _is_setting(key, value, _MODEL_NUMBERS, _MODEL_TEXTS):
            kept[key] = value
    return kept


def tokenizer_json(data: bytes, rules: Config) -> bytes | None:
    """The same bytes, unless they hold a key that the `tokenizers` library passes over.

    None if they do not name their algorithm, or say other than `rules`, padding and cutting aside.
    """
    stored = json.loads(data)
    understood = json.loads(Tokenizer.from_buffer(data).to_str())
    if "type" not in stored["model"] or understood | {"padding": None, "truncation": None} != rules:
        return None
    kept = _shared_keys(stored, understood)
    return data if kept == stored else json.dumps(kept, ensure_ascii=False).encode()


def _shared_keys(stored: Any, understood: Any) -> Any:
    if isinstance(stored, list) and isinstance(understood, list) and len(stored) == len(understood):
        return list(map(_shared_keys, stored, understood))
    if not (isinstance(stored, dict) and isinstance(understood, dict)):
        return stored
    kept = {}
    for key, value in stored.items():
        if key in ("vocab", "merges", *_OLDER_METASPACE):
            kept[key] = value
        elif key in understood:
            kept[key] = _shared_keys(value, understood[key])
    return kept


def _is_setting(key: str, value: Any, numbers: Collection[str], texts: Collection[str]) -> bool:
    """Whether a key is known, and holds its kind of value or a list of them."""
    values = value if isinstance(value, list) else [value]
    if key in numbers:
        return all(item is None or _is_number(item) for item in values)
    return key in texts and all(isinstance(item, str) for item in values)


def _is_number(value: Any) -> bool:
    """Python writes Infinity and NaN, at which Swift's parser stops."""
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _token(token: Any) -> Any:
    return _only(token, ("__type", "content", *TOKEN_FLAGS))


def _only(entry: Any, keys: Collection[str]) -> Any:
    if not isinstance(entry, dict):
        return entry
    return {key: value for key, value in entry.items() if key in keys}
