"""Quantized safetensors checkpoints that load: int8, int4 and float8, with torchao."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from torchao_ckpt.comparison import Fidelity as Fidelity
    from torchao_ckpt.comparison import compare_checkpoints as compare_checkpoints
    from torchao_ckpt.dequantizing import dequantize_checkpoint as dequantize_checkpoint
    from torchao_ckpt.errors import InvalidMetadataError as InvalidMetadataError
    from torchao_ckpt.errors import LeftoverTensorsError as LeftoverTensorsError
    from torchao_ckpt.errors import MetadataError as MetadataError
    from torchao_ckpt.errors import MissingTensorsError as MissingTensorsError
    from torchao_ckpt.errors import NotQuantizedError as NotQuantizedError
    from torchao_ckpt.errors import SelectionError as SelectionError
    from torchao_ckpt.errors import UnsupportedBackendError as UnsupportedBackendError
    from torchao_ckpt.errors import UnsupportedTypeError as UnsupportedTypeError
    from torchao_ckpt.errors import UnsupportedVersionError as UnsupportedVersionError
    from torchao_ckpt.inspection import Inspection as Inspection
    from torchao_ckpt.inspection import inspect_checkpoint as inspect_checkpoint
    from torchao_ckpt.loading import load as load
    from torchao_ckpt.metadata import QuantizationInfo as QuantizationInfo
    from torchao_ckpt.metadata import read_info as read_info
    from torchao_ckpt.modules import quantize_model as quantize_model
    from torchao_ckpt.modules import save as save
    from torchao_ckpt.planning import Plan as Plan
    from torchao_ckpt.quantizing import plan_quantization as plan_quantization
    from torchao_ckpt.quantizing import quantize_checkpoint as quantize_checkpoint
    from torchao_ckpt.selection import Recipe as Recipe
    from torchao_ckpt.state_dicts import flatten as flatten
    from torchao_ckpt.state_dicts import is_quantized as is_quantized
    from torchao_ckpt.state_dicts import unflatten as unflatten

_EXPORTS = {
    "Fidelity": "comparison",
    "Inspection": "inspection",
    "InvalidMetadataError": "errors",
    "LeftoverTensorsError": "errors",
    "MetadataError": "errors",
    "MissingTensorsError": "errors",
    "NotQuantizedError": "errors",
    "Plan": "planning",
    "QuantizationInfo": "metadata",
    "Recipe": "selection",
    "SelectionError": "errors",
    "UnsupportedBackendError": "errors",
    "UnsupportedTypeError": "errors",
    "UnsupportedVersionError": "errors",
    "compare_checkpoints": "comparison",
    "dequantize_checkpoint": "dequantizing",
    "flatten": "state_dicts",
    "inspect_checkpoint": "inspection",
    "is_quantized": "state_dicts",
    "load": "loading",
    "plan_quantization": "quantizing",
    "quantize_checkpoint": "quantizing",
    "quantize_model": "modules",
    "read_info": "metadata",
    "save": "modules",
    "unflatten": "state_dicts",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
