"""What a model's folder says must happen to a text before it is tokenized, and where it is cut.

These are sentence-transformers' settings for the text. `pooling` reads those for the vectors. An
encoder's bundle has them in its `metadata.json`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ckpt_run.model import facts
from ckpt_run.model.bundles import METADATA, TOKENIZER_DIR
from manifest_common.errors import ToolError
from manifest_common.model.source import ModelSource

DEFAULT_LENGTH = 512
MODEL_CONFIG = "config_sentence_transformers.json"
# The library takes the first of these that is not empty.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TOKENIZER_ARGUMENTS = ("tokenizer_args", "processor_kwargs")
_OTHER_TOKENS = ("processing_kwargs", "tokenizer_name_or_path")
TEXT_KEYS = ("max_seq_length", "do_lower_case", *_TOKENIZER_ARGUMENTS, *_OTHER_TOKENS)
MESSAGE_FORMATS = ("flat", "structured")  # a message's content is text, or a list of parts
_NO_LIMIT = 10**9  # transformers writes 1e30


@dataclass(frozen=True)
class TextSettings:
    """The prompt goes before the text, or before the first of a pair. Both are then lowercased."""

    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    message_format: str | None = None
    """Set if the library sends a text through the chat template, which the caller must check."""


def refuse_setting(source: ModelSource, file: str, key: str, value: object) -> NoReturn:
    raise ToolError(
        f"{source.name}: {key}={value!r:.60} in {file} is not supported; "
        "correct it, or remove it to go without it"
    )


def transformer_config(source: ModelSource) -> tuple[str, dict[str, Any]]:
    """The name and the contents of the Transformer module's settings."""
    names = [f"sentence_{family}_config.json" for family in _FAMILIES]
    return next(((n, found) for n in names if (found := source.read_json(n))), (names[0], {}))


def read_text_settings(source: ModelSource) -> TextSettings:
    """Refuses a setting that would give other tokens and is not among those returned."""
    if bundled := _of_bundle(source):
        return bundled
    file, config = transformer_config(source)
    for key in _OTHER_TOKENS:
        if config.get(key):
            refuse_setting(source, file, key, config[key])
    for key in _TOKENIZER_ARGUMENTS:
        given = config.get(key) or {}
        if not isinstance(given, dict) or given.keys() - {"model_max_length", "trust_remote_code"}:
            refuse_setting(source, file, key, given)
    if not isinstance(lower := config.get("do_lower_case") or False, bool):
        refuse_setting(source, file, "do_lower_case", lower)
    messages = _message_format(source, file, config)
    return TextSettings(_saved_length(source), lower, _default_prompt(source), messages)


def tokenizer_source(source: ModelSource) -> ModelSource:
    """The source itself, or a bundle's `tokenizer/`."""
    inner = source.folder / TOKENIZER_DIR
    in_bundle = not source.file and inner.is_dir() and _is_bundle(source.folder)
    return ModelSource(inner) if in_bundle else source


def _is_bundle(folder: Path) -> bool:
    return (folder / METADATA).is_file() and any(folder.glob("*.mlpackage"))


def bundle_metadata(source: ModelSource) -> dict[str, Any] | None:
    """The `metadata.json` of the encoder's bundle whose `tokenizer/` this is."""
    folder = source.folder.resolve()
    if folder.name != TOKENIZER_DIR or not _is_bundle(folder.parent):
        return None
    metadata = ModelSource(folder.parent).read_json(METADATA) or {}
    return metadata if metadata.get("interface") == "encoder" else None


def _of_bundle(source: ModelSource) -> TextSettings | None:
    if (metadata := bundle_metadata(source)) is None:
        return None
    kinds = {"sequence_length": int, "lower_case": bool, "prompt": str}
    for key, kind in kinds.items():
        if type(metadata.get(key)) is not kind:
            bundle = source.folder.resolve().parent
            raise ToolError(f"{bundle}: {key} in {METADATA} is damaged; convert it again")
    return TextSettings(*(metadata[key] for key in kinds))


def _message_format(source: ModelSource, file: str, config: dict[str, Any]) -> str | None:
    if not isinstance(kinds := config.get("modality_config"), dict) or "message" not in kinds:
        return None
    named = kinds["message"].get("format") if isinstance(kinds["message"], dict) else None
    # A cross-encoder's pair becomes two messages with roles of their own.
    embeds = config.get("transformer_task", "feature-extraction") == "feature-extraction"
    if named not in MESSAGE_FORMATS or not embeds:
        refuse_setting(source, file, "modality_config", list(kinds))
    return str(named)


def default_length(source: ModelSource) -> int:
    """Where every tool cuts a text unless told: at the saved `max_seq_length`, or else at 512.

    It is never past the model's positions, and 512 is never past the tokenizer's limit.
    """
    wanted = _saved_length(source) or min(DEFAULT_LENGTH, _tokenizer_limit(source) or _NO_LIMIT)
    return min(wanted, facts.positions(source.read_json("config.json") or {}) or wanted)


def _saved_length(source: ModelSource) -> int | None:
    if bundled := _of_bundle(source):
        return bundled.max_length
    file, config = transformer_config(source)
    places = [(config.get(name), "model_max_length") for name in _TOKENIZER_ARGUMENTS]
    places.append((config, "max_seq_length"))
    for part, key in places:
        if isinstance(part, dict) and (length := part.get(key)) is not None:
            if type(length) is not int or length < 2:
                refuse_setting(source, file, key, length)
            if length < _NO_LIMIT:
                return int(length)
    if not config and not (source.folder / "modules.json").is_file():
        return None
    # Newer versions of the library keep it as the tokenizer's limit.
    return _tokenizer_limit(source) or facts.positions(source.read_json("config.json") or {})


def _tokenizer_limit(source: ModelSource) -> int | None:
    config = source.read_json("tokenizer_config.json") or {}
    limit = facts.size_of(config, "model_max_length", "max_len")
    return limit if limit and 1 < limit < _NO_LIMIT else None


def read_prompts(source: ModelSource) -> dict[str, str]:
    """The saved prompts by name, such as `query`. A model that saves only empty ones has none."""
    prompts = _saved_prompts(source)
    return prompts if any(prompts.values()) else {}


def _saved_prompts(source: ModelSource) -> dict[str, str]:
    settings = bundle_metadata(source) or source.read_json(MODEL_CONFIG) or {}
    prompts = settings.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(p or "", str) for p in prompts.values()):
        refuse_setting(source, MODEL_CONFIG, "prompts", prompts)
    return {name: prompt or "" for name, prompt in prompts.items()}


def _default_prompt(source: ModelSource) -> str:
    if (name := (source.read_json(MODEL_CONFIG) or {}).get("default_prompt_name")) is None:
        return ""
    prompts = _saved_prompts(source)
    # The library always has these two, empty unless they are saved.
    if not isinstance(name, str) or name not in (*prompts, "query", "document"):
        refuse_setting(source, MODEL_CONFIG, "default_prompt_name", name)
    return prompts.get(name, "")
