import bz2
import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import numpy as np
import pytest
from calib_fixtures import ids, jsonl, texts, write

from calib_data import Source, prepare
from ckpt_run.sources import npz, textfiles
from manifest_common import ToolError, UsageError

TEXTS = ["Where is my card?", 'A café, "£5" … why', "Top up; now", "It failed again", "Help me"]
ROWS = [{"text": text, "label": f"l{n}"} for n, text in enumerate(TEXTS)]


def table(separator=",", header=("text", "label")):
    def cell(text):
        return '"' + text.replace('"', '""') + '"' if {separator[0], '"'} & set(text) else text

    rows = [header, *(row.values() for row in ROWS)]
    return "".join(separator.join(map(cell, row)) + "\n" for row in rows)


CLEAN = {
    "a.txt": "\n".join(TEXTS) + "\n",
    "a.csv": table(),
    "a.tsv": table("\t"),
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le without bom": lambda text: text.encode("utf-16-le"),
    "utf-16-be without bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: text.replace("\n", "\n\n  \n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("saved", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(llama, tmp_path, name, saved):
    assert texts(write(tmp_path / name, SAVED[saved](CLEAN[name])), llama) == TEXTS


@pytest.mark.parametrize("name", CLEAN)
def test_format_is_found_without_an_ending(llama, tmp_path, name):
    assert texts(write(tmp_path / "data", CLEAN[name]), llama) == TEXTS


@pytest.mark.parametrize("name", CLEAN)
def test_windows_1252_is_named_and_can_be_read(llama, tmp_path, name):
    path = write(tmp_path / name, CLEAN[name].encode("cp1252"))
    with pytest.raises(ToolError, match=rf"{name} line \d: byte 0xE9 .*--encoding \(cp1252"):
        texts(path, llama)
    assert texts(path, llama, encoding="cp1252") == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        table(";"),
        table("\t"),
        table(", "),
        table(header=("TEXT ", "Label")),
        "Support queries\n\n" + table(),
        "Support queries,\n,\n" + table(),
        "Exported,2024-01-02\nOwner,support\n\n" + table(),
        "Input,Target\n" + table(),
        "sep=;\n" + table(";"),
        table().replace("\n", ",\n") + ",,\n,,\n",
        table(header=("message", "label")),
        "Support queries\n" + table(";", header=("message", "label")),
    ],
)
def test_tables_as_spreadsheets_save_them(llama, tmp_path, content):
    assert texts(write(tmp_path / "a.csv", content), llama) == TEXTS


def test_a_label_that_looks_like_a_column_name_is_not_the_header(llama, tmp_path):
    content = "message,kind\nmy card is lost,problem\nhow much,question\nit broke,problem\n"
    assert texts(write(tmp_path / "a.csv", content), llama) == [
        "my card is lost",
        "how much",
        "it broke",
    ]


