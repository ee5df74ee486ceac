"""Tiny seeded Hugging Face encoders, and sentence-transformers folders around them."""

import json
import string

import torch
import transformers
from safetensors.torch import load_file, save_file

CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "classify-tokens": "AutoModelForTokenClassification",
    "embed": "AutoModel",
    "answer": "AutoModelForQuestionAnswering",
}
_NO_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"))
_DEBERTA = {"relative_attention": True, "pos_att_type": "p2c|c2p", "position_biased_input": False}
# What sets a family apart, small enough to show within 12 tokens. `type` is its model type.
TRAITS = {
    "albert": {"embedding_size": 32, "num_hidden_layers": 4, "num_hidden_groups": 2},
    "camembert": {"type_vocab_size": 1},
    "deberta-v2": _DEBERTA
    | {"max_relative_positions": 4, "conv_kernel_size": 3, "conv_act": "gelu"}
    | {"embedding_size": 32, "type_vocab_size": 2, "position_biased_input": True},
    "deberta-v3": _DEBERTA
    | {"type": "deberta-v2", "position_buckets": 6, "share_att_key": True}
    | {"norm_rel_ebd": "layer_norm"},
    "electra": {"embedding_size": 32},
    "modernbert": _NO_IDS
    | {"local_attention": 4, "pad_token_id": 0, "classifier_pooling": "mean", "mlp_bias": True}
    | {"local_rope_theta": 10.0, "global_rope_theta": 300.0},
    "nomic_bert": {},
}
_DECODER = {"head_dim": 16, "num_key_value_heads": 2, "pad_token_id": 0}
DECODERS = {
    "qwen3": _DECODER,
    "gemma3_text": _DECODER
    | {"use_bidirectional_attention": True, "sliding_window": 6, "query_pre_attn_scalar": 16}
    | {"layer_types": ["sliding_attention", "full_attention"]},
}


def checkpoint(folder, family="bert", task="embed", **changes):
    sizes = {"vocab_size": 80, "max_position_embeddings": 20, "initializer_range": 0.15}
    if family == "distilbert":
        sizes |= {"dim": 48, "n_layers": 2, "n_heads": 4, "hidden_dim": 64}
    else:
        sizes |= {
            "hidden_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "intermediate_size": 64,
        }
    if "roberta" in family:
        sizes["type_vocab_size"] = 1
    labels = {"id2label": {0: "no", 1: "peut-être", 2: "yes"}}
    settings = (
        sizes | ({} if task == "answer" else labels) | (TRAITS | DECODERS).get(family, {}) | changes
    )
    config = transformers.AutoConfig.for_model(settings.pop("type", family), **settings)
    torch.manual_seed(0)
    model = getattr(transformers, CLASSES[task]).from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter += torch.randn_like(parameter) * 0.2
                if name.endswith("weight"):
                    parameter[5] *= 3
    model.save_pretrained(folder)
    return model


def edit(path, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    save_file({name: value.clone() for name, value in change(load_file(file)).items()}, file)


def letter_tokenizer(folder):
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (folder / "vocab.txt").write_text("\n".join([*specials, *letters, *"., ()=:".replace(" ", "")]))


def sentence_transformer(folder, pooling, *more):
    """Each of `more` is a module's kind, config and tensors."""
    modules = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for index, (kind, config, tensors) in enumerate([("Pooling", pooling, None), *more], 1):
        modules.append({"type": f"sentence_transformers.models.{kind}", "path": f"{index}_{kind}"})
        if config is not None:
            edit(folder / f"{index}_{kind}/config.json", **config)
        if tensors:
            save_file(tensors, folder / f"{index}_{kind}/model.safetensors")
    (folder / "modules.json").write_text(json.dumps(modules))
