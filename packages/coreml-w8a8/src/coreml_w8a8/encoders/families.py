"""The encoder families, as data: where each keeps the modules of its transformer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

# A chain of linear or norm modules, each with the activation that follows it. `{base}` is the base
# model's prefix, and any other name in braces is a field of the config.
Head = tuple[tuple[str, str | None], ...]


@dataclass(frozen=True)
class Family:
    """Module paths. Those of a layer are relative to it, and the others to the base model."""

    qkv: tuple[str, ...]
    """Three modules, or one that holds all three."""
    attention_out: str
    attention_norm: str
    mlp_in: tuple[str, ...]
    """For a gated MLP the gate and then its input, or one module that holds both."""
    mlp_out: str
    mlp_norm: str
    classifier: Head
    token_classifier: Head = (("classifier", None),)
    answerer: Head = (("qa_outputs", None),)
    activation_field: str = "hidden_act"
    gated: bool = False
    final_norm: str | None = None
    """Only a pre-norm family has one."""
    words: str = "embeddings.word_embeddings"
    embeddings_norm: str = "embeddings.LayerNorm"
    widening: str | None = None
    """The linear module, if the model has it, from narrow embeddings to the hidden size."""
    positions: Literal["learned", "after-padding", "rotary"] = "learned"
    """Learned ones count up from 0, or from the pad id plus one."""
    relative: Literal["bias", "disentangled"] | None = None
    token_types: int | None = 2
    """The default `type_vocab_size`; None if the family never has token types."""
    max_positions: int = 512
    spare: str = "$^"
    """Tensors that its published checkpoints hold, and that transformers does not use."""


_BERT = Family(
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp_in=("intermediate.dense",),
    mlp_out="output.dense",
    mlp_norm="output.LayerNorm",
    classifier=(("{base}.pooler.dense", "tanh"), ("classifier", None)),
)
_ROBERTA = replace(
    _BERT,
    classifier=(("classifier.dense", "tanh"), ("classifier.out_proj", None)),
    positions="after-padding",
)
_MODERN_HEAD = (
    ("head.dense", "{classifier_activation}"),
    ("head.norm", None),
    ("classifier", None),
)

FAMILIES = {
    "albert": Family(
        qkv=("attention.query", "attention.key", "attention.value"),
        attention_out="attention.dense",
        attention_norm="attention.LayerNorm",
        mlp_in=("ffn",),
        mlp_out="ffn_output",
        mlp_norm="full_layer_layer_norm",
        classifier=(("{base}.pooler", "tanh"), ("classifier", None)),
        widening="encoder.embedding_hidden_mapping_in",
        spare=r"(albert\.)?pooler\.\w+|(predictions|sop_classifier)\..+",
    ),
    "bert": _BERT,
    "camembert": _ROBERTA,
    "deberta-v2": replace(
        _BERT,
        qkv=("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"),
        classifier=(("pooler.dense", "{pooler_hidden_act}"), ("classifier", None)),
        relative="disentangled",
        token_types=0,
        spare=r"(deberta\.)?embeddings\.(position_embeddings\.weight|\w+\._weight)"
        r"|(lm|mask)_predictions\..+",
    ),
    "distilbert": Family(
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp_in=("ffn.lin1",),
        mlp_out="ffn.lin2",
        mlp_norm="output_layer_norm",
        classifier=(("pre_classifier", "relu"), ("classifier", None)),
        activation_field="activation",
        token_types=None,
        spare=r"vocab_(transform|layer_norm|projector)\..+",
    ),
    "electra": replace(
        _BERT,
        classifier=(("classifier.dense", "gelu"), ("classifier.out_proj", None)),
        widening="embeddings_project",
        spare=r"(electra\.)?embeddings_project\.\w+|(discriminator|generator)_\w+\..+",
    ),
    "modernbert": Family(
        qkv=("attn.Wqkv",),
        attention_out="attn.Wo",
        attention_norm="attn_norm",
        mlp_in=("mlp.Wi",),
        mlp_out="mlp.Wo",
        mlp_norm="mlp_norm",
        classifier=_MODERN_HEAD,
        token_classifier=_MODERN_HEAD,
        answerer=_MODERN_HEAD,
        activation_field="hidden_activation",
        gated=True,
        final_norm="final_norm",
        words="embeddings.tok_embeddings",
        embeddings_norm="embeddings.norm",
        positions="rotary",
        token_types=None,
        max_positions=8192,
    ),
    "mpnet": replace(
        _ROBERTA,
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
        attention_norm="attention.LayerNorm",
        relative="bias",
        token_types=None,
    ),
    "nomic_bert": replace(
        _BERT,
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_out="self_attn.o_proj",
        attention_norm="post_attention_layernorm",
        mlp_in=("mlp.gate_proj", "mlp.up_proj"),
        mlp_out="mlp.down_proj",
        mlp_norm="post_mlp_layernorm",
        answerer=(),
        gated=True,
        positions="rotary",
        max_positions=2048,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}

# Embedders whose network is a language model's. coreml-export-llm writes those.
DECODERS = ("gemma3_text", "qwen3")
