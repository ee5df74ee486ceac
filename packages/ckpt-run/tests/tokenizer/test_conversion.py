"""A folder with only a SentencePiece file, against that library's own ids."""

import json

import pytest
import sentencepiece

from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import ToolError, errors
from manifest_common.model.source import ModelSource

TEXTS = [f"the tide was low at {n} and the boats lay on the sand" for n in range(30)]


def save(folder, name, model_type, kind="unigram"):
    with (folder / name).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS), model_writer=file, model_type=kind, vocab_size=40,
            hard_vocab_limit=False, minloglevel=2, num_threads=1,
            control_symbols=["[CLS]", "[SEP]", "[MASK]", "<pad>"],
        )  # fmt: skip
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return ModelSource(folder)


@pytest.mark.parametrize(
    ("name", "model_type", "kind"),
    [
        ("spm.model", "deberta-v2", "unigram"),
        ("spiece.model", "albert", "unigram"),
        ("tokenizer.model", "llama", "bpe"),
    ],
)
def test_the_ids_are_sentencepieces(tmp_path, name, model_type, kind):
    ours = ModelTokenizer(save(tmp_path, name, model_type, kind))
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / name))
    assert ours.encode("the boats lay low") == theirs.encode("the boats lay low")


def test_each_failure_names_its_own_remedy(tmp_path, monkeypatch):
    source = save(tmp_path, "spm.model", "albert")
    with pytest.raises(ToolError, match="lacks the vocabulary file of Albert"):
        ModelTokenizer(source)
    (tmp_path / "spm.model").write_bytes(b"IQ== 0\nIg== 1\n")
    with pytest.raises(ToolError, match=r"damaged SentencePiece file.*tokenizer\.json"):
        ModelTokenizer(source)
    monkeypatch.setattr(errors, "find_spec", lambda name: None if name == "sentencepiece" else 1)
    with pytest.raises(ToolError, match=r"needs sentencepiece.*ckpt-run\[run\]"):
        ModelTokenizer(source)
