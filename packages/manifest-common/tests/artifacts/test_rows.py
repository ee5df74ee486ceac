import gzip
import json

import pytest
from common_samples import pipe_in, publish_file

from manifest_common import Row, ToolError, read_rows

TEXT = (
    '{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "token_type_ids": [0, 0, 1]}\n'
    '{"input_ids": [9]}\n'
)
ROWS = [Row([0, 5, 6], [0, 1, 1], [0, 0, 1]), Row([9], [1])]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.rstrip().encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.replace("\n", "\r\n \r\n").encode(),
    ],
    ids=["clean", "bom", "utf-16", "big-endian", "blank lines"],
)
def test_files_and_pipes_give_the_same_rows(tmp_path, monkeypatch, data):
    (tmp_path / "rows").write_bytes(data)
    pipe_in(monkeypatch, data)
    file, pipe = read_rows(tmp_path / "rows"), read_rows("-")
    assert list(file) == list(pipe) == pipe[:] == ROWS
    assert file.source.sha256 == pipe.source.sha256
    assert file[-2].unpadded() == Row([5, 6], [1, 1], [0, 1])


def test_a_piped_manifest_leads_to_its_rows(tmp_path, monkeypatch):
    manifest = publish_file(tmp_path / "rows", TEXT, results={"tokenizer": {"fingerprint": "a"}})
    pipe_in(monkeypatch, json.dumps(manifest.to_json()))
    rows = read_rows("-")
    assert (list(rows), rows.source.manifest) == (ROWS, manifest)
    rows.require_model(10, "a")
    with pytest.raises(ToolError, match="another tokenizer"):
        rows.require_model(10, "b")
    with pytest.raises(ToolError, match="line 2: token id 9"):
        rows.require_model(9, "a")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("some text", "not one JSON object"),
        ('{"text": "hi"}', "no `input_ids`"),
        ('{"input_ids": [-1]}', "integers from 0"),
        ('{"input_ids": [1.5]}', "integers from 0"),
        ('{"input_ids": [true]}', "integers from 0"),
        ('{"input_ids": [[1]]}', "flat list"),
        ('{"input_ids": []}', "no real tokens"),
        ('{"input_ids": [1], "attention_mask": [0]}', "no real tokens"),
        ('{"input_ids": [1], "attention_mask": [2]}', "from 0 to 1"),
        ('{"input_ids": [1], "attention_mask": []}', "0 values for 1 ids"),
    ],
)
def test_a_bad_row_is_named_by_line(tmp_path, line, message):
    (tmp_path / "rows").write_text(TEXT + line)
    with pytest.raises(ToolError, match=f"rows, line 3.*{message}"):
        read_rows(tmp_path / "rows")


def test_nothing_to_read(tmp_path, monkeypatch):
    pipe_in(monkeypatch, "")
    (tmp_path / "empty").touch()
    (tmp_path / "zipped").write_bytes(gzip.compress(TEXT.encode()))
    cases = {"-": "produced nothing", tmp_path / "empty": "no rows", tmp_path / "zipped": "archive"}
    for spec, message in cases.items():
        with pytest.raises(ToolError, match=message):
            read_rows(spec)


def test_a_label_and_its_texts_stay_with_the_row(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(
        '{"input_ids":[4,0],"attention_mask":[1,0],"label":0,"text":"a","text_pair":"b"}\n'
        '{"input_ids":[5],"text":["no", "text"],"text_pair":"b"}\n'
    )
    rows = read_rows(path)
    assert rows[0].unpadded() == Row([4], [1], None, 0, ("a", "b"))
    assert (rows[1], rows.labelled) == (Row([5], [1]), 1)
