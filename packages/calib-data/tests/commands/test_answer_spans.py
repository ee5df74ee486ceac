"""Rows say where a chat's answers are, and none ends before its first."""

import json
from pathlib import Path

import pytest
from calib_fixtures import reference, write_llama

from calib_data import Source, build
from manifest_common import ToolError, read_rows


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


CHATS = [chat("hi", "yo"), chat("one", "1", "and two, or three", "23"), "plain text"]
ANSWERS = [["yo</s>"], ["1</s>", "23</s>"], []]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answers_in(path, model):
    decode = reference(model).decode
    rows = [row.unpadded() for row in read_rows(path)]
    return [[decode(row.input_ids[a:b], False) for a, b in row.answers] for row in rows]


@pytest.mark.parametrize("options", [{}, {"pad": True, "padding_side": "left"}])
@pytest.mark.parametrize("first", ["first.jsonl", "first.npz"])
def test_answers_are_marked_and_outlast_padding_and_rebuilding(llama, first, options):
    build(CHATS, llama, first, **options)
    build(Source(first), llama, "second.jsonl", **options)
    assert answers_in("second.jsonl", llama) == ANSWERS


@pytest.mark.parametrize("options", [{}, {"bos": "document", "separator": "\n"}])
@pytest.mark.parametrize("seq_len", [7, 16, 200])
def test_packing_moves_the_marks_with_their_tokens(llama, seq_len, options):
    build(CHATS, llama, "rows.jsonl", pack=True, keep_tail=True, seq_len=seq_len, **options)
    found = answers_in("rows.jsonl", llama)
    assert "".join(map("".join, found)) == "yo</s>1</s>23</s>"
    # A row from the middle of a prompt does not pass for plain text.
    assert ([""] in found) == (seq_len < 200)


def test_a_chat_cut_before_its_answer_is_passed_over_and_counted(llama, caplog):
    chats = [chat("a", "yes"), chat("b", "it goes on and on"), chat("c" * 20, "no")]
    results = build(chats, llama, "rows.jsonl", seq_len=24).results
    assert answers_in("rows.jsonl", llama) == [["yes</s>"], ["it goe"]]
    assert results["dropped"] == {"cut_before_answer": 1} and "truncated" in results["marks"]
    assert "passed over 1 chat" in caplog.text and "--seq-len 40 " in caplog.text


@pytest.mark.parametrize("samples", [1, "all"])
def test_if_most_are_it_names_a_length_that_does(llama, samples):
    chats = [chat("a", "yes"), *(chat("c" * size, "no") for size in range(20, 60))]
    with pytest.raises(ToolError, match=r"40 of the 41 chats tried; --seq-len 79 would"):
        build([*chats, "text"], llama, "rows.jsonl", seq_len=24, samples=samples)
    assert not Path("rows.jsonl").exists()
    build(chats, llama, "rows.jsonl", seq_len=79)
    assert answers_in("rows.jsonl", llama)[1:] == [["no</s>"]] * 40


def test_one_unlucky_draw_stops_nothing(llama):
    chats = [chat(str(n) * (30 if n % 3 == 0 else 1), "yes") for n in range(30)]
    for seed in range(12):
        build(chats, llama, "rows.jsonl", seq_len=24, samples=1, seed=seed, force=True)
        assert answers_in("rows.jsonl", llama) == [["yes</s>"]]


def test_a_tokenizer_that_cuts_on_the_left_keeps_the_last_answer(tmp_path):
    model = write_llama(tmp_path / "left", truncation_side="left")
    build([CHATS[1]], model, "rows.jsonl", seq_len=20)
    assert answers_in("rows.jsonl", model)[0][0] == "23</s>"


def test_ragged_rows_with_answers_go_through_a_padding_collator_to_a_model(llama):
    datasets, transformers = map(pytest.importorskip, ("datasets", "transformers"))
    build(CHATS, llama, "chats.jsonl")
    build(["only text"], llama, "text.jsonl")
    rows = datasets.Dataset.from_json(["chats.jsonl", "text.jsonl"], cache_dir="cache")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(llama, pad_token="</s>")
    batch = transformers.DataCollatorWithPadding(tokenizer)([rows[at] for at in range(3)])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=258, num_hidden_layers=1, **sizes)
    logits = transformers.LlamaForCausalLM(config)(**batch).logits
    assert logits.shape[:2] == (3, len(rows[1]["input_ids"]))


@pytest.mark.parametrize(
    "spans", [[1, 2], [[2, 1]], [[1, 3], [2, 4]], [[-1, 2]], [[0.5, 2]], [["a", 2]]]
)
def test_damaged_marks_are_refused_by_name(llama, spans):
    Path("bad.jsonl").write_text(json.dumps({"input_ids": [1, 2, 3], "answer_spans": spans}))
    with pytest.raises(ToolError, match="answer_spans"):
        read_rows("bad.jsonl")
    with pytest.raises(ToolError, match="answer_spans"):
        build(Source("bad.jsonl"), llama, "rows.jsonl")
