"""Decide what to convert, from the config files and the names of the tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from coreml_w8a8.encoders.families import ACTIVATIONS, Family, family_of
from manifest_common import Checkpoint, ToolError, UsageError, open_checkpoint
from manifest_common.model import facts
from manifest_common.model.pooling import Pooling, read_pooling
from manifest_common.model.source import ModelSource
from manifest_common.model.text_settings import TextSettings, default_length, read_text_settings
from manifest_common.terminal import console

Task = Literal["classify", "classify-tokens", "embed"]

# Every call pays for the whole length, and attention for its square.
LONGEST_DEFAULT = 2048
_TASKS: dict[str, Task] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "classify-tokens",
}
_UNSUPPORTED = ("is_decoder", "add_cross_attention", "pruned_heads", "quantization_config")
_POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens")
# Old buffers, and what pretraining leaves behind.
_SPARE = re.compile(
    r"(\w+\.)?(embeddings\.(position|token_type)_ids|pooler\.dense\.\w+)"
    r"|(cls\.(predictions|seq_relationship)|lm_head|vocab_(transform|layer_norm|projector))\..+"
)
_BODY = re.compile(r"(\w+\.)?(embeddings|encoder|transformer)\..+")


@dataclass(frozen=True)
class EncoderPlan:
    checkpoint: Checkpoint
    family: Family
    task: Task
    drops_heads: bool
    """The user asked for the encoder alone."""
    seq_len: int
    activation: str
    token_types: int
    pooling: Pooling
    text: TextSettings

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("input_ids", "attention_mask", "token_type_ids")[: 3 if self.token_types > 1 else 2]

    @property
    def output_name(self) -> str:
        return "embedding" if self.task == "embed" else "logits"


def plan_encoder(source: ModelSource, asked: Task | None, seq_len: int | None) -> EncoderPlan:
    """Weights are fetched only once the config files are found fit."""
    if asked is not None and asked not in get_args(Task):
        raise UsageError(f"--task must be one of {', '.join(get_args(Task))}")
    config = source.require_config()
    family = family_of(config.get("model_type"))
    activation = config.get(family.activation_field, "gelu")
    default_types = 0 if config["model_type"] in ("distilbert", "mpnet") else 2
    token_types = config.get("type_vocab_size", default_types) if default_types else 0
    pad = config.get("pad_token_id", 1)
    unsupported = {
        **{
            field: not 0 <= config[field] < math.inf
            for field in config
            if _is_amount(config, field)
        },
        "pad_token_id": family.positions_follow_padding
        and (type(pad) is not int or not 0 <= pad < (facts.vocabulary(config) or math.inf)),
        "is_causal": config.get("is_causal") is not None and config["is_causal"] is not False,
        family.activation_field: activation not in tuple(ACTIVATIONS),
        "position_embedding_type": config.get("position_embedding_type") not in (None, "absolute"),
        "type_vocab_size": default_types and (token_types or 0) < 1,
        "auto_map": any(name.startswith("AutoModel") for name in config.get("auto_map") or ()),
        **{field: config.get(field) for field in _UNSUPPORTED},
    }
    for field, found in unsupported.items():
        if found:
            raise ToolError(f"{source.name}: {field}={config.get(field)!r:.60} is not supported")
    text, pooling = read_text_settings(source), read_pooling(source)
    length = _length(source, config, seq_len)

    checkpoint = open_checkpoint(source)
    task = _task(checkpoint, asked, pooled=pooling is not None)
    if asked != "embed":
        checkpoint.require_no_extra_weights()
    if task == "embed" and pooling is None:
        console.note(f"{source.name} has no pooling config; using the mean of the tokens")
    if task != "embed" or pooling is None:
        pooling = Pooling()
    if others := [mode for mode in pooling.modes if mode not in _POOLING_MODES]:
        raise ToolError(
            f"{source.name}: pooling {others[0]} is not supported ({', '.join(_POOLING_MODES)})"
        )
    return EncoderPlan(
        checkpoint, family, task, asked == "embed", length, activation, token_types, pooling, text
    )


def _is_amount(config: dict[str, Any], field: str) -> bool:
    named = re.search(r"dropout|_range$|_eps$|_heads$", field)
    return bool(named) and isinstance(config[field], int | float)


def _task(checkpoint: Checkpoint, asked: Task | None, pooled: bool) -> Task:
    name = checkpoint.source.name
    architecture = (checkpoint.require_config().get("architectures") or ["Model"])[0]
    saved = next((task for end, task in _TASKS.items() if architecture.endswith(end)), None)
    if saved and asked not in (None, "embed", saved):
        raise UsageError(f"{name} is a {architecture}, so its head is for --task {saved}")
    if asked:
        return asked
    # A classifier that was tuned from an embedder may still have that one's modules beside it.
    if saved and (not pooled or any(key.startswith("classifier.") for key in checkpoint.tensors)):
        if pooled:
            console.note(
                f"converting the {architecture}; --task embed follows modules.json instead"
            )
        return saved
    if pooled or "For" not in architecture:
        return "embed"
    raise ToolError(
        f"{name} is a {architecture}, whose head cannot be converted; "
        "pass --task embed to convert the encoder under it"
    )


def _length(source: ModelSource, config: dict[str, Any], asked: int | None) -> int:
    limit = facts.positions({"max_position_embeddings": 512, **config}) or 0
    if limit < 2:
        raise ToolError(f"{source.name}: max_position_embeddings leaves no room for two tokens")
    if asked is not None and not 2 <= asked <= limit:
        raise UsageError(f"--seq-len must be between 2 and {limit} for {source.name}, not {asked}")
    length = asked or min(default_length(source), limit)
    if not asked and length > LONGEST_DEFAULT:
        raise UsageError(
            f"{source.name} has a max_seq_length of {length:,}, and a package computes all its "
            "positions in every call; give --seq-len with the length that your texts need"
        )
    return length


def require_all_used(plan: EncoderPlan, target: Callable[[str], str | None]) -> None:
    """Refuse a stored tensor that the package would lack. `target` says where each one loads."""
    name = plan.checkpoint.source.name
    seen: dict[str, str] = {}
    for key in plan.checkpoint.tensors:
        if (loaded := target(key)) and seen.setdefault(loaded, key) != key:
            raise ToolError(f"{name} holds {loaded} twice, as {seen[loaded]} and {key}; remove one")
        if loaded or _SPARE.fullmatch(key):
            continue
        if _BODY.fullmatch(key):
            raise ToolError(
                f"{name} holds {key}, which config.json has no place for; "
                "correct the config, or remove the tensor"
            )
        if not plan.drops_heads:
            raise ToolError(
                f"{name} holds {key}, a trained head that the package would lack; name the head's "
                "--task, or pass --task embed to convert the encoder without it"
            )
