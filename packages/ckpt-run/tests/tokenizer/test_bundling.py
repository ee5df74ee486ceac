"""swift-transformers cannot run here, so its known faults are played by other settings."""

import json
import string

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from ckpt_run.tokenizer.bundling import tokenizer_files
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.settings import set_prefix_space
from ckpt_run.tokenizer.swift_rules import still_different
from manifest_common.model.source import ModelSource

TEXTS = ["Où's my café, no. 4½½?", "pay\u00adment \ufeffnow", " <s>a </s> b", "", "\u08e0a\u0890"]
ALPHABET = [*string.ascii_lowercase, *string.digits, *"',.?½"]
BERT = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def word_piece(special=BERT, frame=processors.BertProcessing):
    made = Tokenizer(
        models.WordPiece(
            numbered(dict.fromkeys([*special, "[UNK]", *ALPHABET, *(f"##{c}" for c in ALPHABET)]))
        )
    )
    made.add_special_tokens([*special, "[UNK]"])
    made.normalizer, made.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    first, last = ("[CLS]", "[SEP]") if special is BERT else ("<s>", "</s>")
    made.post_processor = frame((last, made.token_to_id(last)), (first, made.token_to_id(first)))
    return made


def byte_level(*before, **options):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(
        models.BPE(numbered([*ROBERTA, *alphabet, "Â½", "Â½Â½"]), [("Â", "½"), ("Â½", "Â½")])
    )
    made.add_special_tokens([AddedToken(token, normalized=True) for token in ROBERTA])
    made.pre_tokenizer = pre_tokenizers.Sequence([*before, pre_tokenizers.ByteLevel(**options)])
    made.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return made


def unigram(*steps):
    pieces = [*ROBERTA, "▁", *ALPHABET, "\N{FULLWIDTH TILDE}"]
    made = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    made.add_special_tokens(ROBERTA)
    made.normalizer = normalizers.Sequence(list(steps))
    made.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    made.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return made


def llama(scheme):
    made = Tokenizer(models.BPE(numbered([*ROBERTA, "▁", "▁▁", *ALPHABET]), [("▁", "▁")]))
    made.add_special_tokens(ROBERTA)
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return made


def albert():
    return unigram(normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase())


def xlm_roberta():
    empty_trie = (1024).to_bytes(4, "little") + bytes(1024)
    return unigram(normalizers.Precompiled(empty_trie + b"\0"))


def bundled(folder, made, **config):
    """The source's tokenizer, the bundle's, and the bundle's files as text."""
    for name in ("source", "bundle"):
        (folder / name).mkdir()
    made.save(str(folder / "source/tokenizer.json"))
    (folder / "source/tokenizer_config.json").write_text(json.dumps(config))
    source = ModelTokenizer(ModelSource(folder / "source"))
    files = tokenizer_files(source)
    for name, data in files.items():
        (folder / "bundle" / name).write_bytes(data)
    bundle = ModelTokenizer(ModelSource(folder / "bundle"))
    assert tokenizer_files(bundle)["tokenizer.json"] == files["tokenizer.json"]
    return source, bundle, files["tokenizer.json"].decode()


def encoded(tokenizer):
    return [(found.ids, found.offsets) for found in map(tokenizer.encode, TEXTS)]


MARKED = {
    str(i): {"content": t, "normalized": True, "special": True} for i, t in enumerate(ROBERTA)
}


@pytest.mark.parametrize(
    ("make", "config", "step", "in_swift"),
    [
        (word_piece, {}, '"clean_text":true', '"clean_text":false'),
        (
            albert,
            {"tokenizer_class": "AlbertTokenizer", "keep_accents": False},
            '"StripAccents"',
            '"NFKC"',
        ),
        (
            byte_level,
            {"added_tokens_decoder": MARKED},
            '"add_prefix_space":true,"trim_offsets":true,"use_regex":true',
            '"add_prefix_space":false,"trim_offsets":true,"use_regex":true',
        ),
        (
            lambda: byte_level(pre_tokenizers.Digits(True), add_prefix_space=False),
            {},
            '"type":"Digits","individual_digits":true',
            '"type":"Split","pattern":{"Regex":"\\\\d"},"behavior":"Isolated","invert":false',
        ),
    ],
    ids=["invisible", "accents", "prefix space", "numerals"],
)
def test_a_step_that_swift_gets_wrong_no_longer_matters(make, config, step, in_swift, tmp_path):
    source, bundle, text = bundled(tmp_path, make(), **config)
    wanted = encoded(source.backend)
    assert encoded(Tokenizer.from_str(source.backend.to_str().replace(step, in_swift))) != wanted
    assert encoded(Tokenizer.from_str(text.replace(step, in_swift))) == wanted
    assert encoded(bundle.backend) == wanted and not still_different(json.loads(text))


