"""The bridge between stored tensors and torchao's tensor classes.

This is the one module that touches `torchao.prototype` and PyTorch's private packing op.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ckpt_run.format.errors import InvalidMetadataError, UnsupportedTypeError
from ckpt_run.format.records import QuantizedWeight, Record
from ckpt_run.format.schemes import (
    ACTIVATION_FLOOR,
    FLOAT8,
    FLOAT8_DYNAMIC,
    FLOAT8_TENSOR,
    INT4,
    INT8,
    INT8_DYNAMIC,
    PORTABLE_TENSOR,
    TIERED,
    Scheme,
    Shape,
    round_up,
)
from ckpt_run.format.tiered_values import TieredValues
from ckpt_run.format.tiers import TieredLayout
from ckpt_run.rounding import int4
from ckpt_run.running import stored
from ckpt_run.running.quiet import quiet_libraries
from manifest_common import ToolError
from torchao_ckpt.numerics import rounding

with quiet_libraries():
    import torchao
    from torchao import quantization as ao
    from torchao.core.config import config_to_dict
    from torchao.prototype.safetensors import safetensors_utils as serialization
    from torchao.quantization.quantize_ import workflows
    from torchao.utils import TorchAOBaseTensor

VERSION = str(torchao.__version__)
Parts = dict[str, Tensor]
_TORCH_INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]


def is_quantized_tensor(tensor: object) -> bool:
    return isinstance(tensor, TorchAOBaseTensor)


def torchao_config(scheme: Scheme) -> Any:
    """The config with which `quantize_` would give this scheme. Portable int4 has none."""
    if scheme.type is INT4:
        return ao.Int4WeightOnlyConfig(scheme.group_size, int4_packing_format="tile_packed_to_4d")
    if scheme.type is FLOAT8_DYNAMIC:
        return ao.Float8DynamicActivationFloat8WeightConfig(activation_value_lb=ACTIVATION_FLOOR)
    return {
        INT8: ao.Int8WeightOnlyConfig,
        INT8_DYNAMIC: ao.Int8DynamicActivationInt8WeightConfig,
        FLOAT8: ao.Float8WeightOnlyConfig,
    }[scheme.type]()


def encode_config(scheme: Scheme) -> dict[str, Any]:
    return dict(config_to_dict(torchao_config(scheme)))


def require_device(scheme: Scheme, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a scheme that cannot be produced on this device, in this dtype."""
    _refuse_float8_on_mps(scheme, device)
    if scheme.tile_packed and not stored.runs_tile_packed(device):
        raise ToolError(
            "--int4-layout tile-packed needs --device cuda, with compute capability 8.0 or later; "
            "--int4-layout portable is written anywhere, and loads as tile-packed on such a GPU"
        )
    if scheme.tile_packed and dtype != torch.bfloat16:
        raise ToolError("--int4-layout tile-packed computes in bfloat16; add --dtype bfloat16")


def round_weight(weight: Tensor, scheme: Scheme) -> Parts:
    """Quantize a weight without calibration, on its device."""
    if scheme.tile_packed:
        block_size = scheme.block_size(tuple(weight.shape))
        return split(ao.Int4TilePackedTo4dTensor.from_hp(weight, block_size))[1]
    if scheme.type is INT4:
        return int4.round_int4(weight, scheme.group_size)
    if scheme.type in (INT8, INT8_DYNAMIC):
        return rounding.round_int8(weight)
    return rounding.round_float8(weight, per_row=scheme.type is FLOAT8)


def require_finite_scales(name: str, parts: Parts) -> None:
    """A NaN or an infinity in a weight always shows in its scales or its palettes."""
    scales = (part for kind, part in parts.items() if kind.startswith(("scale", "palette")))
    if not all(part.isfinite().all() for part in scales):
        raise ToolError(
            f"{name} holds NaN, infinity or values too large to quantize; "
            "repair the checkpoint or --exclude that layer"
        )


def restore(parts: Parts, scheme: Scheme, rows: slice) -> Tensor:
    """The float32 values that some rows stand for, in any layout but tile-packed."""
    chunk = {name: part[rows] if len(part) > 1 else part for name, part in parts.items()}
    return int4.restore_int4(**chunk) if scheme.type is INT4 else rounding.restore_8bit(**chunk)


def restore_tile_packed(parts: Parts, weight: QuantizedWeight, device: torch.device) -> Tensor:
    if device.type != "cuda" and torch.cuda.is_available():
        device = torch.device("cuda")
    require_runnable(weight.scheme, device)
    return stored.restore_tile_packed(weight, **{name: t.to(device) for name, t in parts.items()})


def _refuse_float8_on_mps(scheme: Scheme, device: torch.device) -> None:
    if scheme.tensor_class == FLOAT8_TENSOR and device.type == "mps":
        raise ToolError("PyTorch has no float8 on mps; use the cpu device")


def require_runnable(scheme: Scheme, device: torch.device) -> None:
    """Refuse to put a stored weight on a device that cannot compute with it."""
    _refuse_float8_on_mps(scheme, device)
    if scheme.tile_packed and not stored.runs_tile_packed(device):
        raise ToolError(
            "tile-packed int4 runs only on a CUDA GPU of compute capability 8.0 or later; "
            "elsewhere, quantize the source with --int4-layout portable"
        )


