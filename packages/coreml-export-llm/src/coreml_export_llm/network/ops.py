"""The MIL ops that a network may use, under MIL's names. An input that is None is left out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Literal

from ckpt_run.format.tiered_values import hadamard

Value = Any  # a MIL variable, a numpy array, a number, or a weight that is still in its file


class Ops(ABC):
    @abstractmethod
    def op(self, kind: str, /, name: str | None = None, **inputs: Any) -> Value:
        """Apply one op. A list is one constant, and a tuple is several values."""

    # Of each element

    def abs(self, x: Value) -> Value:
        return self.op("abs", x=x)

    def exp(self, x: Value) -> Value:
        return self.op("exp", x=x)

    def relu(self, x: Value) -> Value:
        return self.op("relu", x=x)

    def sigmoid(self, x: Value) -> Value:
        return self.op("sigmoid", x=x)

    def silu(self, x: Value) -> Value:
        return self.op("silu", x=x)

    def softplus(self, x: Value) -> Value:
        return self.op("softplus", x=x)

    def sqrt(self, x: Value) -> Value:
        return self.op("sqrt", x=x)

    def tanh(self, x: Value) -> Value:
        return self.op("tanh", x=x)

    def gelu(self, x: Value, mode: Literal["EXACT", "TANH_APPROXIMATION"]) -> Value:
        return self.op("gelu", x=x, mode=mode)

    def cast(
        self, x: Value, dtype: Literal["fp16", "fp32", "int32"], name: str | None = None
    ) -> Value:
        return self.op("cast", name, x=x, dtype=dtype)

    # Of two or three values, broadcast

    def add(self, x: Value, y: Value) -> Value:
        return self.op("add", x=x, y=y)

    def sub(self, x: Value, y: Value) -> Value:
        return self.op("sub", x=x, y=y)

    def mul(self, x: Value, y: Value) -> Value:
        return self.op("mul", x=x, y=y)

    def real_div(self, x: Value, y: Value) -> Value:
        return self.op("real_div", x=x, y=y)

    def maximum(self, x: Value, y: Value) -> Value:
        return self.op("maximum", x=x, y=y)

    def minimum(self, x: Value, y: Value) -> Value:
        return self.op("minimum", x=x, y=y)

    def greater(self, x: Value, y: Value) -> Value:
        return self.op("greater", x=x, y=y)

    def greater_equal(self, x: Value, y: Value) -> Value:
        return self.op("greater_equal", x=x, y=y)

    def less(self, x: Value, y: Value) -> Value:
        return self.op("less", x=x, y=y)

    def logical_and(self, x: Value, y: Value) -> Value:
        return self.op("logical_and", x=x, y=y)

    def select(self, cond: Value, a: Value, b: Value) -> Value:
        return self.op("select", cond=cond, a=a, b=b)

    # Along axes

    def reduce_l2_norm(self, x: Value, axes: list[int], keep_dims: bool) -> Value:
        return self.op("reduce_l2_norm", x=x, axes=axes, keep_dims=keep_dims)

    def reduce_max(self, x: Value, axes: list[int], keep_dims: bool) -> Value:
        return self.op("reduce_max", x=x, axes=axes, keep_dims=keep_dims)

    def reduce_sum(self, x: Value, axes: list[int], keep_dims: bool) -> Value:
        return self.op("reduce_sum", x=x, axes=axes, keep_dims=keep_dims)

    def cumsum(self, x: Value, axis: int, exclusive: bool | None = None) -> Value:
        return self.op("cumsum", x=x, axis=axis, exclusive=exclusive)

    def softmax(self, x: Value, axis: int) -> Value:
        return self.op("softmax", x=x, axis=axis)

    def layer_norm(
        self,
        x: Value,
        axes: list[int],
        gamma: Value,
        beta: Value | None,
        epsilon: float,
        name: str | None = None,
    ) -> Value:
        return self.op("layer_norm", name, x=x, axes=axes, gamma=gamma, beta=beta, epsilon=epsilon)

    # Products

    def linear(
        self, x: Value, weight: Value, bias: Value | None = None, name: str | None = None
    ) -> Value:
        return self.op("linear", name, x=x, weight=weight, bias=bias)

    def matmul(
        self, x: Value, y: Value, transpose_x: bool | None = None, transpose_y: bool | None = None
    ) -> Value:
        return self.op("matmul", x=x, y=y, transpose_x=transpose_x, transpose_y=transpose_y)

    def conv(
        self,
        x: Value,
        weight: Value,
        groups: int,
        bias: Value | None = None,
        pad_type: Literal["same", "valid"] | None = None,
        name: str | None = None,
    ) -> Value:
        return self.op(
            "conv", name, x=x, weight=weight, groups=groups, bias=bias, pad_type=pad_type
        )

    def scaled_dot_product_attention(
        self, query: Value, key: Value, value: Value, attn_mask: Value
    ) -> Value:
        return self.op(
            "scaled_dot_product_attention", query=query, key=key, value=value, attn_mask=attn_mask
        )

    # Shapes

    def shape(self, x: Value) -> Value:
        return self.op("shape", x=x)

    def reshape(self, x: Value, shape: list[int]) -> Value:
        return self.op("reshape", x=x, shape=shape)

    def expand_dims(self, x: Value, axes: list[int]) -> Value:
        return self.op("expand_dims", x=x, axes=axes)

    def squeeze(self, x: Value, axes: list[int] | None = None) -> Value:
        return self.op("squeeze", x=x, axes=axes)

    def transpose(self, x: Value, perm: list[int]) -> Value:
        return self.op("transpose", x=x, perm=perm)

    def tile(self, x: Value, reps: list[int]) -> Value:
        return self.op("tile", x=x, reps=reps)

    def pad(self, x: Value, pad: list[int], constant_val: float) -> Value:
        return self.op("pad", x=x, pad=pad, constant_val=constant_val)

    def concat(self, values: tuple[Value, ...], axis: int) -> Value:
        return self.op("concat", values=values, axis=axis)

    def split(self, x: Value, split_sizes: list[int], axis: int) -> list[Value]:
        return list(self.op("split", x=x, split_sizes=split_sizes, axis=axis))

    # Indices

    def fill(self, shape: list[int], value: float) -> Value:
        return self.op("fill", shape=shape, value=value)

    def range_1d(self, start: Value, end: Value, step: int) -> Value:
        return self.op("range_1d", start=start, end=end, step=step)

    def gather(self, x: Value, indices: Value, axis: int, name: str | None = None) -> Value:
        return self.op("gather", name, x=x, indices=indices, axis=axis)

    def gather_along_axis(self, x: Value, indices: Value, axis: int) -> Value:
        return self.op("gather_along_axis", x=x, indices=indices, axis=axis)

    def slice_by_index(
        self,
        x: Value,
        begin: Value,
        end: Value,
        end_mask: list[bool] | None = None,
        stride: list[int] | None = None,
        squeeze_mask: list[bool] | None = None,
    ) -> Value:
        return self.op(
            "slice_by_index",
            x=x,
            begin=begin,
            end=end,
            end_mask=end_mask,
            stride=stride,
            squeeze_mask=squeeze_mask,
        )

    def slice_update(
        self,
        x: Value,
        update: Value,
        begin: Value,
        end: Value,
        squeeze_mask: list[bool] | None = None,
    ) -> Value:
        return self.op(
            "slice_update", x=x, update=update, begin=begin, end=end, squeeze_mask=squeeze_mask
        )

    # States

    def read_state(self, input: Value) -> Value:
        return self.op("read_state", input=input)

    def coreml_update_state(self, state: Value, value: Value) -> Value:
        return self.op("coreml_update_state", state=state, value=value)

    def rotated(self, x: Value, size: int) -> Value:
        """Each run of ``size`` values times Hadamard's matrix, which is symmetric.

        MIL has no op for it, and the best way to write it depends on the layout.
        """
        if size == 1:
            return x
        runs = self.reshape(x=x, shape=[1, -1, size])
        # Left out, each flag would be a constant of its own in every layer.
        runs = self.matmul(x=runs, y=hadamard(size), transpose_x=False, transpose_y=False)
        return self.reshape(x=runs, shape=[1, -1, x.shape[-1]])
