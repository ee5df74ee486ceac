"""What a text config says about each layer: how many there are, and of which type.

transformers derives some per-layer lists from the layer's number when a config omits them.
Renumbering would silently change those layers, so the lists are spelled out before a cut.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ckpt_run.model.facts import Config, class_defaults, size_of

Rule = Callable[[Config, int], Any]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# Layers that carry a recurrent or convolutional state instead of keys and values.
RECURRENT = frozenset({LINEAR, "mamba", "conv", "recurrent"})
_PATTERN_LETTERS = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}


def _full_every(period: int, other: str, field: str = "") -> Rule:
    return lambda config, i: other if (i + 1) % (size_of(config, field) or period) else FULL


def _slides(config: Config) -> bool:
    return bool(config.get("use_sliding_window")) and config.get("sliding_window", 1) is not None


def _window_layers(config: Config) -> int:
    stated = size_of(config, "max_window_layers")
    return 28 if stated is None else stated


def _qwen_window(config: Config, i: int) -> str:
    return SLIDING if _slides(config) and i >= _window_layers(config) else FULL


def _qwen2_moe_window(config: Config, i: int) -> str:
    early = i < _window_layers(config)
    return SLIDING if _slides(config) and early and i % 2 == 0 else FULL


def _uses_rope(config: Config, i: int) -> int:
    return int((i + 1) % (config.get("no_rope_layer_interval") or 4) != 0)


def _modernbert_window(config: Config, i: int) -> str:
    return SLIDING if i % (config.get("global_attn_every_n_layers") or 3) else FULL


_DELTA_NET = {"layer_types": _full_every(4, LINEAR, "full_attention_interval")}
_ALTERNATING = {"layer_types": _full_every(2, SLIDING)}

# model_type -> list that may be omitted -> its value at layer i.
IMPLIED_LISTS: dict[str, dict[str, Rule]] = {
    "afmoe": {"layer_types": _full_every(4, SLIDING, "global_attn_every_n_layers")},
    "cohere2": {"layer_types": _full_every(4, SLIDING, "sliding_window_pattern")},
    "gemma2": _ALTERNATING,
    "gemma3_text": {"layer_types": _full_every(6, SLIDING, "sliding_window_pattern")},
    "gpt_oss": _ALTERNATING,
    "llama4_text": {"no_rope_layers": _uses_rope},
    "modernbert": {"layer_types": _modernbert_window},
    "modernbert-decoder": {"layer_types": _modernbert_window},
    "olmo3": {"layer_types": _full_every(4, SLIDING)},
    "qwen2": {"layer_types": _qwen_window},
    "qwen2_moe": {"layer_types": _qwen2_moe_window},
    "qwen3": {"layer_types": _qwen_window},
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET,
    "smollm3": {"no_rope_layers": _uses_rope},
    "vaultgemma": _ALTERNATING,
}

# Fields tied to layer numbers to which some classes give a value of their own when it is left out.
IMPLIED_FIELDS = (
    "attn_layer_offset", "attn_layer_period", "block_types", "cross_attention_layers",
    "expert_layer_offset", "expert_layer_period", "first_k_dense_replace",
    "hidden_size_per_layer_input", "mlp_only_layers", "moe_layer_start_index", "num_dense_blocks",
    "num_dense_layers", "num_kv_shared_layers", "scale_depth",
)  # fmt: skip


def spelled_out(config: Config, depth: int) -> dict[str, Any]:
    """Return the config with the layer schedules that its family would fill in made explicit."""
    family = config.get("model_type", "")
    explicit, defaults = dict(config), class_defaults(config)
    for field in IMPLIED_FIELDS:
        if field in defaults:
            explicit.setdefault(field, defaults[field])
    for field, rule in IMPLIED_LISTS.get(family, {}).items():
        if not config.get(field):
            explicit[field] = [rule(config, i) for i in range(depth)]
    if cycle := explicit.get("block_types"):
        explicit["block_types"] = [cycle[i % len(cycle)] for i in range(depth)]
    return explicit


def layer_types(config: Config, depth: int) -> list[str]:
    """Return each layer's type, from whichever field the family uses for it."""
    config = spelled_out(config, depth)
    for field in ("layer_types", "layers_block_type", "block_types"):
        if config.get(field):
            return [FULL if kind == "attention" else str(kind) for kind in config[field]]
    if pattern := config.get("hybrid_override_pattern"):
        return [_PATTERN_LETTERS.get(letter, letter) for letter in pattern]
    for field, other in (("full_attn_idxs", "conv"), ("attn_layer_indices", LINEAR)):
        if config.get(field) is not None:
            return [FULL if i in config[field] else other for i in range(depth)]
    if period := config.get("attn_layer_period"):
        offset = config.get("attn_layer_offset") or 0
        return [FULL if i % period == offset else LINEAR for i in range(depth)]
    recurrent = config.get("model_type") in {"mamba", "mamba2", "falcon_mamba", "rwkv"}
    return ["recurrent" if recurrent else FULL] * depth


def attends(kind: str) -> bool:
    """Say whether a layer of this type keeps keys and values."""
    return kind not in RECURRENT and kind not in {"mlp", "moe"}


def is_hybrid(types: Sequence[str]) -> bool:
    """Say whether a stack mixes attention with recurrent layers."""
    return any(kind in RECURRENT for kind in types) and any(map(attends, types))


def block_ends(types: Sequence[str]) -> list[int]:
    """Return the depths at which a stack may be cut short.

    A hybrid stack ends on a whole repeat of its pattern or, lacking one, on an attention layer.
    """
    depth = len(types)
    if not is_hybrid(types):
        return list(range(1, depth + 1))
    for size in range(2, depth // 2 + 1):
        if list(types) == list(types[:size]) * (depth // size):
            return list(range(size, depth + 1, size))
    return sorted({i + 1 for i, kind in enumerate(types) if attends(kind)} | {depth})
