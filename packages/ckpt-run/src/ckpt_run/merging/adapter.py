"""A saved adapter: its settings in peft's terms, and its tensors sorted by what they do."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from manifest_common import ToolError
from manifest_common.disk.stamps import Unchanged
from manifest_common.model.headers import TensorInfo
from manifest_common.model.source import ModelSource

SETTINGS = "adapter_config.json"


@dataclass(frozen=True)
class Tensors:
    """`parts` maps a module to its tensors by kind, such as `lora_A`.

    `whole` are parameters that were saved in full, and replace the base's. Those in `copies` were
    trained as copies, so a parameter that is tied to one keeps its value.
    """

    parts: dict[str, dict[str, TensorInfo]] = field(default_factory=dict)
    whole: dict[str, TensorInfo] = field(default_factory=dict)
    copies: dict[str, TensorInfo] = field(default_factory=dict)

    @property
    def saved(self) -> dict[str, TensorInfo]:
        return self.whole | self.copies


@dataclass(frozen=True)
class Adapter:
    """`weights` names the file of the `tensors`. `is_mlx` says that mlx-lm trained it."""

    source: ModelSource
    settings: dict[str, Any]
    weights: str
    tensors: Tensors
    is_mlx: bool
    side_files: list[str]
    as_read: Unchanged

    @property
    def files(self) -> list[str]:
        return [SETTINGS, self.weights, *self.side_files]

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._setting(module, "rank_pattern", "r")
        if rank < 1:
            raise ToolError(f"{self.source.name}: the rank of {module} is {rank} in {SETTINGS}")
        alpha = self._setting(module, "alpha_pattern", "lora_alpha")
        return rank, alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _setting(self, module: str, patterns: str, default: str) -> Any:
        for pattern, value in self.settings.get(patterns, {}).items():
            try:
                if value is not None and re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                    return value
            except re.error as error:
                raise ToolError(
                    f"{self.source.name}: {pattern!r} in `{patterns}` is no regular expression "
                    f"({error})"
                ) from None
        return self.settings.get(default, 8)

    def token_ids(self, module: str) -> list[int]:
        """The rows of a table that were trained by themselves."""
        ids = self.settings.get("trainable_token_indices", [])
        if isinstance(ids, dict):
            ids = next((rows for name, rows in ids.items() if module.endswith(name)), None)
        return list(ids or ())
