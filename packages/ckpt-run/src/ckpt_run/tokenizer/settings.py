"""What transformers applies over `tokenizer.json` from a tokenizer's other files.

Only a setting that a file states counts. Where transformers' class would put its own pipeline in
place of the file's, the file wins.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from ckpt_run.tokenizer.swift_rules import ACCENTS, SECOND_SPACE
from manifest_common import ToolError
from manifest_common.model.source import ModelSource

Config = Mapping[str, Any]

# Tokenizer classes and model types, as `family_of` spells them.
WORDPIECE = ("bert", "distilbert", "electra", "mobilebert", "squeezebert", "convbert")
BYTE_LEVEL = ("gpt2", "roberta", "bart", "longformer")
_BERT_RULES = (
    *WORDPIECE, "mpnet", "funnel", "layoutlm", "lxmert", "splinter", "ernie", "megatronbert",
    "nomicbert", "dpr", "dprcontextencoder", "dprquestionencoder", "dprreader",
)  # fmt: skip
_BYTE_PREFIX = (
    *BYTE_LEVEL, "blenderbot", "codegen", "cohere", "deberta", "gptbigcode", "gptj", "gptneo",
    "gptneox", "led", "luke", "opt", "phi", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen35",
    "starcoder2", "whisper",
)  # fmt: skip
_PIECE_PREFIX = (
    "albert", "barthez", "bigbird", "camembert", "codellama", "llama", "rembert", "xglm",
    "xlmroberta", "xlnet",
)  # fmt: skip
_PIECE_RULES = ("albert", "debertav2", "fnet", "rembert", "xlnet")
USUAL_TOKENS = {
    **dict.fromkeys(WORDPIECE, ("[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]")),
    **dict.fromkeys(BYTE_LEVEL, ("<s>", "</s>", "<unk>", "<pad>", "<mask>")),
    "gpt2": ("<|endoftext|>",),
}
# Class names under which transformers 5 reads tokenizer.json as it is, and swift-transformers takes
# the right algorithm. Only the latter knows the last two.
AS_IN_THE_FILE = {
    "BPE": "PreTrainedTokenizerFast",
    "WordPiece": "DistilbertTokenizer",
    "Unigram": "Xlm-RobertaTokenizer",
}
ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
SWITCHES = (
    "do_lower_case", "strip_accents", "tokenize_chinese_chars", "keep_accents", "split_by_punct",
    "add_prefix_space", "split_special_tokens",
)  # fmt: skip
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(SWITCHES, (bool,)),
    **dict.fromkeys(ROLES, (str, dict)),
    **dict.fromkeys(("tokenizer_class", "padding_side", "truncation_side"), (str,)),
    **dict.fromkeys(("additional_special_tokens", "extra_special_tokens"), (list, dict)),
    "added_tokens_decoder": (dict,),
    "model_input_names": (list,),
}
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_MAX_TEMPLATE_CHARACTERS = 1 << 20
_MARKER = re.compile(r"\W*[<\[].*[>\]]\W*|\W+", re.DOTALL)  # <image>, [MASK], or no word at all


def read_config(source: ModelSource) -> dict[str, Any]:
    """The tokenizer's settings, without its `foreign_tokens`."""
    foreign = foreign_tokens(source)
    return {key: value for key, value in _stored_config(source).items() if key not in foreign}


def foreign_tokens(source: ModelSource) -> dict[str, str]:
    """By key, what transformers takes for a special token only because the key ends in `_token`.

    It saves every argument that a tokenizer was loaded with, `use_auth_token` too. A real token has
    a usual role, is declared as one, is spelled as a marker, or is read by a chat template.
    """
    config = _stored_config(source)
    declared = config.get("extra_special_tokens") or ()
    doubtful = {
        key: text
        for key, text in named_tokens(config).items()
        if key not in ROLES and key not in declared and not _MARKER.fullmatch(text)
    }
    if not doubtful:
        return {}
    templates = [str(config.get("chat_template"))]
    for name in source.side_files(TEMPLATE_FILES):
        templates.append(read_template(source.folder / name))
    variables = set(re.findall(r"\w+", " ".join(templates)))
    return {key: text for key, text in doubtful.items() if key not in variables}


