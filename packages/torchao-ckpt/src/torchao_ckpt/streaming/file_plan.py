"""Turn headers and options into the plan of a quantized checkpoint. No weight is changed here."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ckpt_run.format import metadata, records
from ckpt_run.format.metadata import COMPUTE_DTYPES, QuantizationInfo
from ckpt_run.format.palettes import PaletteLayout
from ckpt_run.format.schemes import Scheme
from ckpt_run.model.shards import plan_shards, with_dtype
from ckpt_run.running.skeleton import Skeleton, UnknownModelError
from ckpt_run.running.tensor_files import DTYPE_CODES, DTYPES, read_tensor, slabs
from manifest_common import Checkpoint, ToolError
from manifest_common.model.headers import TensorInfo, TensorSpec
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

    info: QuantizationInfo
    dtype: torch.dtype
    selection: Selection
    # Source name → scheme, or → the tensor that is written for one that is copied.
    quantized: dict[str, Scheme]
    copied: dict[str, TensorSpec]
    shards: dict[str, list[TensorSpec]]
    metadata: dict[str, str]
    config: dict[str, Any] | None
    source_bytes: int
    palettes: Mapping[str, PaletteLayout]
    smallest_bytes: int | None = None  # the least budget that palettes can meet

    @property
    def bytes(self) -> int:
        return sum(spec.nbytes for shard in self.shards.values() for spec in shard)

    def _mean_bits(self) -> float:
        sizes = [(layout.bits, layout.rows * layout.width) for layout in self.palettes.values()]
        return round(sum(bits * size for bits, size in sizes) / sum(size for _, size in sizes), 2)

    def summary(self) -> dict[str, Any]:
        copied = sum(spec.nbytes for spec in self.copied.values())
        return {
            "quantization": self.info.to_dict(),
            "source_bytes": self.source_bytes,
            "bytes": self.bytes,
            "quantized_source_bytes": sum(layer.nbytes for layer in self.selection.chosen),
            "quantized_bytes": self.bytes - copied,
            "shards": len(self.shards),
            **({"bits": self._mean_bits()} if self.palettes else {}),
            **({"smallest_bytes": self.smallest_bytes} if self.smallest_bytes else {}),
            "skipped": [asdict(skip) for skip in self.selection.skipped],
        }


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


def make_plan(
    checkpoint: Checkpoint,
    skeleton: Skeleton | None,
    recipe: Recipe,
    dtype: str | torch.dtype | None,
    max_shard_bytes: int,
    calibrated: bool,
    palettes: Mapping[str, PaletteLayout] | None = None,
) -> Plan:
    layers, palettes = find_layers(checkpoint, skeleton, recipe), palettes or {}
    selection = select(layers, recipe)
    quantized = {layer.name: scheme for layer, scheme in selection.chosen.items()}
    stored_dtype = _commonest_dtype(checkpoint.tensors[name] for name in quantized)
    compute = find_dtype(dtype or _config_dtype(checkpoint) or DTYPES[stored_dtype])
    # Tensors that the source keeps in another type on purpose stay in it.
    casts = {stored_dtype: DTYPE_CODES[compute]} if dtype else {}
    duplicates = _tied_duplicates(checkpoint, selection.chosen)

    groups, copied, entries = [], {}, {}
    for name in sorted(checkpoint.tensors.keys() - duplicates, key=natural_order):
        source = checkpoint.tensors[name]
        if scheme := quantized.get(name):
            layout = palettes.get(name)
            parts = (layout.parts() if layout else scheme.parts(source.shape)).items()
            groups.append([TensorSpec(records.stored_name(name, p), *spec) for p, spec in parts])
            entries[name] = (
                layout.record(dtype_name(compute))
                if layout
                else backend.new_record(scheme, source.shape, compute)
            )
        else:
            copied[name] = TensorSpec(name, casts.get(source.dtype, source.dtype), source.shape)
            groups.append([copied[name]])
            entries[name] = records.PLAIN
    # transformers looks a record up by the loading class's name for the weight, not the stored one.
    aliases = loaded_names(skeleton, list(quantized)) if skeleton and not palettes else {}
    for name, others in aliases.items():
        for alias in sorted(others - entries.keys()):
            entries[alias] = entries[name] | {"alias_of": name}

    info = metadata.describe(
        selection.scheme,
        backend_version=backend.VERSION,
        compute_dtype=dtype_name(compute),
        profile=recipe.profile,
        modules=len(quantized),
        embeddings=bool(recipe.embeddings),
        algorithm="gptq" if calibrated else "rtn",
    )
    if palettes:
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
        info,
        compute,
        selection,
        quantized,
        copied,
        plan_shards(groups, max_shard_bytes),
        records.write_metadata(checkpoint.metadata, info, entries),
        config,
        sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        palettes,
    )


def find_layers(checkpoint: Checkpoint, skeleton: Skeleton | None, recipe: Recipe) -> list[Layer]:
    tensors = checkpoint.tensors
    if skeleton:
        layers = [
            replace(
                layer, role=Role.OTHER, obstacle="outside the text model, so no text measures it"
            )
            if recipe.is_palette and re.search(skeleton.towers, skeleton.target(layer.name) or "")
            else layer
            for layer in stored_layers(skeleton, checkpoint)
        ]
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
