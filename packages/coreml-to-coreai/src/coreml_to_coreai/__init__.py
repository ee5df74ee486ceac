"""Translate a Core ML bundle to a Core AI asset, and check it on Apple's runtime."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from coreml_to_coreai.commands.converting import convert as convert

__all__, __getattr__ = lazy_exports(__name__)