def test_quoted_line_breaks_survive_and_bare_tsv_quotes_are_text(llama, tmp_path):
    assert texts(write(tmp_path / "a.csv", 'text\r\n"a\r\n\r\nb"\r\nc\r\n'), llama) == [
        "a\n\nb",
        "c",
    ]
    path = write(tmp_path / "a.tsv", 'text\tn\n"Go\t1\nnow" he said\t2\n')
    assert texts(path, llama) == ['"Go', 'now" he said']


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS),
        json.dumps(TEXTS),
        json.dumps({"version": 1, "data": ROWS}),
        json.dumps({"data": ROWS}, indent=2),
        "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
        jsonl(ROWS),
        jsonl(TEXTS),
        jsonl({**row, "score": float("nan")} for row in ROWS),
    ],
)
@pytest.mark.parametrize("chunk", [150, 1 << 20])
def test_json_in_any_layout(llama, tmp_path, monkeypatch, content, chunk):
    monkeypatch.setattr(textfiles, "HEAD_CHARS", chunk)
    assert texts(write(tmp_path / "a.json", content), llama) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "a.jsonl line 3: the JSON is cut short"),
        ("a.jsonl", '{"text": "a"},\n{"text": "b"}\n', "line 1: .*trailing comma"),
        ("a.jsonl", '{"label": "x y"}\n{"text": "b"}\n', "line 1: found no text column"),
        ("a.jsonl", '{"text": 5}\n', "line 1: expected text, found 5"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: .*surrogate"),
        ("a.jsonl", '{"text": "a"}\n' + "[" * 100_000, "line 2: .*nested too deeply"),
        ("a.json", '[\n{"text": "a"},\n{"text": 1}\n]', "line 3: expected text"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b",}\n]', "line 3: .*trailing comma"),
        ("a.json", '[\n{"text": "a"}\n', "line 3: the JSON is cut short"),
        ("a.json", '```json\n[\n{"text": "a"}]\n```', "line 1: .*code fence"),
        ("a.csv", "text,label\na,b\nc, d,e\n", "line 3: 3 fields under a header of 2"),
        ("a.csv", 'text,label\na,b\n"c,d\ne,f\n', "line 3: a double quote is not closed"),
        ("a.csv", "text,Text\na,b\n", "two columns are named 'text'"),
        ("a.csv", "I have lost my card,x\nWhere is my card now,y\n", "not a header row"),
        ("a.csv", "Card lost!,x\nWhere is it,y\n", "not a header row"),
        ("a.csv", "text,label\n", "holds no records"),
        ("a.txt", "", "holds no records"),
        ("a.txt", bytes(range(8)) * 99 + bytes(99), "is binary"),
        ("a.txt", "中 文 中 文".encode("utf-16-le"), "name its --encoding"),
        ("a.csv", b"PK\x03\x04rest", "save it as CSV"),
        ("a.txt.gz", gzip.compress(b"some text\n" * 99)[:-9], "damaged or incomplete archive"),
        ("a.parquet", b"nonsense", "not a readable Parquet file"),
        ("a.npz", b"nonsense", "not an .npz"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named(llama, tmp_path, name, content, message):
    with pytest.raises(ToolError, match=message):
        texts(write(tmp_path / name, content), llama)


def test_skip_invalid_counts_and_goes_on(llama, tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", 'oops\n{"text": "a"}\n{"text": null}\n{"input_ids": [-1]}\n')
    rows = prepare(path, llama, skip_invalid=True)
    assert (len(rows), rows.results["dropped"]) == (1, {"empty": 1, "invalid": 2})
    assert "skipped 2 bad rows; the first is" in caplog.text


def test_an_oversized_record_is_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "MAX_RECORD_CHARS", 10)
    with pytest.raises(ToolError, match="line 2: one record is over 10"):
        texts(write(tmp_path / "a.txt", "ok\n" + "x" * 99), llama)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("line", [" a ", "b\u2028c", "d"]),
        ("paragraph", [" a \nb\u2028c", "d"]),
        ("file", [" a \nb\u2028c\n\nd"]),
    ],
)
def test_text_units(llama, tmp_path, unit, expected):
    path = write(tmp_path / "a.txt", "\n a \nb\u2028c\n\nd\n\n")
    assert texts(path, llama, text_unit=unit) == expected


def test_a_folder_is_read_in_name_order(llama, tmp_path, caplog):
    (tmp_path / "b").mkdir()
    files = {"c.TXT": "three", "b/x.jsonl": '{"text": "two"}', "a.csv": "text\none"}
    for name, content in (files | {"README.md": "no", ".h.txt": "no", "x.py": "code"}).items():
        write(tmp_path / name, content)
    assert texts(tmp_path, llama) == ["one", "two", "three"]
    assert "passed over 2 files" in caplog.text
    assert texts(tmp_path, llama, max_records=2) == ["one", "two"]
    assert texts(tmp_path, llama, format="text") == ["three", "code"]


def test_a_missing_file_is_never_looked_up_on_the_hub(llama):
    with pytest.raises(ToolError, match=r"does not exist; .* write hf:owner/name"):
        prepare(Path("owner/name"), llama)


def test_arrow_formats_and_dataset_objects(llama, tmp_path):
    import datasets
    import pyarrow.feather

    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "a.parquet")
    pyarrow.feather.write_feather(data.data.table, tmp_path / "a.arrow")
    data.save_to_disk(tmp_path / "one", num_shards=2)
    splits = datasets.DatasetDict(train=data, test=data.select([0]))
    splits.save_to_disk(tmp_path / "both")
    paths = [tmp_path / name for name in ("a.parquet", "a.arrow", "one", "both")]
    for source in (*paths, data, data.to_iterable_dataset(), data.to_pandas()):
        assert texts(source, llama) == TEXTS
    assert texts(tmp_path / "both", llama, split="test") == TEXTS[:1]
    with pytest.raises(ToolError, match="--split train or test"):
        texts(tmp_path / "both", llama, split="dev")
    with pytest.raises(UsageError, match="pass one split"):
        texts(splits, llama)


def test_hub_sets_are_streamed(llama, monkeypatch):
    import datasets

    calls = []

    def load_dataset(*args, **kwargs):
        calls.append((args, kwargs))
        if args[0] == "no/such":
            raise FileNotFoundError("not on the Hub")
        return datasets.Dataset.from_list(ROWS).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert texts(Source("hf:a/b@v1:en:test"), llama) == TEXTS
    assert texts(Source("hf:a/b"), llama, config="de", max_records=1) == TEXTS[:1]
    assert calls == [
        (("a/b", "en"), {"split": "test", "revision": "v1", "streaming": True}),
        (("a/b", "de"), {"split": "train", "revision": None, "streaming": True}),
    ]
    with pytest.raises(ToolError, match="cannot read the data set no/such: not on the Hub"):
        texts(Source("hf:no/such"), llama)


