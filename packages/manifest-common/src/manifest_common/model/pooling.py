"""Read how a sentence-transformers model turns token vectors into one embedding."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manifest_common import ToolError
from manifest_common.disk.files import member, parse_json_object
from manifest_common.model.source import ModelSource

# The config's switch -> our name, in the order in which sentence-transformers concatenates them.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens")
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
_ORDER = ("Transformer", "Pooling", "Dense", "Normalize")


@dataclass(frozen=True)
class Dense:
    weights: Path
    activation: str | None


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    dense: tuple[Dense, ...] = ()
    normalize: bool = False


def read_pooling(source: ModelSource) -> Pooling | None:
    """None if the model has no `modules.json` with a pooling step."""
    modules = _read_modules(source)
    kinds = [kind for kind, _ in modules]
    if "Pooling" not in kinds:
        return None
    if not set(kinds) <= set(_ORDER) or kinds != sorted(kinds, key=_ORDER.index):
        raise ToolError(
            f"{source.name}: modules.json chains {', '.join(kinds)}; "
            f"only {', '.join(_ORDER)}, in that order, can be converted"
        )
    modes: tuple[str, ...] = ()
    dense = []
    for kind, folder in modules:
        if kind in ("Pooling", "Dense"):
            config = source.read_json(f"{folder}/config.json")
            if config is None:
                raise ToolError(f"{source.name}: {folder}/config.json is missing")
            if kind == "Pooling":
                modes = _modes(config, source.name)
            else:
                dense.append(_dense(config, source, folder))
    return Pooling(modes, tuple(dense), "Normalize" in kinds)


def _read_modules(source: ModelSource) -> list[tuple[str, str]]:
    path = member(source.folder, "modules.json")
    if not path.is_file():
        return []
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    listed = parse_json_object(f'{{"modules": {text}}}', path)["modules"]
    try:
        return [(entry["type"].rpartition(".")[2], str(entry["path"])) for entry in listed]
    except (AttributeError, KeyError, TypeError):
        raise ToolError(f"{path} must list modules, each with a `type` and a `path`") from None


def _modes(config: dict[str, Any], name: str) -> tuple[str, ...]:
    named = config.get("pooling_mode") or [m for key, m in _SWITCHES.items() if config.get(key)]
    modes = (named,) if isinstance(named, str) else tuple(named)
    if not modes or any(mode not in _MODES for mode in modes):
        raise ToolError(f"{name}: pooling {list(modes)} is not supported ({', '.join(_MODES)})")
    if config.get("include_prompt") is False:
        raise ToolError(f"{name}: pooling with include_prompt=false is not supported")
    return modes


def _dense(config: dict[str, Any], source: ModelSource, folder: str) -> Dense:
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    weights = member(source.folder, f"{folder}/model.safetensors")
    if activation not in _ACTIVATIONS:
        raise ToolError(f"{source.name}: the activation {activation} of {folder} is not supported")
    if not weights.is_file():
        raise ToolError(f"{source.name}: {folder} has no model.safetensors; pickles are never read")
    return Dense(weights, _ACTIVATIONS[activation])
