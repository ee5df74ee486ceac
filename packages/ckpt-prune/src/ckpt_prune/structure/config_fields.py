"""The config fields that are tied to layer numbers, by kind. A new field is a new entry here."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ckpt_run.model.facts import DEPTH_FIELDS
from manifest_common.errors import ToolError

# One value per layer, where the field is a list (or, for the pattern, a string).
PER_LAYER = frozenset(
    {
        "activation_sparsity_pattern",
        "attention_layers",
        "attention_window",
        "block_types",
        "hybrid_override_pattern",
        "intermediate_size",
        "layer_rope_theta",
        "layer_types",
        "layers_block_type",
        "mlp_layer_types",
        "moe_intermediate_size",
        "moe_layer_freq",
        "moe_topk",
        "no_rope_layers",
        "num_attention_heads_per_layer",
        "num_experts",
        "num_shared_expert",
        "swiglu_limits",
        "swiglu_limits_shared",
    }
)

# transformers reads the first entries of these, and allows more than there are layers.
MAY_RUN_LONG = frozenset({"no_rope_layers"})

# Lists of layer numbers.
INDEX_LISTS = (
    "attn_layer_indices",
    "cross_attention_layers",
    "full_attn_idxs",
    "local_layer_ids",
    "mlp_only_layers",
    "moe_layers",
)

# The number of leading layers that differ from the rest.
THRESHOLDS = (
    "dense_mlp_idx",
    "first_k_dense_replace",
    "max_window_layers",
    "moe_layer_start_index",
    "num_dense_blocks",
    "num_dense_layers",
)

# Every Nth layer is special -> the list that overrides the period where a config has it.
PERIODS: dict[str, str | None] = {
    "_sliding_window_pattern": "layer_types",
    "full_attention_interval": "layer_types",
    "global_attention_every_n_layers": "layer_types",
    "global_attn_every_n_layers": "layer_types",
    "interleave_moe_layer_step": "moe_layers",
    "layer_group_size": "layer_types",
    "moe_layer_freq": "mlp_layer_types",
    "moe_layer_interval": None,
    "no_rope_layer_interval": "no_rope_layers",
    "sliding_window_pattern": "layer_types",
}

# Periods that mark the first layer of each repeat. The others mark the last.
COUNTED_FROM_ZERO = frozenset(
    {
        ("*", "moe_layer_freq"),
        ("modernbert", "global_attn_every_n_layers"),
        ("modernbert-decoder", "global_attn_every_n_layers"),
    }
)

# Layer i is special when i % period == offset.
PERIODS_WITH_OFFSET = (
    ("attn_layer_period", "attn_layer_offset"),
    ("expert_layer_period", "expert_layer_offset"),
)

# The number of multi-token prediction layers, which some families store after the last layer.
MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")

# A field that no table lists is refused if its name looks like this...
SUSPECT = re.compile(r"(^|_)layers?(_|$)|_every(_|$)|_period$|_pattern$|_interval$")
# ...unless it is one of these, which say nothing about the text stack's numbering.
HARMLESS = re.compile(
    r"norm|drop|mtp|nextn|vision|token|^layer_scale|_per_layer_input$|^architectures$"
    r"|^layer_switch$|^time_step_|_section$|^ignore_keys|^keys_to_ignore|^rope_|^audio"
    r"|^quantization_config$|label|^task_|^matryoshka"
    # The layers of a head, and what steered the training.
    r"|pooler|classif|(^|_)(head|fc|proj|projector|projection|readout)_(\w+_)?layers?$"
    r"|^(head|projector)_|freez|frozen|trainable|checkpoint|^(log|logging|save|eval)_"
)

# transformers' code for these reads no field tied to layers but those above. Any other is idle,
# unless the checkpoint brings code of its own.
FULLY_READ = frozenset(
    """
    bert bloom camembert cohere deberta deberta-v2 distilbert electra falcon gemma gemma2
    gemma3_text gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe llama ministral ministral3
    mistral mixtral mobilebert modernbert mpnet olmo olmo2 olmo3 olmoe opt phi phi3 qwen2 qwen2_moe
    qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next roberta smollm3 stablelm starcoder2
    xlm-roberta ernie4_5 exaone4 granitemoehybrid hunyuan_v1_dense lfm2
    """.split()  # noqa: SIM905
)

# Families that no cut leaves intact.
DEPTH_DEPENDENT = {
    "albert": "its layers share one set of weights",
    "esmc": "it scales each residual branch by the number of layers",
    "gemma3n_text": "hidden_size_per_layer_input packs an embedding for every layer into one table",
    "minimax": "its attention decay is computed from the layer's number and the depth",
    "zamba": "its layers share one attention block",
    "zamba2": "its layers share attention blocks",
}

# Families whose layers cannot be renumbered. A prefix is still exact.
INDEX_DEPENDENT = {
    "beam": "it scales its residual stream by the layer's number",
    "big_bird": "its random attention is seeded with the layer's number",
    "diffllama": "its attention computes lambda_init from the layer's number",
    "phi4flash": "its attention computes lambda_init from the layer's number",
}

# Families that derive a list from the layer's number, by a rule that `schedules` does not have.
# transformers writes the list whenever it saves a config, and they are cut only if it is there.
NEEDS_LIST = {
    "layer_types": """
        bailing_hybrid beam cohere2_moe cohere_compass_text cwm deepseek_v4 dory dots1
        dots3_note_text ergo exaone4 exaone_moe flint gemma4_text gemma4_unified_text granite_swa
        granitemoe_swa inkling_text kimi_linear kolibri1 kolibri1_1 lara_mini lfm3 mimo_v2_flash
        neomme olmo_hybrid qwen4_exp_text qwen4_moe_text qwen4_text ultrabert
    """,
    "mlp_layer_types": """
        axk1 axk2 beam deepseek_v4 dots3_note_text ergo glm4_moe_lite hy_v3 kimi_linear laguna
        mimo_v2_flash minicpm5_moe
    """,
}

# Families in which the first (0) or last (-1) layer is built differently and has to stay.
FIXED_LAYER = {
    "gpt_neox_japanese": -1,
    "modernbert": 0,
    "modernbert-decoder": 0,
    "rwkv": 0,
    "zaya": 0,
}


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(type(item) is kind for item in value)


def _is_size(value: Any) -> bool:
    return _is_count(value) or _list_of(int)(value)


def _is_by_layer(value: Any) -> bool:
    return isinstance(value, dict) and all(re.fullmatch("[0-9]{1,9}", key) for key in value)


def _is_repeats(value: Any) -> bool:
    return _list_of(list)(value) and all(
        len(pair) == 2 and _list_of(str)(pair[0]) and _is_count(pair[1]) for pair in value
    )


_FORMS: tuple[tuple[str, Callable[[Any], bool], tuple[str, ...]], ...] = (
    ("a whole number", _is_count, (*DEPTH_FIELDS, *THRESHOLDS, *MTP_COUNTS)),
    ("a whole number", _is_count, tuple(name for pair in PERIODS_WITH_OFFSET for name in pair)),
    ("a whole number", _is_count, ("decoder_sparse_step", "num_kv_shared_layers")),
    ("a whole number", _is_count, ("full_attention_interval", "no_rope_layer_interval")),
    ("a whole number", _is_count, ("hidden_size", "n_embd", "vocab_size", "head_dim")),
    ("a whole number or a list", _is_size, ("intermediate_size", "n_inner", "moe_layer_freq")),
    ("a whole number or a list", _is_size, ("num_attention_heads", "num_key_value_heads")),
    ("a list of layer numbers", _list_of(int), INDEX_LISTS),
    ("a list of names", _list_of(str), ("architectures", "layer_types", "layers_block_type")),
    ("a list of names", _list_of(str), ("block_types",)),
    ("a list of [names, repeats]", _is_repeats, ("attention_types",)),
    (
        "a whole number or -1",
        lambda value: _is_count(value) or value == -1,
        ("moe_layer_end_index",),
    ),
    ("a number", lambda value: _is_count(value) or type(value) is float, ("scale_depth",)),
    (
        "a whole number",
        _is_count,
        ("global_attn_every_n_layers", "global_attention_every_n_layers"),
    ),
    ("a period or a pattern", lambda v: _is_size(v) or isinstance(v, str), tuple(PERIODS)),
    ("a name", lambda value: isinstance(value, str), ("model_type", "hybrid_override_pattern")),
    ("an object keyed by layer number", _is_by_layer, ("per_layer_config",)),
    ("an object", lambda value: isinstance(value, dict), ("quantization_config", "text_config")),
)


def require_well_formed(config: Mapping[str, Any], model: str) -> None:
    """Refuse a config in which a field that ckpt-prune computes with has the wrong form."""
    for form, fits, names in _FORMS:
        for name in names:
            if config.get(name) is not None and not fits(config[name]):
                raise ToolError(
                    f"{model}: {name} in config.json must be {form}, not {config[name]!r:.60}"
                )
