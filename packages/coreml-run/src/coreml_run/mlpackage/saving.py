"""Write an ``.mlpackage`` whose bytes depend only on its content.

coremltools gives each package random identifiers, today's date and protobuf's arbitrary map
order, and its weight writer does not notice a full disk. This module writes the three files
itself. It does not import torch.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_run.format.packing import pack
from coreml_run.mlpackage.blobs import HEADER, RECORD, SENTINEL, VERSION
from coreml_run.mlpackage.dtypes import DTYPES
from manifest_common.terminal import console

WEIGHT_REFERENCE = "@model_path/weights/weight.bin"

_AUTHOR = "com.apple.CoreML"
_ALIGNMENT = 64

Chunks = Callable[[], Iterable[NDArray[Any]]]


@dataclass(frozen=True)
class _Blob:
    offset: int
    dtype: str
    count: int
    chunks: Chunks

    @property
    def bits(self) -> int:
        return self.count * DTYPES[self.dtype].bits

    @property
    def nbytes(self) -> int:
        return (self.bits + 7) // 8


class WeightFile:
    """The plan of a ``weight.bin``: offsets are known at once, data is read only when writing."""

    def __init__(self) -> None:
        self._blobs: list[_Blob] = []
        self.size = HEADER.size

    def add(self, array: NDArray[Any], dtype: str | None = None) -> int:
        """Plan one array and return its offset. Sub-byte types must be named by ``dtype``."""
        name = dtype or array.dtype.name.replace("float", "fp")
        return self.defer(name, array.size, lambda: [array])

    def defer(self, dtype: str, count: int, chunks: Chunks) -> int:
        """Plan ``count`` elements that ``chunks()`` will yield in order; return their offset."""
        if dtype not in DTYPES or DTYPES[dtype].code is None:
            raise ValueError(f"a weight file cannot hold {dtype}")
        padding = -self.size % _ALIGNMENT
        blob = _Blob(self.size + padding, dtype, count, chunks)
        self._blobs.append(blob)
        self.size = blob.offset + RECORD.size + blob.nbytes
        return blob.offset

    def write(self, path: Path) -> None:
        """Write every blob in the order planned."""
        with path.open("wb") as file:
            file.write(HEADER.pack(len(self._blobs), VERSION))
            for blob in console.track(self._blobs, "Writing weights"):
                start = blob.offset + RECORD.size
                code = DTYPES[blob.dtype].code
                file.write(bytes(blob.offset - file.tell()))
                spare_bits = 8 * blob.nbytes - blob.bits
                file.write(RECORD.pack(SENTINEL, code, blob.nbytes, start, spare_bits))
                for piece in _encode(blob):
                    file.write(piece.data)


def _encode(blob: _Blob) -> Iterator[NDArray[Any]]:
    _, bits, holder, _ = DTYPES[blob.dtype]
    seen = 0
    spare = np.empty(0, holder)  # sub-byte elements that do not yet fill whole bytes
    for chunk in blob.chunks():
        if chunk.dtype.name != holder:
            raise ValueError(f"a {blob.dtype} blob takes {holder} arrays, not {chunk.dtype}")
        seen += chunk.size
        flat = np.ascontiguousarray(chunk).reshape(-1)
        if bits >= 8:
            yield flat
            continue
        if spare.size:
            flat = np.concatenate([spare, flat])
        whole = flat.size - flat.size % 8
        spare = flat[whole:]
        yield pack(flat[:whole], bits)
    if seen != blob.count:
        raise ValueError(f"a blob planned with {blob.count} elements was given {seen}")
    if spare.size:
        yield pack(spare, bits)


def program_to_spec(
    program: Any, weights: WeightFile, placed: Mapping[str, int] | None = None
) -> Any:
    """Serialize a pymil program as it stands, running no pass, and plan its weights.

    Names must already be unique identifiers, and flexible inputs declared with the function's
    ``set_input_types``. ``placed`` gives the offsets of constants that are already in
    ``weights``; only the type and shape of such a constant's value are looked at.
    """
    from coremltools.converters.mil.backend.mil import helper, load
    from coremltools.converters.mil.mil import types

    offsets: dict[Any, int] = dict(placed or {})  # by name, or else by identity
    version = max(int(function.opset_version) for function in program.functions.values())

    def identity(var: Any) -> Hashable:
        """Several functions store once each constant that they have in common."""
        if len(program.functions) == 1 or not isinstance(var.val, np.ndarray):
            return id(var)
        return var.dtype, var.val.tobytes()

    class Exporter(load.MILProtoExporter):  # type: ignore[misc]
        def get_milproto_value(self, var: Any) -> Any:
            key = var.name if var.name in offsets else identity(var)
            if key not in offsets:
                if not load.should_use_weight_file(var.val, version):
                    return helper.create_immediate_value(var)
                offsets[key] = weights.add(var.val, types.builtin_to_string(var.dtype))
            data_type = helper.types_to_proto_primitive(var.dtype)
            return helper.create_file_value_tensor(
                WEIGHT_REFERENCE, offsets[key], var.shape, data_type
            )

    program._check_early_error_out_for_invalid_program()
    spec = load.CoreMLProtoExporter(
        program,
        Exporter(program, "", version).export(),
        predicted_feature_name=None,
        predicted_probabilities_name=None,
        classifier_config=None,
        convert_to="mlprogram",
        convert_from="milinternal",
        specification_version=version,
    ).export(version)
    _stamp(spec)
    return spec


def _stamp(spec: Any) -> None:
    """Record the coremltools version in the two places where its converter does."""
    from coremltools import __version__
    from coremltools.converters.mil.backend.mil.helper import create_scalar_value

    spec.description.metadata.userDefined["com.github.apple.coremltools.version"] = __version__
    key, value = create_scalar_value("coremltools-version"), create_scalar_value(__version__)
    info = spec.mlProgram.attributes["buildInfo"]
    info.type.dictionaryType.keyType.CopyFrom(key.type)
    info.type.dictionaryType.valueType.CopyFrom(value.type)
    info.immediateValue.dictionary.values.add(key=key, value=value)


def save_spec(spec: Any, path: Path, weights: WeightFile) -> None:
    """Create the package ``path`` from a Model message and its planned weights."""
    data = path / "Data" / _AUTHOR
    (data / "weights").mkdir(parents=True)
    weights.write(data / "weights" / "weight.bin")
    (data / "model.mlmodel").write_bytes(serialize(spec))
    (path / "Manifest.json").write_bytes(package_manifest())


def serialize(spec: Any) -> bytes:
    """The bytes of ``model.mlmodel``: maps sorted, and no conversion date."""
    date = "com.github.apple.coremltools.conversion_date"
    if date in spec.description.metadata.userDefined:
        undated = type(spec)()
        undated.CopyFrom(spec)
        del undated.description.metadata.userDefined[date]
        spec = undated
    return bytes(spec.SerializeToString(deterministic=True))


def package_manifest() -> bytes:
    """The bytes of ``Manifest.json``. Its identifiers need only be unique inside the package."""
    items = {"model.mlmodel": "CoreML Model Specification", "weights": "CoreML Model Weights"}
    ids = {name: str(uuid.uuid5(uuid.NAMESPACE_OID, name)).upper() for name in items}
    entries = {
        ids[name]: {
            "author": _AUTHOR,
            "description": description,
            "name": name,
            "path": f"{_AUTHOR}/{name}",
        }
        for name, description in items.items()
    }
    manifest = {
        "fileFormatVersion": "1.0.0",
        "itemInfoEntries": entries,
        "rootModelIdentifier": ids["model.mlmodel"],
    }
    return (json.dumps(manifest, indent=4, sort_keys=True) + "\n").encode()
