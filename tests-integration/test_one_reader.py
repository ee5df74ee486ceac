"""`predict` gives a model the input that `calib-data` makes of the same record."""

import json
from pathlib import Path

import pytest

import calib_data
import coreml_run

ENCODER = Path(__file__).parent / "stored" / "release-0.2" / "encoder"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Weekly report,\n,\nbody,subject\nThe red lamp is out,A lamp\nIt is blue,\n"),
        ("a.tsv", 'id\tmessage\n1\t"The lamp\nis out"\n2\tA door is blue\n'),
        ("a.json", '{"data": [{"text": "A red lamp", "summary": "It is red"}]}'),
        ("a.jsonl", '{"question": "Is it red?", "answer": "It is blue"}\n"A door"\n'),
    ],
)
def test_a_file_and_its_rows_get_the_same_answers(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    rows = calib_data.prepare(tmp_path / name, ENCODER)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    from_text, from_rows = (
        [answer.to_json()["embedding"] for answer in coreml_run.predict(ENCODER, tmp_path / data)]
        for data in (name, "rows.jsonl")
    )
    assert from_text == from_rows
