"""From ``config.json`` to the numbers that the decoder needs, refusing what it cannot honour."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from coreml_export_llm.source import families
from coreml_export_llm.source.families import DELTA, FULL, SLIDING, Family, Fields
from coreml_export_llm.source.rope import Rope, read_rope
from manifest_common import ToolError
from manifest_common.model.facts import text_config

MAX_LAYERS = 1024
MAX_HEAD_DIM = 4096

# transformers' name of an activation: the MIL op and its parameters.
ACTIVATIONS: Mapping[str, tuple[str, Mapping[str, str]]] = {
    "silu": ("silu", {}),
    "swish": ("silu", {}),
    "relu": ("relu", {}),
    "gelu": ("gelu", {"mode": "EXACT"}),
    "gelu_new": ("gelu", {"mode": "TANH_APPROXIMATION"}),
    "gelu_pytorch_tanh": ("gelu", {"mode": "TANH_APPROXIMATION"}),
}
_LM_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Attention:
    """One attention layer."""

    scale: float
    rope: Rope | None
    window: int | None


@dataclass(frozen=True)
class Delta:
    """One gated delta-rule layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class Architecture:
    model_type: str
    family: Family
    layers: tuple[Attention | Delta, ...]
    vocab: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    activation: str
    epsilon: float
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    attention_cap: float | None
    logit_cap: float | None

    @property
    def attention_layers(self) -> list[Attention]:
        return [layer for layer in self.layers if isinstance(layer, Attention)]

    @property
    def delta_layers(self) -> list[Delta]:
        return [layer for layer in self.layers if isinstance(layer, Delta)]

    def rope_switch(self, context: int) -> int | None:
        """The length past which LongRoPE changes frequencies, if the context reaches it."""
        ropes = (layer.rope for layer in self.attention_layers if layer.rope)
        return next((rope.switch for rope in ropes if rope.switches_within(context)), None)


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Raises ``ToolError`` naming the model type or field that cannot be exported."""
    model_type, text = _text_model(config)
    family = families.FAMILIES[model_type]
    fields = _fields(family, text)
    hidden, heads = _count(fields, "hidden_size"), _count(fields, "num_attention_heads")
    kv_heads = _count(fields, "num_key_value_heads", heads)
    head_dim = _count(fields, "head_dim", hidden // heads, MAX_HEAD_DIM)
    if heads % kv_heads:
        raise ToolError(f"num_key_value_heads = {kv_heads} does not divide the {heads} heads")
    if str(fields["hidden_act"]) not in ACTIVATIONS:
        raise ToolError(
            f"the activation {fields['hidden_act']!r} is not supported; "
            f"these are: {', '.join(ACTIVATIONS)}"
        )
    max_positions = _count(fields, "max_position_embeddings")
    attention_bias = family.all_bias or bool(fields.get("attention_bias"))
    embedding_scale = math.sqrt(hidden) if family.scale_embedding else 1.0
    return Architecture(
        model_type=model_type,
        family=family,
        layers=_layers(family, fields, head_dim),
        vocab=_count(fields, "vocab_size"),
        hidden=hidden,
        mlp=_count(fields, "intermediate_size", 4 * hidden),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        activation=fields["hidden_act"],
        epsilon=_number(fields, "rms_norm_eps") or 0.0,
        tied=bool(config.get("tie_word_embeddings") or fields["tie_word_embeddings"]),
        qkv_bias=attention_bias or family.qkv_bias,
        out_bias=attention_bias,
        mlp_bias=family.all_bias or bool(fields.get("mlp_bias")),
        embedding_scale=_number(fields, "embedding_multiplier") or embedding_scale,
        residual_scale=_number(fields, "residual_multiplier") or 1.0,
        logit_scale=1 / (_number(fields, "logits_scaling") or 1.0),
        attention_cap=_number(fields, "attn_logit_softcapping"),
        logit_cap=_number(fields, "final_logit_softcapping"),
    )


def _text_model(config: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    model_type, text = str(config.get("model_type")), config
    if model_type in families.MULTIMODAL and (text := text_config(config)) is not config:
        model_type = str(text.get("model_type", families.MULTIMODAL[model_type]))
    # transformers gives this name to a Mistral whose config lists layer_types.
    model_type = "mistral" if model_type == "ministral" else model_type
    if model_type not in families.FAMILIES:
        supported = ", ".join(sorted([*families.FAMILIES, *families.MULTIMODAL]))
        raise ToolError(f"model_type {model_type!r} is not supported; these are: {supported}")
    classes = config.get("architectures")
    if isinstance(classes, list) and classes and not str(classes[0]).endswith(_LM_CLASSES):
        raise ToolError(f"{classes[0]} is not a causal language model")
    return model_type, text


def _fields(family: Family, text: Mapping[str, Any]) -> Fields:
    """The fields that this family reads, under Llama's names and with its defaults filled in."""
    defaults = {**families.COMMON_FIELDS, **family.fields}
    for name, neutral in families.NEUTRAL_VALUES.items():
        if name not in defaults and text.get(name) not in (None, *neutral):
            raise ToolError(
                f"{name} = {json.dumps(text[name])[:60]} is not supported for {family.title}"
            )
    fields = {
        name: text.get(family.aliases.get(name, name), default)
        for name, default in defaults.items()
    }
    if not fields.get("use_sliding_window", True):
        fields["sliding_window"] = None
    listed = text.get("layer_types") or []
    if not isinstance(listed, list):
        raise ToolError("layer_types must be a list")
    if "layer_types" not in fields and any(kind != FULL for kind in listed):
        raise ToolError(f"layer_types other than {FULL} are not supported for {family.title}")
    for name in ("rope_parameters", "rope_scaling"):
        if not isinstance(fields[name], dict | None):
            raise ToolError(f"{name} must be an object")
    return fields


