"""From hidden states to the outputs: an embedding, or a trained head's logits."""

from __future__ import annotations

from collections.abc import Callable

from safetensors.torch import load_file

from ckpt_run.model.pooling import Module, Pooling
from coreml_export_llm.network.graph import Graph
from coreml_export_llm.network.ops import Value
from coreml_w8a8.encoders.conversion_plan import EncoderPlan
from coreml_w8a8.encoders.families import Head
from coreml_w8a8.encoders.layers import Affine, Layers, norm
from coreml_w8a8.encoders.tokens import Tokens
from manifest_common import ToolError


def outputs(layers: Layers, plan: EncoderPlan, x: Value, tokens: Tokens) -> list[Value]:
    """One value for each of the plan's outputs, from `x` [1, S, hidden]."""
    g, model = layers.g, layers.streamed.model
    if plan.task == "embed" or plan.family is None:
        return [g.squeeze(x=_embedding(layers, plan.pooling, x, tokens), axes=[1])]
    if plan.task == "classify-tokens":
        return [_head(layers, plan.family.token_classifier, x)]
    if plan.task == "classify":
        modern = model.config.model_type == "modernbert"
        pooled = _pool(g, x, model.config.classifier_pooling if modern else "cls", tokens)
        return [g.squeeze(x=_head(layers, plan.family.classifier, pooled), axes=[1])]
    if (labels := model.config.num_labels) != 2:
        raise ToolError(f"the head gives {labels} scores for each token, not a start and an end")
    ends = g.split(x=_head(layers, plan.family.answerer, x), split_sizes=[1, 1], axis=-1)
    return [g.add(x=g.squeeze(x=end, axes=[2]), y=tokens.penalty) for end in ends]


def _head(layers: Layers, head: Head, x: Value) -> Value:
    g, model = layers.g, layers.streamed.model
    for path, activation in head:
        module = model.get_submodule(path.format(base=model.base_model_prefix))
        name = path.removeprefix("{base}.").replace(".", "_")
        x = layers.linear(x, module, name) if module.weight.ndim == 2 else norm(g, x, module, name)
        if activation:
            x = g.activate(x, activation.format_map(vars(model.config)))
    return x


def _embedding(layers: Layers, pooling: Pooling, x: Value, tokens: Tokens) -> Value:
    g = layers.g
    parts = [_pool(g, x, mode, tokens) for mode in pooling.modes]
    x = parts[0] if len(parts) == 1 else g.concat(values=tuple(parts), axis=-1)
    for index, module in enumerate(pooling.modules[1:]):
        x = _MODULES[module.kind](layers, x, module, f"{module.kind.lower()}_{index}")
    if pooling.width and pooling.width < x.shape[-1]:
        x = g.cut(x, -1, 0, pooling.width)
    return x


def _pool(g: Graph, x: Value, mode: str, tokens: Tokens) -> Value:
    """[1, S, hidden] to [1, 1, hidden]."""
    if mode == "max":
        penalty = g.expand_dims(x=tokens.penalty, axes=[2])
        return g.reduce_max(x=g.add(x=x, y=penalty), axes=[1], keep_dims=True)
    if mode == "cls":
        return g.cut(x, 1, 0, 1)
    if mode == "lasttoken":
        last = g.reduce_max(x=g.mul(x=tokens.positions, y=tokens.real), axes=[1], keep_dims=False)
        return g.gather(x=x, indices=last, axis=1)
    weights, least = tokens.mask, 1.0
    if mode == "weightedmean":  # by rank, in units that keep their sum inside float16
        least = 1 / tokens.longest
        ranks = g.cast(x=g.add(x=tokens.positions, y=1), dtype="fp16")
        weights = g.mul(x=weights, y=g.mul(x=ranks, y=least))
    total = g.maximum(x=g.reduce_sum(x=weights, axes=[1], keep_dims=True), y=least)
    total = g.sqrt(x=total) if mode == "mean_sqrt_len_tokens" else total
    return g.matmul(x=g.expand_dims(x=g.real_div(x=weights, y=total), axes=[1]), y=x)


def _stored(module: Module, prefix: str) -> Affine:
    tensors = load_file(str(module.weights))
    return Affine(tensors[f"{prefix}.weight"], tensors.get(f"{prefix}.bias"))


def _dense(layers: Layers, x: Value, module: Module, name: str) -> Value:
    g = layers.g
    activation = module.config.get("activation_function", "Tanh").rpartition(".")[2].lower()
    y = layers.linear(x, _stored(module, "linear"), name)
    if activation != "identity":
        y = g.activate(y, activation)
    if not module.config.get("use_residual"):
        return y
    if x.shape != y.shape:
        x = layers.linear(x, _stored(module, "residual"), f"{name}_residual")
    return g.add(x=y, y=x)


def _normalize(layers: Layers, x: Value, module: Module, name: str) -> Value:
    g = layers.g
    # Dividing by the largest element first keeps the sum of squares inside float16.
    largest = g.reduce_max(x=g.abs(x=x), axes=[-1], keep_dims=True)
    x = g.real_div(x=x, y=g.maximum(x=largest, y=1e-4))
    length = g.reduce_l2_norm(x=x, axes=[-1], keep_dims=True)
    return g.real_div(x=x, y=g.maximum(x=length, y=1e-4))


_MODULES: dict[str, Callable[[Layers, Value, Module, str], Value]] = {
    "Dense": _dense,
    "LayerNorm": lambda layers, x, module, name: norm(layers.g, x, _stored(module, "norm"), name),
    "Normalize": _normalize,
    "Dropout": lambda layers, x, module, name: x,
}
