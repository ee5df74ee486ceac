"""The tokenizer's files as a bundle holds them, and the room that a bundle needs for such files."""

import json
from typing import Any

from ckpt_run.model.bundles import SWIFT_BYTES, licence_files
from ckpt_run.model.fingerprint import APPENDED_IDS, read_vocabulary
from ckpt_run.model.side_checks import require_intact
from ckpt_run.tokenizer import client_keys, swift_rules
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.settings import TEMPLATE_FILES, foreign_tokens
from ckpt_run.tokenizer.swift_settings import settings_for_swift
from manifest_common import ToolError
from manifest_common.model.layout import CONFIG

TOKEN_DECODER = "token_decoder.json"
_SETTINGS = "tokenizer_config.json"
_PROCESSOR_TEMPLATE = "chat_template.json"
# With `tokenizer.json` there, no client reads the vocabulary's older files. A SentencePiece model
# also records the paths of its training text.
_FROM_THE_SOURCE = (
    "tokenizer.json",
    _SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES,
    CONFIG,
)
BUNDLED_FILES = (*_FROM_THE_SOURCE, TOKEN_DECODER)
# The model card, the metadata, and what a package holds beside its graph and weights.
_DESCRIPTION_BYTES = 16_000


def tokenizer_files(tokenizer: ModelTokenizer) -> dict[str, bytes]:
    """By name, the source's files that a client reads: in UTF-8, with the keys that it reads.

    `tokenizer.json` alone gives the model's ids, in Python and in swift-transformers.
    """
    refuse_foreign_tokens(tokenizer)
    source = tokenizer.source
    files = {name: _for_clients(tokenizer, name) for name in source.side_files(_FROM_THE_SOURCE)}
    # A processor's template, which swift-transformers would take over the tokenizer's own.
    own, other = tokenizer.config.get("chat_template"), source.read_json(_PROCESSOR_TEMPLATE) or {}
    if own and own != other.get("chat_template"):
        files.pop(_PROCESSOR_TEMPLATE, None)
    original = json.loads(tokenizer.backend.to_str())
    rules = swift_rules.restated(original, tokenizer.backend)
    stored = files.get("tokenizer.json") if rules is original else None
    files["tokenizer.json"] = (stored and client_keys.tokenizer_json(stored, rules)) or _compact(
        rules
    )
    settings = settings_for_swift(tokenizer, original, json.loads(files.get(_SETTINGS, "{}")))
    if appended := _appended_ids(tokenizer):
        settings[APPENDED_IDS] = appended
    files[_SETTINGS] = _indented(settings)
    if rules["added_tokens"] != original["added_tokens"]:  # these files' flags would overrule them
        for name in files.keys() & {_SETTINGS, "special_tokens_map.json"}:
            files[name] = _indented(json.loads(files[name], object_hook=_not_normalized))
    tokens = dict(sorted((index, token) for token, index in tokenizer.backend.get_vocab().items()))
    return files | {TOKEN_DECODER: json.dumps(tokens, ensure_ascii=False).encode() + b"\n"}


def _appended_ids(tokenizer: ModelTokenizer) -> list[int]:
    """Of the tokens that only the settings add. The model's fingerprint leaves them out."""
    listed = read_vocabulary(tokenizer.source.folder)
    added = tokenizer.backend.get_added_tokens_decoder()
    return sorted(i for i, token in added.items() if listed and token.content not in listed)


def _not_normalized(entry: dict[str, Any]) -> dict[str, Any]:
    return {**entry, "normalized": False} if {"content", "normalized"} <= entry.keys() else entry


def _compact(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _indented(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def refuse_foreign_tokens(tokenizer: ModelTokenizer) -> None:
    """Once transformers has saved one in the vocabulary, leaving it out would change the ids."""
    added = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    for key, text in foreign_tokens(tokenizer.source).items():
        if text in added and text not in tokenizer.named_tokens.values():
            raise ToolError(
                f"{tokenizer.source.name}: the value of {key} in tokenizer_config.json was saved "
                "as an added token, and a bundle would publish it. If it is a secret, delete it "
                f"from each tokenizer file; if it is a real token, delete only the key {key}"
            )


def _for_clients(tokenizer: ModelTokenizer, name: str) -> bytes:
    path = tokenizer.source.folder / name
    require_intact(path)
    data = path.read_bytes()
    data = data.decode(json.detect_encoding(data), "replace").encode()
    if name.endswith((".jinja", "tokenizer.json")):
        return data
    stored = tokenizer.source.read_json(name) or {}
    if name == CONFIG:
        kept = client_keys.model_config(stored)
    elif name == "added_tokens.json":
        find = tokenizer.backend.token_to_id
        kept = {text: index for text, index in stored.items() if find(text) is not None}
    else:
        kept = client_keys.tokenizer_config(stored, tokenizer.named_tokens)
    return _indented(kept)


def bytes_beside_package(
    tokenizer: ModelTokenizer, files: dict[str, bytes] | None = None, swift: int = SWIFT_BYTES
) -> int:
    """A bound on all of a language model's bundle but its graph and weights.

    `files` are the tokenizer's, if the bundle has others than `tokenizer_files`.
    `swift` is the size of its Swift package.
    """
    source = tokenizer.source
    # The decoding settings go into the metadata, indented.
    settings = {"generation": source.read_json("generation_config.json")}
    size = _DESCRIPTION_BYTES + swift + len(json.dumps(settings, indent=2))
    size += sum(map(len, licence_files(source).values()))
    return size + sum(map(len, (files or tokenizer_files(tokenizer)).values()))