def _count(fields: Fields, name: str, fallback: int | None = None, most: int = 2**31 - 1) -> int:
    value = fallback if fields.get(name) is None else fields[name]
    if type(value) is not int or not 1 <= value <= most:
        raise ToolError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
    return value


def _number(fields: Fields, name: str) -> float | None:
    value = fields.get(name)
    if value is None:
        return None
    if not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise ToolError(f"{name} must be a positive number that float32 holds, not {value!r:.60}")
    return float(value)


def _layers(family: Family, fields: Fields, head_dim: int) -> tuple[Attention | Delta, ...]:
    count = _count(fields, "num_hidden_layers", most=MAX_LAYERS)
    for name in ("layer_types", "no_rope_layers"):
        listed = fields.get(name)
        if listed is not None and (not isinstance(listed, list) or len(listed) != count):
            raise ToolError(f"{name} must have one entry for each of the {count} layers")
    for name in ("sliding_window_pattern", "full_attention_interval", "no_rope_layer_interval"):
        if name in fields and fields.get("layer_types") is None:
            _count(fields, name)
    if not fields.get("layer_types") and type(fields.get("max_window_layers", 0)) is not int:
        raise ToolError("max_window_layers must be a whole number")
    kinds = fields.get("layer_types") or [family.layer_type(fields, i) for i in range(count)]
    layers = tuple(_layer(family, fields, head_dim, i, kind) for i, kind in enumerate(kinds))
    if not any(isinstance(layer, Attention) for layer in layers):
        raise ToolError("layer_types has no attention layer, which transformers cannot run either")
    return layers


def _layer(
    family: Family, fields: Fields, head_dim: int, index: int, kind: str
) -> Attention | Delta:
    if kind == DELTA and "linear_conv_kernel_dim" in fields:
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        delta = Delta(*(_count(fields, f"linear_{size}") for size in (*sizes, "conv_kernel_dim")))
        if delta.value_heads % delta.key_heads or delta.kernel < 2:
            raise ToolError(
                "linear_num_key_heads must divide linear_num_value_heads, "
                "and linear_conv_kernel_dim must be at least 2"
            )
        return delta
    if kind not in (FULL, SLIDING):
        raise ToolError(f"the layer type {kind!r} is not supported for {family.title}")
    scale = _number(fields, "attention_multiplier")
    scale = scale or (_number(fields, "query_pre_attn_scalar") or head_dim) ** -0.5
    if not fields.get("scale_attn_weights", True):
        scale = 1.0
    if fields.get("scale_attn_by_inverse_layer_idx"):
        scale /= index + 1
    rotates = family.names.positions is None and families.has_rope(fields, index)
    return Attention(
        scale=scale,
        rope=read_rope(family, fields, kind, head_dim) if rotates else None,
        window=_count(fields, "sliding_window") if kind == SLIDING else None,
    )
