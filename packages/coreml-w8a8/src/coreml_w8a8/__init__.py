"""Quantize Core ML weights and activations to 8 bits on any OS, and check the result."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from coreml_w8a8.commands.converting import convert as convert
    from coreml_w8a8.commands.quantizing import preview as preview
    from coreml_w8a8.commands.quantizing import quantize as quantize
    from coreml_w8a8.policy import Policy as Policy

__all__, __getattr__ = lazy_exports(__name__)
