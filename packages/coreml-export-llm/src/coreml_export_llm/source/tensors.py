"""The text model's tensors by module name, checked against the shapes that the config implies."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ckpt_run import weights
from ckpt_run.format.records import QuantizedWeight, quantized_weights, some
from ckpt_run.format.schemes import BLOCKWISE, INT8_COARSE, PALETTE, QuantType
from ckpt_run.format.tiered_values import TieredValues
from ckpt_run.format.tiers import Grid, TieredLayout
from ckpt_run.weights import FLOAT_TYPES, Floats, Stored, read_floats, read_raw
from coreml_export_llm.source.architecture import Architecture, Attention
from manifest_common import Checkpoint, ToolError
from manifest_common.model.headers import TensorInfo
from manifest_common.terminal import console

FP16_MAX = 65504.0
_TIERED: dict[QuantType, Stored] = {BLOCKWISE: "blockwise", PALETTE: "palette", INT8_COARSE: "int8"}
_PREFIXES = (
    "model.",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "transformer.",
    "",
)
_PER_LAYER_TABLE = "embed_tokens_per_layer"
_HEADS = ("lm_head", "language_model.lm_head")
# Buffers that older checkpoints stored, the towers for other media, and layers that only draft.
_UNNEEDED = re.compile(
    r"(inv_freq|(cos|sin)_cached|position_ids|_extra_state|\.attn\.(masked_)?bias)$"
    r"|(^|\.)(mtp|visual|vision_\w+|multi_modal_\w+|audio_tower|embed_(audio|vision))\."
)


@dataclass(frozen=True)
class ModuleWeight(weights.Matrix):
    """A module's weight, whose values are refused if a package could not hold them."""

    is_table: bool = False  # an embedding table or the head
    root: str = ""  # the text model's prefix

    @property
    def stem(self) -> str:
        """What the names of its constants start with."""
        return self.name.removeprefix(self.root).replace(".", "_") + "_weight"

    def floats(self, rows: slice) -> Floats:
        return _within_float16(super().floats(rows), f"{self.name}.weight")

    def scales(self, rows: slice = slice(None)) -> Floats:
        return _within_float16(super().scales(rows), f"{self.name}._weight_scale")

    def stored_names(self) -> list[str]:
        return [part.name for part in (self.data, self.scale, self.zero) if part]


@dataclass(frozen=True, kw_only=True)
class Tiered(ModuleWeight):
    """A weight in tiers of rows. ``floats`` gives its values with every factor applied."""

    values: TieredValues = field(compare=False)
    names: tuple[str, ...]

    @property
    def layout(self) -> TieredLayout:
        return self.values.layout

    @property
    def tiers(self) -> list[Tier]:
        return [Tier(self, number) for number in range(len(self.layout.tiers))]

    @property
    def transform(self) -> Floats:
        assert self.layout.transform
        return self.part(self.layout.transform)

    def transforms_like(self, other: Tiered) -> bool:
        """Whether products with the two can share their transformed input."""
        ours, theirs = self.layout, other.layout
        if (ours.transform, ours.rotation) != (theirs.transform, theirs.rotation):
            return False
        return ours.transform is None or np.array_equal(self.transform, other.transform)

    @property
    def order(self) -> NDArray[np.int32]:
        return self.values.order.astype(np.int32)

    def part(self, kind: str, tier: int = 0, rows: slice = slice(None)) -> Floats:
        values = self.values.part(kind, tier, rows).astype(np.float32)
        return _within_float16(values, f"{self.name}._weight_{kind}")

    def floats(self, rows: slice) -> Floats:
        return _within_float16(self.values.floats(rows), f"{self.name}.weight")

    def stored_names(self) -> list[str]:
        return list(self.names)


