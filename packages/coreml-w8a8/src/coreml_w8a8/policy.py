"""The choices of a quantization run. This module loads no framework."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Literal

from ckpt_run.asking.flags import Flag, Flags
from manifest_common import UsageError
from manifest_common.disk.sizes import parse_size

if TYPE_CHECKING:
    from coreml_run.mlpackage.graph import Op

Recipe = Literal["smooth", "minmax", "coremltools", "weights-only"]
Activations = Literal["uint8", "int8"]
Embeddings = Literal["auto", "per-tensor", "per-row"]
Metric = Literal["auto", "kl", "cosine"]
Use = Literal["auto", "none"]

DEFAULT_MAX_KL = 0.02
DEFAULT_MIN_COSINE = 0.997


MaxKl = Annotated[
    float | None,
    Flag(
        "Limit on the mean KL of logits. Default: 0.02; 0.001 in convert.",
        "X",
        least=0,
    ),
]
MinCosine = Annotated[
    float | None,
    Flag(
        "Limit on the mean cosine of other outputs, and of single scores. "
        "Default: 0.997; 0.9995 in convert.",
        "X",
        least=-1,
        most=1,
    ),
]


@dataclass(frozen=True)
class Policy(Flags):
    """How to quantize, and what the result must meet. Each field is the flag of that name."""

    recipe: Annotated[
        Recipe,
        Flag(
            "smooth searches each layer; minmax and coremltools are baselines; "
            "weights-only needs no data."
        ),
    ] = "smooth"
    activations: Annotated[Activations, Flag("Asymmetric uint8, or symmetric int8.")] = "uint8"
    embeddings: Annotated[
        Embeddings, Flag("One uint8 grid per table, one int8 grid per row, or by measured error.")
    ] = "auto"
    skip: Annotated[
        Sequence[str],
        Flag(
            "Leave matching ops in float16: a shell pattern over an op's whole name or type, "
            "such as '*down_proj'. Repeatable.",
            "PATTERN",
            public=True,
        ),
    ] = ()
    metric: Annotated[
        Metric, Flag("How outputs are compared. auto: KL for logits, cosine for others.")
    ] = "auto"
    max_kl: MaxKl = None
    min_cosine: MinCosine = None
    min_int8_share: Annotated[
        float, Flag("Fraction of multiply-adds that must stay int8.", "X", least=0, most=1)
    ] = 0.5
    max_bytes: Annotated[
        int | None, Flag("Budget for the whole output, such as 25MiB.", "SIZE", parse=parse_size)
    ] = None
    seed: Annotated[int, Flag("Picks the held-out, probe and trial samples.", "N", least=0)] = 0
    output_pairs: Annotated[
        Use, Flag("auto also quantizes layers' outputs, as far as the limit allows.")
    ] = "auto"
    rotation: Annotated[
        Use, Flag("auto rotates a spiky input in float16 so that it can stay 8-bit.")
    ] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.skip, str):
            raise UsageError("skip takes a sequence of patterns, not one string")

    @property
    def kl_limit(self) -> float:
        return DEFAULT_MAX_KL if self.max_kl is None else self.max_kl

    @property
    def cosine_limit(self) -> float:
        return DEFAULT_MIN_COSINE if self.min_cosine is None else self.min_cosine

    def skips(self, op: Op) -> bool:
        return any(matches(pattern, op) for pattern in self.skip)


def matches(pattern: str, op: Op) -> bool:
    """Whether a shell-style pattern fits the op's name, type or output, or its weight's name."""
    names = [op.name, op.type, *(value.name for value in op.outputs), op.input("weight")]
    return any(isinstance(name, str) and fnmatchcase(name, pattern) for name in names)