def test_a_missing_extra_is_named(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ToolError, match=r"calib-data\[datasets\]"):
        texts(write(tmp_path / "a.parquet", "x"), llama)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_python_ids_in_any_container(llama, library):
    array = np.array if library == "numpy" else pytest.importorskip("torch").tensor
    rows = [[5, 6], [7, 8]]
    batch = {"input_ids": array(rows), "attention_mask": array([[1, 1], [1, 1]])}
    for data in (rows, iter(rows), array(rows), [array(rows)], map(array, rows), batch, [batch]):
        assert ids(prepare(data, llama)) == rows


@pytest.mark.parametrize("data", ["some text", b"some text", ["text", Path("a.txt")], 5])
def test_ambiguous_python_data_is_refused(llama, data):
    with pytest.raises(UsageError):
        prepare(data, llama)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "download"])
@pytest.mark.parametrize(
    "content", ['{"data": [{"text": "a"}]}', '{"text": "a", "examples": ["b", "c"]}']
)
def test_one_line_of_json_is_a_wrapper_or_a_record_under_any_name(llama, tmp_path, name, content):
    assert texts(write(tmp_path / name, content), llama) == ["a"]


MESSAGES = ["see you at noon", "the parcel is at the door", "call me when you land", "it is late"]


@pytest.mark.parametrize(
    "labels", ["0101", ["ham", "spam"] * 2, ["question", "remark"] * 2, ["1.5", "2", "3", "4"]]
)
def test_a_table_with_no_header_keeps_its_first_row(llama, tmp_path, labels):
    rows = zip(labels, MESSAGES, strict=True)
    path = write(tmp_path / "a.tsv", "".join(f"{label}\t{text}\n" for label, text in rows))
    assert texts(path, llama) == texts(path, llama, text_column="2") == MESSAGES


@pytest.mark.parametrize("header", ["0,1", "Frage,Art", "Request text,2024"])
def test_an_unusual_header_is_no_record(llama, tmp_path, header):
    path = write(tmp_path / "a.csv", header + "".join(f"\n{text},a" for text in MESSAGES))
    assert texts(path, llama) == MESSAGES


def test_a_first_row_that_may_be_data_stops_the_command(llama, tmp_path):
    with pytest.raises(ToolError, match="line 1: this looks like data"):
        texts(write(tmp_path / "a.csv", "\n".join(MESSAGES)), llama)


def test_stray_quotes_join_no_rows(llama, tmp_path, monkeypatch):
    cells = ["fine", "good", '"best lamp ever', "so so", 'the shade is 12"']
    content = "text\tlabel\n" + "".join(f"{cell}\t{n % 2}\n" for n, cell in enumerate(cells))
    assert texts(write(tmp_path / "a.tsv", content), llama) == cells
    with pytest.raises(ToolError, match="line 4: a double quote joins"):
        texts(write(tmp_path / "a.csv", content.replace("\t", ",")), llama)
    letter = 'text,label\nhello,a\n"Dear Al,\nthanks",b\n'
    assert texts(write(tmp_path / "b.csv", letter), llama) == ["hello", "Dear Al,\nthanks"]
    monkeypatch.setattr(textfiles, "HEAD_CHARS", 25)
    with pytest.raises(ToolError, match="line 4: a double quote joins"):
        texts(tmp_path / "a.tsv", llama)


def test_a_quoted_cell_may_cross_the_end_of_what_is_looked_at(llama, tmp_path, monkeypatch):
    path = write(tmp_path / "a.tsv", 'text\n"Dear Al\nthanks"\nbye\n')
    monkeypatch.setattr(textfiles, "HEAD_CHARS", len('text\n"Dear Al\n'))
    assert texts(path, llama) == ["Dear Al\nthanks", "bye"]


@pytest.mark.parametrize("header", ["text,", "note,note"])
def test_a_column_with_no_name_of_its_own_is_not_passed_over(llama, tmp_path, header):
    path = write(tmp_path / "a.csv", header + "".join(f"\n{m} 1,{m} 2" for m in MESSAGES))
    with pytest.raises(ToolError, match="--text-column"):
        texts(path, llama)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps([{"role": "user", "content": "a"}] * 20, indent=0)),
        ("a.json", json.dumps([1] * 200, indent=0)),
        ("a.csv", "text,n\n" + "a,1\n" * 9 + '"a\nb",' * 99),
    ],
)
def test_a_record_of_many_lines_has_the_same_limit(llama, tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(textfiles, "MAX_RECORD_CHARS", 200)
    with pytest.raises(ToolError, match="one record is over 200"):
        texts(write(tmp_path / name, content), llama)


def test_an_archive_may_not_expand_without_end(llama, tmp_path, monkeypatch):
    path = write(tmp_path / "a.txt.gz", gzip.compress(b"\n" * (1 << 20)) * 9)
    with pytest.raises(ToolError, match="expands past the limit of 200 times"):
        texts(path, llama)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    with pytest.raises(ToolError, match="stdin expands past"):
        texts(Source("-"), llama)
    monkeypatch.setattr(npz, "_FREE_BYTES", 1000)
    np.savez_compressed(tmp_path / "a.npz", input_ids=np.zeros((999, 999), np.int32))
    with pytest.raises(ToolError, match="expands past"):
        texts(tmp_path / "a.npz", llama)
