"""Export a Hugging Face causal language model to a checked Core ML bundle."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from coreml_export_llm.compiling import compile_bundle as compile_bundle
    from coreml_export_llm.exporting import export as export
    from coreml_export_llm.generation import generate as generate
    from coreml_export_llm.options import ExportOptions as ExportOptions
    from coreml_export_llm.options import Sampling as Sampling
    from coreml_export_llm.planning import Estimate as Estimate
    from coreml_export_llm.planning import estimate as estimate

_EXPORTS = {
    "Estimate": "planning",
    "ExportOptions": "options",
    "Sampling": "options",
    "compile_bundle": "compiling",
    "estimate": "planning",
    "export": "exporting",
    "generate": "generation",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
