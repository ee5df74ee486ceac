"""What a `config.json` says about a model's text part, whatever its family calls each field."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from manifest_common.model.config import DEPTH_FIELDS as DEPTH_FIELDS
from manifest_common.model.config import TEXT_CONFIGS as TEXT_CONFIGS
from manifest_common.model.config import text_config as text_config

Config = Mapping[str, Any]
HeadTask = Literal["answer", "classify", "classify-tokens"]

# What transformers' classes assume, as data, since importing them takes seconds and PyTorch.
CLASS_DEFAULTS = Path(__file__).with_name("class_defaults.json")
FIRST_IDS = 4  # most classes take their special tokens from these, and the table lists the others
POSITION_FIELDS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "max_seq_length", "seq_length",
    "max_sequence_length", "n_ctx", "max_target_positions", "context_length", "model_max_length",
)  # fmt: skip
_SIZES = (
    DEPTH_FIELDS,
    ("vocab_size", "n_words"),
    ("vocab_size_per_layer_input",),
    ("type_vocab_size",),
)
# These number their positions on from the padding id.
_AFTER_PADDING = (
    "camembert", "data2vec-text", "ibert", "longformer", "luke", "mpnet", "roberta",
    "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod",
)  # fmt: skip
_HEADS: dict[str, HeadTask] = {
    "ForQuestionAnswering": "answer",
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "classify-tokens",
}
_UNKNOWN = 10**9  # transformers writes 1e30 for a length that it does not know


def size_of(config: Config, *names: str) -> int | None:
    """The first of these fields that holds an integer."""
    return next((config[name] for name in names if type(config.get(name)) is int), None)


def head_task(class_name: str) -> HeadTask | None:
    """What the trained head of a class of transformers is for."""
    return next((task for ending, task in _HEADS.items() if class_name.endswith(ending)), None)


@functools.cache
def _table() -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = json.loads(CLASS_DEFAULTS.read_bytes())
    return table


def class_defaults(config: Config) -> Config:
    """What the class of this config, or of this part of one, assumes for a field left out."""
    return _table().get(str(config.get("model_type")), {})


def with_class_sizes(config: Config) -> dict[str, Any]:
    """The config with the text model's type and sizes stated, where it leaves them to its class."""
    if isinstance(text := config.get("text_config"), dict):
        if "model_type" not in text and (usual := class_defaults(config).get("text_config")):
            text = {"model_type": usual, **text}
        return {**config, "text_config": with_class_sizes(text)}
    defaults, stated = class_defaults(config), dict(config)
    for synonyms in _SIZES:
        if config.keys().isdisjoint(synonyms):
            stated |= {name: defaults[name] for name in synonyms if name in defaults}
    return stated


def text_sizes(config: Config) -> Config:
    """The language model's part of a config, with the sizes that its class would fill in."""
    return text_config(with_class_sizes(config))


def depth(config: Config) -> int | None:
    return size_of(text_sizes(config), *DEPTH_FIELDS)


def vocabulary(config: Config) -> int | None:
    return size_of(text_sizes(config), "vocab_size") or size_of(config, "vocab_size")


def positions(config: Config) -> int | None:
    """The most tokens that a row may have. A tokenizer's config can be asked too."""
    text = text_sizes(config)
    assumed = {**class_defaults(text), **text}
    for part in (text, config, assumed):
        for name in POSITION_FIELDS:
            if (limit := size_of(part, name)) and 0 < limit < _UNKNOWN:
                if part.get("model_type") not in _AFTER_PADDING:
                    return limit
                pad = None if part["model_type"] == "mpnet" else size_of(part, "pad_token_id")
                return limit - (1 if pad is None else pad) - 1
    return None
