"""Tiny seeded models of each family, and transformers as the reference for what a cut computes."""

import json
from contextlib import contextmanager

import torch
import transformers as tf
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.processors import BertProcessing

DEPTH, VOCAB = 8, 96
IDS = torch.randint(3, 80, (2, 12), generator=torch.Generator().manual_seed(0))

BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GQA = BASE | {"num_key_value_heads": 2}
GEMMA = GQA | {"head_dim": 8, "sliding_window": 4}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = GQA | {
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
DELTA_MOE = DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16}
DEEPSEEK = BASE | {
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 3,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
}
QWEN_VISION = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
# As deep as the text stack, so that one mistaken for the other would go unnoticed by its length.
SIGLIP = {
    "model_type": "siglip_vision_model",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}

GEMMA4 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"] * 4,
    "global_head_dim": 16,
    "num_kv_shared_layers": 4,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 6,
}

TEXT = {
    "llama": GQA | {"tie_word_embeddings": True},
    "mistral": GQA | {"sliding_window": 4},
    "qwen2": GQA | WINDOW,
    "qwen3": GQA | WINDOW | {"head_dim": 16},
    "qwen3_moe": GQA | EXPERTS | {"decoder_sparse_step": 2, "mlp_only_layers": [5]},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_MOE,
    "mixtral": GQA | {"num_local_experts": 4},
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"sliding_window_pattern": 3},
    "smollm3": GQA | {"use_sliding_window": True, "sliding_window": 4},
    "phi3": GQA,
    "gpt2": {k: v for k, v in BASE.items() if k != "intermediate_size"},
    "gpt_neox": BASE,
    "bert": BASE,
    "lfm2": GQA | {"full_attn_idxs": [3, 7], "block_multiple_of": 16},
    "olmo2": GQA,
    "olmo3": GQA | {"sliding_window": 4},
    "ministral3": GQA | {"head_dim": 8},
    "ernie4_5": GQA | {"head_dim": 8},
    "hunyuan_v1_dense": GQA | {"head_dim": 8},
    "exaone4": GQA | {"sliding_window": 4},
    "granitemoehybrid": GQA
    | {
        "layer_types": ["attention"] * DEPTH,
        "num_local_experts": 0,
        "shared_intermediate_size": 48,
        "position_embedding_type": "rope",
        "residual_multiplier": 0.5,
        "mamba_n_heads": 4,
    },
}
MULTIMODAL = {
    "qwen3_5": {
        "text_config": DELTA_NET,
        "vision_config": QWEN_VISION,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": {"text_config": DELTA_MOE, "vision_config": QWEN_VISION},
    "gemma3": {"text_config": GEMMA, "vision_config": SIGLIP, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": GEMMA4,
        "vision_config": {
            **SIGLIP,
            "model_type": "gemma4_vision",
            "num_key_value_heads": 2,
            "position_embedding_size": 8,
        },
    },
    "llava": {"text_config": GQA | {"model_type": "llama"}, "vision_config": SIGLIP},
}


def auto_class(config):
    if hasattr(config, "vision_config"):
        return tf.AutoModelForImageTextToText
    return tf.AutoModelForMaskedLM if config.model_type == "bert" else tf.AutoModelForCausalLM


def build(family, **overrides):
    settings = json.loads(json.dumps((TEXT | MULTIMODAL).get(family, GQA) | overrides))
    config = tf.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config).eval().requires_grad_(False)
    # Default weights make every layer nearly the identity, which would hide a wrong cut.
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.08))
    model.get_input_embeddings().weight.mul_(8)[:, 3] *= 4
    return model


def save(folder, family, shard_size="1GB", **overrides):
    model = build(family, **overrides)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


def load(folder):
    """Load as a user would, insisting that every key is accounted for."""
    auto = auto_class(tf.AutoConfig.from_pretrained(folder))
    model, report = auto.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()), report
    return model.requires_grad_(False)


def layers_of(model):
    text = getattr(model.base_model, "language_model", model.base_model)
    return next(m for m in text.modules() if isinstance(m, torch.nn.ModuleList))


@contextmanager
def skipping(model, dropped):
    def pass_through(_, args, output):
        return (args[0], *output[1:]) if isinstance(output, tuple) else args[0]

    hooks = [layers_of(model)[i].register_forward_hook(pass_through) for i in dropped]
    yield model
    for hook in hooks:
        hook.remove()


def assert_is_cut_of(folder, original, dropped):
    """The output loads, generates, and has the logits of `original` without those layers."""
    pruned = load(folder)
    with skipping(original, dropped):
        expected = original(input_ids=IDS, use_cache=False).logits
    assert (expected - original(input_ids=IDS).logits).abs().max() > 0.01 or not dropped
    torch.testing.assert_close(pruned(input_ids=IDS).logits, expected, atol=1e-4, rtol=1e-4)
    if pruned.can_generate():
        settings = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        with skipping(original, dropped):
            wanted = original.generate(IDS[:1], use_cache=False, **settings)
        assert pruned.generate(IDS[:1], **settings).tolist() == wanted.tolist()
    return pruned


def tensors_of(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata)


def save_tokenizer(folder):
    """One token for each character. A text is framed by ids 1 and 2, as BERT's is."""
    names = ["[PAD]", "[CLS]", "[SEP]", *map(chr, range(32, 29 + VOCAB))]
    tokenizer = Tokenizer(BPE({name: i for i, name in enumerate(names)}, [], unk_token="?"))
    tokenizer.post_processor = BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


def sampled_rows(model, count=48, length=24):
    """Text that the model itself finds likely, so that its perplexity means something."""
    torch.manual_seed(1)
    rows = torch.randint(3, VOCAB, (count, 1))
    while rows.shape[1] < length:
        chances = model(input_ids=rows, use_cache=False).logits[:, -1].softmax(-1)
        rows = torch.cat([rows, chances.multinomial(1)], dim=1)
    return rows.tolist()
