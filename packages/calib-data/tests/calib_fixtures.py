"""Tiny tokenizers. `llama` spends one token a byte, so expected ids can be written down."""

import json
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from tokenizers.implementations import BertWordPieceTokenizer

from calib_data import prepare

BOS, EOS, CLS, SEP = 256, 257, 2, 3
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role + ':' + m.content + eos_token }}{% endfor %}"
)
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "card",
    "lost",
    "my",
    *string.ascii_lowercase,
]
WORDS += [*string.digits, *(f"##{c}" for c in string.ascii_lowercase + string.digits)]


def write_llama(folder, config=None, **settings):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A <s>:1 $B:1", [("<s>", BOS)]
    )
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE, **settings}
    return _save(folder, tokenizer, settings, config or {"max_position_embeddings": 1024})


def write_bert(folder):
    tokenizer = BertWordPieceTokenizer({word: i for i, word in enumerate(WORDS)})
    # As MiniLM's file does.
    tokenizer.enable_padding(length=8)
    tokenizer.enable_truncation(8)
    config = {"model_type": "bert", "max_position_embeddings": 64, "type_vocab_size": 2}
    return _save(folder, tokenizer, {"pad_token": "[PAD]"}, config)


def _save(folder, tokenizer, settings, config):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def reference(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def decoded(rows):
    return [rows.text(index).removeprefix("<s>") for index in range(len(rows))]


def texts(data, model, **options):
    return decoded(prepare(data, model, **{"samples": "all", **options}))


def ids(rows):
    return [row["input_ids"] for row in rows]


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)
