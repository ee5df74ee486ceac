"""What each tensor of a checkpoint is for, found from its name."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

from ckpt_prune.layer_lists import MAX_LAYERS
from ckpt_prune.structure import quantized
from ckpt_prune.structure.config_fields import MTP_COUNTS, require_well_formed
from ckpt_prune.structure.schedules import layer_types
from ckpt_run.model import facts
from manifest_common.errors import ToolError
from manifest_common.model.checkpoint import Checkpoint
from manifest_common.model.headers import TensorInfo


class Part(StrEnum):
    EMBEDDINGS = "embeddings"
    LAYERS = "layers"
    FINAL_NORM = "final_norm"
    HEAD = "head"
    OTHER = "other"
    VISION = "vision"
    MTP = "mtp"


def _component(names: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|\.)(?:{names})(?:\.|$)")


TOWER = _component(
    r"visual|vision_\w+|audio_\w+|embed_vision|embed_audio\w*|multi_modal_projector|mm_projector"
    r"|connector|image_newline"
)
# What else a multimodal model keeps beside its base model, and its text model does not need.
_MEDIA = re.compile(
    r"^(?:vis|image|video|audio|speech|high_res|modal|align|resampler|perceiver|qformer"
    r"|query_tokens|projector|language_projection|encoder\.|vit\.|mlp1\.)"
)
MTP = _component(r"mtp\w*")
_OUTSIDE_LAYERS = (
    (
        Part.HEAD,
        _component("(?:\\w+_)?heads?|embed_out|cls|score|classifier|qa_outputs|vocab_\\w+"),
    ),
    (Part.FINAL_NORM, _component("embedding_norm")),
    (Part.EMBEDDINGS, _component(r"\w*embed\w*|wte|wpe|shared")),
    (Part.FINAL_NORM, _component(r"norm|norm_f|ln_f|ln_out|final_\w*norm")),
)
_NUMBERED = re.compile(r"(.+?)\.([0-9]{1,9})\.(.+)")
_TOKEN_TABLE = re.compile(
    r"(?:^|\.)(?:embed_tokens|wte|embed_in|word_embeddings|tok_embeddings|embeddings)\.weight$"
)
_OUTPUT_TABLE = re.compile(r"(?:^|\.)(?:lm_head|embed_out|cls\.predictions\.decoder)\.weight$")
# Masks and tables that older releases saved beside the parameters.
_BUFFER = re.compile(
    r"\.(?:attn|attention)\.(?:masked_)?bias$|inv_freq$|\.(?:position_ids|layer_scalar)$"
)
# Gemma 4 packs a slice for each layer into these, along the axis given.
PACKED = {"embed_tokens_per_layer.weight": 1, "per_layer_model_projection.weight": 0}
_DECODERS = re.compile(
    r"llama|mistral|mixtral|qwen|deepseek|phi|gemma|gpt|smollm|olmo|bloom|falcon|opt$"
)
_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Size:
    parameters: int = 0
    bytes: int = 0

    def __add__(self, other: "Size") -> "Size":
        return Size(self.parameters + other.parameters, self.bytes + other.bytes)


@dataclass(frozen=True, slots=True)
class Placed:
    """A stored tensor. `name` and `shape` are the parameter's, which quantization may hide."""

    tensor: TensorInfo
    part: Part
    layer: int | None
    name: str
    shape: tuple[int, ...] | None  # None for a scale or a buffer

    def inner_name(self, prefix: str) -> str:
        """A layer tensor's name within its layer, such as `mlp.up_proj.weight`."""
        return self.name[len(prefix) + 1 :].partition(".")[2]


