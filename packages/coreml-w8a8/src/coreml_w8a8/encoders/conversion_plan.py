"""Decide what to convert, from the config files alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

from coreml_w8a8.encoders.families import ACTIVATIONS, Family, family_of
from manifest_common import ToolError, UsageError
from manifest_common.model import facts
from manifest_common.model.pooling import Pooling, read_pooling
from manifest_common.model.source import ModelSource
from manifest_common.terminal import console

Task = Literal["classify", "classify-tokens", "embed"]

DEFAULT_SEQ_LEN = 128
_TASKS: dict[str, Task] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "classify-tokens",
}


@dataclass(frozen=True)
class EncoderPlan:
    family: Family
    task: Task
    seq_len: int
    activation: str
    token_types: int
    pooling: Pooling

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("input_ids", "attention_mask", "token_type_ids")[: 3 if self.token_types > 1 else 2]

    @property
    def output_name(self) -> str:
        return "embedding" if self.task == "embed" else "logits"


def plan_encoder(source: ModelSource, task: Task | None, seq_len: int | None) -> EncoderPlan:
    if task is not None and task not in get_args(Task):
        raise UsageError(f"--task must be one of {', '.join(get_args(Task))}")
    if (config := source.read_json("config.json")) is None:
        raise ToolError(f"{source.name} has no config.json; give the whole model folder")
    family = family_of(config.get("model_type"))
    activation = config.get(family.activation_field, "gelu")
    unsupported = {
        family.activation_field: activation not in ACTIVATIONS,
        "position_embedding_type": config.get("position_embedding_type") not in (None, "absolute"),
        "is_decoder": config.get("is_decoder"),
        "add_cross_attention": config.get("add_cross_attention"),
        "pruned_heads": config.get("pruned_heads"),
        "quantization_config": config.get("quantization_config"),
    }
    for field, found in unsupported.items():
        if found:
            raise ToolError(f"{source.name}: {field}={config[field]!r:.60} is not supported")

    pooling = read_pooling(source) if task in (None, "embed") else None
    task = task or ("embed" if pooling else _infer_task(config, source.name))
    if task == "embed" and pooling is None:
        console.note(f"{source.name} has no pooling config; using the mean of the tokens")
    default_types = 0 if config["model_type"] in ("distilbert", "mpnet") else 2
    return EncoderPlan(
        family,
        task,
        _length(config, seq_len, source.name),
        activation,
        config.get("type_vocab_size", default_types) if default_types else 0,
        pooling or Pooling(),
    )


def _infer_task(config: dict[str, Any], name: str) -> Task:
    architecture = str((config.get("architectures") or ["Model"])[0])
    for suffix, task in _TASKS.items():
        if architecture.endswith(suffix):
            return task
    if "For" not in architecture:
        return "embed"
    raise ToolError(
        f"{name} is a {architecture}, whose head cannot be converted; "
        "pass --task embed to convert the encoder under it"
    )


def _length(config: dict[str, Any], asked: int | None, name: str) -> int:
    limit = facts.positions({"max_position_embeddings": 512, **config}) or 0
    if asked is not None and not 2 <= asked <= limit:
        raise UsageError(f"--seq-len must be between 2 and {limit} for {name}, not {asked}")
    return asked or min(DEFAULT_SEQ_LEN, limit)
