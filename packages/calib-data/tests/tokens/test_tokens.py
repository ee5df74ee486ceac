import shutil
from itertools import chain

import numpy as np
import pytest
from calib_fixtures import BOS, CLS, EOS, SEP, WORDS, ids, reference, write, write_llama
from hypothesis import given, settings
from hypothesis import strategies as st

from calib_data import prepare
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from manifest_common import ToolError, UsageError
from manifest_common.model.source import locate_model

seeded = settings(derandomize=True, deadline=None, max_examples=50, database=None)
text = st.text("abc 12", min_size=1, max_size=40).filter(str.strip)
documents = st.lists(text, min_size=1, max_size=12)
EVERY = {"samples": "all", "keep_duplicates": True}


@seeded
@given(records=st.lists(text | st.tuples(text, text), min_size=1), seq_len=st.integers(5, 40))
def test_texts_and_pairs_are_cut_as_tokenizers_cuts_them(bert, records, seq_len):
    theirs = reference(bert)
    theirs.enable_truncation(seq_len)
    rows = prepare(records, bert, seq_len=seq_len, **EVERY)
    for row, expected in zip(rows, theirs.encode_batch(records), strict=True):
        assert (row["input_ids"], row["token_type_ids"]) == (expected.ids, expected.type_ids)


@seeded
@given(
    docs=documents,
    seq_len=st.integers(3, 30),
    bos=st.sampled_from(["row", "document", "none"]),
    separator=st.sampled_from([None, "my"]),
)
def test_packing_conserves_every_token(bert, docs, seq_len, bos, separator):
    tokenizer = reference(bert)
    after = [WORDS.index("my")] if separator else []
    stream = [
        t
        for d in docs
        for t in tokenizer.encode(d, add_special_tokens=bos == "document").ids + after
    ]
    options = {"pack": True, "seq_len": seq_len, "bos": bos, "separator": separator, **EVERY}
    rows = ids(prepare(docs, bert, keep_tail=True, **options))
    assert {len(row) for row in rows[:-1]} <= {seq_len}
    if bos == "row":
        assert all((row[0], row[-1]) == (CLS, SEP) for row in rows)
    bodies = [row[1:-1] for row in rows] if bos == "row" else rows
    assert list(chain(*bodies)) == stream
    if len(rows) > 1 and len(rows[-1]) < seq_len:
        exact = prepare(docs, bert, **options)
        assert ids(exact) == rows[:-1]
        assert exact.results["tokens_left_out"] == {"tail": len(bodies[-1])}


@seeded
@given(
    docs=documents, samples=st.integers(1, 6), seq_len=st.integers(2, 20), seed=st.integers(0, 9)
)
def test_a_packed_sample_is_full_whenever_the_tokens_exist(llama, docs, samples, seq_len, seed):
    docs = [*docs, "z" * 20]
    data = [{"text": doc, "kind": len(doc) % 3} for doc in docs]
    rows = prepare(
        data,
        llama,
        pack=True,
        samples=samples,
        seq_len=seq_len,
        seed=seed,
        separator="eos",
        stratify="kind",
    )
    available = sum(len(doc) + 1 for doc in set(docs)) // (seq_len - 1)
    assert [len(row) for row in ids(rows)] == [seq_len] * min(samples, available)


@seeded
@given(
    docs=documents,
    side=st.sampled_from(["left", "right"]),
    size=st.integers(1, 5),
    pad=st.booleans(),
)
def test_masks_match_ids(llama, docs, side, size, pad):
    rows = prepare(docs, llama, seq_len=16, padding_side=side, pad=pad, **EVERY)
    expected = iter(e.ids[:16] for e in reference(llama).encode_batch(docs))
    for batch in rows.batches(size):
        assert batch["input_ids"].shape[1] == (16 if pad else batch["attention_mask"].sum(1).max())
        for tokens, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            assert tokens[mask == 1].tolist() == next(expected)
            assert mask.tolist() == sorted(mask, reverse=side == "right")
            assert set(tokens[mask == 0]) <= {EOS}
    assert next(expected, None) is None


def test_a_sample_spreads_over_long_documents(llama):
    rows = prepare([letter * 5000 for letter in "abcd"], llama, pack=True, seq_len=11, samples=16)
    assert {rows.text(index)[-1] for index in range(16)} == set("abcd")
    assert rows.results["tokens_left_out"] == {"not_sampled": 20_000 - 160}


