"""What `coreml-w8a8 convert` stores of an encoder, beside its quantized matrices.

tests-integration/test_encoder_budgets.py holds it to this, for every family.
"""

import math
from collections.abc import Iterable
from typing import Any

from safetensors import safe_open
from torch import nn

from ckpt_run.model import facts
from ckpt_run.model.pooling import Pooling, read_pooling
from ckpt_run.model.text_settings import DEFAULT_LENGTH, default_length
from ckpt_run.running.skeleton import Skeleton
from manifest_common import Checkpoint
from manifest_common.model.headers import TensorSpec

_LONGEST_DEFAULT = 2048  # `convert` takes no saved length past this unasked


def usual_length(checkpoint: Checkpoint) -> int:
    """The longest `--seq-len` that a budget covers unless it is told."""
    length = min(max(default_length(checkpoint.source), DEFAULT_LENGTH), _LONGEST_DEFAULT)
    return min(length, facts.positions(checkpoint.require_config()) or length)


def uses_of_a_layer(config: Any) -> int:
    """ALBERT runs each again and again, with new ops, biases and norms."""
    return math.ceil(config.num_hidden_layers / getattr(config, "num_hidden_groups", math.inf)) or 1


def float_values(
    skeleton: Skeleton, checkpoint: Checkpoint, copied: Iterable[TensorSpec], length: int
) -> int:
    """How many the package holds in float16, rotary tables aside."""
    model, config = skeleton.model, skeleton.model.config
    values = 0
    for spec in copied:
        name = skeleton.target(spec.name) or ""
        if len(spec.shape) == 1 or (name.startswith("pooler.") and model is model.base_model):
            continue
        if name.endswith("position_embeddings.weight"):
            before = 1 + (config.pad_token_id or 0)  # RoBERTa counts from there
            values += min(spec.shape[0], before + length) * spec.shape[1]
        elif name.endswith("rel_embeddings.weight"):  # each layer's keys and queries for them
            distances = min(spec.shape[0], 2 * length)
            values += 2 * config.num_hidden_layers * distances * spec.shape[1] + 4 * length
        elif name.endswith("relative_attention_bias.weight"):
            values += 2 * length * spec.shape[1]
        else:
            values += spec.numel
    return values + uses_of_a_layer(config) * _vectors(model) + _after_pooling(checkpoint)


def _vectors(model: nn.Module) -> int:
    """A bias for each product and two vectors for each norm, whether the model has them or not."""
    values = 0
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d):
            values += len(module.weight)
        elif "Norm" in type(module).__name__:
            values += 2 * module.get_parameter("weight").numel()
    return values


def _after_pooling(checkpoint: Checkpoint) -> int:
    values = 0
    for module in (read_pooling(checkpoint.source) or Pooling()).modules:
        if module.weights:
            with safe_open(module.weights, "pt") as file:
                shapes = [file.get_slice(key).get_shape() for key in file.keys()]  # noqa: SIM118
            values += sum(math.prod(shape) + shape[0] for shape in shapes)
    return values
