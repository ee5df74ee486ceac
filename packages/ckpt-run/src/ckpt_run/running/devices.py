"""`--device`, with one spelling and one refusal for every tool."""

import re

import torch

from manifest_common.errors import ToolError, UsageError


def works(name: str) -> bool:
    """By a real operation: some virtual Macs list a GPU on which nothing can be allocated."""
    kind, _, index = name.partition(":")
    try:
        listed = int(index or 0) < getattr(torch, kind).device_count()
        return bool(listed and (torch.ones(1, device=name) + 1).item() == 2)
    except RuntimeError:
        return False


def require_device(name: object) -> str:
    """The name of a device that is present."""
    match = re.fullmatch(r"(cpu|cuda|mps)(?::([0-9]+))?", str(name))
    if not match:
        raise UsageError(f"--device {name} is not a device; use cpu, cuda, cuda:N or mps")
    if match[1] != "cpu" and not works(match[0]):
        raise ToolError(f"--device {name} is not available to PyTorch here; use --device cpu")
    return match[0]
