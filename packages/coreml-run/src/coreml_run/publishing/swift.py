"""The Swift package that a bundle carries, and what its card and its metadata say for it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckpt_run.model.bundles import SWIFT_DIR
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.swift_rules import steps

SYSTEMS = {"iOS17": "iOS 17 or macOS 14", "iOS18": "iOS 18 or macOS 15"}
MANIFEST = f"{SWIFT_DIR}/Package.swift"

_PACKAGE = Path(__file__).with_name("swift-package")
LACKS = "swift_lacks"
# Those of swift-transformers 1.3.3. A step of any other type would stop the app with a fatal error.
_STEPS = {
    "normalizer": "Prepend Replace Lowercase NFD NFC NFKD NFKC BertNormalizer Precompiled "
    "StripAccents Strip",
    "pre_tokenizer": "ByteLevel Punctuation Digits Split Whitespace WhitespaceSplit Metaspace "
    "BertPreTokenizer",
    "post_processor": "TemplateProcessing ByteLevel RobertaProcessing BertProcessing",
    "decoder": "WordPiece ByteLevel Replace ByteFallback Fuse Strip Metaspace",
}


def package_files() -> dict[str, bytes]:
    """By their names in a bundle."""
    paths = [_PACKAGE / "LICENSE", _PACKAGE / "Package.swift"]
    paths += sorted((_PACKAGE / "Sources").rglob("*.swift"))
    return {f"{SWIFT_DIR}/{p.relative_to(_PACKAGE).as_posix()}": p.read_bytes() for p in paths}


def package_bytes() -> int:
    return sum(map(len, package_files().values()))


def tokenizer_metadata(tokenizer: ModelTokenizer) -> dict[str, str]:
    """What swift-transformers lacks for a tokenizer, if anything. The package then refuses it."""
    lacking = _obstacle(json.loads(tokenizer.backend.to_str()))
    return {LACKS: lacking} if lacking else {}


def usage(metadata: Mapping[str, Any], example: str) -> str:
    """The part of a card around an `example` of use."""
    if lacking := metadata.get(LACKS):
        return (
            f"The Swift package in `{SWIFT_DIR}/` cannot load this tokenizer: swift-transformers "
            f"lacks {lacking}. An app needs another reader of `tokenizer/tokenizer.json`."
        )
    return (
        f"In Xcode, add `{SWIFT_DIR}/` as a local package. Give the app a folder with the "
        "`.mlmodelc`, `metadata.json` and\n`tokenizer/`, and pass its URL as `bundle`:\n\n"
        f"```swift\nimport Corefit\n\n{example}```"
    )


def _obstacle(rules: Mapping[str, Any]) -> str | None:
    model = rules["model"]
    if model["type"] not in ("BPE", "Unigram", "WordPiece"):
        return f"its {model['type']} model"
    marks = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
    if model["type"] == "WordPiece" and (model["unk_token"], marks[0]) != ("[UNK]", "##"):
        return "WordPiece with other marks than [UNK] and ##"
    if model["type"] == "BPE" and any(marks):
        return "BPE with marks on parts of words"
    if model["type"] == "Unigram" and model["unk_id"] is None:
        return "Unigram without an unknown token"
    for stage, known in _STEPS.items():
        for step in steps(rules, stage):
            if step["type"] not in known.split():
                return f"its {step['type']} {stage.replace('_', '-')}"
    return None
