"""`--label-column`: each label stays with its own text, in every output."""

import json

import numpy as np
import pytest
from calib_fixtures import jsonl, reference, write

from calib_data import build, cli, prepare
from manifest_common import ToolError, read_rows

TABLE = 'text,intent\nlost card, lost \n"my\ncard",007\n,none\nlost card,3\nmy,2.5\n'
TEXTS, LABELS = ["lost card", "my\ncard", "lost card", "my"], ["lost", "007", 3, 2.5]


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "t.csv", TABLE)


def test_every_output_carries_the_labels(table, bert, tmp_path):
    for ending in ("jsonl", "npz", "txt"):
        build(table, bert, tmp_path / f"rows.{ending}", label_column="Intent")
    rows = read_rows(tmp_path / "rows.jsonl")
    assert [(row.input_ids, row.texts, row.label) for row in rows] == [
        (reference(bert).encode(text).ids, (text,), label)
        for text, label in zip(TEXTS, LABELS, strict=True)
    ]
    with np.load(tmp_path / "rows.npz") as arrays:
        assert arrays["label"].tolist() == ["lost", "007", "3", "2.5"]
    assert prepare(tmp_path / "rows.npz", bert, label_column="label").labels == LABELS
    lines = (tmp_path / "rows.txt").read_text().splitlines()
    assert lines == ["lost card\tlost", "my card\t007", "lost card\t3", "my\t2.5"]


def test_a_class_of_the_datasets_library_has_its_name_and_its_number(bert, tmp_path):
    import datasets

    kind = datasets.ClassLabel(names=["lost", "found"])
    columns = {"text": ["my card", "lost", "card"], "one": [1, -1, 0], "many": [[1, 0], [0], [1]]}
    features = {"text": datasets.Value("string"), "one": kind, "many": datasets.List(kind)}
    data = datasets.Dataset.from_dict(columns, datasets.Features(features))
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "a.parquet", tmp_path / "saved", data, data.to_iterable_dataset()):
        rows = prepare(source, bert, label_column="one", skip_invalid=True)
        assert [(row["label"], row["label_number"]) for row in rows] == [("found", 1), ("lost", 0)]
        assert prepare(source, bert, label_column="many").labels[0] == ["found", "lost"]
        with pytest.raises(ToolError, match="-1 stands for no label"):
            prepare(source, bert, label_column="one")
    build(data, bert, tmp_path / "rows.npz", label_column="one", skip_invalid=True)
    with np.load(tmp_path / "rows.npz") as arrays:
        assert arrays["label_number"].tolist() == [1, 0]


def test_rows_have_no_label_unless_it_is_asked_for(bert):
    (row,) = prepare([{"text": "my card", "label": 1}], bert)
    assert list(row) == ["input_ids", "attention_mask", "token_type_ids"]


def test_all_records_are_kept_and_a_sample_keeps_its_labels(bert):
    records = [{"text": f"card {i}", "answer": f"class of {i}"} for i in range(300)]
    assert len(prepare(records, bert, label_column="answer")) == 300
    rows = prepare(records, bert, label_column="answer", samples=9, holdout=4, order="shuffled")
    for part, size in ((rows, 9), (rows.holdout, 4)):
        numbers = [part.text(i).split()[2] for i in range(size)]
        assert [row["label"] for row in part] == [f"class of {n}" for n in numbers]


def test_a_pair_keeps_both_texts_uncut(bert):
    record = {"sentence1": "my " * 30, "sentence2": "card", "score": np.float32(0.5)}
    (row,) = prepare([record], bert, label_column="score", seq_len=8)
    assert (row["text"], row["text_pair"], row["label"]) == ("my " * 30, "card", 0.5)


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"text": "a", "label": " "}, {}, "line 1: the label in 'label' is blank"),
        ({"text": "a", "class": 1}, {}, "no column 'label'; the row has 'text', 'class'"),
        ({"text": "a", "label": {"a": 1}}, {}, "a label is a name, a number or a list"),
        ({"input_ids": [[5], [6]], "label": 1}, {}, "several records and one label"),
        ({"text": "a", "label": 1}, {"pack": True}, "cannot go with --pack"),
    ],
)
def test_a_label_that_cannot_be_carried_is_refused(bert, tmp_path, record, options, message):
    with pytest.raises(ToolError, match=message):
        prepare(write(tmp_path / "r.jsonl", jsonl([record])), bert, label_column="label", **options)


def test_piped_rows_say_which_records_they_lack(bert, tmp_path, capsys):
    path = write(tmp_path / "t.txt", "".join(f"card {i}\n" for i in (*range(399), 0)))
    assert cli.main(["build", str(path), "--tokenizer", str(bert)]) == 0
    out, err = capsys.readouterr()
    assert len([json.loads(line) for line in out.splitlines()]) == 256
    assert err == "256 of 400 records are in the rows; left out: 1 duplicate, 143 not sampled\n"
