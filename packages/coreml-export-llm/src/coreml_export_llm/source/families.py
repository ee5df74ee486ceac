"""The model families, as data. A new family is a new row."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from coreml_export_llm.source import restating
from coreml_export_llm.source.family import DELTA, FULL, SLIDING, Family, Fields, Names, count


def _every_layer(fields: Fields, index: int) -> str:
    return SLIDING if fields["sliding_window"] else FULL


def _upper_layers(fields: Fields, index: int) -> str:
    return _every_layer(fields, index) if index >= fields["max_window_layers"] else FULL


def _full_every(period: int | str, other: str = SLIDING) -> Callable[[Fields, int], str]:
    """Full attention closes each run of ``period`` layers: a number, or a field that holds one."""

    def layer_type(fields: Fields, index: int) -> str:
        length = count(fields, period) if isinstance(period, str) else period
        return other if (index + 1) % length else FULL

    return layer_type


def _has_rope(fields: Fields, index: int) -> bool:
    """SmolLM3's list is named for the layers without RoPE, but holds 1 for those with it."""
    if fields.get("no_rope_layers") is not None:
        return bool(fields["no_rope_layers"][index])
    return bool((index + 1) % count(fields, "no_rope_layer_interval"))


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
_GRANITE = {
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "logits_scaling": 1.0,
}
_OLMO = {"vocab_size": 50304, "rms_norm_eps": 1e-5, "attention_bias": False}
_POST_NORMS = Names(
    mixer_norm=None,
    mixer_post_norm="post_attention_layernorm",
    mlp_norm=None,
    mlp_post_norm="post_feedforward_layernorm",
)
_SANDWICH = Names(
    mixer_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
)