class Anatomy:
    """A checkpoint's text stack, and the parts around it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config: dict[str, Any] = facts.with_class_sizes(checkpoint.config or {})
        nested = self.config.get("text_config")
        self.is_wrapped = isinstance(nested, dict)
        self.text_config: dict[str, Any] = nested if isinstance(nested, dict) else self.config
        for config in (self.config, self.text_config):
            require_well_formed(config, checkpoint.source.name)
        self.family = self.text_config.get("model_type") or ""
        self.prefix = _find_stack(checkpoint)  # such as "model.layers"
        self.root = self.prefix[: self.prefix.rfind(".") + 1]  # such as "model."
        self.stated_depth = facts.depth(self.text_config)
        self.tensors = [self._place(tensor) for tensor in checkpoint.tensors.values()]
        self.depth = 1 + max((p.layer for p in self.tensors if p.layer is not None), default=-1)
        if not 0 < self.depth <= MAX_LAYERS:
            raise ToolError(
                f"{checkpoint.source.name}: {self.prefix} has {self.depth:,} layers, "
                f"and ckpt-prune takes 1 to {MAX_LAYERS:,}"
            )

    @cached_property
    def types(self) -> list[str]:
        """Each layer's type. A list that is too short is for `validate` to report."""
        stated = layer_types(self.text_config, self.depth)
        return [*stated, *["unknown"] * self.depth][: self.depth]

    @cached_property
    def token_table(self) -> Placed | None:
        return self._find(Part.EMBEDDINGS, _TOKEN_TABLE)

    @cached_property
    def output_table(self) -> Placed | None:
        return self._find(Part.HEAD, _OUTPUT_TABLE)

    @cached_property
    def is_tied(self) -> bool:
        """Whether the head is the token table. A multimodal model's outer config decides."""
        for config in (self.config, self.text_config):
            if config.get("tie_word_embeddings") is not None:
                return bool(config["tie_word_embeddings"])
        assumed = {**facts.class_defaults(self.text_config), **facts.class_defaults(self.config)}
        return self.output_table is None and assumed.get("tie_word_embeddings", True)

    @property
    def is_multimodal(self) -> bool:
        return self.is_wrapped or any(placed.part is Part.VISION for placed in self.tensors)

    @property
    def is_stock(self) -> bool:
        """Whether the config names a class of its family's, and none of the user's own."""
        named = (self.config.get("architectures") or [self.family])[0]
        stem = self.family.removesuffix("_text").replace("_", "")
        return named.lower().replace("_", "").startswith(stem) and "auto_map" not in self.config

    @property
    def is_generative(self) -> bool:
        """Whether the model predicts the next token."""
        if architectures := self.config.get("architectures"):
            return architectures[0].endswith(_GENERATIVE) and not self.checkpoint.is_pooled_decoder
        if self.output_table is not None:
            return "cls." not in self.output_table.name
        return self.is_tied and _DECODERS.match(self.family) is not None

    @cached_property
    def head_repeats_table(self) -> bool:
        """Whether a tied head is stored as well. transformers unties one with other values."""
        table, head = self.token_table, self.output_table
        if not (self.is_tied and table and head):
            return False
        if not (table.tensor.file.is_file() and head.tensor.file.is_file()):
            return True  # Only the headers have been fetched, so the config is taken at its word.
        return _first_bytes(table.tensor) == _first_bytes(head.tensor)

    @cached_property
    def part_sizes(self) -> dict[Part, Size]:
        sizes = dict.fromkeys(Part, Size())
        for placed in self.tensors:
            sizes[Part.LAYERS if placed in self.packed else placed.part] += self._size(placed)
        return sizes

    @cached_property
    def layer_sizes(self) -> list[Size]:
        whole = sum(map(self._size, self.packed), Size())
        sizes = [Size(whole.parameters // self.depth, whole.bytes // self.depth)] * self.depth
        for placed in self.tensors:
            if placed.layer is not None:
                sizes[placed.layer] += self._size(placed)
        return sizes

    def text_size(self, layers: Iterable[int] | None = None) -> Size:
        """The size of the text model with only the given layers, or with all."""
        fixed = (Part.EMBEDDINGS, Part.FINAL_NORM, Part.HEAD, Part.OTHER)
        chosen = range(self.depth) if layers is None else layers
        sizes = [*(self.part_sizes[part] for part in fixed), *(self.layer_sizes[i] for i in chosen)]
        return sum(sizes, Size())

    def packed_axis(self, placed: Placed) -> int | None:
        """The axis along which a plain tensor holds an equal slice for each layer, if any."""
        axis, shape = PACKED.get(placed.tensor.name.removeprefix(self.root)), placed.tensor.shape
        plain = placed.tensor.dtype in ("F32", "F16", "BF16") and len(shape) == 2
        return axis if plain and axis is not None and shape[axis] % self.depth == 0 else None

    @cached_property
    def packed(self) -> list[Placed]:
        return [placed for placed in self.tensors if self.packed_axis(placed) is not None]

    def other_stacks(self) -> list[str]:
        """Name the other module lists that run alongside the layers, as an encoder's does."""
        numbers = _module_lists(p.tensor.name for p in self.tensors if p.part not in _NOT_TEXT)
        alike = [prefix for prefix, found in numbers.items() if len(found) == self.depth > 2]
        return [prefix for prefix in alike if prefix != self.prefix]

    def _size(self, placed: Placed) -> Size:
        repeated = placed is self.output_table and self.head_repeats_table
        count = 0 if placed.shape is None or repeated else math.prod(placed.shape)
        return Size(count, placed.tensor.nbytes)

    def _find(self, part: Part, pattern: re.Pattern[str]) -> Placed | None:
        matches = (p for p in self.tensors if p.part is part and pattern.search(p.name))
        return next((p for p in matches if p.shape is not None), None)

    @cached_property
    def _metadata(self) -> Mapping[str, str]:
        return self.checkpoint.metadata

    @cached_property
    def _mtp_layers(self) -> range:
        """DeepSeek and GLM number their multi-token prediction layers on from the last layer."""
        if self.stated_depth is None:
            return range(0)
        count = max(self.text_config.get(field) or 0 for field in MTP_COUNTS)
        return range(self.stated_depth, self.stated_depth + count)

    def _place(self, tensor: TensorInfo) -> Placed:
        name, shape = quantized.parameter_of(tensor, self._metadata)
        shape = None if _BUFFER.search(name) else shape
        numbered = _NUMBERED.fullmatch(name)
        if numbered and numbered[1] == self.prefix:
            if int(numbered[2]) in self._mtp_layers:
                return Placed(tensor, Part.MTP, None, name, shape)
            return Placed(tensor, Part.LAYERS, int(numbered[2]), name, shape)
        part = next((p for p, pattern in _OUTSIDE_LAYERS if pattern.search(name)), Part.OTHER)
        # Anything else beside the text model may be a trained head, so it stays.
        inside = name.startswith("model.") and part is not Part.HEAD
        media = (
            self.is_wrapped and not name.startswith(self.root) and (inside or _MEDIA.match(name))
        )
        if MTP.search(name):
            part = Part.MTP
        elif TOWER.search(name) or media:
            part = Part.VISION
        return Placed(tensor, part, None, name, shape)


_NOT_TEXT = (Part.VISION, Part.MTP)


def _first_bytes(tensor: TensorInfo) -> bytes:
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        return file.read(min(tensor.nbytes, 2**16))


def _module_lists(names: Iterable[str]) -> dict[str, set[int]]:
    lists: dict[str, set[int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        lists.setdefault(match[1], set()).add(int(match[2]))
    return lists


def _find_stack(checkpoint: Checkpoint) -> str:
    """The text layers are the largest numbered list outside the towers and MTP."""
    sizes: Counter[str] = Counter()
    for name, tensor in checkpoint.tensors.items():
        match = _NUMBERED.fullmatch(name)
        if match and not TOWER.search(match[1]) and not MTP.search(match[1]):
            sizes[match[1]] += tensor.nbytes
    if not sizes:
        raise ToolError(
            f"{checkpoint.source.name} has no numbered text layers "
            "(tensors named like model.layers.0.mlp.up_proj.weight)"
        )
    return sizes.most_common(1)[0][0]
