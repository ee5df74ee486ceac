"""Tiny seeded checkpoints of every family, with outliers and non-trivial norms."""

import json
from functools import cache
from importlib.resources import files

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCAB = 384
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 12, "sliding_window": 7}
QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
ALTERNATING = ["sliding_attention", "full_attention"]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.0625,
    "logits_scaling": 0.5,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ALTERNATING * 2,
    "head_dim": 16,
    "global_head_dim": 40,
    "sliding_window": 7,
    "final_logit_softcapping": 5.0,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}

# name: model type, and the config fields that bring out what is special about it
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "ministral": ("ministral", {"sliding_window": 7, "head_dim": 16, "layer_types": ALTERNATING}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "gemma2": (
        "gemma2",
        {**GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": (
        "gemma3_text",
        {
            **GEMMA,
            "layer_types": ALTERNATING,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "phi3": ("phi3", {"sliding_window": 9, "partial_rotary_factor": 0.75}),
    "granite": ("granite", GRANITE),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "qwen3.5": ("qwen3_5_text", QWEN35),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "full_attn_idxs": [1],
            "intermediate_size": 130,
            "block_multiple_of": 32,
        },
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"layer_types": ALTERNATING, "sliding_window": 7, "rope_scaling": YARN}),
    "ministral3": (
        "ministral3",
        {"head_dim": 24, "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.3}},
    ),
    "ernie4.5": ("ernie4_5", {"head_dim": 24, "use_bias": True}),
    "hunyuan": (
        "hunyuan_v1_dense",
        {"head_dim": 24, "rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}},
    ),
    "exaone4": ("exaone4", {"sliding_window": 7, "sliding_window_pattern": 2}),
    "gemma4": ("gemma4_text", GEMMA4),
    "granite4": (
        "granitemoehybrid",
        {
            **GRANITE,
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "position_embedding_type": "rope",
        },
    ),
}


@cache
def tokenizer():
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 4,  # real tables are often wider than their tokenizer
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = files("coreml_export_llm.source").joinpath("sample.txt").read_text("utf-8")
    made.train_from_iterator([text], trainer)
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return made


def make_config(family, **fields):
    model_type, own = FAMILIES[family]
    fields = json.loads(json.dumps({**BASE, **own, **fields}))  # transformers edits nested values
    if model_type == "gpt2":
        del fields["intermediate_size"], fields["num_key_value_heads"]
    return transformers.AutoConfig.for_model(model_type, **fields)


def make_model(family="llama", **fields):
    config = make_config(family, **fields)
    return randomize(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    )


@torch.no_grad()
def randomize(model):
    """Weights large enough for every part to matter, and an outlier whose square overflows."""
    random = torch.Generator().manual_seed(0)
    centred = any(kind in model.config.model_type for kind in ("gemma2", "gemma3", "qwen3_5"))
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=random)
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-5, 2.5, len(weight)))  # from long memory to none
        elif name.endswith("bias"):
            weight.copy_(0.3 * noise)
        elif weight.ndim == 1:
            offset = centred and not name.endswith("linear_attn.norm.weight")
            weight.copy_(0.3 * noise + (0 if offset else 1))
        else:
            weight.copy_(noise * (0.5 if weight.ndim == 3 else 0.15))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_(torch.randint(32, 96, (1,), generator=random) / 64)
    model.get_input_embeddings().weight[1, 5] = 400  # as real models have on their first token
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        norms = [
            w
            for name, w in model.named_parameters()
            if name.endswith((".norm.weight", "ln_f.weight", "embedding_norm.weight"))
            and "layers" not in name
        ]
        norms[-1][5] = -1 if centred else 0  # or that one logit would drown all the others
        if hasattr(model, "transformer"):
            model.transformer.ln_f.bias[5] = 0
    for weight in model.parameters():
        weight.copy_(weight.half())  # like a real checkpoint's, the weights fit 16 bits
    return model.eval()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save(str(folder / "tokenizer.json"))
    settings = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<pad>",
        "chat_template": CHAT,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def edit_config(folder, **fields):
    edit_json(folder / "config.json", **fields)


def tokens(count, seed=0):
    return [1, *np.random.default_rng(seed).integers(3, VOCAB - 4, count - 1).tolist()]


@torch.no_grad()
def expected(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def kl(reference, candidate):
    """The KL divergence at each position, computed without the code under test."""
    a, b = (
        torch.as_tensor(np.array(x)).double().log_softmax(-1)
        for x in (reference.numpy(), candidate)
    )
    return (a.exp() * (a - b)).sum(-1).numpy()


def make_longrope():
    rope = {
        "rope_type": "longrope",
        "short_factor": np.linspace(1, 1.5, 6).tolist(),
        "long_factor": np.linspace(2, 9, 6).tolist(),
    }
    return make_model("phi3", rope_scaling=rope, original_max_position_embeddings=20)
