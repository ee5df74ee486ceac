"""From ``config.json`` to the numbers that the decoder needs, refusing what it cannot honour.

A config is read as the installed transformers reads it, with its defaults. Older spellings are read
too: `rope_scaling` and `rope_theta`, LFM2's `block_ff_dim` and `full_attn_idxs`, and Gemma 4's
`global_head_dim`.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpt_run.model.facts import text_config
from coreml_export_llm.source import families
from coreml_export_llm.source.family import (
    COMMON_FIELDS,
    CONV,
    DELTA,
    FULL,
    MAX_LAYERS,
    NEUTRAL_VALUES,
    SLIDING,
    Family,
    Fields,
    count,
    number,
)
from coreml_export_llm.source.rope import Rope, read_rope
from manifest_common import ToolError

MAX_HEAD_DIM = 4096

# transformers' name of an activation: the function that it stands for.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "sigmoid": "sigmoid",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}
_LM_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Attention:
    """One attention layer. ``slot`` is its row in the KV cache."""

    scale: float
    rope: Rope | None
    window: int | None  # it sees tokens that are fewer than this many places away
    kv_heads: int
    head_dim: int
    keys_as_values: bool = False  # one projection makes both
    shared: bool = False  # it reads the row that an earlier layer wrote
    slot: int = 0

    @property
    def cache_shape(self) -> tuple[int, int]:
        return self.kv_heads, self.head_dim


@dataclass(frozen=True)
class Delta:
    """One gated delta-rule layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int
    slot: int = 0

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class Conv:
    """One gated short convolution."""

    channels: int
    kernel: int
    bias: bool
    slot: int = 0


Layer = Attention | Delta | Conv


@dataclass(frozen=True)
class Architecture:
    model_type: str
    family: Family
    layers: tuple[Layer, ...]
    vocab: int
    hidden: int
    mlp: int
    shared_mlp: int  # the MLP's width in layers that share keys and values
    heads: int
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
    bidirectional: bool
    per_layer_vocab: int
    per_layer_width: int  # of the embedding that each layer gets of its own; 0 for none

    @property
    def kv_heads(self) -> int:
        """With ``head_dim``, the shape of the KV cache: the largest that any layer has."""
        return max(layer.kv_heads for layer in self.attention_layers)

    @property
    def head_dim(self) -> int:
        return max(layer.head_dim for layer in self.attention_layers)

    @property
    def cache_rows(self) -> int:
        return sum(not layer.shared for layer in self.attention_layers)

    @property
    def recurrent(self) -> list[Delta | Conv]:
        """The layers whose state, unlike a KV cache, cannot take a token twice."""
        return [layer for layer in self.layers if not isinstance(layer, Attention)]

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


