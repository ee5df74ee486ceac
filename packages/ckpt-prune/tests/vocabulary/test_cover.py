"""What someone who has both tokenizers can tell of the text, after a cut with default settings."""

import itertools

import prune_tokenizers as made
import pytest
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordPiece

from ckpt_prune import vocab

LATIN, GREEK = (
    ["".join(letters) for letters in itertools.product(alphabet, repeat=3)]
    for alphabet in ("abcdefghij", "αβγδε")
)
ENDINGS = [f"##{word}" for word in LATIN]


@pytest.fixture
def kept_for(tmp_path):
    """Words, endings and scripts alternate, as in a real vocabulary."""
    mixed = filter(None, itertools.chain(*itertools.zip_longest(LATIN, ENDINGS, GREEK)))
    names = [*made.SPECIALS, *mixed, "<end>"]
    tokenizer = Tokenizer(WordPiece({n: i for i, n in enumerate(names)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    made.save_model(tmp_path / "in", tokenizer, "bert")

    def kept_for(words):
        rows = made.save_rows(tmp_path / "rows", tokenizer, words)
        vocab(tmp_path / "in", tmp_path / "out", rows, force=True)
        ids = made.tokenizer_of(tmp_path / "out").get_vocab()
        return [token for token in sorted(ids, key=ids.get) if not token.startswith("<")]

    return kept_for


@pytest.mark.parametrize("word", [LATIN[5], LATIN[700], LATIN[-1], GREEK[100]])
def test_three_other_words_as_rare_would_give_the_same_vocabulary(kept_for, word):
    kept, language = kept_for([word]), GREEK if word in GREEK else LATIN
    assert word in kept and len(kept) >= 4
    for other in kept:
        assert abs(language.index(other) - language.index(word)) < 256
        assert kept_for([other]) == kept


@pytest.mark.parametrize("words", [LATIN[-6:], LATIN[::50], LATIN[512:640]])
def test_the_words_are_a_quarter_at_most_and_keep_their_places(kept_for, words):
    kept = kept_for(words[::-1])
    assert set(words) <= set(kept)
    assert 4 * len(words) <= len(kept) <= 5 * len(words)
    assert [word for word in kept if word in LATIN] == [word for word in LATIN if word in kept]
