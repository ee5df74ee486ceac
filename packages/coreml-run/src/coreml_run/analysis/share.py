"""Counting a graph's multiply-adds, and how many of them have int8 on both sides."""

from __future__ import annotations

import math
from dataclasses import dataclass

from coreml_run.feeding.tokens import takes_tokens, token_layout
from coreml_run.mlpackage.graph import Constant, Function, Op
from coreml_run.mlpackage.package import PackageLike, open_package

_PRODUCTS = ("linear", "conv", "conv_transpose")
_EIGHT_BITS = ("int8", "uint8")
_REARRANGING = ("reshape", "transpose", "expand_dims", "squeeze", "identity")
# For each op that turns integers into floats, the parameter that holds the integers.
_DEQUANTIZERS = {
    "dequantize": "input",
    "constexpr_affine_dequantize": "quantized_data",
    "constexpr_blockwise_shift_scale": "data",
}


@dataclass(frozen=True)
class Product:
    """An op that multiplies by weights."""

    op: Op
    count: int
    """Its multiply-adds, at an encoder's longest length. Any other unknown dimension is 1."""
    int8: bool
    is_head: bool
    """It is a language model's output projection."""


def int8_share(package: PackageLike, function: str | None = None) -> float:
    """The fraction of multiply-adds with both operands int8, a language model's head aside."""
    products = [product for product in multiply_adds(package, function) if not product.is_head]
    total = sum(product.count for product in products)
    return sum(product.count for product in products if product.int8) / total if total else 0.0


def multiply_adds(package: PackageLike, function: str | None = None) -> list[Product]:
    """Each `linear` and each convolution."""
    package = open_package(package)
    graph = package.function(function)
    heads: set[Op] = set()
    tokens = 1
    if takes_tokens(package, function):
        layout = token_layout(package, function)
        heads = _last_products(graph, layout.output) if layout.is_language_model else heads
        if layout.features["ids"].shapes and not layout.is_language_model:
            # Else a layer after the pooling would weigh as much as the others.
            tokens = layout.context
    products = []
    for op in graph.block.walk():
        x, weight = op.input("x"), op.input("weight")
        if op.type not in _PRODUCTS or x is None or weight is None:
            continue
        # Each output element takes one filter; a transposed convolution spreads each input.
        positions = graph.type_of(x) if op.type == "conv_transpose" else op.outputs[0].type
        count = positions.size * math.prod(n or 1 for n in graph.type_of(weight).shape[1:])
        count *= tokens if None in positions.shape else 1
        int8 = _is_int8(graph, x) and _is_int8(graph, weight)
        products.append(Product(op, count, int8, op in heads))
    return products


def _is_int8(graph: Function, binding: str | Constant) -> bool:
    op = graph.maker(binding, _REARRANGING)
    integers = op.input(_DEQUANTIZERS[op.type]) if op and op.type in _DEQUANTIZERS else None
    return integers is not None and graph.type_of(integers).dtype in _EIGHT_BITS


def _last_products(graph: Function, output: str) -> set[Op]:
    """The products that reach `output` without passing through another."""
    wanted, found = {output}, set()
    for op in reversed(graph.block.ops):
        if any(value.name in wanted for value in op.outputs):
            if op.type in (*_PRODUCTS, "matmul"):
                found.add(op)
            else:
                wanted.update(op.reads())
    return found
