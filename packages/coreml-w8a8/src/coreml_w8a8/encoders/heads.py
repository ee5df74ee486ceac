"""From hidden states to the outputs: an embedding, or a trained head's logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from safetensors.torch import load_file

from ckpt_run.model.pooling import Module, Pooling
from coreml_w8a8.encoders.conversion_plan import EncoderPlan
from coreml_w8a8.encoders.families import Head
from coreml_w8a8.encoders.layers import Affine, Var, activate, linear, norm
from coreml_w8a8.encoders.tokens import Tokens
from manifest_common import ToolError


def outputs(plan: EncoderPlan, model: Any, x: Var, tokens: Tokens) -> list[Var]:
    """One value for each of the plan's outputs, from `x` [1, S, hidden]."""
    if plan.task == "embed" or plan.family is None:
        return [_embedding(plan.pooling, x, tokens)]
    if plan.task == "classify-tokens":
        return [_head(plan.family.token_classifier, model, x)]
    if plan.task == "classify":
        modern = model.config.model_type == "modernbert"
        pooled = _pool(x, model.config.classifier_pooling if modern else "cls", tokens)
        return [_head(plan.family.classifier, model, pooled)]
    if (labels := model.config.num_labels) != 2:
        raise ToolError(f"the head gives {labels} scores for each token, not a start and an end")
    ends = mb.split(x=_head(plan.family.answerer, model, x), num_splits=2, axis=-1)
    return [mb.add(x=mb.squeeze(x=end, axes=[2]), y=tokens.penalty) for end in ends]


def _head(head: Head, model: Any, x: Var) -> Var:
    for path, activation in head:
        module = model.get_submodule(path.format(base=model.base_model_prefix))
        name = path.removeprefix("{base}.").replace(".", "_")
        x = (linear if module.weight.ndim == 2 else norm)(x, module, name)
        x = activate(x, activation and activation.format_map(vars(model.config)))
    return x


def _embedding(pooling: Pooling, x: Var, tokens: Tokens) -> Var:
    parts = [_pool(x, mode, tokens) for mode in pooling.modes]
    x = parts[0] if len(parts) == 1 else mb.concat(values=parts, axis=-1)
    for index, module in enumerate(pooling.modules[1:]):
        x = _MODULES[module.kind](x, module, f"{module.kind.lower()}_{index}")
    if pooling.width and pooling.width < x.shape[1]:
        x = mb.slice_by_index(x=x, begin=[0, 0], end=[1, pooling.width])
    return x


def _pool(x: Var, mode: str, tokens: Tokens) -> Var:
    """[1, S, hidden] to [1, hidden]."""
    hidden = x.shape[-1]
    if mode == "max":
        penalty = mb.expand_dims(x=tokens.penalty, axes=[2])
        return mb.reduce_max(x=mb.add(x=x, y=penalty), axes=[1])
    if mode == "cls":
        pooled = mb.slice_by_size(x=x, begin=[0, 0, 0], size=[1, 1, hidden])
    elif mode == "lasttoken":
        last = mb.reduce_max(x=mb.mul(x=tokens.positions, y=tokens.real), axes=[1])
        pooled = mb.gather(x=x, indices=last, axis=1)
    else:
        weights, least = tokens.mask, np.float16(1)
        if mode == "weightedmean":  # by rank, in units that keep their sum inside float16
            least = np.float16(1 / tokens.longest)
            ranks = mb.cast(x=mb.add(x=tokens.positions, y=np.int32(1)), dtype="fp16")
            weights = mb.mul(x=weights, y=mb.mul(x=ranks, y=least))
        total = mb.maximum(x=mb.reduce_sum(x=weights, axes=[1], keep_dims=True), y=least)
        total = mb.sqrt(x=total) if mode == "mean_sqrt_len_tokens" else total
        pooled = mb.matmul(x=mb.expand_dims(x=mb.real_div(x=weights, y=total), axes=[1]), y=x)
    return mb.reshape(x=pooled, shape=[1, hidden])


def _stored(module: Module, prefix: str) -> Affine:
    tensors = load_file(str(module.weights))
    return Affine(tensors[f"{prefix}.weight"], tensors.get(f"{prefix}.bias"))


def _dense(x: Var, module: Module, name: str) -> Var:
    activation = module.config.get("activation_function", "Tanh").rpartition(".")[2].lower()
    y = linear(x, _stored(module, "linear"), name)
    y = activate(y, None if activation == "identity" else activation)
    if not module.config.get("use_residual"):
        return y
    if x.shape != y.shape:
        x = linear(x, _stored(module, "residual"), f"{name}_residual")
    return mb.add(x=y, y=x)


def _normalize(x: Var, module: Module, name: str) -> Var:
    # Dividing by the largest element first keeps the sum of squares inside float16.
    largest = mb.reduce_max(x=mb.abs(x=x), axes=[-1], keep_dims=True)
    x = mb.real_div(x=x, y=mb.maximum(x=largest, y=np.float16(1e-4)))
    length = mb.reduce_l2_norm(x=x, axes=[-1], keep_dims=True)
    return mb.real_div(x=x, y=mb.maximum(x=length, y=np.float16(1e-4)), name=name)


_MODULES: dict[str, Callable[[Var, Module, str], Var]] = {
    "Dense": _dense,
    "LayerNorm": lambda x, module, name: norm(x, _stored(module, "norm"), name),
    "Normalize": _normalize,
    "Dropout": lambda x, module, name: x,
}
