"""What a `config.json` says about a model's text part, whatever its family calls each field."""

from collections.abc import Mapping
from typing import Any, Literal

from manifest_common.model.config import DEPTH_FIELDS as DEPTH_FIELDS
from manifest_common.model.config import TEXT_CONFIGS as TEXT_CONFIGS
from manifest_common.model.config import text_config as text_config

Config = Mapping[str, Any]
HeadTask = Literal["answer", "classify", "classify-tokens"]

POSITION_FIELDS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "max_seq_length", "seq_length",
    "max_sequence_length", "n_ctx", "max_target_positions", "context_length", "model_max_length",
)  # fmt: skip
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


def depth(config: Config) -> int | None:
    return size_of(text_config(config), *DEPTH_FIELDS)


def vocabulary(config: Config) -> int | None:
    return size_of(text_config(config), "vocab_size") or size_of(config, "vocab_size")


def positions(config: Config) -> int | None:
    """The most tokens that a row may have. A tokenizer's config can be asked too."""
    for part in (text_config(config), config):
        for name in POSITION_FIELDS:
            if (limit := size_of(part, name)) and 0 < limit < _UNKNOWN:
                if part.get("model_type") not in _AFTER_PADDING:
                    return limit
                pad = None if part["model_type"] == "mpnet" else size_of(part, "pad_token_id")
                return limit - (1 if pad is None else pad) - 1
    return None
