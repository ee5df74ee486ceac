"""Whether swift-transformers can load a tokenizer, and the Swift that does.

That library picks its algorithm by the class in `tokenizer_config.json`. It knows none for ALBERT,
CamemBERT, DeBERTa, ELECTRA or MPNet, and takes every `PreTrainedTokenizerFast` for BPE. So the code
names a class that it knows, by the algorithm in `tokenizer.json`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from coreml_run.publishing.swift import TOKENIZER_CLASSES, literal

# A step of any other type stops the app with a fatal error.
_STEPS = {
    "normalizer": "Prepend Replace Lowercase NFD NFC NFKD NFKC BertNormalizer Precompiled "
    "StripAccents Strip",
    "pre_tokenizer": "ByteLevel Punctuation Digits Split Whitespace WhitespaceSplit Metaspace "
    "BertPreTokenizer",
    "post_processor": "TemplateProcessing ByteLevel RobertaProcessing BertProcessing",
    "decoder": "WordPiece ByteLevel Replace ByteFallback Fuse Strip Metaspace",
}
_LOAD = """\
let files = LanguageModelConfigurationFromHub(
    modelFolder: bundle.appendingPathComponent("tokenizer"))
let tokenizer = try await AutoTokenizer.from(
    tokenizerConfig: [{settings}],
    tokenizerData: files.tokenizerData)
"""


def obstacle(rules: Mapping[str, Any]) -> str | None:
    """What the library lacks for a `tokenizer.json`, if anything."""
    model = rules["model"]
    if model["type"] not in TOKENIZER_CLASSES:
        return f"its {model['type']} model"
    marks = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
    if model["type"] == "WordPiece" and (model["unk_token"], marks[0]) != ("[UNK]", "##"):
        return "WordPiece with other marks than [UNK] and ##"
    if model["type"] == "BPE" and any(marks):
        return "BPE with marks on parts of words"
    if model["type"] == "Unigram" and model["unk_id"] is None:
        return "Unigram without an unknown token"
    for stage, known in _STEPS.items():
        for kind in _kinds(rules[stage]):
            if kind not in known.split():
                return f"its {kind} {stage.replace('_', '-')}"
    return None


def approximates(rules: Mapping[str, Any]) -> bool:
    """Whether the library stands in for a SentencePiece character map with NFKC."""
    return "Precompiled" in _kinds(rules["normalizer"])


def loading(rules: Mapping[str, Any]) -> str:
    model = rules["model"]
    settings = {"tokenizer_class": literal(TOKENIZER_CLASSES[model["type"]])}
    if model["type"] == "WordPiece":
        settings["do_lower_case"] = "false"  # the normalizer does it, where that is wanted
    if model["type"] == "BPE" and model["unk_token"]:
        settings["unk_token"] = literal(model["unk_token"])
    return _LOAD.format(settings=", ".join(f'"{key}": {value}' for key, value in settings.items()))


def _kinds(step: Mapping[str, Any] | None) -> Iterator[str]:
    if step and step["type"] == "Sequence":
        (inner,) = (value for value in step.values() if isinstance(value, list))
        for each in inner:
            yield from _kinds(each)
    elif step:
        yield step["type"]
