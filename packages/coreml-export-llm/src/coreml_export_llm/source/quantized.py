"""Recognising the matrices of a torchao-ckpt checkpoint, from its headers alone."""

from __future__ import annotations

from collections.abc import Mapping

from coreml_export_llm.source.matrices import FLOAT_TYPES, Matrix, Stored
from manifest_common import Checkpoint, ToolError
from manifest_common.disk.files import parse_json_object
from manifest_common.model.headers import TensorInfo
from manifest_common.terminal import console

DATA = "._weight_qdata"
_FORMAT_VERSION = 1
BY_DTYPE: Mapping[str, tuple[Stored, str]] = {
    "I8": ("int8", "Int8Tensor"),
    "U8": ("int4", "PortableInt4Tensor"),
    "F8_E4M3": ("float8", "Float8Tensor"),
}
_ADVICE = "export the original model, or the output of `torchao-ckpt dequantize`"


def check_method(checkpoint: Checkpoint) -> None:
    """Refuse other libraries' quantized checkpoints, and newer formats, by name."""
    config = checkpoint.require_config()
    text = config.get("text_config")
    places = (config, text) if isinstance(text, dict) else (config,)
    for settings in (p.get(key) for p in places for key in ("quantization_config", "quantization")):
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        if settings and method != "torchao":
            raise ToolError(
                f"{checkpoint.source.name} is quantized with {method or 'an unnamed method'}, "
                "which cannot be read; export the original model, or quantize it with torchao-ckpt"
            )
    record = parse_json_object(checkpoint.metadata.get("torchao_ckpt_json", "{}"), "its header")
    if record.get("format_version", _FORMAT_VERSION) != _FORMAT_VERSION:
        raise ToolError(
            f"{checkpoint.source.name} has torchao-ckpt format {record['format_version']}, and "
            f"this release reads {_FORMAT_VERSION}; upgrade coreml-export-llm"
        )
    if "dynamic" in str(record.get("quantization_type")):
        console.note("The checkpoint also quantizes activations; the package does not.")


def read_quantized(
    tensors: Mapping[str, TensorInfo],
    metadata: Mapping[str, str],
    module: str,
    shape: tuple[int, int],
) -> Matrix:
    data = tensors[module + DATA]
    record = parse_json_object(metadata.get(f"{module}.weight", "{}"), f"the record of {module}")
    stored, kind = BY_DTYPE.get(data.dtype, (None, None))
    # Other torchao tensors share these dtypes and mean something else by them.
    if stored is None or record.get("_type") != kind:
        found = record.get("_type") or f"{data.dtype} data with no type record"
        raise ToolError(f"{module} is stored as {found}, which cannot be read; {_ADVICE}")
    if f"{module}._weight_act_pre_scale" in tensors:
        raise ToolError(f"{module} has an act_pre_scale, which cannot be read; {_ADVICE}")
    scale, zero = (tensors.get(f"{module}._weight_{part}") for part in ("scale", "zero_point"))
    rows, columns = shape
    expected = (rows, columns // 2) if stored == "int4" else shape
    if data.shape != expected:
        raise ToolError(
            f"tensor {data.name} has shape {list(data.shape)}; config.json implies {list(expected)}"
        )
    if scale is None or scale.dtype not in FLOAT_TYPES or not _fits(scale.shape, shape, stored):
        raise ToolError(f"{module} has no scales of a shape that {stored} can have here; {_ADVICE}")
    if (zero is None and stored == "int4") or (
        zero is not None and (zero.shape, zero.dtype) != (scale.shape, data.dtype)
    ):
        raise ToolError(f"{module} has no zero points that match its scales; {_ADVICE}")
    return Matrix(module, shape, data, stored, scale, zero)


def _fits(scale: tuple[int, ...], shape: tuple[int, int], stored: Stored) -> bool:
    if stored == "int4":
        return len(scale) == 2 and scale[0] == shape[0] and all(scale) and not shape[1] % scale[1]
    return scale == (shape[0], 1) or (stored == "float8" and scale == (1, 1))
