"""Tiny seeded models with outliers, and rows for them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

VOCAB = 96
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 16}
_WINDOWED = _DECODER | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN3_5 = _DECODER | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_GEMMA4 = _WINDOWED | {
    "num_hidden_layers": 3,
    "layer_types": ["full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "global_head_dim": 8,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB,
}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 4}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "gemma2": ("Gemma2ForCausalLM", _WINDOWED),
    "gemma3": ("Gemma3ForCausalLM", _WINDOWED),
    "gemma4": ("Gemma4ForCausalLM", _GEMMA4),
    "phi3": ("Phi3ForCausalLM", _SIZES),
    "granite": ("GraniteForCausalLM", _DECODER | {"embedding_multiplier": 4.0}),
    "smollm3": ("SmolLM3ForCausalLM", _DECODER | {"no_rope_layers": [1, 0]}),
    "gpt-neox": ("GPTNeoXForCausalLM", _SIZES),
    "opt": ("OPTForCausalLM", _SIZES | {"ffn_dim": 128, "word_embed_proj_dim": 64}),
    "bloom": ("BloomForCausalLM", {"vocab_size": VOCAB, "hidden_size": 64, "n_head": 4}),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 2}),
    "qwen3.5": ("Qwen3_5ForCausalLM", _QWEN3_5),
    "qwen3.5-multimodal": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": _QWEN3_5, "vision_config": _VISION | {"out_hidden_size": 64}},
    ),
    "gpt2": ("GPT2LMHeadModel", _SIZES),
    "bert": ("BertModel", _SIZES),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": VOCAB, "d_model": 64, "d_ff": 64, "d_kv": 8, "num_layers": 1},
    ),
}


@torch.no_grad()
def roughen(model):
    """Default initialisation hides mistakes: add outlier channels and uneven norm weights."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.normal_(0, 0.06)
            parameter[:, 3] *= 4
        elif "norm" in name.lower() or name.endswith("bias"):
            parameter += 0.3 * torch.randn_like(parameter)
    return model.eval()


def tiny(family="llama", dtype=torch.bfloat16, **overrides):
    class_name, settings = FAMILIES[family]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    config = model_class.config_class(**settings | overrides)
    return roughen(model_class._from_config(config, dtype=dtype))


def save_tiny(folder, family="llama", dtype=torch.bfloat16, shard="1GB", **overrides):
    tiny(family, dtype, **overrides).save_pretrained(folder, max_shard_size=shard)
    return folder


def token_ids(rows=2, length=12, seed=1):
    return torch.randint(3, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))


def write_rows(path, rows):
    rows = rows.tolist() if isinstance(rows, torch.Tensor) else rows
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


TEMPLATE = (
    "{% for m in messages %}~{{ m.role }}: {{ m.content }}^{% endfor %}"
    "{% if add_generation_prompt %}~assistant: {% endif %}"
)


def save_tokenizer(folder, template=TEMPLATE):
    """A token for each printable character. `~` opens a turn, and `^` closes it."""
    characters = ["\n", "~", "^", *(chr(c) for c in range(32, 126) if chr(c) != "^")]
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(characters)}, []))
    tokenizer.add_special_tokens(["~", "^"])
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "^", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
