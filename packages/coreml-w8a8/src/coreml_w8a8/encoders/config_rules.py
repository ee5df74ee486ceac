"""Refuse, by name, a config field that changes the arithmetic in a way that is not applied.

transformers ignores several of these too, so no comparison with it would show the difference.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from ckpt_run.model import facts
from ckpt_run.model.facts import Config
from coreml_export_llm.source.architecture import ACTIVATIONS
from coreml_w8a8.encoders.families import Family
from manifest_common import ToolError

_OFF: tuple[Any, ...] = (None, False, 0, {}, [])
_NAMED = tuple(ACTIVATIONS)
# The values that a field may have, if it is there.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("is_decoder", "is_causal", "add_cross_attention", "pruned_heads"), _OFF),
    "position_embedding_type": (None, "absolute"),
}
_ALSO: dict[str, dict[str, tuple[Any, ...]]] = {
    "albert": {"num_hidden_layers": tuple(range(1, 257))},  # no weights bound their number
    "deberta-v2": {
        **dict.fromkeys(("pooler_hidden_act", "conv_act"), _NAMED),
        "conv_kernel_size": (0, *range(1, 64, 2)),
        "talking_head": _OFF,
        "z_steps": (None, 0, 1),
    },
    "modernbert": {
        "classifier_activation": _NAMED,
        "classifier_pooling": ("cls", "mean"),
        "position_embedding_type": (None, "absolute", "sans_pos"),
        "causal_mask": _OFF,
    },
    # The fields of Nomic's own code, which its checkpoints keep beside those of transformers.
    "nomic_bert": {
        **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm"), _OFF),
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), _OFF),
        **dict.fromkeys(("rotary_emb_interleaved", "rotary_emb_scale_base"), _OFF),
        **dict.fromkeys(("moe_every_n_layers", "scale_attn_by_inverse_layer_idx"), _OFF),
        "num_experts": (None, 0, 1),
        "activation_function": ("swiglu",),
        "rotary_emb_fraction": (1,),
        "scale_attn_weights": (True,),
    },
}
# Nomic's name -> the one that transformers reads, and its default.
_NOMIC_NAMES = {
    "n_embd": ("hidden_size", 768),
    "n_head": ("num_attention_heads", 12),
    "n_inner": ("intermediate_size", 3072),
    "n_layer": ("num_hidden_layers", 12),
    "layer_norm_epsilon": ("layer_norm_eps", 1e-12),
    "rotary_emb_base": ("rope_theta", 1000),
}


def require_supported(name: str, config: Config, family: Family, longest: int) -> None:
    """`longest` is the most tokens that the package will take."""
    if field := next(_unsupported(config, family, longest), None):
        raise ToolError(f"{name}: {field}={config.get(field)!r:.60} is not supported")
    if config["model_type"] != "nomic_bert":
        return
    rope = config.get("rope_parameters")
    read = {**config, **(rope if isinstance(rope, dict) else {})}
    for theirs, (ours, default) in _NOMIC_NAMES.items():
        if config.get(theirs) not in (None, value := read.get(ours, default)):
            raise ToolError(
                f"{name}: {theirs}={config[theirs]!r:.60}, but transformers goes by {ours}, which "
                f"is {value!r:.60}; set {ours} in config.json to the same"
            )


def _unsupported(config: Config, family: Family, longest: int) -> Iterator[str]:
    kind = config["model_type"]
    allowed = _ALLOWED | {family.activation_field: _NAMED} | _ALSO.get(kind, {})
    for field, value in config.items():
        if field in allowed and value not in allowed[field]:
            yield field
        is_amount = re.search(r"dropout|_range$|_eps$|_heads$", field)
        if is_amount and isinstance(value, int | float) and not 0 <= value < math.inf:
            yield field
    pad, types = config.get("pad_token_id", 1), config.get("type_vocab_size", family.token_types)
    if family.positions == "after-padding" and (
        type(pad) is not int or not 0 <= pad < (facts.vocabulary(config) or math.inf)
    ):
        yield "pad_token_id"
    least = 1 if family.token_types else 0  # DeBERTa may have none
    if family.token_types is not None and (type(types) is not int or types < least):
        yield "type_vocab_size"
    if family.positions == "rotary":
        # It picks its frequencies by the length of the text, which padding would change.
        yield from (
            f for f in ("rope_parameters", "rope_scaling") if "longrope" in str(config.get(f))
        )
    if kind == "nomic_bert":
        trained = facts.size_of(config, "max_trained_positions") or family.max_positions
        if config.get("rotary_scaling_factor") and longest > trained:
            yield "rotary_scaling_factor"
    elif any(str(name).startswith("AutoModel") for name in config.get("auto_map") or ()):
        yield "auto_map"