@dataclass(frozen=True)
class Tier:
    """One constant of a package: a palette's values, or integers times their scales."""

    owner: Tiered
    number: int

    @property
    def bits(self) -> int:
        return self.owner.layout.tiers[self.number].bits

    @property
    def grid(self) -> Grid:
        return self.owner.layout.tiers[self.number].grid

    @property
    def group(self) -> int:
        """The rows that share a palette."""
        return self.owner.layout.tiers[self.number].group

    @property
    def block(self) -> int:
        """The columns that share an integer's scale."""
        return self.owner.layout.tiers[self.number].block or self.owner.layout.width

    @property
    def shape(self) -> tuple[int, int]:
        return self.owner.layout.tiers[self.number].rows, self.owner.layout.width

    @property
    def suffix(self) -> str:
        return f"_tier{self.number}" if self.number else ""

    @property
    def scale_after(self) -> Floats | None:
        """The row scales that the constant itself leaves out."""
        apart = self.grid == "palette" and self.owner.layout.row_scales
        return self.owner.part("scale", self.number) if apart else None

    def spans(self) -> Iterator[slice]:
        return self.owner.values.spans(self.number)

    def floats(self, rows: slice) -> Floats:
        if self.grid != "palette":
            values = self.owner.values.tier_floats(self.number, np.arange(rows.start, rows.stop))
            return _within_float16(values, f"{self.owner.name}.weight")
        indices = self.owner.values.indices(self.number, rows)
        groups = np.arange(rows.start, rows.stop, dtype=np.int32) // self.group
        palettes = self.owner.part("palette", self.number, slice(groups[0], groups[-1] + 1))
        return np.asarray(palettes.take(indices + ((groups - groups[0]) << self.bits)[:, None]))


@dataclass(frozen=True)
class Kernel:
    """Rows of a weight, as that of a 1x1 convolution: [rows, width, 1, 1]."""

    weight: ModuleWeight | Tier
    start: int
    stop: int


def spans_within(weight: ModuleWeight | Tier, rows: range) -> Iterator[slice]:
    for span in weight.spans():
        if (start := max(span.start, rows.start)) < (stop := min(span.stop, rows.stop)):
            yield slice(start, stop)


def quantized_matrix(checkpoint: Checkpoint, weight: QuantizedWeight) -> ModuleWeight:
    if weight.tiered is None:
        return ModuleWeight.of(checkpoint, weight)
    values, data = weights.tiered_values(checkpoint, weight), weight.parts["qdata"]
    names, stored = tuple(weight.parts.values()), _TIERED[weight.scheme.type]
    if stored == "int8" and any(tier.grid != "int8" for tier in values.layout.tiers):
        raise ToolError(f"the record of {weight.name} says int8-coarse, and has other tiers")
    return Tiered(
        weight.name, values.shape, checkpoint.tensors[data], stored, values=values, names=names
    )