def new_record(scheme: Scheme, shape: Shape, dtype: torch.dtype) -> Record:
    """The metadata record of a weight, as torchao encodes it."""
    block_size = scheme.block_size(shape)
    if scheme.tensor_class == PORTABLE_TENSOR:
        return _portable_record(block_size, dtype)
    blank = torch.empty(shape, device="meta")
    if scheme.tile_packed:
        tensor = ao.Int4TilePackedTo4dTensor(blank, blank, block_size, torch.Size(shape))
    elif scheme.type in (INT8, INT8_DYNAMIC):
        tensor = ao.Int8Tensor(blank, blank, block_size, dtype, zero_point=blank)
        if scheme.type.dynamic:
            tensor.act_quant_kwargs = workflows.QuantizeTensorToInt8Kwargs(ao.PerRow())
    else:
        tensor = ao.Float8Tensor(blank, blank, block_size, dtype=dtype)
        if scheme.type.dynamic:
            tensor.mm_config = torchao_config(scheme).mm_config
            tensor.act_quant_kwargs = workflows.QuantizeTensorToFloat8Kwargs(
                granularity=ao.PerTensor(), hp_value_lb=ACTIVATION_FLOOR
            )
    return split(tensor)[0]


def _encode(value: object) -> Any:
    return json.loads(json.dumps(value, cls=serialization.TensorSubclassAttributeJSONEncoder))


def _portable_record(block_size: list[int], dtype: torch.dtype) -> Record:
    return {
        "_type": PORTABLE_TENSOR,
        "_data": {"block_size": block_size, "dtype": _encode(dtype)},
        "_tensor_data_names": ["qdata", "scale", "zero_point"],
    }


def split(tensor: Any) -> tuple[Record, Parts]:
    """A torchao tensor's record and plain tensors. The inverse of `join`."""
    if isinstance(tensor, ao.IntxUnpackedToInt8Tensor):
        if (
            tensor.target_dtype != _TORCH_INT4
            or tensor.activation_quantization is not None
            or tensor.zero_point.is_floating_point()
            or not torch.equal(tensor.scale.half().to(tensor.scale.dtype), tensor.scale)
        ):
            raise UnsupportedTypeError(
                "only weight-only int4 with float16 scales and integer zero points is portable"
            )
        parts = int4.pack(tensor.qdata + 8, int4.Grid(tensor.scale, tensor.zero_point + 8))
        return _portable_record(list(tensor.block_size), tensor.dtype), parts
    if not isinstance(tensor, ao.Int8Tensor | ao.Float8Tensor | ao.Int4TilePackedTo4dTensor):
        raise UnsupportedTypeError(f"a {type(tensor).__name__} cannot be saved")
    record = _encode(tensor)
    return record, {part: getattr(tensor, part) for part in record["_tensor_data_names"]}


def join(record: Record, parts: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """The torchao tensor for a record, on the device of its parts, computing in `dtype`."""
    data = dict(record["_data"])
    if dtype is not None and "dtype" in data:
        data["dtype"] = _encode(dtype)
    if record["_type"] in TIERED:
        return _from_tiers(record, parts).to(getattr(torch, data["dtype"]["_data"]))
    if record["_type"] == PORTABLE_TENSOR:
        return _from_portable(parts, data["block_size"], getattr(torch, data["dtype"]["_data"]))
    try:
        tensor: Tensor = serialization.object_from_dict({**record, "_data": {**data, **parts}})
    except (ValueError, TypeError, AttributeError) as error:
        raise InvalidMetadataError(f"torchao {VERSION} cannot use a record: {error}") from error
    return tensor


def _from_tiers(record: Record, parts: Mapping[str, Tensor]) -> Tensor:
    """A plain tensor: torchao has no class for these."""
    layout = TieredLayout.from_record(record)
    stored = TieredValues("a weight", layout, lambda part, rows: parts[part][rows].cpu().numpy())
    values = torch.cat([torch.from_numpy(stored.floats(rows)) for rows in stored.spans()])
    return (values.T.contiguous() if layout.transposed else values).to(parts["qdata"].device)


def _from_portable(
    parts: Mapping[str, Tensor], block_size: list[int], dtype: torch.dtype
) -> Tensor:
    qdata = parts["qdata"]
    tensor: Tensor
    if dtype == torch.bfloat16 and stored.runs_tile_packed(qdata.device):
        shape = torch.Size((len(qdata), 2 * qdata.shape[1]))
        tensor = ao.Int4TilePackedTo4dTensor(**tile_pack(parts), block_size=block_size, shape=shape)
    else:
        # torchao's int4 is signed. Shifting codes and zero points alike leaves the values alone.
        codes, zero_point = (
            p.to(torch.int8) - 8 for p in (int4.unpack(qdata), parts["zero_point"])
        )
        tensor = ao.IntxUnpackedToInt8Tensor(
            codes, parts["scale"].to(dtype), zero_point, _TORCH_INT4, block_size, dtype, None
        )
    return tensor


def tile_pack(parts: Mapping[str, Tensor]) -> Parts:
    """Portable int4 on a CUDA device, repacked for the tinygemm kernel."""
    codes, scale_and_zero = tinygemm_operands(parts)
    pairs = (codes[:, 0::2] << 4 | codes[:, 1::2]).contiguous()
    inner_k_tiles = 8
    qdata = torch.ops.aten._convert_weight_to_int4pack(pairs, inner_k_tiles)
    return {"qdata": qdata, "scale_and_zero": scale_and_zero}


def tinygemm_operands(parts: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Padded codes and [K/G, N, 2] pairs for a kernel that computes `(q - 8) * scale + zero`."""
    codes, scale = int4.unpack(parts["qdata"]), parts["scale"].float()
    rows, columns = codes.shape
    more_rows, more_columns = round_up(rows, 8) - rows, round_up(columns, 1024) - columns
    more_groups = more_columns // (columns // scale.shape[1])
    pairs = torch.stack((scale, (8 - parts["zero_point"].float()) * scale), dim=2)
    pairs = functional.pad(pairs, (0, 0, 0, more_groups, 0, more_rows))
    codes = functional.pad(codes, (0, more_columns, 0, more_rows))
    return codes, pairs.transpose(0, 1).bfloat16().contiguous()
