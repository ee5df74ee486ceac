"""What a row of the families' table can say, and the config fields that all rows share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from manifest_common import ToolError

FULL, SLIDING, DELTA, CONV = "full_attention", "sliding_attention", "linear_attention", "conv"
MAX_LAYERS = 1024

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Names:
    """Module names below the text model's prefix. One name in a tuple means a fused projection."""

    table: str = "embed_tokens"
    positions: str | None = None
    layers: str = "layers"
    final_norm: str = "norm"
    mixer_norm: str | None = "input_layernorm"
    mixer_post_norm: str | None = None
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str | None = "post_attention_layernorm"
    mlp_post_norm: str | None = None
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"


@dataclass(frozen=True)
class Family:
    """What sets a family apart from Llama.

    ``fields`` lists the config fields that transformers reads for it, beyond ``COMMON_FIELDS``,
    with transformers' defaults. ``layer_type`` applies when the config lists no ``layer_types``.
    ``fixed`` lists fields with the only values that are exported, ahead of ``NEUTRAL_VALUES``.
    ``restate`` takes the fields and the config, and gives the fields that follow from others.
    """

    title: str
    fields: Fields
    names: Names = field(default_factory=Names)
    aliases: Mapping[str, str] = field(default_factory=dict)  # Llama's field name: this family's
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    restate: Callable[[Fields, Fields], Fields] = lambda fields, config: {}
    layer_type: Callable[[Fields, int], str] = lambda fields, index: FULL
    rotates: Callable[[Fields, int, str], bool] = lambda fields, index, kind: True
    interleaved_rope: bool = False  # pairs are neighbours, not half a head apart
    query_growth: bool = False  # queries grow with their position, by llama_4_scaling_beta
    rope_aliases: Mapping[str, str] = field(default_factory=dict)
    layer_norm: bool = False  # LayerNorm with a bias, in place of RMSNorm
    norm_offset: float = 0.0  # added to each stored norm weight
    # What is normalized: each head, the whole projection, or each head after RoPE.
    qk_norm: Literal["head", "projection", "rotated"] | None = None
    value_norm: bool = False  # of each head, with no weight
    layer_scalar: bool = False  # a stored number multiplies each layer's output
    qkv_bias: bool = False
    all_bias: bool = False
    output_gate: bool = False  # the query projection also makes a gate for attention's output
    gated_mlp: bool = True
    scale_embedding: bool = False  # by the root of the hidden size
    transposed: bool = False  # layer weights are stored [in, out]


COMMON_FIELDS: Fields = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "rope_theta": 10000.0,
    "original_max_position_embeddings": None,
    "rope_scaling": None,
    "rope_parameters": None,
}

# Fields that change some model's arithmetic, with the values at which they do not. Any other
# value is refused unless the family lists the field.
NEUTRAL_VALUES: Mapping[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "alibi": (False,),
    "attention_bias": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "layer_rope_theta": (),
    "lm_head_bias": (False,),
    "logits_scaling": (1,),
    "mlp_bias": (False,),
    "no_rope_layers": (),
    "num_experts": (0,),
    "num_kv_shared_layers": (0,),
    "num_local_experts": (0,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "sliding_window": (),
    "use_bidirectional_attention": (False,),
}


def count(fields: Fields, name: str, fallback: int | None = None, most: int = 2**31 - 1) -> int:
    value = fallback if fields.get(name) is None else fields[name]
    if type(value) is not int or not 1 <= value <= most:
        raise ToolError(f"{name} must be a whole number from 1 to {most:,}, not {value!r:.60}")
    return value


def number(fields: Fields, name: str) -> float | None:
    value = fields.get(name)
    if value is None:
        return None
    if not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise ToolError(f"{name} must be a positive number that float32 holds, not {value!r:.60}")
    return float(value)
