"""The loss after a cut of the vocabulary, against transformers with each model's own tokenizer."""

import json
import shutil

import prune_models as models
import prune_tokenizers as made
import pytest
import torch
from prune_tokenizers import GREEK, LATIN, texts, tokenizer_of

from ckpt_prune import Selection, prune, vocab
from ckpt_run import compare_checkpoints
from manifest_common import CheckFailed, ToolError

KEPT, UNSEEN = texts(LATIN, 40, words=slice(40)), texts(LATIN, 12, seed=1)
NO_LIMIT = {"max_total_kl": "none", "min_total_cosine": "none"}


@pytest.fixture(autouse=True)
def no_cover(monkeypatch):
    """In vocabularies this small it would keep every word, and leave no loss to measure."""
    monkeypatch.setattr("ckpt_prune.vocabulary.cover.GROUP", 1)


def start(folder, kind, family="bert", sentences=KEPT):
    tokenizer = made.train(kind)
    part = (lambda model: model.bert) if family == "bert" else (lambda model: model)
    model = made.save_model(folder / "in", tokenizer, family, part)
    keep = made.save_rows(folder / "keep", tokenizer, sentences)
    return model, tokenizer, vocab(folder / "in", folder / "cut", keep)


def true_cosine(folder, name, sentences):
    def embed(path):
        model, tokenizer = models.tf.AutoModel.from_pretrained(path), tokenizer_of(path)
        rows = (torch.tensor([tokenizer.encode(text).ids]) for text in sentences)
        return torch.cat([model(ids)[0].mean(1).detach() for ids in rows])

    return float(torch.cosine_similarity(embed(folder / "in"), embed(folder / name)).mean())


@pytest.mark.parametrize("kind", made.KINDS)
def test_embeddings_are_compared_each_with_its_own_tokenizer(tmp_path, kind):
    _, before, _ = start(tmp_path, kind)
    foreign = [*UNSEEN, f"{UNSEEN[0]} {texts(GREEK, 1)[0]}"]
    for tokenizer, sentences in ((before, foreign), (tokenizer_of(tmp_path / "cut"), UNSEEN)):
        rows = made.save_rows(tmp_path / "rows", tokenizer, sentences)
        found = compare_checkpoints(tmp_path / "in", tmp_path / "cut", rows)
        assert found.cosine == pytest.approx(true_cosine(tmp_path, "cut", sentences), abs=1e-5)
        assert found.cosine < 0.99


def test_logits_are_compared_over_the_kept_tokens(tmp_path):
    model, before, _ = start(tmp_path, "byte-level", "mistral")
    after = tokenizer_of(tmp_path / "cut")
    rows = made.save_rows(tmp_path / "rows", after, UNSEEN[:1])
    done = prune(tmp_path / "cut", tmp_path / "less", Selection(layers=1), data=rows, **NO_LIMIT)
    kept = torch.tensor(
        [before.token_to_id(t) for t, _ in sorted(after.get_vocab().items(), key=lambda p: p[1])]
    )
    ids = torch.tensor([after.encode(UNSEEN[0]).ids])
    p = model(kept[ids]).logits[..., kept].log_softmax(-1)
    q = models.load(tmp_path / "less")(ids).logits.log_softmax(-1)
    expected = float((p.exp() * (p - q)).sum(-1).mean())
    assert done.results["total"]["kl_over_kept"] == pytest.approx(expected, rel=1e-3)
    assert compare_checkpoints(tmp_path / "in", tmp_path / "cut").kl_over_kept < 1e-6


