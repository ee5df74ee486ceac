"""`measure`: where a checkpoint's parameters and bytes are, and its size at each depth."""

from dataclasses import dataclass

from ckpt_prune.commands.validation import find_problems
from ckpt_prune.cuts.selection import valid_depths
from ckpt_prune.structure import quantized
from ckpt_prune.structure.anatomy import Anatomy, Size
from ckpt_run.model.opening import open_headers
from manifest_common.disk.files import StrPath
from manifest_common.terminal import console


@dataclass(frozen=True)
class Layer:
    index: int
    type: str
    parameters: int
    bytes: int


@dataclass(frozen=True)
class Depth:
    """The text model that `--layers` would leave."""

    layers: int
    parameters: int
    bytes: int


@dataclass(frozen=True)
class Measurement:
    """`text` is everything but vision and MTP. A tied head is counted once."""

    model_type: str | None
    quantization: str | None
    tied_head: bool
    parts: dict[str, Size]
    layers: list[Layer]
    text: Size
    total: Size
    depths: list[Depth]


def measure(model: StrPath, *, revision: str | None = None) -> Measurement:
    """Measure a checkpoint from its config and headers alone."""
    anatomy = Anatomy(open_headers(model, revision))
    method = quantized.method(anatomy.checkpoint)
    if method and method not in quantized.SUPPORTED:
        console.warn(f"{method} may pack its weights, so parameters here are stored values")
    stored_twice = anatomy.is_tied and anatomy.token_table and anatomy.output_table
    differs = bool(stored_twice) and not anatomy.head_repeats_table
    if differs:
        console.warn(
            "tie_word_embeddings is true, but the stored head differs, so both are counted"
        )
    depths = []
    if problems := find_problems(anatomy):
        console.warn(f"no depths are listed, since the checkpoint is not valid: {problems[0]}")
    else:
        for depth in valid_depths(anatomy):
            size = anatomy.text_size(range(depth))
            depths.append(Depth(depth, size.parameters, size.bytes))
    return Measurement(
        model_type=anatomy.config.get("model_type"),
        quantization=method,
        tied_head=anatomy.is_generative and anatomy.is_tied and not differs,
        parts={part.value: size for part, size in anatomy.part_sizes.items()},
        layers=[
            Layer(index, anatomy.types[index], size.parameters, size.bytes)
            for index, size in enumerate(anatomy.layer_sizes)
        ],
        text=anatomy.text_size(),
        total=sum(anatomy.part_sizes.values(), Size()),
        depths=depths,
    )
