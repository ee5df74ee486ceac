"""Quantized checkpoints: the parameters behind their tensors, and the names in their metadata."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ckpt_run.format.metadata import KEY, json_value, read_info
from ckpt_run.format.records import NAMES_KEY
from ckpt_run.model.foreign import TORCHAO, quantization
from manifest_common.errors import ToolError
from manifest_common.model.checkpoint import Checkpoint
from manifest_common.model.headers import TensorInfo

# A module's or tensor's new name, or None if it is cut.
Rename = Callable[[str], str | None]

SUPPORTED = (TORCHAO, "fp8")
_LINKS = ("alias_of", "tied_to")

_TORCHAO_PART = re.compile(
    r"(.+)\._(\w+?)_(qdata|scale_and_zero|per_tensor_scale|act_pre_scale|zero_point|scale"
    r"|columns|mixing|order|(?:qdata|scale|palette)[0-9]*)"  # a palette weight's, by tier
)
_FP8_SCALE = re.compile(r"(?:_scale_inv|\.(?:weight|input|activation)_scale)$")
_DOTTED_NAME = re.compile(r"[\w.]+")
# A numbered module in a pattern: "layers.3", "layers\.[0-5]", "h\.(1|2)", or a leading "3.mlp".
_NAMES_A_NUMBER = re.compile(r"(?:^|\.)[(\[?:]*[0-9]")


def method(checkpoint: Checkpoint) -> str | None:
    """Name the checkpoint's quantization, if it has one."""
    return quantization(checkpoint) or (TORCHAO if NAMES_KEY in checkpoint.metadata else None)


def parameter_of(
    tensor: TensorInfo, metadata: Mapping[str, str]
) -> tuple[str, tuple[int, ...] | None]:
    """Return the parameter that a tensor stores, and its unpacked shape; a scale has none."""
    part = _TORCHAO_PART.fullmatch(tensor.name)
    if part is None:
        return tensor.name, None if _FP8_SCALE.search(tensor.name) else tensor.shape
    name = f"{part[1]}.{part[2]}"
    if part[3] != "qdata":
        return name, None
    record = _record(metadata, name)
    details = record.get("_data")
    shape = details.get("shape") if isinstance(details, dict) else None
    if isinstance(shape, list) and all(type(n) is int for n in shape):
        return name, tuple(shape)
    if tensor.shape and (tensor.dtype == "U8" or record.get("_type") == "Int4Tensor"):
        return name, (*tensor.shape[:-1], 2 * tensor.shape[-1])  # two values a byte
    return name, tensor.shape


def listed_names(checkpoint: Checkpoint) -> list[str] | None:
    """Return torchao's list of parameters, from all shards, if there is one."""
    shards = {h.metadata.get(NAMES_KEY): h.metadata for h in checkpoint.headers.values()}
    lists = (json_value(metadata, NAMES_KEY, list) for text, metadata in shards.items() if text)
    return list(dict.fromkeys(str(name) for names in lists for name in names)) or None


def remap_metadata(checkpoint: Checkpoint, rename: Rename) -> dict[str, str]:
    """Return the header metadata for the output. Every shard gets all of it."""
    metadata = {"format": "pt"} | _renamed_keys(checkpoint.metadata, rename)
    if (names := listed_names(checkpoint)) is not None:
        records = _remap_records(checkpoint, names, rename)
        stale = set(map(rename, names))
        metadata = {key: value for key, value in metadata.items() if key not in stale} | records
        metadata[NAMES_KEY] = json.dumps(list(records))
    if KEY in metadata:
        cut = sum(name.endswith("_qdata") for name in checkpoint.tensors if rename(name) is None)
        left = {"quantized_modules": read_info(metadata).quantized_modules - cut}
        metadata[KEY] = json.dumps(json_value(metadata, KEY, dict) | left)
    return metadata


def _remap_records(checkpoint: Checkpoint, names: list[str], rename: Rename) -> dict[str, str]:
    """Rename each parameter's record, and the name in it if it points at another's."""
    metadata, records = checkpoint.metadata, {}
    for name in names:
        if (new := rename(name)) is None or name not in metadata:
            continue
        record = _record(metadata, name)
        links = {key: rename(str(record[key])) for key in _LINKS if key in record}
        if "tied_to" in links and links["tied_to"] is None:
            raise ToolError(f"{name} shares the tensor {record['tied_to']}, which would be cut")
        # An alias goes with its target, and is redundant once both have the same name.
        if not {None, new} & set(links.values()):
            records[new] = json.dumps(record | links) if links else metadata[name]
    return records


def is_link(metadata: Mapping[str, str], name: str) -> bool:
    """Say whether a listed name stands for another parameter, and so has no tensor."""
    return any(key in _record(metadata, name) for key in _LINKS)


def _record(metadata: Mapping[str, str], name: str) -> Any:
    return json_value(metadata, name, dict) if name in metadata else {}


def remap_settings(settings: Any, rename: Rename) -> Any:
    """Rewrite the module names in a `quantization_config`: list items and keys, at any depth."""
    if isinstance(settings, dict):
        renamed = _renamed_keys(settings, lambda key: _rename_pattern(key, rename))
        return {key: remap_settings(value, rename) for key, value in renamed.items()}
    if not isinstance(settings, list):
        return settings
    if all(isinstance(item, str) for item in settings):
        renamed_items = (_rename_pattern(item, rename) for item in settings)
        return list(dict.fromkeys(item for item in renamed_items if item is not None))
    return [remap_settings(item, rename) for item in settings]


def _renamed_keys(mapping: Mapping[str, Any], rename: Rename) -> dict[str, Any]:
    return {new: value for key, value in mapping.items() if (new := rename(key)) is not None}


def _rename_pattern(pattern: str, rename: Rename) -> str | None:
    """Loaders read these names as regular expressions; only a literal one can be rewritten."""
    body = pattern.removeprefix("re:").removeprefix("^").removesuffix("$")
    name = body.replace("\\.", ".")
    if _DOTTED_NAME.fullmatch(name) and not name[0].isdigit():
        new = rename(name)
        return new and pattern.replace(body, new if name == body else new.replace(".", "\\."))
    # A wildcard is safe while the names that it spells out stay as they are.
    stem = re.split(r"[^\w.]", name)[0]
    if stem and rename(stem) is None:
        return None
    if _NAMES_A_NUMBER.search(name) or (stem and rename(stem) != stem):
        raise ToolError(
            f"quantization_config names modules with the pattern {pattern!r}, which cannot be "
            "rewritten for the new names; prune the unquantized model, then quantize it"
        )
    return pattern
