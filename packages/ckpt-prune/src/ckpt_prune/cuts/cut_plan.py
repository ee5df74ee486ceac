"""Decide everything about a cut from headers and config. Nothing here reads a weight."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ckpt_prune.cuts.remap import UnsupportedCutError, remap_config
from ckpt_prune.cuts.text_only import standalone_config
from ckpt_prune.structure import quantized
from ckpt_prune.structure.anatomy import MTP, PACKED, TOWER, Anatomy, Part, Size
from ckpt_prune.structure.config_fields import MTP_COUNTS
from ckpt_run.model.foreign import require_layout
from ckpt_run.model.shards import plan_shards
from ckpt_run.resources import Needs
from manifest_common.errors import ToolError
from manifest_common.model.headers import TensorInfo, TensorSpec
from manifest_common.model.layout import CONFIG, PROCESSOR_FILES

# Where multimodal classes keep their text model, on disk and in memory.
_TEXT_ROOTS = ("model.language_model.", "language_model.model.")


@dataclass(frozen=True, slots=True)
class Copy(TensorSpec):
    """A tensor of the output, and the one that it is copied from.

    `sliced` is the axis along which only the kept layers' slices are copied.
    """

    source: TensorInfo
    sliced: int | None = None


@dataclass(frozen=True)
class Plan:
    """All that `prune` will write. `kept` and `dropped` hold the input's layer numbers."""

    kept: tuple[int, ...]
    dropped: tuple[int, ...]
    removed: tuple[str, ...]
    before: Size
    after: Size
    config: dict[str, Any]
    config_changes: dict[str, Any]
    shards: dict[str, list[Copy]]
    metadata: dict[str, str]
    side_files: tuple[str, ...]
    needs: Needs = field(default_factory=Needs)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for shard in self.shards.values() for tensor in shard)

    def to_json(self) -> dict[str, Any]:
        """The plan without its list of tensors."""
        return {
            "kept_layers": list(self.kept),
            "dropped_layers": list(self.dropped),
            "removed": list(self.removed),
            "model_type": self.config.get("model_type"),
            "text_before": asdict(self.before),
            "text_after": asdict(self.after),
            "config_changes": self.config_changes,
            "tensors": sum(map(len, self.shards.values())),
            "shards": list(self.shards),
        }


def require_prunable(anatomy: Anatomy) -> None:
    """Refuse a checkpoint that no choice of layers would suit."""
    name = anatomy.checkpoint.source.name
    anatomy.checkpoint.require_config()
    method = quantized.method(anatomy.checkpoint)
    if method and method not in quantized.SUPPORTED:
        raise ToolError(
            f"{name} is quantized with {method}, and ckpt-prune rewrites only "
            f"{' and '.join(quantized.SUPPORTED)}; prune the unquantized model, then quantize it"
        )
    others = anatomy.other_stacks()
    if others or anatomy.config.get("is_encoder_decoder"):
        raise ToolError(
            f"{name} has more than one stack of layers ({', '.join([anatomy.prefix, *others])}); "
            "only decoder-only and encoder-only models can be pruned"
        )


def cut_text_config(anatomy: Anatomy, kept: Sequence[int], keep_vision: bool) -> dict[str, Any]:
    """Return the text config after the cut, or raise `UnsupportedCutError`."""
    config = remap_config(anatomy.text_config, anatomy.depth, kept)
    packs = config.get("hidden_size_per_layer_input") and len(kept) < anatomy.depth
    if packs and len(anatomy.packed) < len(PACKED):
        raise UnsupportedCutError(
            f"hidden_size_per_layer_input gives each layer a slice of {' and of '.join(PACKED)}, "
            "which must both be stored as floats; prune the unquantized model, then quantize it"
        )
    vision = anatomy.config.get("vision_config")
    taps = vision.get("deepstack_visual_indexes") if isinstance(vision, dict) else None
    if keep_vision and isinstance(taps, list):
        fed = range(len(taps))
        if not set(fed) <= set(kept):
            raise UnsupportedCutError(
                f"deepstack_visual_indexes feeds images into the first {len(fed)} layers; keep them"
            )
    return config


