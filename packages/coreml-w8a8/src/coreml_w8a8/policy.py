"""The choices of a quantization run. This module loads no framework."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal, get_args

from manifest_common import UsageError

if TYPE_CHECKING:
    from coreml_run.mlpackage.graph import Op

Recipe = Literal["smooth", "minmax", "coremltools", "weights-only"]
Activations = Literal["uint8", "int8"]
Embeddings = Literal["auto", "per-tensor", "per-row"]
Metric = Literal["auto", "kl", "cosine"]
Use = Literal["auto", "none"]

DEFAULT_MAX_KL = 0.02
DEFAULT_MIN_COSINE = 0.997


@dataclass(frozen=True)
class Policy:
    """How to quantize, and what the result must meet. Each field is the flag of that name."""

    recipe: Recipe = "smooth"
    activations: Activations = "uint8"
    embeddings: Embeddings = "auto"
    skip: tuple[str, ...] = ()
    metric: Metric = "auto"
    max_kl: float | None = None
    min_cosine: float | None = None
    min_int8_share: float = 0.5
    max_bytes: int | None = None
    seed: int = 0
    output_pairs: Use = "auto"
    rotation: Use = "auto"

    def __post_init__(self) -> None:
        choices = {
            "recipe": Recipe,
            "activations": Activations,
            "embeddings": Embeddings,
            "metric": Metric,
            "output_pairs": Use,
            "rotation": Use,
        }
        for field, kind in choices.items():
            if getattr(self, field) not in get_args(kind):
                flag = field.replace("_", "-")
                raise UsageError(f"--{flag} must be one of {', '.join(get_args(kind))}")
        if isinstance(self.skip, str):
            raise UsageError("skip takes a sequence of patterns, not one string")
        if not 0 <= self.kl_limit < math.inf:
            raise UsageError(f"--max-kl must be 0 or more, not {self.max_kl}")
        if not -1 <= self.cosine_limit <= 1:
            raise UsageError(f"--min-cosine must be between -1 and 1, not {self.min_cosine}")
        if not 0 <= self.min_int8_share <= 1:
            raise UsageError(
                f"--min-int8-share is a fraction between 0 and 1, not {self.min_int8_share}"
            )
        if self.seed < 0:
            raise UsageError(f"--seed must be 0 or more, not {self.seed}")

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
