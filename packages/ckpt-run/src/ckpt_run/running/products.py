"""The one place that chooses the kernel of a matrix product.

PyTorch's float32 product goes to MKL, which leaves half of an AMD processor's AVX-512 unused.
oneDNN uses all of it, and PyTorch offers it through a private op alone. Other processors, other
devices and small products get the plain kernel. Only the order of the sums differs.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_CPU = torch.cpu.get_capabilities()
HAS_ONEDNN = torch.backends.mkldnn.is_available() and bool(_CPU.get("avx512_f"))
HAS_BFLOAT16 = HAS_ONEDNN and bool(_CPU.get("avx512_bf16") or _CPU.get("amx_bf16"))
HAS_INT8 = HAS_ONEDNN and bool(_CPU.get("avx512_vnni"))
HAS_FLOAT16 = bool(_CPU.get("avx2") and _CPU.get("f16c"))

# In multiplications. Below this, setting oneDNN up takes longer than it saves.
_LEAST_WORK = 2**21

# oneDNN and PyTorch's wrapper of it each keep the kernels of 1,024 shapes, at 0.7 MB a shape.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, with its gradients."""
    if not _suits_onednn(x, weight, bias):
        return functional.linear(x, weight, bias)
    if _needs_gradient(x, weight, bias):
        result: Tensor = _Linear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
        return result
    return _onednn(x, weight, bias)


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`, with its gradients."""
    return linear(x, y.T) if y.dim() == 2 and _suits_onednn(x, y.T) else x @ y


def half_row(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` of one row with a float16 weight: summed in float32, then rounded to float16.

    Decoding waits for memory, so half the bytes take half the time. It needs `HAS_FLOAT16`.
    """
    return functional.linear(x.half(), weight, None if bias is None else bias.half())


def integer_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`linear` of int8 values, summed exactly in int32. Four times as fast, with `HAS_INT8`."""
    sums = torch._int_mm(x.reshape(-1, x.shape[-1]).contiguous(), weight.T)
    return sums.view(*x.shape[:-1], len(weight))


def use_in(model: nn.Module) -> None:
    """Have a model's linear layers multiply through `linear`, with whatever weights they hold."""
    for module in model.modules():
        if type(module).forward is nn.Linear.forward:
            module.forward = partial(_layer, module)


def rough(device: torch.device) -> AbstractContextManager[Any]:
    """Inside, products take and give bfloat16 if this processor has hardware for that.

    That keeps under three digits: it is for statistics, and never for a check.
    """
    return torch.autocast("cpu", torch.bfloat16, enabled=HAS_BFLOAT16 and device.type == "cpu")


@contextmanager
def exact_convolutions(device: torch.device) -> Iterator[None]:
    """By default cuDNN keeps 10 bits of a float32 factor, and its order of summing varies."""
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark
    cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark = "ieee", True, False
    try:
        yield
    finally:
        cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark = before


@contextmanager
def ordered_sums(device: torch.device) -> Iterator[None]:
    """By default, attention's backward pass on CUDA sums in another order each time.

    Inside, an op that has no ordered kernel raises. The setting is the whole process's.
    """
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _layer(module: Any, input: Tensor) -> Tensor:
    return linear(input, module.weight, module.bias)


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return (
        HAS_ONEDNN
        and weight.dim() == 2
        and x.numel() * len(weight) >= _LEAST_WORK
        and x.dim() > 1
        and 1 < x.shape[-1] == weight.shape[1] < x.numel()  # one row waits for memory either way
        and (bias is None or bias.shape == weight.shape[:1])
        and all(t is None or _is_plain(t) for t in (x, weight, bias))
        and not torch.is_autocast_enabled("cpu")
    )


def _is_plain(tensor: Tensor) -> bool:
    """A subclass, such as torchao's, brings its own product."""
    ordinary = type(tensor) in (Tensor, nn.Parameter)
    return ordinary and tensor.is_cpu and tensor.dtype == torch.float32


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # With any other strides, oneDNN falls back on a kernel that is a thousand times as slow.
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return result


class _Linear(torch.autograd.Function):
    """The private op has no derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        # Autograd lets no caller write to a view that is made in here.
        return _onednn(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            matmul(gradient, weight) if for_x else None,
            matmul(rows.T, x.flatten(0, -2)) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )
