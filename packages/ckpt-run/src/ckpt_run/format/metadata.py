"""The versioned JSON that says how a file was quantized."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from ckpt_run.format.errors import (
    InvalidMetadataError,
    NotQuantizedError,
    UnsupportedBackendError,
    UnsupportedTypeError,
    UnsupportedVersionError,
)
from ckpt_run.format.schemes import (
    ACTIVATION_FLOOR,
    FLOAT8_DYNAMIC,
    INT4,
    PACKINGS,
    Scheme,
    find_type,
)

KEY = "torchao_ckpt_json"
IRODORI_KEY = "irodori_quantization_json"
FORMAT_VERSION = 1
BACKEND = "torchao"
# torch's name → safetensors' name
COMPUTE_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclass(frozen=True)
class QuantizationInfo:
    """A file's quantization metadata. Fields that do not apply to its type are None."""

    format_version: int
    backend: str
    backend_version: str
    quantization_type: str
    compute_dtype: str
    profile: str
    quantized_modules: int
    group_size: int | None = None
    packing_format: str | None = None
    algorithm: str | None = None
    activation_value_lb: float | None = None
    embeddings: str | None = None
    target: str | None = None
    max_download: int | None = None  # the bytes that its bundle's zip was fitted to
    context: int | None = None  # at which its bundle was fitted, if one was named

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


def describe(
    scheme: Scheme,
    *,
    backend_version: str,
    compute_dtype: str,
    profile: str,
    modules: int,
    embeddings: bool,
    algorithm: str | None = None,
) -> QuantizationInfo:
    int4 = scheme.type is INT4
    layout = "tile-packed" if scheme.tile_packed else "portable"
    return QuantizationInfo(
        FORMAT_VERSION,
        BACKEND,
        backend_version,
        scheme.type.long_name,
        compute_dtype,
        profile,
        modules,
        group_size=scheme.group_size if int4 else None,
        packing_format=PACKINGS[layout] if int4 else None,
        algorithm=algorithm if int4 else None,
        activation_value_lb=ACTIVATION_FLOOR if scheme.type is FLOAT8_DYNAMIC else None,
        embeddings="int8" if embeddings else None,
    )


def has_info(metadata: Mapping[str, str]) -> bool:
    return KEY in metadata or IRODORI_KEY in metadata


def read_info(metadata: Mapping[str, str]) -> QuantizationInfo:
    """Parse and check the quantization JSON in a safetensors header's metadata."""
    if not has_info(metadata):
        raise NotQuantizedError(
            f"not quantized by torchao-ckpt or Irodori-TTS: the header has no {KEY} "
            f"or {IRODORI_KEY}"
        )
    key = KEY if KEY in metadata else IRODORI_KEY
    payload = json_value(metadata, key, dict)
    version = payload.get("format_version")
    if type(version) is not int or version != FORMAT_VERSION:
        raise UnsupportedVersionError(
            f"{key} has format_version {version!r}, and this release reads {FORMAT_VERSION}; "
            "upgrade torchao-ckpt"
        )
    if payload.get("backend") != BACKEND:
        raise UnsupportedBackendError(
            f"{key} names the backend {payload.get('backend')!r}; only {BACKEND!r} can be read"
        )
    payload["quantization_type"] = find_type(str(payload.get("quantization_type"))).long_name
    if payload.get("packing_format") not in (None, *PACKINGS.values()):
        raise UnsupportedTypeError(
            f"{key} has the unknown packing_format {payload['packing_format']!r}"
        )
    values: dict[str, Any] = {
        field.name: payload.get(field.name) for field in fields(QuantizationInfo)
    }
    for field in fields(QuantizationInfo):
        expected: Any = field.type
        if not isinstance(values[field.name], expected):
            raise InvalidMetadataError(f"{key} has no valid {field.name}: {values[field.name]!r}")
    if values["compute_dtype"] not in COMPUTE_DTYPES:
        raise InvalidMetadataError(f"{key} has the unknown compute_dtype {values['compute_dtype']}")
    return QuantizationInfo(**values)


def json_value(metadata: Mapping[str, str], key: str, kind: type) -> Any:
    """Decode one metadata entry, which must be a JSON object or array as `kind` says."""
    if key not in metadata:
        raise InvalidMetadataError(f"the header's metadata has no entry {key!r}")
    try:
        value = json.loads(metadata[key])
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidMetadataError(f"the metadata entry {key!r} is not valid JSON") from error
    if not isinstance(value, kind):
        shape = "object" if kind is dict else "array"
        raise InvalidMetadataError(f"the metadata entry {key!r} is not a JSON {shape}")
    return value
