"""A post-norm transformer encoder, written with the MIL builder.

Ops carry the names of the modules they come from, so `quantize --skip` and the report speak in
names that the user knows.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import coremltools as ct
import numpy as np
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Program, types
from safetensors.torch import load_file

from ckpt_run.running.loading import StreamedModel
from coreml_w8a8.encoders.conversion_plan import EncoderPlan
from coreml_w8a8.encoders.families import ACTIVATIONS
from manifest_common import ToolError
from manifest_common.model.pooling import Module

Var = Any  # A MIL variable; coremltools ships no types.

# Far enough down for softmax to give 0, and near enough that adding a score cannot overflow.
_MASKED = np.float16(-1e4)
_SMALLEST_FLOAT16 = 2.0**-24


def build_program(plan: EncoderPlan, streamed: StreamedModel) -> Any:
    """Write the model as a program for iOS 17."""
    mb.name_count.clear()  # Else unnamed ops are numbered on from the last program built.
    spec = {name: mb.TensorSpec((1, plan.seq_len), types.int32) for name in plan.input_names}
    with Function(spec, opset_version=ct.target.iOS17) as function:
        result = _Encoder(plan, streamed, function.inputs).output()
        function.set_outputs([mb.cast(x=result, dtype="fp32", name=plan.output_name)])
    program = Program()
    program.add_function("main", function)
    return program


def _half(tensor: torch.Tensor, name: str) -> Var:
    values = tensor.detach().to(torch.float16)
    if not values.isfinite().all():
        raise ToolError(f"tensor {name} holds values that float16 cannot represent")
    return mb.const(val=values.contiguous().numpy(), name=name)


def _linear(x: Var, module: Any, name: str, activation: str | None = None) -> Var:
    bias = torch.zeros(len(module.weight)) if module.bias is None else module.bias
    weight = _half(module.weight, f"{name}_weight")
    y = mb.linear(x=x, weight=weight, bias=_half(bias, f"{name}_bias"), name=name)
    if activation is None:
        return y
    op, arguments = ACTIVATIONS[activation]
    return getattr(mb, op)(x=y, name=f"{name}_{op}", **arguments)


def _norm(x: Var, module: Any, name: str) -> Var:
    return mb.layer_norm(
        x=x,
        axes=[-1],
        gamma=_half(module.weight, f"{name}_weight"),
        beta=_half(module.bias, f"{name}_bias"),
        epsilon=np.float16(max(module.eps, _SMALLEST_FLOAT16)),
        name=name,
    )


def _stored(module: Module, prefix: str, **more: float) -> Any:
    tensors = load_file(str(module.weights))
    return SimpleNamespace(
        weight=tensors[f"{prefix}.weight"], bias=tensors.get(f"{prefix}.bias"), **more
    )


def _dense(x: Var, module: Module, name: str) -> Var:
    activation = module.config.get("activation_function", "Tanh").rpartition(".")[2].lower()
    y = _linear(
        x, _stored(module, "linear"), name, None if activation == "identity" else activation
    )
    if not module.config.get("use_residual"):
        return y
    if x.shape != y.shape:
        x = _linear(x, _stored(module, "residual"), f"{name}_residual")
    return mb.add(x=y, y=x)


def _normalize(x: Var, module: Module, name: str) -> Var:
    # Dividing by the largest element first keeps the sum of squares inside float16.
    largest = mb.reduce_max(x=mb.abs(x=x), axes=[-1], keep_dims=True)
    x = mb.real_div(x=x, y=mb.maximum(x=largest, y=np.float16(1e-4)))
    norm = mb.reduce_l2_norm(x=x, axes=[-1], keep_dims=True)
    return mb.real_div(x=x, y=mb.maximum(x=norm, y=np.float16(1e-4)), name=name)


_HEAD_MODULES: dict[str, Callable[[Var, Module, str], Var]] = {
    "Dense": _dense,
    "LayerNorm": lambda x, module, name: _norm(x, _stored(module, "norm", eps=1e-5), name),
    "Normalize": _normalize,
    "Dropout": lambda x, module, name: x,
}


class _Encoder:
    def __init__(self, plan: EncoderPlan, streamed: StreamedModel, inputs: dict[str, Var]) -> None:
        self.plan, self.streamed, self.inputs = plan, streamed, inputs
        self.family, self.model, self.base = plan.family, streamed.model, streamed.body
        self.mask = mb.cast(x=inputs["attention_mask"], dtype="fp16", name="mask")  # [1, S]

    def output(self) -> Var:
        x, bias = self.embed(), self.attention_bias()
        for index, path in enumerate(self.streamed.blocks):
            x = self.layer(x, bias, self.streamed.load(path), f"layer_{index}")  # [1, S, hidden]
        if self.plan.task == "classify-tokens":
            return _linear(x, self.model.classifier, "classifier")
        if self.plan.task == "embed":
            return self.embedding(x)
        x = self.pool(x, "cls")
        for path, activation in self.family.classifier:
            module = self.model.get_submodule(path.format(base=self.model.base_model_prefix))
            x = _linear(x, module, path.removeprefix("{base}.").replace(".", "_"), activation)
        return x

    def embed(self) -> Var:
        tables = self.base.embeddings

        def look_up(name: str, indices: Var, rows: int | None = None) -> Var:
            table = _half(self.streamed.read(getattr(tables, name).weight)[:rows], f"{name}_weight")
            return mb.gather(x=table, indices=indices, axis=0, name=name)

        x = look_up("word_embeddings", self.inputs["input_ids"])
        if "token_type_ids" in self.inputs:
            x = mb.add(x=x, y=look_up("token_type_embeddings", self.inputs["token_type_ids"]))
        elif hasattr(tables, "token_type_embeddings"):
            x = mb.add(x=x, y=_half(tables.token_type_embeddings.weight[0], "token_type"))
        if self.family.positions_follow_padding:
            # Counted on the mask, not on the pad id, so that any id may fill the padding.
            mask = self.inputs["attention_mask"]
            count = mb.mul(x=mb.cumsum(x=mask, axis=1), y=mask)
            indices = mb.add(x=count, y=np.int32(tables.padding_idx))
            rows = self.plan.seq_len + tables.padding_idx + 1
            positions = look_up("position_embeddings", indices, rows)
        else:
            positions = _half(tables.position_embeddings.weight[: self.plan.seq_len], "positions")
        return _norm(mb.add(x=x, y=positions), tables.LayerNorm, "embeddings_norm")

    def penalty(self, shape: list[int]) -> Var:
        """0 at real tokens and a large negative number at padding."""
        padding = mb.sub(x=np.float16(1), y=self.mask)
        return mb.reshape(x=mb.mul(x=padding, y=_MASKED), shape=shape)

    def attention_bias(self) -> Var:
        bias = self.penalty([1, 1, 1, self.plan.seq_len])
        if not self.family.relative_bias:
            return bias
        table = self.base.encoder.compute_position_bias(torch.empty(1, self.plan.seq_len, 1))
        return mb.add(x=bias, y=_half(table, "relative_attention_bias"))  # [1, heads, S, S]

    def layer(self, x: Var, bias: Var, layer: Any, name: str) -> Var:
        family, module = self.family, layer.get_submodule
        length, heads = self.plan.seq_len, self.model.config.num_attention_heads

        def project(path: str, role: str) -> Var:
            y = _linear(x, module(path), f"{name}_{role}")
            y = mb.reshape(x=y, shape=[1, length, heads, y.shape[-1] // heads])
            return mb.transpose(x=y, perm=[0, 2, 1, 3])  # [1, heads, S, head]

        query, key = project(family.query, "query"), project(family.key, "key")
        value = project(family.value, "value")
        # Scaling before the product keeps it inside float16.
        query = mb.mul(x=query, y=np.float16(query.shape[-1] ** -0.5))
        scores = mb.add(x=mb.matmul(x=query, y=key, transpose_y=True), y=bias)
        y = mb.matmul(x=mb.softmax(x=scores, axis=-1), y=value)
        y = mb.transpose(x=y, perm=[0, 2, 1, 3])
        y = mb.reshape(x=y, shape=[1, length, x.shape[-1]], name=f"{name}_attention")
        y = _linear(y, module(family.attention_out), f"{name}_attention_out")
        x = _norm(mb.add(x=x, y=y), module(family.attention_norm), f"{name}_attention_norm")

        y = _linear(x, module(family.mlp_in), f"{name}_mlp_in", self.plan.activation)
        y = _linear(y, module(family.mlp_out), f"{name}_mlp_out")
        return _norm(mb.add(x=x, y=y), module(family.mlp_norm), f"{name}_mlp_norm")

    def embedding(self, x: Var) -> Var:
        pooling = self.plan.pooling
        parts = [self.pool(x, mode) for mode in pooling.modes]
        x = parts[0] if len(parts) == 1 else mb.concat(values=parts, axis=-1)
        for index, module in enumerate(pooling.modules[1:]):
            x = _HEAD_MODULES[module.kind](x, module, f"{module.kind.lower()}_{index}")
        if pooling.width and pooling.width < x.shape[1]:
            x = mb.slice_by_index(x=x, begin=[0, 0], end=[1, pooling.width])
        return x

    def pool(self, x: Var, mode: str) -> Var:
        length, hidden = x.shape[1:]
        if mode == "cls":
            first = mb.slice_by_index(x=x, begin=[0, 0, 0], end=[1, 1, hidden])
            return mb.reshape(x=first, shape=[1, hidden])
        if mode == "max":
            return mb.reduce_max(x=mb.add(x=x, y=self.penalty([1, length, 1])), axes=[1])
        count = mb.reduce_sum(x=self.mask, axes=[1], keep_dims=True)
        count = mb.maximum(x=count, y=np.float16(1))
        weights = mb.real_div(x=self.mask, y=count if mode == "mean" else mb.sqrt(x=count))
        pooled = mb.matmul(x=mb.reshape(x=weights, shape=[1, 1, length]), y=x)
        return mb.reshape(x=pooled, shape=[1, hidden])
