"""Tiny encoder bundles whose outputs can be written down: sums of rows of a table."""

import json

import numpy as np
import torch
import transformers
from run_packages import build, ct, ints, mb
from tokenizers.implementations import BertWordPieceTokenizer

from ckpt_run.model.fingerprint import tokenizer_fingerprint
from coreml_run.mlpackage import metadata

WORDS = [
    "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ask", "doc", ":", ",", "ada", "love", "##lace",
    "met", "bob", "in", "paris", "who", *"0123456789", *(f"##{digit}" for digit in range(10)),
]  # fmt: skip
TABLE = np.random.default_rng(1).normal(0, 0.5, (len(WORDS), 3)).astype(np.float16)
NAMES = ["cold", "warm", "hot"]
NOISY = (TABLE + np.random.default_rng(2).normal(0, 0.3, TABLE.shape)).astype(np.float16)


def write_tokenizer(folder, words=WORDS, lowercase=True):
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = {word: index for index, word in enumerate(words)}
    BertWordPieceTokenizer(vocabulary, lowercase=lowercase).save(str(folder / "tokenizer.json"))
    return tokenizer_fingerprint(folder)


def bundle(folder, task, table=TABLE, words=WORDS, lengths=(4, 12), **settings):
    """`settings` are metadata, by the part of the key after `corefit.`."""
    fingerprint = write_tokenizer(folder / "tokenizer", words, "lower_case" not in settings)

    def body(input_ids, attention_mask):
        keep = mb.expand_dims(x=mb.cast(x=attention_mask, dtype="fp16"), axes=[2])
        name = "embedding" if task == "embed" else "logits"
        if task == "answer":
            columns = zip(table.T, metadata.ANSWER_OUTPUTS, strict=True)
            return [mb.gather(x=x.copy(), indices=input_ids, name=name) for x, name in columns]
        if task == "classify-tokens":
            return mb.mul(x=mb.gather(x=table, indices=input_ids), y=keep, name=name)
        each = mb.mul(x=mb.gather(x=table, indices=input_ids), y=keep)
        return mb.reduce_sum(x=each, axes=[1], name=name)

    shapes = ct.EnumeratedShapes([(1, length) for length in lengths])
    inputs = [ct.TensorType(name, shapes) for name in ("input_ids", "attention_mask")]
    keys = {metadata.TASK: task, metadata.TOKENIZER: fingerprint}
    keys |= {
        f"corefit.{k}": v if isinstance(v, str) else json.dumps(v) for k, v in settings.items()
    }
    specs = [ints(*shapes.symbolic_shape) for _ in inputs]
    build(folder / "m.mlpackage", body, *specs, inputs=inputs, metadata=keys)
    (folder / "metadata.json").write_text("{}")
    return folder


def summed(tokens, table=TABLE):
    """The output for these tokens between [CLS] and [SEP]."""
    return table[[WORDS.index(t) for t in ("[CLS]", *tokens.split(), "[SEP]")]].astype(float).sum(0)


def two(folder, task, width=3, **settings):
    tables = {"a": TABLE[:, :width].copy(), "b": NOISY[:, :width].copy()}
    return [bundle(folder / name, task, table, **settings) for name, table in tables.items()]


def cosine(a, b):
    return a @ b / np.sqrt((a @ a) * (b @ b))


def checkpoint(tmp_path, task, seed=0):
    """Saves a BERT as `m`, and returns its output as a function of a text."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 3, "num_attention_heads": 1, "num_hidden_layers": 1}
    names = {"id2label": dict(enumerate(NAMES)), "initializer_range": 1.0}
    config = transformers.BertConfig(vocab_size=len(WORDS), intermediate_size=4, **sizes, **names)
    kind = (
        transformers.BertForSequenceClassification if task == "classify" else transformers.BertModel
    )
    (model := kind(config).eval().requires_grad_(False)).save_pretrained(tmp_path / "m")
    write_tokenizer(tmp_path / "m")

    def run(text):
        ids = [WORDS.index(token) for token in ("[CLS]", *text.split(), "[SEP]")]
        output = model(torch.tensor([ids]))[0][0].numpy()
        return output if task == "classify" else output.mean(0)

    return run
