"""Activation functions."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from coreml_run.engine.opdef import OpDef
from coreml_run.engine.ops.arguments import along, one_of
from coreml_run.engine.ops.elementwise import unary


def clamped_relu(x: Tensor, alpha: float, beta: float) -> Tensor:
    return F.leaky_relu(x, alpha).clamp(max=beta)


def elu(x: Tensor, alpha: float) -> Tensor:
    return F.elu(x, alpha)


def gelu(x: Tensor, mode: str = "EXACT") -> Tensor:
    mode = one_of("mode", mode, "EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION")
    if mode == "SIGMOID_APPROXIMATION":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate="none" if mode == "EXACT" else "tanh")


def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    return F.leaky_relu(x, alpha)


def linear_activation(x: Tensor, alpha: float, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def prelu(x: Tensor, alpha: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * along(alpha, 1, x.dim()))


def scaled_tanh(x: Tensor, alpha: float, beta: float) -> Tensor:
    return alpha * torch.tanh(beta * x)


def sigmoid_hard(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return torch.softmax(x, axis)


def softplus_parametric(x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return along(alpha, 1, x.dim()) * F.softplus(along(beta, 1, x.dim()) * x)


def thresholded_relu(x: Tensor, alpha: float) -> Tensor:
    return torch.where(x >= alpha, x, 0.0)


TABLE = {
    "clamped_relu": OpDef(clamped_relu),
    "elu": OpDef(elu),
    "gelu": OpDef(gelu),
    "leaky_relu": OpDef(leaky_relu),
    "linear_activation": OpDef(linear_activation),
    "prelu": OpDef(prelu),
    "relu": OpDef(unary(torch.relu), exact=True),
    "relu6": OpDef(unary(F.relu6), exact=True),
    "scaled_tanh": OpDef(scaled_tanh),
    "sigmoid": OpDef(unary(torch.sigmoid)),
    "sigmoid_hard": OpDef(sigmoid_hard),
    "silu": OpDef(unary(F.silu)),
    "softmax": OpDef(softmax),
    "softplus": OpDef(unary(F.softplus)),
    "softplus_parametric": OpDef(softplus_parametric),
    "softsign": OpDef(unary(F.softsign)),
    "thresholded_relu": OpDef(thresholded_relu, exact=True),
}
