import itertools
import random

import pytest
from calib_fixtures import reference
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from calib_data.tokens.batching import BatchTokenizer, splits_at_words
from manifest_common.model.source import locate_model

# All that a pre-tokenizer treats specially: kinds of space, contractions, digits, marks, specials.
ATOMS = [
    *[" "] * 12, "  ", "\n", "\t", "\r\n", "\xa0", "\x85", "\x1c", "\u180e", "\u2028", "\u3000",
    "\u200b", "the", "a", "B", "'s", "'ll", "'", "1", "234", "²", "\u0663", ".", "?!", "_", "é",
    "\u0301", "中文", "👩‍🎨", "\0", "<|endoftext|>", "<|im_end|>", "<mask>", "<|",
]  # fmt: skip


def awkward_texts():
    draw = random.Random(0)
    return ["".join(draw.choices(ATOMS, k=draw.randrange(30))) for _ in range(5000)]


def trained(*earlier):
    tokenizer = Tokenizer(models.BPE())
    last = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*earlier, last]) if earlier else last
    trainer = trainers.BpeTrainer(vocab_size=3000, show_progress=False)
    tokenizer.train_from_iterator(awkward_texts(), trainer)
    tokenizer.add_special_tokens(["<|endoftext|>", AddedToken("<mask>", lstrip=True)])
    return tokenizer


def assert_same_ids(tokenizer):
    texts = awkward_texts()
    assert splits_at_words(tokenizer)
    expected = [e.ids for e in tokenizer.encode_batch(texts, add_special_tokens=False)]
    batches = BatchTokenizer(tokenizer)
    for part in (slice(4000), slice(1000, None)):  # the second meets known words and new ones
        assert sum(map(len, texts[part])) > 1 << 16
        assert [ids.tolist() for ids in batches.encode(texts[part])] == expected[part]


@pytest.mark.parametrize(
    "earlier", [(), (pre_tokenizers.Digits(True),), (pre_tokenizers.Digits(False),)]
)
def test_word_by_word_gives_the_same_ids(earlier):
    assert_same_ids(trained(*earlier))


def test_a_full_word_cache_starts_again(monkeypatch):
    monkeypatch.setattr("calib_data.tokens.batching.CACHE_BYTES", 0)
    assert_same_ids(trained())


def test_every_short_run_of_spaces_gives_the_same_ids():
    atoms = [" ", "\n", "\xa0", "a", "”", "1", "<mask>"]
    texts = ["".join(run) for size in range(6) for run in itertools.product(atoms, repeat=size)]
    tokenizer = trained()
    batches = BatchTokenizer(tokenizer)
    expected = [e.ids for e in tokenizer.encode_batch(texts, add_special_tokens=False)]
    assert sum(map(len, texts)) > 1 << 16
    for _ in range(2):  # the second time, no word is new
        assert [ids.tolist() for ids in batches.encode(texts)] == expected


@pytest.mark.hub
@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/roberta-base"]
)
def test_word_by_word_with_real_tokenizers(model):
    assert_same_ids(reference(locate_model(model).folder))


@pytest.mark.parametrize(
    "change",
    [
        lambda t: setattr(t, "normalizer", normalizers.Strip()),
        lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.ByteLevel(False, use_regex=False)),
        lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.Metaspace()),
        lambda t: t.add_tokens(["two words"]),
        lambda t: t.add_tokens([AddedToken("<x>", rstrip=True)]),
    ],
)
def test_other_pipelines_are_left_whole(llama, change):
    tokenizer = reference(llama)
    assert splits_at_words(tokenizer)
    change(tokenizer)
    assert not splits_at_words(tokenizer)