def read_architecture(config: Mapping[str, Any], *, head: bool = True) -> Architecture:
    """Raises ``ToolError`` naming the model type or field that cannot be exported.

    Without ``head`` it is the model up to its final norm, whatever its class.
    """
    model_type, text = _text_model(config)
    classes = config.get("architectures")
    if head and isinstance(classes, list) and classes and not str(classes[0]).endswith(_LM_CLASSES):
        raise ToolError(f"{classes[0]} is not a causal language model")
    family = families.FAMILIES[model_type]
    fields = _fields(family, text)
    hidden, vocab = count(fields, "hidden_size"), count(fields, "vocab_size")
    bidirectional = bool(fields.get("use_bidirectional_attention"))
    if head and bidirectional:
        raise ToolError(
            "use_bidirectional_attention makes this an encoder, which cannot generate; "
            "convert it with `coreml-w8a8 convert`"
        )
    if str(fields["hidden_act"]) not in ACTIVATIONS:
        raise ToolError(
            f"the activation {fields['hidden_act']!r} is not supported; "
            f"these are: {', '.join(ACTIVATIONS)}"
        )
    max_positions = count(fields, "max_position_embeddings")
    attention_bias = family.all_bias or bool(fields.get("attention_bias"))
    embedding_scale = math.sqrt(hidden) if family.scale_embedding else 1.0
    mlp = count(fields, "intermediate_size", 4 * hidden)
    per_layer_vocab, per_layer_width = _per_layer_table(fields, vocab)
    return Architecture(
        model_type=model_type,
        family=family,
        layers=_layers(family, fields),
        vocab=vocab,
        hidden=hidden,
        mlp=mlp,
        shared_mlp=2 * mlp if fields.get("use_double_wide_mlp") else mlp,
        heads=count(fields, "num_attention_heads"),
        max_positions=max_positions,
        activation=fields["hidden_act"],
        epsilon=number(fields, "rms_norm_eps") or 0.0,
        tied=bool(config.get("tie_word_embeddings") or fields["tie_word_embeddings"]),
        qkv_bias=attention_bias or family.qkv_bias,
        out_bias=attention_bias,
        mlp_bias=family.all_bias or bool(fields.get("mlp_bias")),
        embedding_scale=number(fields, "embedding_multiplier") or embedding_scale,
        residual_scale=number(fields, "residual_multiplier") or 1.0,
        logit_scale=1 / (number(fields, "logits_scaling") or 1.0) if head else 1.0,
        attention_cap=number(fields, "attn_logit_softcapping"),
        logit_cap=number(fields, "final_logit_softcapping") if head else None,
        bidirectional=bidirectional,
        per_layer_vocab=per_layer_vocab,
        per_layer_width=per_layer_width,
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
    return model_type, text


def _fields(family: Family, text: Mapping[str, Any]) -> Fields:
    """The fields that this family reads, under Llama's names and with its defaults filled in."""
    defaults = {**COMMON_FIELDS, **family.fields}
    unread = {name: values for name, values in NEUTRAL_VALUES.items() if name not in defaults}
    for name, allowed in {**unread, **family.fixed}.items():
        if text.get(name) not in (None, *allowed):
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
    return {**fields, **family.restate(fields, text)}


def _layers(family: Family, fields: Fields) -> tuple[Layer, ...]:
    depth = count(fields, "num_hidden_layers", most=MAX_LAYERS)
    for name in ("layer_types", "no_rope_layers"):
        listed = fields.get(name)
        if listed is not None and (not isinstance(listed, list) or len(listed) != depth):
            raise ToolError(f"{name} must have one entry for each of the {depth} layers")
    if not fields.get("layer_types") and type(fields.get("max_window_layers", 0)) is not int:
        raise ToolError("max_window_layers must be a whole number")
    kinds = fields.get("layer_types") or [family.layer_type(fields, i) for i in range(depth)]
    overrides = _overrides(fields, depth)
    sharing = count(fields, "num_kv_shared_layers") if fields.get("num_kv_shared_layers") else 0
    layers: list[Layer] = []
    latest: dict[str, Attention] = {}
    for index, kind in enumerate(kinds):
        layer = _layer(family, {**fields, **overrides.get(index, {})}, index, kind)
        layer = replace(layer, slot=sum(type(earlier) is type(layer) for earlier in layers))
        if isinstance(layer, Attention) and index >= depth - sharing:
            if kind not in latest or latest[kind].cache_shape != layer.cache_shape:
                raise ToolError(
                    f"num_kv_shared_layers = {sharing} leaves layer {index} no earlier {kind} "
                    "layer of its shape to take keys and values from"
                )
            layer = replace(layer, slot=latest[kind].slot, shared=True)
        elif isinstance(layer, Attention):
            latest[kind] = layer
        layers.append(layer)
    if not latest:
        raise ToolError("layer_types has no attention layer, which transformers cannot run either")
    return tuple(layers)


def _overrides(fields: Fields, depth: int) -> dict[int, Fields]:
    """``per_layer_config`` by layer number. Its keys are saved as text, padded with zeros."""
    given = fields.get("per_layer_config") or {}
    if not isinstance(given, dict) or not all(
        re.fullmatch("[0-9]{1,9}", str(key)) and int(key) < depth and isinstance(own, dict)
        for key, own in given.items()
    ):
        raise ToolError(f"per_layer_config must give an object for layer numbers under {depth}")
    for own in given.values():
        if others := sorted(own.keys() - {"head_dim", "num_key_value_heads"}):
            raise ToolError(f"{others[0]} in per_layer_config is not supported")
    return {int(key): own for key, own in given.items()}


def _layer(family: Family, fields: Fields, index: int, kind: str) -> Layer:
    if kind == DELTA and "linear_conv_kernel_dim" in fields:
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        delta = Delta(*(count(fields, f"linear_{size}") for size in (*sizes, "conv_kernel_dim")))
        if delta.value_heads % delta.key_heads or delta.kernel < 2:
            raise ToolError(
                "linear_num_key_heads must divide linear_num_value_heads, "
                "and linear_conv_kernel_dim must be at least 2"
            )
        return delta
    if kind == CONV and "conv_L_cache" in fields:
        if (kernel := count(fields, "conv_L_cache")) < 2:
            raise ToolError("conv_L_cache must be at least 2")
        return Conv(count(fields, "hidden_size"), kernel, bool(fields["conv_bias"]))
    if kind != FULL and (kind != SLIDING or "sliding_window" not in fields):
        raise ToolError(f"{kind!r:.60} in layer_types is not supported for {family.title}")
    return _attention(family, fields, index, kind)


def _attention(family: Family, fields: Fields, index: int, kind: str) -> Attention:
    heads = count(fields, "num_attention_heads")
    kv_heads = count(fields, "num_key_value_heads", heads)
    head_dim = count(fields, "head_dim", count(fields, "hidden_size") // heads, MAX_HEAD_DIM)
    if heads % kv_heads:
        raise ToolError(f"num_key_value_heads = {kv_heads} does not divide the {heads} heads")
    scale = number(fields, "attention_multiplier")
    scale = scale or (number(fields, "query_pre_attn_scalar") or head_dim) ** -0.5
    if not fields.get("scale_attn_weights", True):
        scale = 1.0
    if fields.get("scale_attn_by_inverse_layer_idx"):
        scale /= index + 1
    window = count(fields, "sliding_window") if kind == SLIDING else None
    if window and fields.get("use_bidirectional_attention"):
        window = window // 2 + 1  # the config counts both sides
    rotates = family.rotates(fields, index, kind)
    return Attention(
        scale=scale,
        rope=read_rope(family, fields, kind, head_dim) if rotates else None,
        window=window,
        kv_heads=kv_heads,
        head_dim=head_dim,
        keys_as_values=kind == FULL and bool(fields.get("attention_k_eq_v")),
    )


def _per_layer_table(fields: Fields, vocab: int) -> tuple[int, int]:
    """Its rows, and its width for one layer."""
    if not fields.get("hidden_size_per_layer_input"):
        return 0, 0
    if (rows := count(fields, "vocab_size_per_layer_input")) < vocab:
        raise ToolError(f"vocab_size_per_layer_input = {rows} leaves out some of {vocab} tokens")
    return rows, count(fields, "hidden_size_per_layer_input")
