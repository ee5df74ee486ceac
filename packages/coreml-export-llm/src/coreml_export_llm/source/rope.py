"""Rotary position tables. Angles are computed in float64: float16 is off by 0.16 at 512."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coreml_export_llm.source.family import FULL, SLIDING, Family, Fields, count
from manifest_common import ToolError

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    """Frequencies of the rotated pairs. LongRoPE takes a second set past ``switch`` tokens."""

    frequencies: tuple[float, ...]
    gain: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    switch: int | None = None
    growth: float = 0.0  # Ministral 3's queries grow by steps, one every ``period`` positions
    period: int | None = None

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def switches_within(self, context: int) -> bool:
        return self.switch is not None and self.switch < context

    def query_gains(self, context: int) -> Floats | None:
        """[context, 1], or None if the context ends before the first step."""
        if self.period is None or self.period >= context:
            return None
        return np.asarray(1 + self.growth * np.log1p(np.arange(context) // self.period))[:, None]

    def tables(self, context: int) -> tuple[Floats, Floats]:
        """cos and signed sin, [context, width]; the long set's rows follow if it can be reached."""
        sets = [self.frequencies]
        if self.switches_within(context):
            sets.append(self.long_frequencies)
        angles = np.concatenate([np.outer(np.arange(context), f) for f in sets])
        cos, sin = self.gain * np.cos(angles), self.gain * np.sin(angles)
        return np.hstack([cos, cos]), np.hstack([-sin, sin])


