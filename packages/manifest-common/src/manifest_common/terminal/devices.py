"""`--device`, with one spelling and one refusal for every tool."""

import re
from typing import Any

from manifest_common.errors import ToolError, UsageError


def require_device(name: object, torch: Any) -> str:
    """The name of a device that is present. The caller passes in `torch`, which it depends on."""
    match = re.fullmatch(r"(cpu|cuda|mps)(?::([0-9]+))?", str(name))
    if not match:
        raise UsageError(f"--device {name} is not a device; use cpu, cuda, cuda:N or mps")
    kind, index = match[1], int(match[2] or 0)
    if kind != "cpu" and index >= getattr(torch, kind).device_count():
        raise ToolError(f"--device {name} is not available to PyTorch here; use --device cpu")
    return match[0]
