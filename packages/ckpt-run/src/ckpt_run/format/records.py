"""torchao's flat layout: which stored tensors make up each weight, from headers alone.

A quantized `a.weight` is stored as `a._weight_qdata`, `a._weight_scale` and so on. The metadata
lists the weights under `tensor_names` and has a JSON record for each.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpt_run.format import metadata as header
from ckpt_run.format.errors import (
    InvalidMetadataError,
    LeftoverTensorsError,
    MetadataError,
    MissingTensorsError,
    NotQuantizedError,
    UnsupportedTypeError,
)
from ckpt_run.format.metadata import QuantizationInfo, json_value
from ckpt_run.format.schemes import (
    GROUP_SIZES,
    INT4,
    INT8_TENSOR,
    PORTABLE_TENSOR,
    TIERED,
    TILE_PACKED_TENSOR,
    TYPES,
    Scheme,
    Shape,
)
from ckpt_run.format.tiers import TieredLayout
from ckpt_run.model.foreign import require_native
from manifest_common import Checkpoint

Record = dict[str, Any]
PLAIN: Record = {"_type": "Tensor"}
NAMES_KEY = "tensor_names"
# Holds the source's metadata entries that would break a loader if they stayed under their own key.
DISPLACED_KEY = "torchao_ckpt_displaced"
# Holds the records of names with no dot, on which torchao's reader would crash.
DOTLESS_KEY = "torchao_ckpt_dotless"


@dataclass(frozen=True)
class QuantizedWeight:
    name: str
    shape: Shape
    scheme: Scheme
    record: Record
    # part → the name that it is stored under
    parts: dict[str, str]
    tiered: TieredLayout | None = None

    @property
    def dtype(self) -> str:
        """The dtype that it computes in. Tile-packed records have none, and mean bfloat16."""
        return str(self.record["_data"].get("dtype", {"_data": "bfloat16"})["_data"])


@dataclass(frozen=True)
class Contents:
    """What a quantized file holds."""

    info: QuantizationInfo
    quantized: dict[str, QuantizedWeight]
    plain: list[str]
    # name → the stored weight that it shares
    tied: dict[str, str]
    # the entries that were there before quantization
    metadata: dict[str, str]


def stored_name(name: str, part: str) -> str:
    module, dot, parameter = name.rpartition(".")
    return f"{module}{dot}_{parameter}_{part}"


def write_metadata(
    base: Mapping[str, str], info: QuantizationInfo, records: Mapping[str, Record]
) -> dict[str, str]:
    """The header metadata for a file, or for every shard: loaders want the whole list in each."""
    ours = {name: json.dumps(record) for name, record in records.items() if "." in name}
    ours[NAMES_KEY] = json.dumps(list(ours))
    if dotless := {name: record for name, record in records.items() if "." not in name}:
        ours[DOTLESS_KEY] = json.dumps(dotless)
    ours[header.KEY] = json.dumps(info.to_dict())
    kept = {
        key: value for key, value in base.items() if key not in (header.KEY, header.IRODORI_KEY)
    }
    displaced = {
        key: kept.pop(key) for key in sorted(kept) if key in ours or _trips(key, kept[key])
    }
    if displaced:
        ours[DISPLACED_KEY] = json.dumps(displaced)
    return {"format": "pt", **kept, **ours}


def _trips(key: str, value: str) -> bool:
    """Whether transformers would take this entry for a record, and crash as it is no object."""
    try:
        return "." in key and not isinstance(json.loads(value), dict)
    except (ValueError, RecursionError):
        return False


def read_contents(
    tensors: Mapping[str, tuple[str, Shape]], metadata: Mapping[str, str]
) -> Contents:
    """Match stored tensors, given as name → (dtype, shape), with the metadata, or say why not."""
    info = header.read_info(metadata)
    names = json_value(metadata, NAMES_KEY, list) if NAMES_KEY in metadata else []
    if not all(isinstance(name, str) for name in names):
        raise InvalidMetadataError(f"the metadata entry {NAMES_KEY!r} is not a list of names")
    entries = {name: json_value(metadata, name, dict) for name in names}
    entries |= json_value(metadata, DOTLESS_KEY, dict) if DOTLESS_KEY in metadata else {}
    quantized, plain, tied = {}, [], {}
    for name, record in entries.items():
        if not isinstance(record, dict):
            raise InvalidMetadataError(f"the record of {name} is not a JSON object")
        if "alias_of" in record:
            continue
        if "tied_to" in record:
            tied[name] = str(record["tied_to"])
        elif record.get("_type") == PLAIN["_type"]:
            plain.append(name)
        else:
            quantized[name] = _read_weight(name, record, tensors)
    if not quantized:
        raise NotQuantizedError("it has quantization metadata, but no tensor in it is quantized")

    missing = [name for name in plain if name not in tensors]
    missing += sorted(set(tied.values()) - {*plain, *quantized})
    if missing:
        raise MissingTensorsError(f"the metadata lists tensors that are absent: {some(missing)}")
    claimed = {*plain, *(name for weight in quantized.values() for name in weight.parts.values())}
    if leftover := [name for name in tensors if name not in claimed]:
        raise LeftoverTensorsError(f"the metadata does not list these tensors: {some(leftover)}")

    ours = {*names, NAMES_KEY, DOTLESS_KEY, DISPLACED_KEY, header.KEY, header.IRODORI_KEY}
    base = {key: value for key, value in metadata.items() if key not in ours}
    if DISPLACED_KEY in metadata:
        base |= {key: str(text) for key, text in json_value(metadata, DISPLACED_KEY, dict).items()}
    return Contents(info, quantized, plain, tied, base)


def _read_weight(
    name: str, record: Record, tensors: Mapping[str, tuple[str, Shape]]
) -> QuantizedWeight:
    tensor_class, data, listed = (record.get(k) for k in ("_type", "_data", "_tensor_data_names"))
    if tensor_class not in (TILE_PACKED_TENSOR, *(kind.tensor_class for kind in TYPES)):
        raise UnsupportedTypeError(f"{name} is a {tensor_class}, which cannot be read")
    if not isinstance(data, dict) or not isinstance(listed, list) or "qdata" not in listed:
        raise InvalidMetadataError(f"the record of {name} lacks _data or _tensor_data_names")
    parts = {str(part): stored_name(name, part) for part in listed}
    if missing := [stored for stored in parts.values() if stored not in tensors]:
        raise MissingTensorsError(f"{name} is incomplete: {some(missing)} is absent")
    found = {part: tensors[stored] for part, stored in parts.items()}
    try:
        if tensor_class in TIERED:
            layout = TieredLayout.from_record(record)
            scheme, shape = Scheme(TIERED[tensor_class]), layout.shape
            expected, blocks_fit = layout.parts(), True
        else:
            layout = None
            scheme, shape = read_scheme(record, found["qdata"][1])
            expected = scheme.parts(shape)
            blocks_fit = data["block_size"] == scheme.block_size(shape)
        weight = QuantizedWeight(name, shape, scheme, record, parts, layout)
        usable = blocks_fit and weight.dtype in header.COMPUTE_DTYPES and min(shape) > 0
    except (LookupError, TypeError, ValueError, ZeroDivisionError):
        usable = False
    if not usable:
        raise InvalidMetadataError(
            f"the record of {name} has no usable block_size, tiers, shape or dtype"
        )
    if tensor_class == INT8_TENSOR:
        # torchao 0.16 stores no zero point, and keeps the scale in the weight's dtype.
        expected = {part: spec for part, spec in expected.items() if part in {*found, "scale"}}
        if "scale" in found and found["scale"][0] in header.COMPUTE_DTYPES.values():
            expected["scale"] = (found["scale"][0], expected["scale"][1])
    if found != expected:
        raise InvalidMetadataError(
            f"{name} is stored as {found}, but {scheme.type.name} needs {expected}"
        )
    return weight


def read_scheme(record: Record, qdata_shape: Shape) -> tuple[Scheme, Shape]:
    """A quantized weight's scheme and logical shape."""
    tensor_class, data = record["_type"], record["_data"]
    tile_packed = tensor_class == TILE_PACKED_TENSOR
    rows, columns = map(int, data["shape"] if tile_packed else qdata_shape)
    if tile_packed or tensor_class == PORTABLE_TENSOR:
        if not tile_packed:
            columns *= 2  # values to a byte
        _, group_size = data["block_size"]
        if group_size not in GROUP_SIZES or columns % group_size:
            raise ValueError(f"groups of {group_size}")
        return Scheme(INT4, int(group_size), tile_packed), (rows, columns)
    dynamic = data.get("act_quant_kwargs") is not None
    (kind,) = (t for t in TYPES if (t.tensor_class, t.dynamic) == (tensor_class, dynamic))
    return Scheme(kind), (rows, columns)


def some(names: list[str], limit: int = 3) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def contents_of(checkpoint: Checkpoint) -> Contents:
    """Match a quantized checkpoint's tensors with its metadata. Errors name the checkpoint."""
    specs = {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.tensors.items()}
    try:
        return read_contents(specs, checkpoint.metadata)
    except MetadataError as error:
        raise type(error)(f"{checkpoint.source.name}: {error}") from error


def quantized_weights(checkpoint: Checkpoint) -> dict[str, QuantizedWeight]:
    """Those of a checkpoint from torchao-ckpt or from torchao itself. Others are refused."""
    require_native(checkpoint)
    if header.has_info(checkpoint.metadata):
        return contents_of(checkpoint).quantized
    specs = {key: (tensor.dtype, tensor.shape) for key, tensor in checkpoint.tensors.items()}
    end = stored_name(".weight", "qdata")
    names = [key.removesuffix(end) + ".weight" for key in specs if key.endswith(end)]
    return {n: _read_weight(n, json_value(checkpoint.metadata, n, dict), specs) for n in names}