def _llama3(base: Floats, p: Fields) -> Rope:
    turns = p["original_max_position_embeddings"] * base / (2 * math.pi)
    low, high = p["low_freq_factor"], p["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return Rope(tuple(base * (kept + (1 - kept) / p["factor"])))


def _factor(p: Fields) -> float:
    stretch = p["max_position_embeddings"] / p["original_max_position_embeddings"]
    return float(p.get("factor") or stretch)


def _yarn(base: Floats, p: Fields) -> Rope:
    factor, width = _factor(p), 2 * len(base)

    def pair_with(turns: float) -> float:
        wavelength = p["original_max_position_embeddings"] / turns
        return width * math.log(wavelength / (2 * math.pi)) / (2 * math.log(p["rope_theta"]))

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = pair_with(p.get("beta_fast") or 32), pair_with(p.get("beta_slow") or 1)
    if p.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    stretched = np.clip((np.arange(len(base)) - low) / (high - low or 0.001), 0, 1)
    gain = magnitude(1)
    if p.get("mscale") and p.get("mscale_all_dim"):
        gain = magnitude(p["mscale"]) / magnitude(p["mscale_all_dim"])
    frequencies = base * (1 - stretched + stretched / factor)
    return Rope(tuple(frequencies), float(p.get("attention_factor") or gain))


def _longrope(base: Floats, p: Fields) -> Rope:
    original = int(p["original_max_position_embeddings"])
    gain = math.sqrt(1 + math.log(max(_factor(p), 1)) / math.log(original))
    short, long = (tuple(base / np.array(p[key], float)) for key in ("short_factor", "long_factor"))
    return Rope(short, float(p.get("attention_factor") or gain), long, original)


def _ntk_alpha(base: Floats, p: Fields) -> Rope:
    return Rope(tuple(base * float(p["alpha"]) ** -np.linspace(0, 1, len(base))))


def _proportional(base: Floats, p: Fields) -> Rope:
    """The slowest pairs stand still, and the others turn as they would in a whole head."""
    turning = np.arange(len(base)) < int(p.get("partial_rotary_factor", 1) * len(base))
    return Rope(tuple(base * turning / p.get("factor", 1)))


# RoPE type: how it bends the plain frequencies, and the parameters that it understands.
_TYPES: dict[str, tuple[Callable[[Floats, Fields], Rope], str]] = {
    "default": (lambda base, p: Rope(tuple(base)), ""),
    # Dynamic NTK departs from the default only past max_position_embeddings, which is refused.
    "dynamic": (lambda base, p: Rope(tuple(base)), "factor"),
    "linear": (lambda base, p: Rope(tuple(base / p["factor"])), "factor"),
    "llama3": (_llama3, "factor low_freq_factor high_freq_factor"),
    "yarn": (_yarn, "factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate"),
    "longrope": (_longrope, "factor attention_factor short_factor long_factor"),
    "proportional": (_proportional, "factor"),
    # Hunyuan's configs carry YaRN's parameters too, which its code does not read.
    "ntk_alpha": (_ntk_alpha, "alpha factor beta_fast beta_slow mscale mscale_all_dim"),
}
# Multimodal RoPE gives text the same position on all three axes, so its sections change nothing.
_SHARED = "rope_type type rope_theta partial_rotary_factor original_max_position_embeddings"
_INERT = "mrope_section mrope_interleaved finetuned max_position_embeddings"


def _parameters(fields: Fields, layer_type: str) -> dict[str, Any]:
    """One layer type's parameters, from transformers 5's ``rope_parameters`` or the older keys."""
    current, older = fields["rope_parameters"] or {}, fields["rope_scaling"] or {}
    theta = fields["rope_theta"]
    if "rope_local_base_freq" not in fields:
        given = older or current
    elif current and not current.keys() & {FULL, SLIDING}:
        raise ToolError(f"rope_parameters must have the entries {FULL} and {SLIDING}")
    elif not isinstance(current.get(layer_type), dict | None):
        raise ToolError(f"{layer_type} in rope_parameters must be an object")
    elif layer_type == SLIDING:
        given, theta = current.get(layer_type) or {}, fields["rope_local_base_freq"]
    else:
        given = {**(current.get(layer_type) or {}), **older}
    return {"rope_theta": theta, **given}


def read_rope(family: Family, fields: Fields, layer_type: str, head_dim: int) -> Rope:
    p = _parameters(fields, layer_type)
    kind = str(p.get("rope_type") or p.get("type") or "default")
    kind = family.rope_aliases.get(kind, kind)
    if kind not in _TYPES:
        raise ToolError(f"RoPE type {kind!r} is not supported; these are: {', '.join(_TYPES)}")
    bend, own = _TYPES[kind]
    growth = p.pop("llama_4_scaling_beta", None) if family.query_growth else None
    for key in sorted(p.keys() - f"{own} {_SHARED} {_INERT}".split()):
        if p[key] is not None:
            raise ToolError(f"RoPE parameter {key!r} is not supported with type {kind!r}")
    if "rope_local_base_freq" in fields and not p.get("truncate", True):  # transformers ignores it
        raise ToolError(f"RoPE parameter 'truncate' must be true for {family.title}")
    share = p.get("partial_rotary_factor") or fields.get("partial_rotary_factor") or 1
    if kind == "proportional":
        p["partial_rotary_factor"], share = share, 1
    elif share != 1 and "partial_rotary_factor" not in fields:
        raise ToolError(f"partial_rotary_factor = {share} is not supported for {family.title}")
    p["max_position_embeddings"] = fields["max_position_embeddings"]
    # As in transformers, the top-level field wins unless each layer type has its own parameters.
    original = p.get("original_max_position_embeddings")
    if "rope_local_base_freq" not in fields:
        original = fields["original_max_position_embeddings"] or original
    p["original_max_position_embeddings"] = original or fields["max_position_embeddings"]
    try:
        width = int(head_dim * share)
        if width % 2 or not 0 < width <= head_dim:
            raise ValueError(f"it would rotate {width} of a head's {head_dim} values")
        with np.errstate(divide="raise", invalid="raise"):
            rope = bend(float(p["rope_theta"]) ** -(np.arange(0, width, 2) / width), p)
        if not growth:
            return rope
        period = count(p, "original_max_position_embeddings")
        return replace(rope, growth=float(growth), period=period)
    except KeyError as error:
        raise ToolError(f"RoPE type {kind!r} needs the parameter {error}") from None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ToolError(f"the parameters of RoPE type {kind!r} are not valid: {error}") from None
