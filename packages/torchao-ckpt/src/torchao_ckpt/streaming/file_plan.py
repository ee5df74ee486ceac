"""Turn headers and options into the plan of a quantized checkpoint. No weight is changed here."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from ckpt_run.format import metadata, records
from ckpt_run.format.metadata import COMPUTE_DTYPES, QuantizationInfo
from ckpt_run.format.schemes import Scheme
from ckpt_run.format.tiers import TieredLayout
from ckpt_run.model.shards import plan_shards, with_dtype
from ckpt_run.resources import Needs
from ckpt_run.running.skeleton import Skeleton, UnknownModelError
from ckpt_run.running.tensor_files import DTYPE_CODES, DTYPES, read_tensor, slabs
from manifest_common import Checkpoint, ToolError
from manifest_common.model.headers import TensorInfo, TensorSpec, encode_header
from manifest_common.model.layout import CONFIG
from manifest_common.terminal import console
from torchao_ckpt.numerics import backend
from torchao_ckpt.numerics.devices import dtype_name, find_dtype
from torchao_ckpt.selection.hf_config import quantization_config
from torchao_ckpt.selection.layers import Layer, Role, layers_of_names, natural_order
from torchao_ckpt.selection.recipe import Recipe, Selection, select
from torchao_ckpt.selection.stored_layers import loaded_names, stored_layers


@dataclass(frozen=True)
class Plan:
    """What `quantize` will write."""

    source: Checkpoint
    info: QuantizationInfo
    dtype: torch.dtype
    layers: list[Layer]
    selection: Selection
    # Source name → scheme, or → the tensor that is written for one that is copied.
    quantized: dict[str, Scheme]
    copied: dict[str, TensorSpec]
    # transformers looks a record up by the loading class's name for the weight, not the stored one.
    aliases: Mapping[str, set[str]]
    config: dict[str, Any] | None
    shard_bytes: int
    # A `Budget` gives these, and the files follow from them.
    layouts: Mapping[str, TieredLayout] = field(default_factory=dict)
    smallest_bytes: int | None = None  # the least budget that can be met
    needs: Needs = field(default_factory=Needs)
    on_device: Mapping[str, Any] = field(default_factory=dict)  # its memory there, as computed

    @cached_property
    def _names(self) -> list[str]:
        return sorted([*self.quantized, *self.copied], key=natural_order)

    @cached_property
    def shards(self) -> dict[str, list[TensorSpec]]:
        return plan_shards(map(self._stored_as, self._names), self.shard_bytes)

    def _stored_as(self, name: str) -> list[TensorSpec]:
        if name in self.copied:
            return [self.copied[name]]
        if name in self.layouts:
            parts = self.layouts[name].parts()
        else:
            parts = self.quantized[name].parts(self.source.tensors[name].shape)
        return [TensorSpec(records.stored_name(name, part), *spec) for part, spec in parts.items()]

    @cached_property
    def metadata(self) -> dict[str, str]:
        entries = {name: self._record(name) for name in self._names}
        for name, others in self.aliases.items():
            for alias in sorted(others - entries.keys()):
                entries[alias] = entries[name] | {"alias_of": name}
        return records.write_metadata(self.source.metadata, self.info, entries)

    def _record(self, name: str) -> dict[str, Any]:
        if name in self.copied:
            return records.PLAIN
        if name in self.layouts:
            return self.layouts[name].record(
                self.quantized[name].tensor_class, dtype_name(self.dtype)
            )
        return backend.new_record(self.quantized[name], self.source.tensors[name].shape, self.dtype)

    @property
    def source_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.source.tensors.values())

    @property
    def bytes(self) -> int:
        return sum(spec.nbytes for shard in self.shards.values() for spec in shard)

    @property
    def folder_bytes(self) -> int:
        """With the headers, the index and the side files."""
        source = self.source.source
        size = sum((source.folder / n).stat().st_size for n in source.side_files() if n != CONFIG)
        size += len(json.dumps(self.config, indent=2)) + 1
        for name, specs in self.shards.items():
            size += len(encode_header(specs, self.metadata))
            if len(self.shards) > 1:  # its lines in the index
                size += 100 + sum(len(spec.name) + len(name) + 12 for spec in specs)
        return size + self.bytes

    def _mean_bits(self) -> float:
        sizes = [(layout.bits, layout.rows * layout.width) for layout in self.layouts.values()]
        return round(sum(bits * size for bits, size in sizes) / sum(size for _, size in sizes), 2)

    def summary(self) -> dict[str, Any]:
        copied = sum(spec.nbytes for spec in self.copied.values())
        summary = {
            "quantization": self.info.to_dict(),
            "source_bytes": self.source_bytes,
            "bytes": self.bytes,
            "quantized_source_bytes": sum(layer.nbytes for layer in self.selection.chosen),
            "quantized_bytes": self.bytes - copied,
            "shards": len(self.shards),
        }
        if self.layouts:
            summary["bits"] = self._mean_bits()
        if self.smallest_bytes:
            summary["smallest_bytes"] = self.smallest_bytes
        return (
            summary
            | dict(self.on_device)
            | {"skipped": [asdict(skip) for skip in self.selection.skipped]}
        )


def find_skeleton(checkpoint: Checkpoint) -> Skeleton | None:
    """The model that the checkpoint loads into, or None if only its names can be gone by."""
    try:
        skeleton = Skeleton.of(checkpoint)
        if not any(map(skeleton.target, checkpoint.tensors)):
            raise UnknownModelError("config.json describes another model than these tensors")
    except UnknownModelError as error:
        if "model_type" in (checkpoint.config or {}):
            console.note(f"{error}, so layers are recognised by their names and shapes")
        return None
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    skeleton.require_complete(shapes, checkpoint.source.name)
    return skeleton


def generates(skeleton: Skeleton, checkpoint: Checkpoint) -> bool:
    """Whether it is a language model. If not, it is an encoder."""
    return bool(skeleton.model.can_generate()) and not checkpoint.is_pooled_decoder


def make_plan(
    checkpoint: Checkpoint,
    skeleton: Skeleton | None,
    recipe: Recipe,
    dtype: str | torch.dtype | None,
    max_shard_bytes: int,
    calibrated: bool,
) -> Plan:
    layers = _find_layers(checkpoint, skeleton, recipe)
    selection = select(layers, recipe)
    quantized = {layer.name: scheme for layer, scheme in selection.chosen.items()}
    stored_dtype = _commonest_dtype(checkpoint.tensors[name] for name in quantized)
    compute = find_dtype(dtype or _config_dtype(checkpoint) or DTYPES[stored_dtype])
    # Tensors that the source keeps in another type on purpose stay in it.
    casts = {stored_dtype: DTYPE_CODES[compute]} if dtype else {}
    if not dtype and recipe.is_solved and skeleton and not generates(skeleton, checkpoint):
        # As its package has them. An encoder's would else take a twentieth of a small budget.
        casts = {"F32": "F16"}
    duplicates = _tied_duplicates(checkpoint, selection.chosen)

    copied = {
        name: TensorSpec(name, casts.get(tensor.dtype, tensor.dtype), tensor.shape)
        for name, tensor in checkpoint.tensors.items()
        if name not in quantized and name not in duplicates
    }
    aliases = loaded_names(skeleton, list(quantized)) if skeleton and not recipe.is_solved else {}

    info = metadata.describe(
        selection.scheme,
        backend_version=backend.VERSION,
        compute_dtype=dtype_name(compute),
        profile=recipe.profile,
        modules=len(quantized),
        embeddings=bool(recipe.embeddings),
        algorithm="gptq" if calibrated else "rtn",
    )
    if recipe.is_solved:
        info = replace(info, algorithm="gptq", target=recipe.target or "gpu")
    config = checkpoint.config
    if config is not None and config.keys() & {"model_type", "_class_name"}:
        section = quantization_config(selection.scheme, layers, quantized.keys())
        config = with_dtype(config, compute) if dtype else dict(config)
        if _config_dtype(checkpoint) is None:
            # Left to guess, transformers would take the dtype of the first tensor: a scale's.
            config["dtype"] = dtype_name(compute)
        config["quantization_config"] = section
    return Plan(
        checkpoint,
        info,
        compute,
        layers,
        selection,
        quantized,
        copied,
        aliases,
        config,
        max_shard_bytes,
    )


def _find_layers(checkpoint: Checkpoint, skeleton: Skeleton | None, recipe: Recipe) -> list[Layer]:
    tensors = checkpoint.tensors
    if skeleton:
        layers = []
        for layer in stored_layers(skeleton, checkpoint):
            target = skeleton.target(layer.name)
            if recipe.is_solved and target and re.search(skeleton.towers, target):
                obstacle = "outside the text model, so no text measures it"
                layer = replace(layer, role=Role.OTHER, obstacle=obstacle)
            layers.append(layer)
    else:
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        layers = layers_of_names(shapes, {name: tensor.nbytes for name, tensor in tensors.items()})
    return [
        layer
        if tensors[layer.name].dtype in COMPUTE_DTYPES.values()
        else replace(layer, role=Role.OTHER, obstacle=f"stored as {tensors[layer.name].dtype}")
        for layer in sorted(layers, key=lambda layer: natural_order(layer.name))
    ]


def _commonest_dtype(tensors: Iterable[TensorInfo]) -> str:
    return Counter(tensor.dtype for tensor in tensors).most_common(1)[0][0]


def _config_dtype(checkpoint: Checkpoint) -> str | None:
    """The dtype that `from_pretrained` loads in, which the quantized tensors must compute in."""
    config = checkpoint.config or {}
    name = str(config.get("dtype") or config.get("torch_dtype"))
    return name if name in COMPUTE_DTYPES else None


def _tied_duplicates(checkpoint: Checkpoint, layers: Iterable[Layer]) -> set[str]:
    """Second copies of tied weights. Left in, they would load over the quantized one."""
    duplicates = set()
    for layer in layers:
        for name in checkpoint.tensors.keys() & layer.tied:
            first, second = checkpoint.tensors[layer.name], checkpoint.tensors[name]
            if first.shape != second.shape or not all(
                torch.equal(read_tensor(first, rows), read_tensor(second, rows))
                for rows in slabs(first)
            ):
                raise ToolError(
                    f"{checkpoint.source.name}: config.json ties {name} to {layer.name}, but their "
                    "values differ; set tie_word_embeddings to false there"
                )
            duplicates.add(name)
    return duplicates
