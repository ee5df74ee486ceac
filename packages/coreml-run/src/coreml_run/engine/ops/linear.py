"""Matrix products and attention."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpt_run.running import products
from coreml_run.engine.opdef import OpDef


def _product(x: Tensor, y: Tensor) -> Tensor:
    if x.is_floating_point() or y.is_floating_point():
        # From iOS 17 a constant operand may have a type of its own.
        return products.matmul(x.float(), y.float())
    # Only the CPU multiplies integer matrices.
    return torch.matmul(x.cpu(), y.cpu()).to(x.device)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dtype == weight.dtype == torch.float32:
        return products.linear(x, weight, bias)
    product = _product(x, weight.T)
    return product if bias is None else product + bias


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    if transpose_x and x.dim() > 1:
        x = x.mT
    if transpose_y and y.dim() > 1:
        y = y.mT
    return _product(x, y)


def einsum(values: tuple[Tensor, ...], equation: str) -> Tensor:
    return torch.einsum(equation, *values)


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    return _attend(query, key, value, attn_mask, grouped=False)


def grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    """No op of MIL's: attention in which neighbouring query heads share a key and a value."""
    return _attend(query, key, value, attn_mask, grouped=True)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, grouped: bool
) -> Tensor:
    if attn_mask is None:
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=grouped)
    if attn_mask.dim() < 2:
        attn_mask = attn_mask.reshape(1, -1)
    result = F.scaled_dot_product_attention(query, key, value, attn_mask, enable_gqa=grouped)
    # By MIL's formula a query that may see no key gives NaN. PyTorch gives zeros, which would
    # hide a padding fault that shows on a device.
    best = attn_mask.amax(-1, keepdim=True)
    blind = ~best if best.dtype == torch.bool else best.isneginf()
    return result.masked_fill(blind, math.nan)


TABLE = {
    "einsum": OpDef(einsum),
    "linear": OpDef(linear),
    "matmul": OpDef(matmul),
    "scaled_dot_product_attention": OpDef(scaled_dot_product_attention),
}
