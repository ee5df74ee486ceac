"""A module's ties, buffers and forward, handled without importing transformers."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def parameter_names(model: nn.Module) -> dict[str, list[str]]:
    """Each parameter name → all the names of that parameter."""
    groups: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups[id(parameter)].append(name)
    return {name: names for names in groups.values() for name in names}


def compute_buffers(model: Any, device: torch.device) -> None:
    """Fill in what no checkpoint stores, such as rotary frequencies, before weights are loaded."""
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, torch.zeros_like(buffer, device=device))
    model.initialize_weights()


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own, module.forward = module.forward, forward
    try:
        yield
    finally:
        module.forward = own