def test_special_tokens_that_the_text_spells_out_are_not_doubled(llama, bert):
    assert ids(prepare(["<s>a"], llama))[0].count(BOS) == 1
    assert ids(prepare(["[CLS] card [SEP]"], bert)) == [[CLS, 5, SEP]]


def test_cutting_ready_ids_keeps_the_closing_token(bert):
    rows = prepare(
        [{"input_ids": [CLS, 5, 6, 7, SEP], "token_type_ids": [0, 0, 1, 1, 1]}], bert, seq_len=3
    )
    assert rows[0] == {
        "input_ids": [CLS, 5, SEP],
        "attention_mask": [1] * 3,
        "token_type_ids": [0, 0, 1],
    }
    assert (rows.results["changed"], rows.results["tokens_left_out"]) == (
        {"truncated": 1},
        {"truncated": 2},
    )


def test_a_separator_must_have_tokens_and_a_row_must_have_room(bert):
    with pytest.raises(ToolError, match="no token for --separator"):
        prepare(["a"], bert, pack=True, separator="\n")
    with pytest.raises(UsageError, match="no room"):
        prepare(["a"], bert, seq_len=2)


@pytest.mark.parametrize(
    "config",
    [
        {"max_position_embeddings": 20},
        {"n_positions": 20},
        {"max_seq_len": 20},
        {"seq_length": 20},
        {"text_config": {"max_position_embeddings": 20}},
        {"model_type": "roberta", "max_position_embeddings": 22},
    ],
)
def test_seq_len_is_capped_by_the_model(tmp_path, caplog, config):
    rows = prepare(["a" * 99], write_llama(tmp_path, config, model_max_length=1e30), seq_len=50)
    assert len(ids(rows)[0]) == 20
    assert "using 20" in caplog.text


def test_padding_follows_the_tokenizer_even_with_no_pad_token(tmp_path):
    folder = write_llama(tmp_path, padding_side="left", eos_token=None)
    row = prepare([[9]], folder, pad=True, seq_len=3)[0]
    assert row == {"input_ids": [0, 0, 9], "attention_mask": [0, 0, 1]}


def test_orders(llama):
    data = [[n] * (n * 7 % 20 + 1) for n in range(20)]

    def order(name):
        return ids(prepare(data, llama, order=name))

    assert order("read") == data
    assert order("ascending") == sorted(data, key=len) == order("descending")[::-1]
    assert order("shuffled") == order("shuffled") != data
    assert sorted(order("shuffled")) == data


def test_torch_batches(llama):
    torch = pytest.importorskip("torch")
    rows = prepare([[1], [2, 3], [4]], llama)
    first, last = rows.batches(2, "torch")
    assert first["input_ids"].dtype == torch.int64
    assert (first["input_ids"].tolist(), last["input_ids"].tolist()) == ([[1, EOS], [2, 3]], [[4]])
    assert rows.arrays()["input_ids"].dtype == np.int32


def test_a_vocabulary_file_is_enough(bert, tmp_path):
    with pytest.raises(ToolError, match=r"has no tokenizer\.json"):
        prepare(["a"], tmp_path)
    write(tmp_path / "vocab.txt", "\n".join(WORDS) + "\n")
    rows = prepare(["My CARD b2"], tmp_path)
    assert list(rows) == list(prepare(["My CARD b2"], bert))
    assert rows.results["tokenizer"]["fingerprint"] == tokenizer_fingerprint(bert)


SAMPLES = ["Pay  1234 now,\n\n 56 later: café 👩‍🎨", "word " * 200, "x"]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "without_json", "types"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", False, False),
        ("sentence-transformers/all-MiniLM-L6-v2", True, True),
        ("FacebookAI/roberta-base", True, False),
        ("google-t5/t5-small", False, False),
    ],
)
def test_real_tokenizers(tmp_path, model, without_json, types):
    source = locate_model(model)
    records = [*SAMPLES, (SAMPLES[0], SAMPLES[0])]
    expected = [encoding.ids for encoding in reference(source.folder).encode_batch(records)]
    rows = prepare(records, source.folder)
    assert ids(rows) == expected
    assert ("token_type_ids" in rows[0]) == types
    if without_json:
        for name in set(source.side_files(("*.json", "*.txt"))) - {"tokenizer.json"}:
            shutil.copy(source.folder / name, tmp_path)
        assert ids(prepare(records, tmp_path)) == expected