class Tensors:
    """``matrices`` and ``arrays`` hold what has been asked for so far, by stored name."""

    def __init__(self, checkpoint: Checkpoint, arch: Architecture) -> None:
        self._stored = checkpoint.tensors
        quantized = quantized_weights(checkpoint).values()
        if any(weight.scheme.type.dynamic for weight in quantized):
            console.note("The checkpoint also quantizes activations; the package does not.")
        self._quantized = {
            w.name.removesuffix(".weight"): quantized_matrix(checkpoint, w) for w in quantized
        }
        self._arch, self._source = arch, checkpoint.source.name
        self.matrices: dict[str, ModuleWeight] = {}
        self.arrays: dict[str, TensorInfo] = {}
        self._copies: list[ModuleWeight] = []
        names = arch.family.names
        marks = (names.table, names.final_norm)
        prefix = next((p for mark in marks for p in _PREFIXES if self._has(p + mark)), None)
        if prefix is None:
            end = f"{names.table}.weight"
            if found := next((name for name in self._stored if name.endswith(f".{end}")), None):
                raise ToolError(
                    f"{self._source} stores its tensors under the prefix "
                    f"{found.removesuffix(end)!r}, which transformers does not load; "
                    "save the model again without the wrapper that added it"
                )
            raise ToolError(f"{self._source} has no {end}, so it is no {arch.model_type}")
        self.prefix = prefix

    def _has(self, module: str) -> bool:
        return f"{module}.weight" in self._stored or module in self._quantized

    @cached_property
    def table(self) -> ModuleWeight:
        module = self.prefix + self._arch.family.names.table
        # A tied table may be stored under either of its names.
        names = (module, *_HEADS) if self._arch.tied else ()
        return self._table(next(filter(self._has, names), module))

    @cached_property
    def head(self) -> ModuleWeight:
        """The table itself when tied, so that it is stored, and quantized, once."""
        module = next(filter(self._has, _HEADS), None)
        if self._arch.tied and module in (None, self.table.name):
            return self.table
        head = self._table(module or _HEADS[0])
        # As in transformers, a stored head that differs from the table wins over the config.
        if self._arch.tied and _same(head, self.table):
            self._copies.append(self.matrices.pop(head.name))
            return self.table
        return head

    @cached_property
    def per_layer_table(self) -> ModuleWeight:
        arch = self._arch
        shape = arch.per_layer_vocab, len(arch.layers) * arch.per_layer_width
        return self._table(self.prefix + _PER_LAYER_TABLE, shape)

    @property
    def tables(self) -> list[ModuleWeight]:
        more = [self.per_layer_table] if self._arch.per_layer_width else []
        return [self.table, self.head, *more]

    def _table(self, module: str, shape: tuple[int, int] | None = None) -> ModuleWeight:
        shape = shape or (self._arch.vocab, self._arch.hidden)
        found = self._matrix(module, shape, transposed=False)
        self.matrices[module] = replace(found, is_table=True)
        return self.matrices[module]

    def matrix(self, module: str, shape: tuple[int, int], transposed: bool) -> ModuleWeight:
        module = self.prefix + module
        self.matrices[module] = self._matrix(module, shape, transposed)
        return self.matrices[module]

    def _matrix(self, module: str, shape: tuple[int, int], transposed: bool) -> ModuleWeight:
        if found := self._quantized.get(module):
            if isinstance(found, Tiered) and found.layout.transposed != transposed:
                raise ToolError(
                    f"the record of {found.name} has the wrong `transposed` for "
                    f"{self._arch.family.title}; quantize the model again"
                )
            _require_shape(found.name, found.shape, shape)
            return replace(found, name=module, root=self.prefix)
        info = self._floats(f"{module}.weight", shape[::-1] if transposed else shape)
        return ModuleWeight(module, shape, info, transposed=transposed, root=self.prefix)

    def in_tiers(self, modules: Iterable[str]) -> list[Tiered]:
        """The weights of those modules that the checkpoint has, or none if any is not in tiers."""
        paths = filter(self._has, (self.prefix + module for module in modules))
        found = [self._quantized.get(path) for path in paths]
        tiered = [weight for weight in found if isinstance(weight, Tiered)]
        return tiered if len(tiered) == len(found) else []

    def array(self, name: str, shape: tuple[int, ...]) -> Floats:
        info = self.arrays[self.prefix + name] = self._floats(self.prefix + name, shape)
        return _within_float16(read_floats(info), info.name)

    def _floats(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        info = self._stored.get(name)
        if info is None:
            raise ToolError(f"{self._source} lacks the tensor {name}, which config.json implies")
        if info.dtype not in FLOAT_TYPES:
            raise ToolError(f"tensor {name} is {info.dtype}; weights must be BF16, F16 or F32")
        _require_shape(name, info.shape, shape)
        return info

    def stored_formats(self) -> set[str]:
        """The quantized formats in the checkpoint, from the headers. Tables count if in tiers."""
        inner = (self._arch.family.names.table, _PER_LAYER_TABLE)
        tables = (*(self.prefix + name for name in inner), *_HEADS)
        found = self._quantized.items()
        return {m.stored for name, m in found if name not in tables or isinstance(m, Tiered)}

    def require_all_used(self, *, head: bool = True) -> None:
        """Refuse stored tensors that the decoder did not ask for: they may well be trained."""
        matrices = (*self.matrices.values(), *self._copies)
        used = {name for m in matrices for name in m.stored_names()} | self.arrays.keys()
        # Gemma 4 is published with keys and values for the layers that never compute them.
        idle = [
            f"{self.prefix}{self._arch.family.names.layers}.{index}.self_attn.{module}."
            for index, layer in enumerate(self._arch.layers)
            if isinstance(layer, Attention) and layer.shared
            for module in ("k_proj", "v_proj", "k_norm")
        ]
        spare = (*idle, *(f"{module}." for module in _HEADS if not head))
        unused = sorted(
            n for n in self._stored if not (n in used or n.startswith(spare) or _UNNEEDED.search(n))
        )
        if unused:
            raise ToolError(
                f"{self._source} holds {some(unused)}, for which config.json has no place, so the "
                "package would lack that; correct the config, or save the model without it"
            )


def _require_shape(name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if found != shape:
        raise ToolError(f"tensor {name} has shape {list(found)}; config.json implies {list(shape)}")


def _within_float16(values: Floats, name: str) -> Floats:
    if not (values.min() >= -FP16_MAX and values.max() <= FP16_MAX):
        raise ToolError(f"tensor {name} holds NaN, or values beyond float16's 65,504")
    return values


def _same(a: ModuleWeight, b: ModuleWeight) -> bool:
    if a.stored == b.stored == "float" and a.data.dtype == b.data.dtype:
        return all(np.array_equal(read_raw(a.data, s), read_raw(b.data, s)) for s in a.spans())
    return all(np.array_equal(a.floats(s), b.floats(s)) for s in a.spans())
