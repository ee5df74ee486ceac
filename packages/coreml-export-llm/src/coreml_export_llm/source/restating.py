"""Fields that a family's config leaves to be worked out, as transformers works them out."""

from __future__ import annotations

from typing import Any

from coreml_export_llm.source.family import CONV, FULL, MAX_LAYERS, SLIDING, Fields, count, number
from manifest_common import ToolError


def _indices(fields: Fields) -> range:
    return range(count(fields, "num_hidden_layers", most=MAX_LAYERS))


def granite4(fields: Fields, config: Fields) -> Fields:
    kinds = fields["layer_types"] or config.get("layers_block_type")
    if not isinstance(kinds, list) or any(kind not in ("attention", FULL) for kind in kinds):
        raise ToolError(
            'layer_types must name "attention" for each layer: the Mamba layers of Granite 4 are '
            'not supported, so choose a model without "-h-" in its name'
        )
    if fields["num_local_experts"] != 0:
        raise ToolError("num_local_experts must be 0: the experts of Granite 4 are not supported")
    return {"layer_types": [FULL] * len(kinds)}


def ministral3(fields: Fields, config: Fields) -> Fields:
    if fields["rope_parameters"] is not None:
        return {}
    return {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "attention_factor": 1.0,
            "llama_4_scaling_beta": 0.1,
        }
    }


def hunyuan(fields: Fields, config: Fields) -> Fields:
    """With an ``alpha``, its dynamic RoPE is a fixed one with a larger base."""
    rope = fields["rope_scaling"] or fields["rope_parameters"] or {}
    if rope.get("alpha") and (rope.get("rope_type") or rope.get("type")) == "dynamic":
        return {"rope_scaling": {**rope, "rope_type": "ntk_alpha"}}
    return {}


def lfm2(fields: Fields, config: Fields) -> Fields:
    width = count(config, "block_ff_dim", fields["intermediate_size"])
    if fields["block_auto_adjust_ff_dim"]:
        width = 2 * width // 3
        if multiplier := number(fields, "block_ffn_dim_multiplier"):
            width = int(multiplier * width)
            width += -width % count(fields, "block_multiple_of")
    attending = fields["full_attn_idxs"]
    if not isinstance(attending, list | None):
        raise ToolError("full_attn_idxs must be a list")
    kinds = [FULL if attending is None or i in attending else CONV for i in _indices(fields)]
    return {
        "intermediate_size": width,
        "layer_types": fields["layer_types"] or kinds,
        "tie_word_embeddings": config.get("tie_embedding", fields["tie_word_embeddings"]),
    }


def gemma4(fields: Fields, config: Fields) -> Fields:
    kinds = fields["layer_types"] or [SLIDING if (i + 1) % 6 else FULL for i in _indices(fields)]
    kinds = [*kinds[:-1], FULL]
    restated: dict[str, Any] = {
        "layer_types": kinds,
        "attention_multiplier": 1.0,
        "rope_local_base_freq": 1e4,
    }
    if fields["rope_parameters"] is None:
        restated["rope_parameters"] = {
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        }
    if "per_layer_config" not in config:
        own = {"head_dim": count(config, "global_head_dim", 512)}
        if fields["attention_k_eq_v"] and config.get("num_global_key_value_heads") is not None:
            own["num_key_value_heads"] = count(config, "num_global_key_value_heads")
        restated["per_layer_config"] = {i: own for i, kind in enumerate(kinds) if kind == FULL}
    return restated
