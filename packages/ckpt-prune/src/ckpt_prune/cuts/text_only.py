"""Turning a multimodal checkpoint's config into that of a standalone text model."""

from typing import Any

from ckpt_prune.structure.anatomy import Anatomy
from manifest_common.errors import ToolError

# The text stack's model_type -> the class that runs it alone.
TEXT_ARCHITECTURES = {
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "llama": "LlamaForCausalLM",
    "llama4_text": "Llama4ForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
}

# What the outer config says for the whole model, the text stack included.
_INHERITED = (
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "id2label",
    "label2id",
    "num_labels",
    "pad_token_id",
    "problem_type",
    "quantization_config",
    "torch_dtype",
    "transformers_version",
)


def standalone_config(anatomy: Anatomy, text_config: dict[str, Any]) -> dict[str, Any]:
    """Return `text_config` as a whole `config.json`."""
    architecture = TEXT_ARCHITECTURES.get(anatomy.family)
    whole = anatomy.config.get("model_type")
    if not (anatomy.is_wrapped and architecture):
        raise ToolError(
            f"{whole} has no standalone text model that ckpt-prune knows; "
            "pass --keep-vision to prune it as a multimodal model"
        )
    if anatomy.config.get("architectures") and not anatomy.is_generative:
        raise ToolError(
            f"{anatomy.config['architectures'][0]} does not generate text, so it cannot become "
            f"{architecture}; pass --keep-vision"
        )
    outer = {k: anatomy.config[k] for k in _INHERITED if anatomy.config.get(k) is not None}
    own = {"architectures": [architecture], "tie_word_embeddings": anatomy.is_tied}
    config = text_config | outer | own
    config.pop("processor_class", None)
    return dict(sorted(config.items()))
