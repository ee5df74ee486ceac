"""A tokenizer's fingerprint: equal for two tokenizers when their ids mean the same tokens."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from manifest_common.disk.files import member, read_json_object
from manifest_common.errors import ToolError

# In a bundle's settings: the tokens that its tokenizer.json has and the model's own did not.
APPENDED_IDS = "corefit_appended_ids"


def fingerprint_vocabulary(vocabulary: Mapping[str, int]) -> str:
    """SHA-256 of the compact, ASCII JSON list of `[id, token]` pairs, added tokens included."""
    pairs = sorted((index, token) for token, index in vocabulary.items())
    return hashlib.sha256(json.dumps(pairs, separators=(",", ":")).encode()).hexdigest()


def tokenizer_fingerprint(folder: Path) -> str | None:
    """The fingerprint of a folder's tokenizer, or None if it has no readable vocabulary."""
    try:
        vocabulary = read_vocabulary(folder)
        return fingerprint_vocabulary(vocabulary) if vocabulary else None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ToolError(f"the tokenizer files in {folder} are malformed ({error!r})") from error


def read_vocabulary(folder: Path) -> dict[str, int] | None:
    def load(name: str) -> dict[str, Any]:
        path = member(folder, name)
        return read_json_object(path) if path.is_file() else {}

    if tokenizer := load("tokenizer.json"):
        base = tokenizer["model"]["vocab"]
        if isinstance(base, list):  # Unigram: [token, score] by position
            base = {entry[0]: index for index, entry in enumerate(base)}
        appended = load("tokenizer_config.json").get(APPENDED_IDS, ())
        own = (t for t in tokenizer.get("added_tokens") or () if t["id"] not in appended)
        return {**base, **{t["content"]: t["id"] for t in own}}
    if (text := member(folder, "vocab.txt")).is_file():
        lines = text.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        base = {token: index for index, token in enumerate(lines)}
    elif not (base := load("vocab.json")):
        return None
    added = load("tokenizer_config.json").get("added_tokens_decoder") or {}
    return {**base, **load("added_tokens.json"), **{t["content"]: int(i) for i, t in added.items()}}
