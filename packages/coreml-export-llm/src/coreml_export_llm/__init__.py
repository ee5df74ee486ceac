"""Export a Hugging Face causal language model to a checked Core ML bundle."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from coreml_export_llm.bundle.compiling import compile_bundle as compile_bundle
    from coreml_export_llm.commands.estimating import Estimate as Estimate
    from coreml_export_llm.commands.estimating import estimate as estimate
    from coreml_export_llm.commands.exporting import export as export
    from coreml_export_llm.commands.generation import Chat as Chat
    from coreml_export_llm.commands.generation import ContextFull as ContextFull
    from coreml_export_llm.commands.generation import Turn as Turn
    from coreml_export_llm.commands.generation import generate as generate
    from coreml_export_llm.options import ExportOptions as ExportOptions
    from coreml_export_llm.options import Sampling as Sampling
    from coreml_export_llm.program.body import DecoderBody as DecoderBody

__all__, __getattr__ = lazy_exports(__name__)
