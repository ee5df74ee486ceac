"""Quantize Core ML weights and activations to 8 bits on any OS, and check the result."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from coreml_w8a8.converting import convert as convert
    from coreml_w8a8.policy import Policy as Policy
    from coreml_w8a8.quantizing import preview as preview
    from coreml_w8a8.quantizing import quantize as quantize

_EXPORTS = {
    "Policy": "policy",
    "convert": "converting",
    "preview": "quantizing",
    "quantize": "quantizing",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
