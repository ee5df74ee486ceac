"""Packed files, long records and a model's own settings for its text."""

import json
import random
import string
from itertools import chain

import pytest
from calib_fixtures import ids, jsonl, reference, write, write_bert, write_llama
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from calib_data import Source, prepare
from calib_data.selection import screening
from calib_data.tokens import encoding
from ckpt_run.tokenizer import windows
from manifest_common import UsageError

CODE = "".join(f"int f{n}() {{\n    return 1;\n}}\n \n\n" for n in range(5))
EVERYTHING = {"pack": True, "samples": "all", "keep_tail": True, "seq_len": 16, "bos": "none"}


def trained(kind, text):
    made = Tokenizer(models.WordPiece(unk_token="?") if kind == "words" else models.BPE())
    if kind == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        made.normalizer = normalizers.Sequence(steps)
    else:
        made.pre_tokenizer = {
            "bytes": pre_tokenizers.ByteLevel(add_prefix_space=True),
            "pieces": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
            "words": pre_tokenizers.BertPreTokenizer(),
        }[kind]
    trainer = trainers.WordPieceTrainer if kind == "words" else trainers.BpeTrainer
    made.train_from_iterator(
        text.splitlines(True), trainer(vocab_size=150, special_tokens=["?"], show_progress=False)
    )
    return made


KINDS = pytest.mark.parametrize("kind", ["bytes", "pieces", "prepend", "words"])


@KINDS
@pytest.mark.parametrize("options", [{}, {"separator": "\n"}, {"text_unit": "paragraph"}])
def test_packed_rows_spell_the_file(tmp_path, kind, options):
    made = trained(kind, CODE)
    made.save(str(tmp_path / "tokenizer.json"))
    if kind == "words":
        options = options | {"separator": None}
    rows = prepare(write(tmp_path / "a.txt", CODE), tmp_path, **EVERYTHING, **options)
    spelled = "".join(map(made.id_to_token, chain(*ids(rows))))
    assert spelled == "".join(made.encode(CODE).tokens)


def test_packed_files_and_sampled_lines_stay_apart(llama, tmp_path):
    files = [write(tmp_path / name, "a\n\nb") for name in ("1.txt", "2.txt")]
    whole = prepare(files, llama, **EVERYTHING)
    assert whole.text(0) == "a\n\nb\n" * 2
    assert prepare(files[0], llama, **EVERYTHING, text_unit="file").text(0) == "a\n\nb\n"
    assert prepare(files[0], llama, **EVERYTHING, separator="eos").text(0) == "a</s>b</s>"
    path = write(tmp_path / "3.txt", "same\n" * 99)
    assert prepare(path, llama, pack=True, samples=1, seq_len=11).text(0) == "<s>same\nsame\n"


def test_packed_lines_are_still_excluded_by_their_ids(llama, tmp_path):
    exclude = write(tmp_path / "e.jsonl", jsonl(prepare(["b"], llama)))
    rows = prepare(write(tmp_path / "a.txt", "a\nb\nc"), llama, **EVERYTHING, exclude=exclude)
    assert rows.text(0) == "a\nc\n"


def test_documents_cannot_be_framed_by_a_tokenizer_with_no_frame(tmp_path):
    trained("bytes", CODE).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UsageError, match="--bos document does nothing"):
        prepare(["a"], tmp_path, pack=True, bos="document")


@KINDS
def test_windows_give_the_ids_of_the_whole_text(monkeypatch, kind):
    atoms = [*"abc12", " ", " ", "  ", "\n", "the", "é", "中", "👩‍🎨", "...", "====="]
    text = "".join(random.Random(0).choices(atoms, k=20_000))
    made = trained(kind, text)
    monkeypatch.setattr(windows, "WINDOW_CHARS", 1000)
    monkeypatch.setattr(windows, "_CONTEXT_CHARS", 128)
    assert windows.encode_long(made, text).tolist() == made.encode(text).ids


def test_a_long_record_is_never_tokenized_or_held_whole(bert, monkeypatch):
    sizes, admit, held = [], screening.TokenScreen.admit, []

    class Watched:
        def encode_batch(self, texts, **options):
            sizes.extend(map(len, texts))
            return reference(bert).encode_batch(texts, **options)

    def watch(self, entry):
        held.append(entry)
        return admit(self, entry)

    monkeypatch.setattr(encoding, "encode_long", lambda _, t: windows.encode_long(Watched(), t))
    monkeypatch.setattr(screening.TokenScreen, "admit", watch)
    rows = prepare([Source(["my card lost " * 25_000])], bert, seq_len=5)
    assert rows.text(0) == "[CLS] my card lost [SEP]"
    assert rows.results["tokens_left_out"] == {"truncated": 75_000 - 3}
    assert max(sizes) == windows.WINDOW_CHARS
    assert held[0].record.content == ""


def test_ready_pairs_and_left_cuts_follow_the_tokenizer(tmp_path):
    model, pair = write_bert(tmp_path), (" ".join(string.ascii_lowercase), "my card")
    write(model / "tokenizer_config.json", json.dumps({"truncation_side": "left"}))
    theirs = reference(model)
    ready = {"input_ids": theirs.encode(*pair).ids, "token_type_ids": theirs.encode(*pair).type_ids}
    theirs.enable_truncation(8, direction="left")
    for row in prepare([pair, ready], model, seq_len=8, keep_duplicates=True):
        wanted = theirs.encode(*pair)
        assert (row["input_ids"], row["token_type_ids"]) == (wanted.ids, wanted.type_ids)


@pytest.mark.parametrize("inside", ["", "tokenizer"])
def test_an_encoders_bundle_gives_its_prompt_lowercasing_and_length(tmp_path, inside):
    (folder := tmp_path / "bundle/tokenizer").mkdir(parents=True)
    bundle = write_llama(folder).parent
    (bundle / "model.mlpackage").mkdir()
    metadata = {"interface": "encoder", "sequence_length": 10, "lower_case": True, "prompt": "Q: "}
    write(bundle / "metadata.json", json.dumps(metadata))
    assert prepare(["High Tide"], bundle / inside).text(0) == "<s>q: high t"
    write(bundle / "metadata.json", json.dumps({"interface": "stateful"}))
    assert prepare(["High Tide"], bundle / inside).text(0) == "<s>High Tide"


def test_sentence_transformers_settings(tmp_path):
    model = write_llama(tmp_path)
    saved = {"max_seq_length": 10, "do_lower_case": True}
    write(model / "sentence_bert_config.json", json.dumps(saved))
    prompts = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    write(model / "config_sentence_transformers.json", json.dumps(prompts))
    rows = prepare(["High Tide", ("A", "B")], model)
    assert [rows.text(0), rows.text(1)] == ["<s>q: high t", "<s>q: a<s>b"]
    assert prepare(["High Tide"], model, seq_len=99).text(0) == "<s>q: high tide"