def read_template(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_TEMPLATE_CHARACTERS + 1)
    except UnicodeError:
        raise ToolError(f"the chat template {path} is not UTF-8; save it as that") from None
    if len(text) > _MAX_TEMPLATE_CHARACTERS:
        raise ToolError(
            f"the chat template {path} is over the limit of {_MAX_TEMPLATE_CHARACTERS:,} characters"
        )
    return text


def _stored_config(source: ModelSource) -> dict[str, Any]:
    """`tokenizer_config.json` with `special_tokens_map.json`, which wins in the older layout."""
    files = []
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        files.append({k: v for k, v in (source.read_json(name) or {}).items() if v is not None})
        for key, value in files[-1].items():
            if not isinstance(value, _TYPES.get(key, object)):
                raise ToolError(f"{source.name}: {key} in {name} cannot be {value!r:.40}")
    config, older = files
    if "added_tokens_decoder" not in config:
        return config | older
    listed = {_text(entry) for entry in config["added_tokens_decoder"].values()}
    return {key: value for key, value in older.items() if _text(value) in listed} | config


def named_tokens(config: Config) -> dict[str, str]:
    """Such as `bos_token`, in the order in which transformers adds those that are new."""
    extra = config.get("extra_special_tokens")
    named = {**dict.fromkeys(ROLES), **{k: v for k, v in config.items() if k.endswith("_token")}}
    named |= extra if isinstance(extra, dict) else {}
    return {name: text for name, value in named.items() if (text := _text(value))}


def _text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def family_of(config: Config, model_config: Config) -> str:
    named = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if named in (AS_IN_THE_FILE["WordPiece"], AS_IN_THE_FILE["Unigram"]):
        return ""
    name = str(named or model_config.get("model_type") or "").lower()
    return re.sub(r"[-_]|tokenizer(fast)?$", "", name)


def add_tokens(backend: Tokenizer, source: ModelSource, config: Config, family: str) -> None:
    """A token that the vocabulary lacks gets the next id, whichever its file gives it."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    special = [config.get(name, text) for name, text in named_tokens(config).items()]
    special += extra if isinstance(extra, list) else []
    special += [t for t in USUAL_TOKENS.get(family, ()) if backend.token_to_id(t) is not None]
    try:
        if "added_tokens_decoder" in config:
            listed = {int(i): token for i, token in config["added_tokens_decoder"].items()}
        else:
            known, names = _added(backend), set(map(_text, special))
            listed = {
                int(index): {"content": text, "special": text in names}
                for text, index in (source.read_json("added_tokens.json") or {}).items()
                if text not in known
            }
        backend.add_tokens([_token(listed[index]) for index in sorted(listed)])
        known = _added(backend)
        backend.add_tokens([_token(t, special=True) for t in special if _text(t) not in known])
    except (KeyError, TypeError, ValueError) as error:
        raise ToolError(
            f"{source.name}: the added or special tokens in tokenizer_config.json or "
            f"added_tokens.json are malformed ({error!r})"
        ) from error


def _added(backend: Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}


def _token(entry: Any, **forced: bool) -> AddedToken:
    entry = {"content": entry} if isinstance(entry, str) else entry
    flags = {name: entry[name] for name in TOKEN_FLAGS if name in entry}
    return AddedToken(entry["content"], **flags | forced)


def apply_rules(backend: Tokenizer, source: ModelSource, config: Config, family: str) -> None:
    if isinstance(backend.model, models.BPE) and backend.model.dropout:
        backend.model.dropout = None  # it is for training, and makes the ids random
    for step in _steps(backend.normalizer):
        if family in _BERT_RULES and isinstance(step, normalizers.BertNormalizer):
            step.lowercase = config.get("do_lower_case", step.lowercase)
            step.strip_accents = config.get("strip_accents", step.strip_accents)
            chinese = config.get("tokenize_chinese_chars", step.handle_chinese_chars)
            step.handle_chinese_chars = chinese
    if family in _PIECE_RULES:
        if "do_lower_case" in config:
            set_lowercase(backend, config["do_lower_case"])
        in_file = {
            "keep_accents": not _strips_accents(backend),
            "split_by_punct": _has(backend.pre_tokenizer, pre_tokenizers.Punctuation),
        }
        name = "split_by_punct" if family == "debertav2" else "keep_accents"
        if config.get(name, in_file[name]) != in_file[name]:
            raise ToolError(
                f"{source.name}: tokenizer.json and tokenizer_config.json disagree on {name}; "
                "correct the one that the model was not trained with"
            )
    byte_level = _has(backend.pre_tokenizer, pre_tokenizers.ByteLevel)
    if "add_prefix_space" in config and family in (_BYTE_PREFIX if byte_level else _PIECE_PREFIX):
        set_prefix_space(backend, config["add_prefix_space"])
    for step in _steps(backend.pre_tokenizer):
        spaced = isinstance(step, pre_tokenizers.Metaspace) and step.prepend_scheme != "never"
        if spaced and family == "llama" and "legacy" in config:
            step.prepend_scheme = "always" if config["legacy"] else "first"


def _strips_accents(backend: Tokenizer) -> bool:
    """A bundle's file does it with a pattern."""
    by_pattern = any(_pattern(step).startswith(ACCENTS) for step in _steps(backend.normalizer))
    return by_pattern or _has(backend.normalizer, normalizers.StripAccents)