FAMILIES: Mapping[str, Family] = {
    "llama": Family("Llama", _BIASES),
    "mistral": Family("Mistral", _MISTRAL, layer_type=_every_layer),
    "ministral3": Family(
        "Ministral 3",
        {
            "vocab_size": 131072,
            "intermediate_size": 14336,
            "num_hidden_layers": 34,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 262144,
            "sliding_window": None,
        },
        restate=restating.ministral3,
        layer_type=_every_layer,
        query_growth=True,
    ),
    "qwen2": Family("Qwen2", _QWEN, layer_type=_upper_layers, qkv_bias=True),
    "qwen3": Family(
        "Qwen3",
        {**_QWEN, "head_dim": 128, "attention_bias": False},
        layer_type=_upper_layers,
        qk_norm="head",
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
        layer_type=lambda fields, i: FULL if _has_rope(fields, i) else _every_layer(fields, i),
        rotates=lambda fields, i, kind: _has_rope(fields, i),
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
        layer_type=_full_every(2),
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
            "use_bidirectional_attention": False,
        },
        names=_SANDWICH,
        aliases={"hidden_act": "hidden_activation"},
        layer_type=_full_every("sliding_window_pattern"),
        norm_offset=1.0,
        qk_norm="head",
        scale_embedding=True,
    ),
    "gemma4_text": Family(
        "Gemma 4",
        {
            **{name: value for name, value in _GEMMA.items() if name != "query_pre_attn_scalar"},
            "vocab_size": 262144,
            "num_hidden_layers": 30,
            "max_position_embeddings": 131072,
            "sliding_window": 512,
            "final_logit_softcapping": None,
            "rope_theta": 1e6,
            "per_layer_config": None,
            "attention_k_eq_v": False,
            "num_kv_shared_layers": 0,
            "use_double_wide_mlp": False,
            "vocab_size_per_layer_input": 262144,
            "hidden_size_per_layer_input": 256,
        },
        names=_SANDWICH,
        aliases={"hidden_act": "hidden_activation"},
        fixed={
            "enable_moe_block": (False,),
            "rope_scaling": (),
            "use_bidirectional_attention": (False, "vision"),  # which leaves text causal
        },
        restate=restating.gemma4,
        qk_norm="head",
        value_norm=True,
        layer_scalar=True,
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
    "granite": Family("Granite", {**_BIASES, **_GRANITE}),
    "granitemoehybrid": Family(
        "Granite 4",
        {
            **_GRANITE,
            "intermediate_size": 1024,
            "attention_bias": False,
            "num_local_experts": 8,
            "position_embedding_type": None,
            "layer_types": None,
        },
        names=Names(mlp_in=("shared_mlp.input_linear",), mlp_out="shared_mlp.output_linear"),
        aliases={"intermediate_size": "shared_intermediate_size"},
        fixed={"position_embedding_type": ("rope", "nope")},
        restate=restating.granite4,
        rotates=lambda fields, i, kind: fields["position_embedding_type"] == "rope",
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
        rotates=lambda fields, i, kind: False,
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
        layer_type=_full_every("full_attention_interval", DELTA),
        norm_offset=1.0,
        qk_norm="head",
        output_gate=True,
    ),
    "lfm2": Family(
        "LFM2",
        {
            "vocab_size": 65536,
            "hidden_size": 2560,
            "intermediate_size": 12288,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 128000,
            "tie_word_embeddings": True,
            "rope_theta": 1e6,
            "conv_bias": False,
            "conv_L_cache": 3,
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
            "full_attn_idxs": None,
            "layer_types": None,
        },
        names=Names(
            final_norm="embedding_norm",
            mixer_norm="operator_norm",
            qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
            attention_out="self_attn.out_proj",
            mlp_norm="ffn_norm",
            mlp_in=("feed_forward.w1", "feed_forward.w3"),
            mlp_out="feed_forward.w2",
        ),
        aliases={"rms_norm_eps": "norm_eps"},
        fixed={"hidden_act": ("silu", "swish"), "block_use_swiglu": (True,)},
        restate=restating.lfm2,
        qk_norm="head",
    ),
    "olmo2": Family("OLMo 2", _OLMO, names=_POST_NORMS, qk_norm="projection"),
    "olmo3": Family(
        "OLMo 3",
        {**_OLMO, "rope_theta": 5e5, "sliding_window": 4096, "layer_types": None},
        names=_POST_NORMS,
        restate=lambda fields, config: {"rope_local_base_freq": 5e5},
        layer_type=_full_every(4),
        qk_norm="projection",
    ),
    "exaone4": Family(
        "EXAONE 4",
        {
            "vocab_size": 102400,
            "intermediate_size": 16384,
            "num_key_value_heads": 32,
            "rms_norm_eps": 1e-5,
            "sliding_window": 4096,
            "sliding_window_pattern": 4,
            "layer_types": None,
        },
        names=_POST_NORMS,
        fixed={"reorder_qk_norm": (True,)},
        layer_type=_full_every("sliding_window_pattern"),
        rotates=lambda fields, i, kind: kind == SLIDING or fields["sliding_window"] is None,
        qk_norm="head",
    ),
    "ernie4_5": Family(
        "ERNIE 4.5",
        {
            **_BIASES,
            "vocab_size": 103424,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 18,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "rope_theta": 5e5,
        },
        aliases={"attention_bias": "use_bias", "mlp_bias": "use_bias"},
        fixed={"compression_ratio": (1,), "rope_interleaved": (True,)},
        interleaved_rope=True,
    ),
    "hunyuan_v1_dense": Family(
        "Hunyuan",
        {"vocab_size": 290943, "rms_norm_eps": 1e-5, "attention_bias": False},
        names=Names(qk_norms=("self_attn.query_layernorm", "self_attn.key_layernorm")),
        fixed={
            "add_classification_head": (False,),
            "norm_type": ("rms", "hf_rms"),
            "num_experts": (0, 1),
            "use_cla": (False,),
            "use_qk_norm": (True,),
            "use_rotary_pos_emb": (True,),
        },
        restate=restating.hunyuan,
        qk_norm="rotated",
    ),
}

# Multimodal model types whose text model stands alone, with the type that it has by default.
MULTIMODAL: Mapping[str, str] = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
}