def test_held_out_rows_judge_as_if_they_were_new(tmp_path):
    """No word is in two rows, so the rows' own tokens tell nothing about new text."""
    sentences = [texts(LATIN, 1, words=slice(at, at + 3))[0] for at in range(0, 120, 3)]
    _, before, done = start(tmp_path, "wordpiece", sentences=sentences)
    after = tokenizer_of(tmp_path / "cut")
    assert all(after.encode(text).tokens == before.encode(text).tokens for text in sentences)
    held = done.results["held_out"]
    assert held["rows"] == 4 and held["tokens_after"] > 1.1 * held["tokens_before"]
    with pytest.raises(CheckFailed, match="total_cosine"):
        vocab(tmp_path / "in", tmp_path / "again", tmp_path / "keep", min_total_cosine=0.99)
    # The text is in that one file, and in nothing that is passed on.
    pieces = json.loads((tmp_path / "cut.held-out.jsonl").read_text().splitlines()[0])
    assert pieces["original"]["pieces"] in [before.encode(text).tokens for text in sentences]
    assert "pieces" not in (tmp_path / "cut.manifest.json").read_text()
    assert not list((tmp_path / "cut").glob("*.jsonl"))


def test_later_steps_find_the_held_out_rows(tmp_path):
    start(tmp_path, "unigram", sentences=texts(LATIN, 300, words=slice(20)))
    same = (tmp_path / "cut", tmp_path / "same", Selection(layers=2))
    total = prune(*same, min_total_cosine=0.9999).results["total"]
    assert (total["worst"], total["data"]) == ("held-out", "held-out rows")
    assert total["reported"] == ["prose", "code"] and total["kinds"]["prose"]["cosine"] < 0.9999
    assert compare_checkpoints(tmp_path / "in", tmp_path / "same").cosine == total["cosine"]
    with pytest.raises(CheckFailed, match=r"lost most is ckpt-prune \(cut\) or ckpt-prune prune;"):
        prune(tmp_path / "cut", tmp_path / "less", Selection(layers=1), min_total_cosine=0.9999)

    (tmp_path / "cut.held-out.jsonl").unlink()
    with pytest.raises(ToolError, match=r"cut.held-out.jsonl.* give --data"):
        prune(*same, min_total_cosine=0.9, force=True)


def test_a_second_cut_is_judged_against_the_first_model(tmp_path):
    start(tmp_path, "wordpiece")
    rows = made.save_rows(tmp_path / "rows", tokenizer_of(tmp_path / "cut"), UNSEEN[:1])
    done = vocab(tmp_path / "cut", tmp_path / "twice", rows, min_total_cosine=-1)
    record = json.loads((tmp_path / "twice.held-out.jsonl").read_text())
    assert record["original"]["pieces"] == tokenizer_of(tmp_path / "in").encode(UNSEEN[0]).tokens
    assert done.results["total"]["against"]["path"] == tmp_path / "in"


def test_the_original_tokenizers_rows_are_never_misread(tmp_path):
    """They have no manifest, and every id in them is one that the cut model has too."""
    _, before, _ = start(tmp_path, "byte-level", "mistral")
    size = tokenizer_of(tmp_path / "cut").get_vocab_size()
    words = {word for text in texts(GREEK, 100) for word in text.split()}
    low = [word for word in sorted(words) if max(before.encode(f" {word}").ids[:-1]) < size]
    rows = [before.encode(f" {word} {low[0]}").ids[:-1] for word in low]
    assert len(rows) > 2
    calib = models.write_rows(tmp_path / "rows", rows)
    with pytest.raises(ToolError, match="before its vocabulary was cut; rebuild"):
        prune(tmp_path / "cut", tmp_path / "less", Selection(drop=1), calib=calib)


def test_a_cut_without_its_manifest_is_still_compared(tmp_path):
    _, before, _ = start(tmp_path, "unigram")
    shutil.copytree(tmp_path / "cut", tmp_path / "copy")
    rows = made.save_rows(tmp_path / "rows", before, UNSEEN)
    found = compare_checkpoints(tmp_path / "in", tmp_path / "copy", rows)
    assert found.cosine == pytest.approx(true_cosine(tmp_path, "cut", UNSEEN), abs=1e-5)
    with pytest.raises(ToolError, match=r"vocabulary size|different tokenizers"):
        compare_checkpoints(tmp_path / "copy", tmp_path / "in", rows)
