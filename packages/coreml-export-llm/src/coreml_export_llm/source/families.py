"""The model families, as data. A new family is a new row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

FULL, SLIDING, DELTA = "full_attention", "sliding_attention", "linear_attention"

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Names:
    """Module names below the text model's prefix. One name in a tuple means a fused projection."""

    table: str = "embed_tokens"
    positions: str | None = None
    layers: str = "layers"
    final_norm: str = "norm"
    mixer_norm: str = "input_layernorm"
    mixer_post_norm: str | None = None
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_post_norm: str | None = None
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"


@dataclass(frozen=True)
class Family:
    """What sets a family apart from Llama.

    ``fields`` lists the config fields that transformers reads for it, beyond ``COMMON_FIELDS``,
    with transformers' defaults. ``layer_type`` applies when the config lists no ``layer_types``.
    """

    title: str
    fields: Fields
    names: Names = field(default_factory=Names)
    aliases: Mapping[str, str] = field(default_factory=dict)  # Llama's field name: this family's
    layer_type: Callable[[Fields, int], str] = lambda fields, index: FULL
    rope_aliases: Mapping[str, str] = field(default_factory=dict)
    layer_norm: bool = False  # LayerNorm with a bias, in place of RMSNorm
    norm_offset: float = 0.0  # added to each stored norm weight
    qk_norm: bool = False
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


def _every_layer(fields: Fields, index: int) -> str:
    return SLIDING if fields["sliding_window"] else FULL


def _upper_layers(fields: Fields, index: int) -> str:
    return _every_layer(fields, index) if index >= fields["max_window_layers"] else FULL


def has_rope(fields: Fields, index: int) -> bool:
    """SmolLM3's list is named for the layers without RoPE, but holds 1 for those with it."""
    if fields.get("no_rope_layers") is not None:
        return bool(fields["no_rope_layers"][index])
    interval = fields.get("no_rope_layer_interval")
    return not interval or bool((index + 1) % interval)


_BIASES = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "layer_types": None,
}
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}
_SANDWICH = Names(
    mixer_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
)

FAMILIES: Mapping[str, Family] = {
    "llama": Family("Llama", _BIASES),
    "mistral": Family("Mistral", _MISTRAL, layer_type=_every_layer),
    "qwen2": Family("Qwen2", _QWEN, layer_type=_upper_layers, qkv_bias=True),
    "qwen3": Family(
        "Qwen3",
        {**_QWEN, "head_dim": 128, "attention_bias": False},
        layer_type=_upper_layers,
        qk_norm=True,
    ),
    "smollm3": Family(
        "SmolLM3",
        {
            **_BIASES,
            "vocab_size": 128256,
            "hidden_size": 2048,
            "num_hidden_layers": 36,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "tie_word_embeddings": True,
            "rope_theta": 2e6,
            "use_sliding_window": False,
            "sliding_window": None,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
            "layer_types": None,
        },
        layer_type=lambda fields, i: FULL if has_rope(fields, i) else _every_layer(fields, i),
    ),
    "gemma2": Family(
        "Gemma 2",
        {
            **_GEMMA,
            "vocab_size": 256000,
            "max_position_embeddings": 8192,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        names=_SANDWICH,
        aliases={"hidden_act": "hidden_activation"},
        layer_type=lambda fields, i: FULL if i % 2 else SLIDING,
        norm_offset=1.0,
        scale_embedding=True,
    ),
    "gemma3_text": Family(
        "Gemma 3",
        {
            **_GEMMA,
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "final_logit_softcapping": None,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        names=_SANDWICH,
        aliases={"hidden_act": "hidden_activation"},
        layer_type=lambda fields, i: (
            SLIDING if (i + 1) % fields["sliding_window_pattern"] else FULL
        ),
        norm_offset=1.0,
        qk_norm=True,
        scale_embedding=True,
    ),
    "phi3": Family(
        "Phi-3",
        {
            "vocab_size": 32064,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "partial_rotary_factor": 1.0,
            "sliding_window": None,
        },
        names=Names(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",)),
        layer_type=_every_layer,
        rope_aliases={"su": "longrope", "yarn": "longrope"},
    ),
    "granite": Family(
        "Granite",
        {
            **_BIASES,
            "embedding_multiplier": 1.0,
            "residual_multiplier": 1.0,
            "attention_multiplier": 1.0,
            "logits_scaling": 1.0,
        },
    ),
    "gpt2": Family(
        "GPT-2",
        {
            "vocab_size": 50257,
            "hidden_size": 768,
            "intermediate_size": None,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "hidden_act": "gelu_new",
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 1024,
            "tie_word_embeddings": True,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        names=Names(
            table="wte",
            positions="wpe",
            layers="h",
            final_norm="ln_f",
            mixer_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            mlp_in=("mlp.c_fc",),
            mlp_out="mlp.c_proj",
        ),
        aliases={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "hidden_act": "activation_function",
            "rms_norm_eps": "layer_norm_epsilon",
            "max_position_embeddings": "n_positions",
        },
        layer_norm=True,
        all_bias=True,
        gated_mlp=False,
        transposed=True,
    ),
    "qwen3_5_text": Family(
        "Qwen3.5",
        {
            "vocab_size": 248320,
            "intermediate_size": 12288,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 32768,
            "attention_bias": False,
            "partial_rotary_factor": 0.25,
            "layer_types": None,
            "full_attention_interval": 4,
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
        },
        layer_type=lambda fields, i: DELTA if (i + 1) % fields["full_attention_interval"] else FULL,
        norm_offset=1.0,
        qk_norm=True,
        output_gate=True,
    ),
}

# Multimodal model types whose text model stands alone, with the type that it has by default.
MULTIMODAL: Mapping[str, str] = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
}