@pytest.mark.parametrize("scheme", ["always", "never", "first"])
def test_a_run_of_spaces_stays_whole_or_is_named(scheme, tmp_path):
    source, bundle, text = bundled(tmp_path, llama(scheme))
    assert all(bundle.encode(text) == source.encode(text) for text in [*TEXTS, "a    b"])
    assert ("Metaspace" in text) == (scheme == "first")
    assert still_different(json.loads(text)) == (["runs of spaces"] if scheme == "first" else [])


def test_a_bundles_prefix_space_can_still_be_turned_off(tmp_path):
    source, bundle, _ = bundled(tmp_path, byte_level())
    for tokenizer in (source, bundle):
        set_prefix_space(tokenizer.backend, False)
    assert all(bundle.encode(text) == source.encode(text) for text in ("a", "  a"))


def test_a_tilde_always_has_text_around_it_in_the_character_map(tmp_path):
    source, bundle, _ = bundled(tmp_path, xlm_roberta())
    text = "\N{FULLWIDTH TILDE}a\N{FULLWIDTH TILDE}\N{FULLWIDTH TILDE}"
    before, mapping, _ = bundle.backend.normalizer
    assert isinstance(mapping, normalizers.Precompiled)
    assert all(before.normalize_str(text).split("\N{FULLWIDTH TILDE}"))
    assert bundle.encode(text) == source.encode(text)


def test_a_rewrite_that_changes_an_id_is_left_out_and_the_others_stay(tmp_path):
    spaced_pieces = byte_level(pre_tokenizers.Digits(True), add_prefix_space=True)
    source, bundle, text = bundled(tmp_path, spaced_pieces)
    assert still_different(json.loads(text)) == ["punctuation"] and "Digits" not in text
    assert encoded(bundle.backend) == encoded(source.backend)


MPNET = {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}


@pytest.mark.parametrize(
    ("make", "stated", "config", "written"),
    [
        (word_piece, "PreTrainedTokenizerFast", {}, "BertTokenizer"),
        (
            lambda: word_piece(ROBERTA, processors.RobertaProcessing),
            "MPNetTokenizer",
            MPNET,
            "DistilbertTokenizer",
        ),
        (xlm_roberta, "PreTrainedTokenizerFast", {}, "XLMRobertaTokenizer"),
        (albert, "PreTrainedTokenizerFast", {}, "Xlm-RobertaTokenizer"),
        (albert, "AlbertTokenizer", {}, "AlbertTokenizer"),
        (byte_level, "BartTokenizer", {}, "PreTrainedTokenizerFast"),
    ],
)
def test_swift_gets_a_class_that_it_knows_if_transformers_keeps_its_ids(
    make, stated, config, written, tmp_path
):
    source, bundle, _ = bundled(tmp_path, make(), tokenizer_class=stated, **config)
    assert bundle.config["tokenizer_class"] == written
    assert encoded(bundle.backend) == encoded(source.backend)
    if written != stated:
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "bundle")
        for text in TEXTS:
            assert theirs(text, "b").input_ids == source.backend.encode(text, "b").ids


def test_a_token_that_only_the_settings_add_is_in_the_file_and_keeps_the_fingerprint(tmp_path):
    made = byte_level(add_prefix_space=False)
    source, bundle, text = bundled(tmp_path, made, eos_token="<|end|>")
    assert Tokenizer.from_str(text).token_to_id("<|end|>") == made.get_vocab_size()
    assert bundle.fingerprint == source.fingerprint


def test_a_prefix_space_from_the_settings_leaves_the_first_letter_in_the_offsets(tmp_path):
    made = byte_level(add_prefix_space=False)
    made.model = models.BPE(numbered([*ROBERTA, "Ġ", "a", "b", "Ġa"]), [("Ġ", "a")])
    made.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), True, False)
    settings = {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": True}
    for each in bundled(tmp_path, made, **settings)[:2]:
        assert each.backend.encode("ab", add_special_tokens=False).offsets == [(0, 1), (1, 2)]