def _pattern(step: Any) -> str:
    if not isinstance(step, normalizers.Replace):
        return ""
    return str(json.loads(step.__getstate__())["pattern"].get("Regex", ""))


def set_lowercase(backend: Tokenizer, wanted: bool) -> None:
    if wanted != _has(backend.normalizer, normalizers.Lowercase):
        others = _without(backend.normalizer, normalizers.Lowercase)
        first = [normalizers.Lowercase()] if wanted else []
        backend.normalizer = normalizers.Sequence([*first, *others])


def adds_prefix_space(backend: Tokenizer) -> bool:
    return _has(backend.normalizer, normalizers.Prepend) or any(
        getattr(step, "add_prefix_space", False)
        or getattr(step, "prepend_scheme", "never") != "never"
        for step in _steps(backend.pre_tokenizer)
    )


def set_prefix_space(backend: Tokenizer, wanted: bool) -> None:
    if wanted == adds_prefix_space(backend):
        return
    after: Any = backend.post_processor
    if hasattr(after, "add_prefix_space"):  # or it trims a text's first letter from the offsets
        after.add_prefix_space = wanted
    for step in _steps(backend.pre_tokenizer):
        if isinstance(step, pre_tokenizers.ByteLevel):
            step.add_prefix_space = wanted
        elif isinstance(step, pre_tokenizers.Metaspace):
            step.prepend_scheme = "always" if wanted else "never"
    if wanted != adds_prefix_space(backend):  # Llama's older files do it in the normalizer
        others = _without(backend.normalizer, normalizers.Prepend)
        others = [step for step in others if _pattern(step) != SECOND_SPACE]
        first = [normalizers.Prepend("▁")] if wanted else []
        backend.normalizer = normalizers.Sequence([*first, *others])


def _steps(stage: Any) -> Iterator[Any]:
    if isinstance(stage, normalizers.Sequence | pre_tokenizers.Sequence):
        steps: Any = stage
        yield from steps
    elif stage is not None:
        yield stage


def _has(stage: Any, kind: type) -> bool:
    return any(isinstance(step, kind) for step in _steps(stage))


def _without(stage: Any, kind: type) -> list[Any]:
    return [step for step in _steps(stage) if not isinstance(step, kind)]
