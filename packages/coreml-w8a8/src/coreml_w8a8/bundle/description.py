"""What a caller must know of an encoder, for `metadata.json` and for the package's own metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ckpt_run.measuring.tags import read_tags
from ckpt_run.model.scores import read_activation
from ckpt_run.model.searching import read_similarity
from coreml_run.mlpackage import metadata as keys
from coreml_w8a8.encoders.conversion_plan import EncoderPlan
from manifest_common import ToolError

if TYPE_CHECKING:
    from ckpt_run.tokenizer.framing import Frame
    from ckpt_run.tokenizer.loading import ModelTokenizer


def describe(plan: EncoderPlan, config: Any, tokenizer: ModelTokenizer | None) -> dict[str, Any]:
    """`config` is the model's, as transformers reads it."""
    pad, activation = config.pad_token_id, None
    if plan.task == "classify":
        activation = read_activation(plan.checkpoint.source, config.num_labels)
    return {
        "architecture": config.model_type,
        "interface": "encoder",
        "task": plan.task,
        "target": plan.target,
        "weights": plan.carried.kind,
        "minimum_os": plan.minimum_os,
        "sequence_length": plan.lengths[-1],
        "sequence_lengths": list(plan.lengths),
        "input_names": list(plan.input_names),
        "output_name": plan.output_names[0],
        "output_names": list(plan.output_names),
        "vocab_size": config.vocab_size,
        # Padding is masked, so any id does in place of none.
        "pad_token_id": pad if type(pad) is int and pad >= 0 else 0,
        "truncation_side": tokenizer.truncation_side if tokenizer else "right",
        "special_tokens": _special_tokens(tokenizer) if tokenizer else None,
        "lower_case": plan.text.lower_case,
        "prompt": plan.text.prompt,
        "prompts": plan.prompts,
        "labels": _labels(config) if plan.task.startswith("classify") else None,
        "problem_type": config.problem_type if plan.task == "classify" else None,
        "activation": activation,
    }


def describe_embedding(plan: EncoderPlan, width: int) -> dict[str, Any]:
    kinds = [module.kind for module in plan.pooling.modules if module.kind != "Dropout"]
    return {
        "embedding_width": width,
        # `truncate_dim` cuts after the norm.
        "normalized": kinds[-1] == "Normalize" and plan.pooling.width is None,
        "similarity": read_similarity(plan.checkpoint.source),
    }


def for_clients(described: Mapping[str, Any], tokenizer: ModelTokenizer) -> dict[str, Any]:
    """What `coreml-run predict` works out by itself, so that an app need not."""
    frames = {"single": tokenizer.single, "pair": tokenizer.pair}
    facts: dict[str, Any] = {
        "token_types": {key: _types(f, tokenizer.makes_type_ids) for key, f in frames.items()}
    }
    if described["task"] == "classify-tokens":
        tags = {label: asdict(tag) for label, tag in read_tags(described["labels"]).items()}
        facts["tags"] = [tags.get(label) for label in described["labels"]]
    return facts


def _types(frame: Frame, typed: bool) -> list[int]:
    """In a row's order: one for each special token, and one for each text."""
    types = list(frame.special_types[0])
    for text, after in zip(frame.text_types, frame.special_types[1:], strict=True):
        types += [text, *after]
    return types if typed else [0] * len(types)


def package_metadata(
    described: Mapping[str, Any], fingerprint: str | None, hub_id: str | None
) -> dict[str, str]:
    """What the package says of itself, with or without a bundle around it."""

    def encoded(key: str) -> str | None:
        return json.dumps(described[key]) if described[key] else None

    similarity = described.get("similarity")
    entries = {
        keys.INTERFACE: described["interface"],
        keys.TASK: described["task"],
        keys.TOKENIZER: fingerprint,
        keys.VOCAB_SIZE: described["vocab_size"],
        keys.PAD_ID: described["pad_token_id"],
        keys.LABELS: encoded("labels"),
        keys.PROBLEM_TYPE: described["problem_type"],
        keys.ACTIVATION: described["activation"],
        keys.SPECIAL_TOKENS: encoded("special_tokens"),
        keys.TRUNCATION_SIDE: "left" if described["truncation_side"] == "left" else None,
        keys.PROMPT: described["prompt"] or None,
        keys.PROMPTS: encoded("prompts"),
        keys.LOWER_CASE: encoded("lower_case"),
        keys.SIMILARITY: None if similarity == "cosine" else similarity,
        "co.huggingface.exporters.name": hub_id,
    }
    return {name: str(value) for name, value in entries.items() if value is not None}


def _special_tokens(tokenizer: ModelTokenizer) -> dict[str, Any]:
    return {
        "single": tokenizer.single.specials,
        "pair": tokenizer.pair.specials,
        "types": tokenizer.pair.text_types,
    }


def _labels(config: Any) -> list[str]:
    if sorted(config.id2label) != list(range(config.num_labels)):
        raise ToolError("id2label in config.json must number the labels from 0, without a gap")
    return [str(name) for _, name in sorted(config.id2label.items())]
