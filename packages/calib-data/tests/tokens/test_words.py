"""The word cache against the tokenizer's own ids."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as steps

from calib_data.tokens import words

PARTS = [*"ab1 2 .'s  \n\r\t\xa0\x1c\x85\u2028\u3000e\u0301é語🙂", "<a>", "<b>", "'ll"]
BYTES = steps.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = steps.ByteLevel(add_prefix_space=False)
LLAMA, QWEN = map(Regex, words._EXPRESSIONS)
INDEPENDENT = {
    "gpt2": [GPT2],
    "smollm": [steps.Digits(individual_digits=True), GPT2],
    "granite": [steps.Split(LLAMA, "removed", invert=True), BYTES],
    "qwen": [steps.Split(QWEN, "isolated"), BYTES],
}
DEPENDENT = {
    "unsplit": [BYTES],
    "prefix": [steps.ByteLevel(add_prefix_space=True)],
    "phrases": [steps.Split(Regex(r"\w+ \w+"), "isolated"), BYTES],
    "bytes first": [BYTES, steps.Split(QWEN, "isolated")],
    "metaspace": [steps.Metaspace(split=False)],
}


def texts(seed):
    choose = random.Random(seed).choices
    return ["".join(choose(PARTS, k=n % 30)) for n in range(1500)]


def trained(pipeline):
    """It merges whatever its pipeline lets it, so a wrong cut would show."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), steps.Sequence(pipeline)
    tokenizer.train_from_iterator(texts(0), trainers.BpeTrainer(vocab_size=1500))
    tokenizer.add_tokens([AddedToken("<a>", lstrip=True), AddedToken("<b>", single_word=True)])
    return tokenizer


@pytest.mark.parametrize("name", INDEPENDENT)
def test_cached_words_give_the_tokenizer_s_ids(name, monkeypatch):
    monkeypatch.setattr(words, "_MOST_WORDS", 1)
    monkeypatch.setattr(words, "_LONGEST_KEPT", 4)
    tokenizer = trained(INDEPENDENT[name])
    assert words.words_are_independent(tokenizer)
    cache = words.WordCache(tokenizer)
    for batch in (texts(0), texts(1)):
        expected = [each.ids for each in tokenizer.encode_batch(batch)]
        assert [ids.tolist() for ids in cache.ids(batch)] == expected


@pytest.mark.parametrize("name", DEPENDENT)
def test_other_pipelines_are_left_to_the_tokenizer(name):
    assert not words.words_are_independent(trained(DEPENDENT[name]))


@pytest.mark.parametrize("token", [AddedToken("a b"), AddedToken("<c>", rstrip=True)])
def test_so_are_tokens_that_reach_over_a_space(token):
    tokenizer = trained([GPT2])
    tokenizer.add_tokens([token])
    assert not words.words_are_independent(tokenizer)
