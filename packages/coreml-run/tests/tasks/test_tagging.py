"""Entity F1, against seqeval on tags that are worked out here."""

import re

import numpy as np
import pandas
import pytest
import torch
import transformers
from run_bundles import NOISY, TABLE, WORDS, bundle, two, write_tokenizer
from run_packages import write_lines

from ckpt_run import compare_checkpoints
from ckpt_run.measuring import tagging
from coreml_run import InputError, compare, compare_with_checkpoint

seqeval = pytest.importorskip("seqeval.metrics")

TAGS = ["O", "B-PER", "I-PER"]
_random = np.random.default_rng(5)
_words = ["ada", "lovelace", "met", "bob", "in", "paris", "who", "123", "45", "6", ","]
# Some are longer than a row, and are read in windows.
SENTENCES = [_random.choice(_words, _random.integers(1, 12)).tolist() for _ in range(30)]


def first_token(word):
    return WORDS.index({"lovelace": "love", "123": "1", "45": "4"}.get(word, word))


def tagged(table):
    return [[TAGS[table[first_token(word)].argmax()] for word in words] for words in SENTENCES]


WANTED = [
    [tag if _random.random() < 0.8 else TAGS[_random.integers(3)] for tag in tags]
    for tags in tagged(TABLE)
]


@pytest.fixture(scope="module")
def taggers(tmp_path_factory):
    return two(tmp_path_factory.mktemp("taggers"), "classify-tokens", labels=TAGS)


def frame(spell=str):
    return pandas.DataFrame(
        {"tokens": SENTENCES, "ner_tags": [list(map(spell, t)) for t in WANTED]}
    )


def lines(path, spell=str):
    return write_lines(path / "tags.jsonl", *frame(spell).to_dict("records"))


def assert_as_seqeval(metric, *sides):
    scores = seqeval.f1_score, seqeval.precision_score, seqeval.recall_score
    for ours, score in zip((metric, *metric.others.values()), scores, strict=True):
        expected = [score(WANTED, side) for side in sides]
        assert [ours.reference, ours.candidate] == pytest.approx(expected)
    assert (metric.name, metric.rows) == ("entity_f1", len(SENTENCES)) and metric.drop != 0


@pytest.mark.parametrize("spell", [str, TAGS.index, lambda tag: re.sub("PER", "person", tag)])
def test_tags_are_names_or_numbers(taggers, tmp_path, spell):
    metric = compare(*taggers, data=lines(tmp_path, spell)).task_metric
    assert_as_seqeval(metric, tagged(TABLE), tagged(NOISY))


@pytest.mark.parametrize("name", ["numpy.csv", "python.csv", "spaces.csv", "classes.parquet"])
def test_files_as_data_sets_are_saved(taggers, tmp_path, name):
    import datasets

    order = TAGS[::-1]
    if name == "classes.parquet":
        classes = datasets.List(datasets.ClassLabel(names=order))
        made = datasets.Dataset.from_pandas(frame(order.index)).cast_column("ner_tags", classes)
        made.to_parquet(tmp_path / name)
    else:
        cell = {
            "numpy.csv": np.array,
            "python.csv": list,
            "spaces.csv": lambda x: " ".join(map(str, x)),
        }
        frame(TAGS.index).map(cell[name]).to_csv(tmp_path / name)
    metric = compare(*taggers, data=tmp_path / name).task_metric
    assert_as_seqeval(metric, tagged(TABLE), tagged(NOISY))


def test_numbers_in_another_order_than_the_models_are_refused(taggers, tmp_path):
    with pytest.raises(InputError, match=r"number its tags otherwise.*--label-names"):
        compare(*taggers, data=lines(tmp_path, ["O", "I-PER", "B-PER"].index))


def test_tags_that_cannot_judge_are_refused(taggers, tmp_path):
    for tags, message in (
        (["B-LOC", "O"], "the type LOC, and the model only PER"),
        ([0, 7], "the tag 7 "),
        ([0, 0], "mark no entity"),
        (["O"], "line 1: 1 tags for 2 words"),
    ):
        data = write_lines(tmp_path / "t.jsonl", {"tokens": ["ada", "met"], "ner_tags": tags})
        with pytest.raises(InputError, match=message):
            compare(*taggers, data=data)
    for table, message in (
        ("tokens,NER tags\n\"['ada', met']\",O B-PER\n", "line 2: the list .* is damaged"),
        ("tokens,pos\nada,NOUN\n", "is a table, with 'tokens', 'pos'"),
    ):
        (tmp_path / "t.csv").write_text(table)
        with pytest.raises(InputError, match=message):
            compare(*taggers, data=tmp_path / "t.csv")
    with pytest.raises(InputError, match="only a token classifier"):
        compare(bundle(tmp_path / "e", "embed"), data=lines(tmp_path))


def test_the_standard_error_is_that_of_resampled_sentences():
    random = np.random.default_rng(0)
    wholes = random.integers(0, 6, 300)
    parts = random.binomial(wholes, 0.7)
    draws = random.integers(300, size=(2000, 300))
    spread = (parts[draws].sum(1) / wholes[draws].sum(1)).std()
    assert tagging._ratio(parts, wholes).std() / 300**0.5 == pytest.approx(spread, rel=0.1)


def test_a_checkpoint_is_graded_as_transformers_runs_it(tmp_path):
    def save(name, seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
        names = {"id2label": dict(enumerate(TAGS)), "initializer_range": 1.0}
        config = transformers.BertConfig(
            vocab_size=len(WORDS), intermediate_size=4, **sizes, **names
        )
        model = transformers.BertForTokenClassification(config).eval()
        model.save_pretrained(tmp_path / name)
        write_tokenizer(tmp_path / name)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / name)
        found = []
        for words in SENTENCES:
            row = tokenizer(words, is_split_into_words=True, return_tensors="pt")
            classes = model(row["input_ids"]).logits[0].argmax(1)
            found.append([TAGS[classes[row.word_to_tokens(at).start]] for at in range(len(words))])
        return found

    a, b, data = save("a", 0), save("b", 1), lines(tmp_path)
    assert_as_seqeval(compare_checkpoints(tmp_path / "a", tmp_path / "b", data).task_metric, a, b)
    # Without `##lace`, that word is the unknown token, and others have fewer tokens before them.
    kept = [at for at, word in enumerate(WORDS) if word != "##lace"]
    words = [WORDS[at] for at in kept]
    cut = bundle(tmp_path / "cut", "classify-tokens", TABLE[kept], words, (4, 40), labels=TAGS)
    table = TABLE.copy()
    table[WORDS.index("love")] = TABLE[WORDS.index("[UNK]")]
    assert_as_seqeval(
        compare_with_checkpoint(tmp_path / "a", cut, data=data).task_metric, a, tagged(table)
    )
