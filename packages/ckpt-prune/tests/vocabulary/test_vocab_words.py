"""A tagger after a cut of its vocabulary: each model reads the text with its own tokenizer."""

import re

import prune_tokenizers as made
import pytest
import torch
import transformers
from prune_tokenizers import GREEK, LATIN, texts, tokenizer_of

from ckpt_prune import vocab
from ckpt_run import compare_checkpoints
from ckpt_run.measuring.fidelity import Entities, Fidelity
from manifest_common import CheckFailed

TAGS = ["O", "B-PER", "B-LOC"]
KEPT = texts(LATIN, 40, words=slice(40))
UNSEEN = [f"({text.replace(' ', ', ', 1)})" for text in texts(LATIN, 12, seed=1)]


@pytest.fixture(autouse=True)
def no_cover(monkeypatch):
    monkeypatch.setattr("ckpt_prune.vocabulary.cover.GROUP", 1)


def start(folder, kind, head=transformers.BertForTokenClassification, sentences=KEPT, **limits):
    def with_head(model):
        torch.manual_seed(0)
        model.config.id2label = dict(enumerate(TAGS[: 2 if "Question" in head.__name__ else 3]))
        return head(model.config).eval()

    tokenizer = made.train(kind)
    made.save_model(folder / "in", tokenizer, "bert", with_head, initializer_range=0.05)
    vocab(
        folder / "in",
        folder / "cut",
        made.save_rows(folder / "keep", tokenizer, sentences),
        **limits,
    )
    return made.save_rows(folder / "rows", tokenizer, UNSEEN)


def first_tokens(folder, text):
    """For each word, the token that holds its space, or else its first letter."""
    ends = [end for _, end in tokenizer_of(folder).encode(text).offsets]
    words = re.finditer(r" ?(\w+|\S)", text)
    return [next(at for at, end in enumerate(ends) if end > word.start()) for word in words]


@torch.no_grad()
def of_words(folder):
    """Log-probabilities. What the original has in one token, such as `end.`, is one word."""
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    found = []
    for text in UNSEEN:
        logits = model(torch.tensor([tokenizer_of(folder).encode(text).ids])).logits[0]
        theirs, own = first_tokens(folder.with_name("in"), text), first_tokens(folder, text)
        found += [logits[own[theirs.index(token)]] for token in dict.fromkeys(theirs)]
    return torch.stack(found).log_softmax(-1)


@pytest.mark.parametrize("kind", made.KINDS)
def test_words_are_compared_and_entities_counted(tmp_path, kind):
    rows = start(tmp_path, kind)
    found = compare_checkpoints(tmp_path / "in", tmp_path / "cut", rows)
    p, q = of_words(tmp_path / "in"), of_words(tmp_path / "cut")
    assert found.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-3)
    a, b = p.argmax(1), q.argmax(1)
    counts = [int(each.sum()) for each in (a > 0, (a > 0) & (a == b), (b > 0) & (a != b))]
    assert list(vars(found.entities).values()) == counts and counts[1] < counts[0]


def test_changed_entities_fail_a_total_whose_kl_is_small(tmp_path):
    """No word is in two rows, so the cut spells those of the held-out rows otherwise."""
    sentences = [texts(LATIN, 1, words=slice(at, at + 3))[0] for at in range(0, 150, 3)]
    with pytest.raises(
        CheckFailed, match=r"failed: total_entities_changed .* keeps \d+ of \d+ entities"
    ):
        start(tmp_path, "wordpiece", sentences=sentences, max_total_kl=0.5)


@pytest.mark.parametrize(
    ("counts", "passes"),
    [((124, 104, 0), False), ((124, 124, 20), False), ((124, 112, 12), True), ((5, 3, 2), True)],
)
def test_a_tenth_of_the_entities_may_change(counts, passes):
    found = Fidelity(1, 1, kl=0.0, entities=Entities(*counts))
    assert all(check.passed for check in found.checks(max_kl=0.5)) == passes


def test_text_that_the_cut_cannot_spell_stays_in_step(tmp_path):
    start(tmp_path, "unigram")
    mixed = [f"{greek} {latin}" for greek, latin in zip(texts(GREEK, 3), KEPT, strict=False)]
    rows = made.save_rows(tmp_path / "rows", made.train("unigram"), mixed)
    found = compare_checkpoints(tmp_path / "in", tmp_path / "cut", rows)
    assert found.entities.kept < found.entities.made and 0 < found.kl < 1


def test_classes_without_names_are_counted_beside_the_commonest(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "TAGS", ["LABEL_0", "LABEL_1", "LABEL_2"])
    rows = start(tmp_path, "wordpiece")
    classes = of_words(tmp_path / "in").argmax(1)
    found = compare_checkpoints(tmp_path / "in", tmp_path / "cut", rows)
    assert 0 < found.entities.made <= (classes != classes.mode().values).sum()


def test_an_answers_place_is_compared_by_words(tmp_path):
    rows = start(tmp_path, "wordpiece", transformers.BertForQuestionAnswering)
    assert compare_checkpoints(tmp_path / "in", tmp_path / "cut", rows).kl > 0.01
    assert compare_checkpoints(tmp_path / "in", tmp_path / "cut", tmp_path / "keep").kl < 1e-6
