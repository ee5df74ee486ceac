"""The tokenizer's files as ANEMLL's clients need them, at the root of a bundle."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ckpt_run.model.fingerprint import APPENDED_IDS
from ckpt_run.tokenizer.bundling import tokenizer_files
from ckpt_run.tokenizer.chat import load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common.model.layout import CONFIG

_KEPT_SETTINGS = (
    APPENDED_IDS,
    "add_prefix_space",
    "clean_up_tokenization_spaces",
    "model_max_length",
    "split_special_tokens",
)


def client_files(tokenizer: ModelTokenizer, stop_tokens: Sequence[int]) -> dict[str, bytes]:
    """By name. The end of a turn becomes the first stop token: some clients stop only at that."""
    own = tokenizer_files(tokenizer)
    first = tokenizer.end_of_turn, tokenizer.token_id("eos")
    stops = sorted(stop_tokens, key=lambda token: (token != first[0], token != first[1]))
    config, stored = json.loads(own[CONFIG]), json.loads(own["tokenizer_config.json"])
    settings = {key: stored[key] for key in _KEPT_SETTINGS if stored.get(key) is not None}
    # The one class that transformers 4 and 5 both know, and that leaves tokenizer.json as it is.
    settings |= {**tokenizer.named_tokens, "tokenizer_class": "PreTrainedTokenizerFast"}
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    own_eos = settings.get("eos_token")
    if stops:
        config["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        settings["eos_token"] = tokenizer.backend.id_to_token(stops[0]) or own_eos
    texts = {}
    if template := load_template(tokenizer):
        text = template.source_for_text
        if settings.get("eos_token") != own_eos and "eos_token" in text:
            own_token = json.dumps(own_eos or "", ensure_ascii=False)
            text = f"{{% set eos_token = {own_token} %}}\n{text}"
        settings["chat_template"] = texts["chat_template.jinja"] = text
    for name, values in (("tokenizer_config.json", settings), (CONFIG, config)):
        texts[name] = json.dumps(values, indent=2) + "\n"
    files = {name: text.encode() for name, text in texts.items()}
    return {"tokenizer.json": own["tokenizer.json"], **files}
