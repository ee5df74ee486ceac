"""The encoder families, as data: where each keeps the modules of a post-norm transformer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from manifest_common import ToolError

# A chain of linear modules, each with the activation that follows it.
Head = tuple[tuple[str, str | None], ...]


@dataclass(frozen=True)
class Family:
    """Module paths. Those of a layer are relative to it; `{base}` is the base model's prefix."""

    query: str
    key: str
    value: str
    attention_out: str
    attention_norm: str
    mlp_in: str
    mlp_out: str
    mlp_norm: str
    classifier: Head
    activation_field: str = "hidden_act"
    positions_follow_padding: bool = False  # Real tokens count up from the pad id plus one.
    relative_bias: bool = False


_BERT = Family(
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp_in="intermediate.dense",
    mlp_out="output.dense",
    mlp_norm="output.LayerNorm",
    classifier=(("{base}.pooler.dense", "tanh"), ("classifier", None)),
)
_ROBERTA = replace(
    _BERT,
    classifier=(("classifier.dense", "tanh"), ("classifier.out_proj", None)),
    positions_follow_padding=True,
)

FAMILIES = {
    "bert": _BERT,
    "distilbert": Family(
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp_in="ffn.lin1",
        mlp_out="ffn.lin2",
        mlp_norm="output_layer_norm",
        classifier=(("pre_classifier", "relu"), ("classifier", None)),
        activation_field="activation",
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        attention_out="attention.attn.o",
        attention_norm="attention.LayerNorm",
        relative_bias=True,
    ),
}

# The name in a config -> the MIL op and its arguments.
ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "gelu": ("gelu", {"mode": "EXACT"}),
    "gelu_new": ("gelu", {"mode": "TANH_APPROXIMATION"}),
    "gelu_fast": ("gelu", {"mode": "TANH_APPROXIMATION"}),
    "gelu_pytorch_tanh": ("gelu", {"mode": "TANH_APPROXIMATION"}),
    "relu": ("relu", {}),
    "silu": ("silu", {}),
    "swish": ("silu", {}),
    "sigmoid": ("sigmoid", {}),
    "tanh": ("tanh", {}),
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ToolError(
            f"model type {model_type!r} is not a supported encoder ({', '.join(FAMILIES)}). "
            "Export a causal LM with coreml-export-llm; convert anything else with coremltools, "
            "then quantize that package."
        )
    return FAMILIES[model_type]
