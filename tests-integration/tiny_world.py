"""A folder with tiny seeded models under real Hub names, and the data files that the docs use.

A local folder wins over a Hub id of the same name, so documented commands run here unchanged.
"""

import json
import shutil

import torch
import transformers
from safetensors.torch import save_file
from shell import ENCODER, LLAMA, QWEN, ROOT
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DECODER = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
}


def build(folder):
    for name in ("tests-integration/notes.txt", "tools/demo/queries.csv"):  # both model-written
        shutil.copy(ROOT / name, folder)
    header, *queries = (folder / "queries.csv").read_text().splitlines(keepends=True)
    for name, part in (("train.csv", queries[::2]), ("test.csv", queries[1::2])):
        (folder / name).write_text("".join([header, *part]))
    paragraphs = (folder / "notes.txt").read_text().strip().split("\n\n")
    pairs = (dict(zip(("query", "positive"), p.split(". ", 1), strict=False)) for p in paragraphs)
    lines = (json.dumps(pair) + "\n" for pair in pairs if "positive" in pair)
    (folder / "pairs.jsonl").write_text("".join(lines))
    chats = (
        {"messages": [{"role": "user", "content": first}, {"role": "assistant", "content": rest}]}
        for first, _, rest in (paragraph.partition(". ") for paragraph in paragraphs)
    )
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    # Long enough for the row counts in the docs, and no two paragraphs alike.
    repeated = (f"{n}. {paragraph}" for n in range(8) for paragraph in paragraphs)
    (folder / "notes.txt").write_text("\n\n".join(repeated) + "\n")

    torch.manual_seed(0)
    llama = transformers.LlamaConfig(num_hidden_layers=12, **DECODER)
    save(transformers.LlamaForCausalLM(llama).bfloat16(), folder / LLAMA)
    save(qwen().bfloat16(), folder / QWEN)
    for name in (LLAMA, QWEN):
        save_chat_tokenizer(paragraphs, folder / name)
    save_encoder(paragraphs, folder / ENCODER)
    shutil.copytree(folder / ENCODER, folder / MULTILINGUAL)
    save_classifier(folder / ENCODER, folder / CLASSIFIER)
    save_adapter(folder / "my-adapter")


def save(model, folder):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name.lower():
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)


def save_classifier(encoder, folder):
    shutil.copytree(encoder, folder, ignore=shutil.ignore_patterns("modules.json", "1_*"))
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    config = transformers.BertConfig.from_pretrained(encoder, id2label=labels)
    save(transformers.BertForSequenceClassification(config), folder)


def save_adapter(folder):
    folder.mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": LLAMA, "r": 4, "lora_alpha": 8}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    factors = {"lora_A": torch.randn(4, 64) / 8, "lora_B": torch.randn(64, 4) / 50}
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {f"{module}.{name}.weight": factor for name, factor in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")


def qwen():
    linear = {
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
    text = DECODER | linear | {"num_hidden_layers": 8, "head_dim": 32, "rope_parameters": rope}
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
        "patch_size": 4,
        "num_position_embeddings": 16,
    }
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision, tie_word_embeddings=True
    )
    return transformers.Qwen3_5ForConditionalGeneration(config)


def save_tokenizer(tokenizer, folder, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_chat_tokenizer(texts, folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=512, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    roles = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    save_tokenizer(tokenizer, folder, chat_template=CHAT_TEMPLATE, **roles)


def save_encoder(texts, folder):
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    words = sorted({word for text in texts for word in text.lower().split() if word.isalpha()})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{c}" for c in letters), *words]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    save(transformers.BertModel(config), folder)
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.add_special_tokens(tokens[:4])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    roles = {f"{token[1:-1].lower()}_token": token for token in tokens[:4]}
    save_tokenizer(tokenizer, folder, model_max_length=512, **roles)
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (path, kind) in enumerate(
            [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
        )
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
