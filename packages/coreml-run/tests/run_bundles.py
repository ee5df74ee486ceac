"""Tiny encoder bundles whose outputs can be written down: sums of rows of a table."""

import json

import numpy as np
from run_packages import build, ct, ints, mb
from tokenizers.implementations import BertWordPieceTokenizer

from ckpt_run.model.fingerprint import tokenizer_fingerprint
from coreml_run.mlpackage import metadata

WORDS = [
    "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ask", "doc", ":", ",", "ada", "love", "##lace",
    "met", "bob", "in", "paris", "who", *"0123456789", *(f"##{digit}" for digit in range(10)),
]  # fmt: skip
TABLE = np.random.default_rng(1).normal(0, 0.5, (len(WORDS), 3)).astype(np.float16)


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