def make_plan(
    anatomy: Anatomy, dropped: Sequence[int], keep_vision: bool, max_shard_size: int
) -> Plan:
    """Plan the checkpoint that is left without the `dropped` layers."""
    if keep_vision:
        require_layout(anatomy.checkpoint, towers=True)
    kept = tuple(sorted(set(range(anatomy.depth)) - set(dropped)))
    if dropped:
        _refuse_layer_mixing(anatomy)
    present = {placed.part for placed in anatomy.tensors}
    text_only = not keep_vision and anatomy.is_multimodal
    removed = [Part.VISION, Part.MTP] if text_only else [Part.MTP]
    rename = _renamer(anatomy, kept, text_only)

    text = _without_mtp(cut_text_config(anatomy, kept, keep_vision))
    changed = sorted(
        k for k in {*text, *anatomy.text_config} if text.get(k) != anatomy.text_config.get(k)
    )
    changes = {key: text.get(key) for key in changed}
    if text_only:
        config = standalone_config(anatomy, text)
    else:
        config = anatomy.config | {"text_config": text} if anatomy.is_wrapped else text
    for scope in (config, config.get("text_config") or {}):
        if settings := scope.get("quantization_config"):
            scope["quantization_config"] = quantized.remap_settings(settings, rename)

    # A quantized weight and its scales must share a shard, so tensors travel by module.
    modules: dict[str, list[Copy]] = {}
    for placed in anatomy.tensors:
        tensor = placed.tensor
        if name := rename(tensor.name):
            sliced, shape = anatomy.packed_axis(placed), list(tensor.shape)
            if sliced is not None:
                shape[sliced] = shape[sliced] // anatomy.depth * len(kept)
            copy = Copy(name, tensor.dtype, tuple(shape), tensor, sliced)
            modules.setdefault(name.rpartition(".")[0], []).append(copy)

    left_out = (CONFIG, *PROCESSOR_FILES) if text_only else (CONFIG,)
    return Plan(
        kept=kept,
        dropped=tuple(sorted(dropped)),
        removed=tuple(part.value for part in removed if part in present),
        before=anatomy.text_size(),
        after=anatomy.text_size(kept),
        config=config,
        config_changes=changes,
        shards=plan_shards(modules.values(), max_shard_size),
        metadata=quantized.remap_metadata(anatomy.checkpoint, rename),
        side_files=tuple(n for n in anatomy.checkpoint.source.side_files() if n not in left_out),
    )


def _refuse_layer_mixing(anatomy: Anatomy) -> None:
    names = [module["type"] for module in anatomy.checkpoint.source.modules]
    for name in (*names, *(p.name for p in anatomy.tensors if p.layer is None)):
        if name.endswith(("WeightedLayerPooling", "layer_weights")):
            raise UnsupportedCutError(
                f"{name} has a trained weight for each layer's output, which a cut would misplace"
            )


def _without_mtp(config: dict[str, Any]) -> dict[str, Any]:
    # A count that is left out may default to one, so it is set to zero instead.
    counts = {name: 0 for name in MTP_COUNTS if name in config}
    return {k: v for k, v in (config | counts).items() if not k.startswith("mtp_")}


def _renamer(anatomy: Anatomy, kept: Sequence[int], text_only: bool) -> quantized.Rename:
    """Map the name of a tensor or module, as stored or as any loading class spells it."""
    numbers = {old: new for new, old in enumerate(kept)}
    container = re.escape(anatomy.prefix.removeprefix(anatomy.root))
    layer = re.compile(rf"((?:[^.]+\.)*?{container}\.)([0-9]{{1,9}})(?=\.|$)")
    parts = {name: p.part for p in anatomy.tensors for name in (p.name, p.tensor.name)}
    roots = [root for root in (anatomy.root, *_TEXT_ROOTS) if root]

    def rename(name: str) -> str | None:
        match = layer.match(name) if parts.get(name, Part.LAYERS) is Part.LAYERS else None
        outside = match[1] if match else name
        if MTP.search(outside) or parts.get(name) is Part.MTP:
            return None
        if TOWER.search(outside) or parts.get(name) is Part.VISION:
            return None if text_only else name
        if match:
            if int(match[2]) not in numbers:
                return None
            name = f"{match[1]}{numbers[int(match[2])]}{name[match.end() :]}"
        if not text_only:
            return name
        name = name.replace("language_model.lm_head", "lm_head")
        root = next((root for root in roots if name.startswith(root)), None)
        return "model." + name.removeprefix(root) if root else name

    return rename
