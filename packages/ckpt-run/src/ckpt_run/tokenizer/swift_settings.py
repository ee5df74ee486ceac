"""What swift-transformers needs in `tokenizer_config.json`, the one file of settings that it reads.

It takes its algorithm from `tokenizer_class`, and transformers builds a whole pipeline from that
name. So a name is changed only to one under which transformers gives the file's ids.
"""

from typing import Any

from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.settings import (
    AS_IN_THE_FILE,
    USUAL_TOKENS,
    Config,
    family_of,
    named_tokens,
)
from ckpt_run.tokenizer.swift_rules import Rules, steps

_KNOWN = {
    "BPE": (
        "CodeGenTokenizer", "CodeLlamaTokenizer", "CohereTokenizer", "FalconTokenizer",
        "GemmaTokenizer", "GPT2Tokenizer", "LlamaTokenizer", "PreTrainedTokenizer",
        "Qwen2Tokenizer", "RobertaTokenizer", "TokenizersBackend", "WhisperTokenizer",
    ),
    "WordPiece": ("BertTokenizer", "DistilBertTokenizer", "DistilbertTokenizer"),
    "Unigram": ("T5Tokenizer", "XLMRobertaTokenizer", "Xlm-RobertaTokenizer"),
}  # fmt: skip
_BY_MODEL_TYPE = {"gpt2": "GPT2Tokenizer", "roberta": "RobertaTokenizer"}


def settings_for_swift(tokenizer: ModelTokenizer, rules: Rules, stored: Config) -> dict[str, Any]:
    """`stored`, with what transformers takes from other files, or assumes, spelled out."""
    model, named = rules["model"], named_tokens(stored)
    settings = {"clean_up_tokenization_spaces": False, **stored}
    settings |= {k: text for k, text in tokenizer.named_tokens.items() if named.get(k) != text}
    unknown = model.get("unk_token")
    if unknown and tokenizer.backend.token_to_id(unknown) in _added_ids(rules):
        settings["unk_token"] = settings.get("unk_token") or unknown
    if name := _class_name(tokenizer, rules):
        settings["tokenizer_class"] = name
        pad = tokenizer.token_id("pad")
        if name in AS_IN_THE_FILE.values() and pad in _added_ids(rules):  # no class knows it now
            settings["pad_token"] = settings.get("pad_token") or tokenizer.backend.id_to_token(pad)
    if model["type"] == "WordPiece":
        # Swift's WordPiece splits Chinese and lowers case once more, unless it is told not to.
        settings["handle_chinese_chars"] = False
        if name == AS_IN_THE_FILE["WordPiece"]:
            settings["do_lower_case"] = False
        for step in steps(rules, "normalizer"):
            if step["type"] == "BertNormalizer":
                settings["do_lower_case"] = step["lowercase"]
                settings["strip_accents"] = step["strip_accents"]
                settings["tokenize_chinese_chars"] = step["handle_chinese_chars"]
    return settings


def _added_ids(rules: Rules) -> set[int]:
    """Naming any other token would make it one of these, and so change ids."""
    return {token["id"] for token in rules["added_tokens"]}


def _class_name(tokenizer: ModelTokenizer, rules: Rules) -> str | None:
    """None where the name is to stay as it is."""
    algorithm = rules["model"]["type"]
    stated = tokenizer.config.get("tokenizer_class", "").removesuffix("Fast")
    if algorithm not in _KNOWN or stated in _KNOWN[algorithm]:
        return None
    if algorithm == "BPE":
        family = family_of(tokenizer.config, tokenizer.model_config)
        return _BY_MODEL_TYPE.get(family, AS_IN_THE_FILE["BPE"])
    if algorithm == "WordPiece":
        return "BertTokenizer" if _is_berts(tokenizer, rules) else AS_IN_THE_FILE["WordPiece"]
    if _is_xlm_robertas(tokenizer, rules):
        return "XLMRobertaTokenizer"
    # Swift throws at a name that it does not know, such as ALBERT's, but crashes at one of BPE.
    return AS_IN_THE_FILE["Unigram"] if stated in _KNOWN["BPE"] else None


def _is_berts(tokenizer: ModelTokenizer, rules: Rules) -> bool:
    first, between = _id(tokenizer, "cls", "[CLS]"), _id(tokenizer, "sep", "[SEP]")
    usual = map(tokenizer.backend.token_to_id, USUAL_TOKENS["bert"])  # the class makes them special
    return (
        _kinds(rules) == ["BertNormalizer", "BertPreTokenizer"]
        and steps(rules, "normalizer")[0]["clean_text"]
        and set(usual) - {None} <= _added_ids(rules)
        and tokenizer.unknown_id == _id(tokenizer, "unk", "[UNK]")
        and _frame(tokenizer) == [[first], [between], [between]]
    )


def _is_xlm_robertas(tokenizer: ModelTokenizer, rules: Rules) -> bool:
    first, between = _id(tokenizer, "bos", "<s>"), _id(tokenizer, "eos", "</s>")
    return (
        _kinds(rules) == ["Precompiled", "WhitespaceSplit", "Metaspace"]
        and steps(rules, "pre_tokenizer")[1]["prepend_scheme"] == "always"
        and (rules["model"]["unk_id"], rules["model"]["byte_fallback"]) == (3, False)
        and _frame(tokenizer) == [[first], [between, between], [between]]
    )


def _kinds(rules: Rules) -> list[str]:
    return [step["type"] for step in (*steps(rules, "normalizer"), *steps(rules, "pre_tokenizer"))]


def _id(tokenizer: ModelTokenizer, role: str, usual: str) -> Any:
    return tokenizer.backend.token_to_id(tokenizer.named_tokens.get(f"{role}_token", usual))


def _frame(tokenizer: ModelTokenizer) -> list[list[Any]]:
    return [list(ids) for ids in tokenizer.pair.specials]
