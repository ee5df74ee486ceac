"""Quantized safetensors checkpoints that load: int8, int4 and float8, with torchao."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from ckpt_run.format.errors import InvalidMetadataError as InvalidMetadataError
    from ckpt_run.format.errors import LeftoverTensorsError as LeftoverTensorsError
    from ckpt_run.format.errors import MetadataError as MetadataError
    from ckpt_run.format.errors import MissingTensorsError as MissingTensorsError
    from ckpt_run.format.errors import NotQuantizedError as NotQuantizedError
    from ckpt_run.format.errors import SelectionError as SelectionError
    from ckpt_run.format.errors import UnsupportedBackendError as UnsupportedBackendError
    from ckpt_run.format.errors import UnsupportedTypeError as UnsupportedTypeError
    from ckpt_run.format.errors import UnsupportedVersionError as UnsupportedVersionError
    from ckpt_run.format.metadata import QuantizationInfo as QuantizationInfo
    from ckpt_run.format.metadata import read_info as read_info
    from ckpt_run.measuring.comparison import compare_checkpoints as compare_checkpoints
    from ckpt_run.measuring.fidelity import Fidelity as Fidelity
    from torchao_ckpt.commands.dequantizing import dequantize_checkpoint as dequantize_checkpoint
    from torchao_ckpt.commands.inspection import Inspection as Inspection
    from torchao_ckpt.commands.inspection import inspect_checkpoint as inspect_checkpoint
    from torchao_ckpt.commands.preparing import plan_quantization as plan_quantization
    from torchao_ckpt.commands.quantizing import quantize_checkpoint as quantize_checkpoint
    from torchao_ckpt.in_memory.loading import load as load
    from torchao_ckpt.in_memory.modules import quantize_model as quantize_model
    from torchao_ckpt.in_memory.modules import save as save
    from torchao_ckpt.in_memory.state_dicts import flatten as flatten
    from torchao_ckpt.in_memory.state_dicts import is_quantized as is_quantized
    from torchao_ckpt.in_memory.state_dicts import unflatten as unflatten
    from torchao_ckpt.selection.recipe import Recipe as Recipe
    from torchao_ckpt.streaming.file_plan import Plan as Plan

__all__, __getattr__ = lazy_exports(__name__)
