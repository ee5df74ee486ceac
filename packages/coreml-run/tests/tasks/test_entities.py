"""From a tagger's labels to entities, in each scheme of tags."""

import re

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from ckpt_run.measuring.tags import read_tags
from coreml_run.tasks import spans

TEXT = "Ada Augusta King Bob met Paris"
WHOLE = [("Ada Augusta King", "PER"), ("Bob", "PER"), ("Paris", "LOC")]
SCHEMES = {
    "IOB2": "B-PER I-PER I-PER B-PER O B-LOC",
    "IOB1": "I-PER I-PER I-PER B-PER O I-LOC",
    "IOE2": "I-PER I-PER E-PER E-PER O E-LOC",
    "IOE1": "I-PER I-PER E-PER I-PER O I-LOC",
    "BIOES": "B-PER I-PER E-PER S-PER O S-LOC",
    "BILOU": "B-PER I-PER L-PER U-PER O U-LOC",
    "BMES": "B-PER M-PER E-PER S-PER O S-LOC",
}


def entities(text, places, labels, pieces=None, unused=()):
    tokens = [
        spans.place(text, *at) | {"label": label, "score": 1.0}
        for at, label in zip(places, labels, strict=True)
    ]
    words = spans.labelled_words(text, tokens, pieces or [token["text"] for token in tokens])
    found = spans.entities(text, words, read_tags([*dict.fromkeys(labels), *unused]))
    return [(entity["text"], entity["label"]) for entity in found]


def of_words(labels, unused=()):
    places = [word.span() for word in re.finditer(r"\w+", TEXT)]
    return entities(TEXT, places, labels.split(), unused=unused)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("spelling", [r"\1-\2", r"\1_\2", r"\1:\2", r"\1.\2", r"\2-\1", r"\2_\1"])
def test_every_scheme_in_every_spelling(scheme, spelling):
    assert of_words(re.sub(r"(\w)-(\w+)", spelling, SCHEMES[scheme])) == WHOLE


@pytest.mark.parametrize("scheme", SCHEMES)
def test_tags_without_a_type(scheme):
    labels = re.sub(r"-\w+", "", SCHEMES[scheme])
    assert of_words(labels, ["X", "[CLS]", "[SEP]"]) == [(text, "ENTITY") for text, _ in WHOLE]


def test_a_tag_may_end_in_its_separator():
    assert of_words("B- I- I- B- O B-") == [(text, "ENTITY") for text, _ in WHOLE]


@pytest.mark.parametrize("outside", ["OTHER", "Outside", "none", "_"])
def test_a_word_stands_for_outside_only_where_no_label_is_o(outside):
    labels = f"B-PER I-PER I-PER B-PER {outside} B-LOC"
    assert of_words(labels) == WHOLE
    assert ("met", outside) in of_words(labels, ["O"])


def test_labels_that_are_no_tags_are_types():
    assert of_words("PER PER PER LOC O LOC") == [WHOLE[0], ("Bob", "LOC"), WHOLE[2]]
    assert of_words("N N S S V B")[1:] == [("King Bob", "S"), ("met", "V"), ("Paris", "B")]
    assert of_words("E-MAIL E-MAIL O O O NAME")[0] == ("Ada Augusta", "E-MAIL")


def test_an_inner_tag_without_a_type_goes_on_with_any():
    assert of_words("B-PER I I B-PER X B-LOC") == WHOLE


@pytest.mark.parametrize(
    ("splitter", "space"),
    [(pre_tokenizers.Metaspace(), "▁"), (pre_tokenizers.ByteLevel(), "Ġ")],
)
def test_a_bare_space_is_the_first_token_of_its_word(splitter, space):
    vocabulary = [space, f"{space}met", *"Zedmt"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in vocabulary]))
    tokenizer.pre_tokenizer = splitter
    text = "Zed  met Zed"
    split = tokenizer.encode(text)
    labels = ["B-PER" if piece == space else "O" for piece in split.tokens]
    assert entities(text, split.offsets, labels, split.tokens) == [("Zed", "PER")] * 2
