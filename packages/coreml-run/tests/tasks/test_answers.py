"""`predict` on text: one answer for each record, in the terms of the task."""

import gzip
import io
import json
import shutil
import sys
import tempfile

import numpy as np
import pytest
from run_bundles import TABLE, WORDS, bundle, summed
from run_packages import encoder, language_model, run_cli

from ckpt_run.tokenizer import windows
from coreml_run import Model, predict
from manifest_common import Output, verify

TEXTS = ["ada met bob", "", "bob, in paris", "ada met bob"]
TOKENS = ["ada met bob", "", "bob , in paris", "ada met bob"]
CSV = 'id,text\n1,ada met bob\n2,\n3,"bob, in\nparis"\n\n  \n4,ada met bob\n'


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return bundle(tmp_path_factory.mktemp("embedder"), "embed")


def answers(capsys, *arguments):
    code, out, err = run_cli(capsys, "predict", *arguments)
    assert code == 0, err
    return [json.loads(line) for line in out.splitlines()], err


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=0.01)


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_400_piped_texts_get_400_answers_in_order(embedder, capsys, monkeypatch):
    texts = ["" if i == 7 else str(i % 300) for i in range(400)]
    pipe(monkeypatch, "\n".join(texts).encode())
    found, err = answers(capsys, embedder, "--data", "-")
    close([a["embedding"] for a in found], [summed(" ##".join(text)) for text in texts])
    assert [a["line"] for a in found] == list(range(1, 401))
    assert "1 of 400 texts blank, and answered all the same; the first is stdin, line 8" in err


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.txt", "\r\n".join(TEXTS).encode("utf-8-sig")),
        ("t.txt", ("\n".join(TEXTS) + "\n").encode("utf-16")),
        ("t.jsonl", "\n\n".join(json.dumps({"Text": t or None}) for t in TEXTS).encode()),
        ("t.csv", CSV.encode()),
        ("t.csv", ("text;id\n" + "".join(f"{t};1\n" for t in TEXTS)).encode()),
        ("t.tsv", ('id\ttext\n"1\t' + "\n2\t".join(TEXTS)).encode()),
        ("t.tsv", b'text\tid\nada met bob\t1\n\t2\n"bob,\tin\nparis"\t3\nada met bob\t4\n'),
        ("t.csv", ("sep=,\n" + CSV).encode()),
        ("t.csv", ("Weekly report,\n,\n" + CSV + ",\n").encode()),
        ("t.json", json.dumps([{"text": text} for text in TEXTS], indent=1).encode()),
        ("t.txt.gz", gzip.compress("\n".join([*TEXTS, "", " "]).encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_file(embedder, tmp_path, capsys, monkeypatch, name, content, piped):
    (tmp_path / name).write_bytes(content)
    pipe(monkeypatch, content)
    found, _ = answers(capsys, embedder, "--data", "-" if piped else tmp_path / name)
    close([a["embedding"] for a in found], list(map(summed, TOKENS)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.txt", "ada\ncafé\n".encode("cp1252"), "line 2: byte 0xE9 is not UTF-8"),
        ("t.txt", b"", "holds no texts"),
        ("t.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("t.csv", b"ada met bob\nbob met ada\n", "looks like data, not a header row"),
        ("t.csv", b"text,id\nada,1\nbob, in paris,2\n", "line 3: 3 fields under a header of 2"),
        ("t.csv", b'text,id\n"ada,1\nbob,2\n', "line 2: a double quote is not closed"),
        ("t.jsonl", b'"ada"\n{"text": 5}\n', "line 2: expected text"),
        ("t.jsonl", b'{"chosen": "ada met", "rejected": "bob met"}', "several candidates"),
        ("piped", b'```json\n{"text": "ada"}\n```', "line 1: not JSON: remove the Markdown"),
    ],
)
def test_a_bad_file_gets_no_answer_at_all(embedder, tmp_path, capsys, name, content, message):
    (tmp_path / name).write_bytes(content)
    code, out, err = run_cli(capsys, "predict", embedder, "--data", tmp_path / name)
    assert (code, out) == (1, "") and message in err


def test_a_piped_header_of_one_column_is_never_answered_by_chance(embedder, capsys, monkeypatch):
    command = embedder, "--data", "-"
    pipe(monkeypatch, content := b"text\r\nada\r\nbob\r\n")
    code, out, err = run_cli(capsys, "predict", *command)
    assert (code, out) == (2, "") and "--format csv or --format lines" in err
    for flag, lines in (
        ("--format=csv", [2, 3]),
        ("--text-column=text", [2, 3]),
        ("--format=lines", [1, 2, 3]),
    ):
        pipe(monkeypatch, content)
        assert [a["line"] for a in answers(capsys, *command, flag)[0]] == lines


def answered(model, path, content, **options):
    path.write_text(content)
    return [answer.outputs for answer in predict(model, path, **options)]


def test_a_lone_column_keeps_its_blank_and_quoted_cells(embedder, tmp_path):
    found = answered(embedder, tmp_path / "t.tsv", 'text\n"ada\nmet"\n\nbob\n""\n\n')
    assert [a["line"] for a in found] == [2, 4, 5, 6]
    close([a["embedding"] for a in found], list(map(summed, ["ada met", "", "bob", ""])))


@pytest.mark.parametrize(
    ("content", "options", "tokens"),
    [
        ("text,title\nmet bob,ada love\n", {}, "ada love met bob"),
        ("text,title\nmet bob,ada love\n", {"ignore_column": "title"}, "met bob"),
        ("text,title\nmet bob,ada love\n", {"template": "doc: {title}"}, "doc : ada love"),
        ("text,summary\nmet bob,ada love\n", {}, "met bob [SEP] ada love"),
        ("id,message\n1,[CLS] ada met bob [SEP]\n", {}, "ada met bob"),
    ],
)
def test_a_record_is_read_as_for_calibration(embedder, tmp_path, content, options, tokens):
    (found,) = answered(embedder, tmp_path / "t.csv", content, **options)
    close(found["embedding"], summed(tokens))


def test_a_pair_stays_one_beside_other_columns_and_when_half_is_blank(embedder, tmp_path):
    found = answered(embedder, tmp_path / "t.csv", "query,passage\nada,bob met\nada,\n")
    found += answered(embedder, tmp_path / "t.jsonl", '["ada", "bob met"]')
    assert [set(a) for a in found] == [{"score", "cut", "line"}] * 3
    assert found[0]["score"] == found[2]["score"]
    reader = bundle(tmp_path / "reader", "answer", scored(2, bob=slice(None)))
    squad = {"title": "in paris", "context": "ada met bob", "question": "who", "answer": "bob"}
    (found,) = answered(reader, tmp_path / "q.jsonl", json.dumps(squad))
    assert (found["answer"], found["start"]) == ("bob", 8)


def test_piped_text_gets_no_file_with_a_name(embedder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pipe(monkeypatch, b"ada\nbob\n")
    found = predict(embedder, "-")
    assert not list(tmp_path.iterdir())
    assert [a.outputs["line"] for pair in zip(found, found, strict=True) for a in pair] == [
        1,
        1,
        2,
        2,
    ]


def test_a_remark_on_a_pair_shows_both_texts(embedder, capsys):
    _, err = answers(capsys, embedder, "--text", "", "--text-pair", "bob")
    assert "blank, and answered all the same; the first is '' with 'bob'" in err


def test_the_shortest_length_is_used_and_a_cut_is_reported(embedder, capsys, monkeypatch):
    shapes, original = [], Model.predict_each

    def noting(self, calls):
        return original(self, (shapes.append(c["input_ids"].shape[1]) or c for c in calls))

    monkeypatch.setattr(Model, "predict_each", noting)
    texts = ["ada met", "ada met bob", "ada " * 10 + "paris"]
    found, err = answers(capsys, embedder, *(f"--text={text}" for text in texts))
    assert shapes == [4, 12, 12] and [a["cut"] for a in found] == [False, False, True]
    close(found[2]["embedding"], summed("ada " * 10))
    assert "1 of 3 texts cut to 12 tokens" in err


def test_prompts_lowercasing_and_the_score_of_a_pair(tmp_path):
    prompts = {"query": "ASK: ", "document": "doc: "}
    model = bundle(tmp_path, "embed", prompt="ASK: ", prompts=prompts, lower_case="true")
    for prompt, tokens in (((), "ask : ada"), ("document", "doc : ada"), ("none", "ada")):
        (found,) = predict(model, texts="ADA", prompt=prompt)
        close(found.outputs["embedding"], summed(tokens))
    (found,) = predict(model, texts=[("ada", "bob")], prompt="query,document")
    a, b = summed("ask : ada"), summed("doc : bob")
    close(found.outputs["score"], a @ b / np.sqrt((a @ a) * (b @ b)))


def test_a_package_keeps_its_similarity_outside_its_bundle(tmp_path):
    model = bundle(tmp_path / "b", "embed", similarity="dot")
    alone = shutil.copytree(model / "m.mlpackage", tmp_path / "alone.mlpackage")
    for found in (
        predict(model, texts=[("ada", "bob")]),
        predict(alone, texts=[("ada", "bob")], tokenizer=model),
    ):
        score = next(iter(found)).outputs["score"]
        assert score == pytest.approx(summed("ada") @ summed("bob"), rel=0.01, abs=0.02)


def test_classes_by_the_kind_of_head(tmp_path, capsys):
    logits, names = summed("ada [SEP] bob"), ["a", "b", "c"]
    command = "--text", "ada", "--text-pair", "bob"
    (one,), _ = answers(capsys, bundle(tmp_path / "1", "classify", labels=names), *command)
    chances = np.exp(logits) / np.exp(logits).sum()
    assert one["label"] == names[logits.argmax()] == next(iter(one["scores"]))
    close([one["score"], *map(one["scores"].get, names)], [chances.max(), *chances])
    multi = bundle(
        tmp_path / "2", "classify", labels=names, problem_type="multi_label_classification"
    )
    (many,), _ = answers(capsys, multi, *command)
    assert set(many["labels"]) == {n for n, x in zip(names, logits, strict=True) if x > 0}
    close(list(map(many["scores"].get, names)), 1 / (1 + np.exp(-logits)))
    ranker = bundle(tmp_path / "3", "classify", TABLE[:, :1].copy())
    scores, _ = answers(capsys, ranker, *command, "--text-pair", "paris")
    close([s["score"] for s in scores], [logits[0], summed("ada [SEP] paris")[0]])


def scored(width, **columns):
    table = np.zeros((len(WORDS), width), np.float16)
    table[:, 0] = width > 2
    for word, column in columns.items():
        table[WORDS.index(word), column] = 6
    return table


def test_entities_are_whole_words_at_their_place(tmp_path, capsys, monkeypatch):
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    table = scored(4, ada=1, love=2, bob=1, paris=3)
    model = bundle(tmp_path, "classify-tokens", table, labels=names, prompt="bob: ")
    text = " Ada  Lovelace Bob, in París"
    (found,), _ = answers(capsys, model, "--text", text)
    assert [(e["text"], e["start"], e["end"], e["label"]) for e in found["entities"]] == [
        ("Ada  Lovelace", 1, 14, "PER"),
        ("Bob", 15, 18, "PER"),
        ("París", 23, 28, "LOC"),
    ]
    assert [(t["text"], t["label"]) for t in found["tokens"][1:3]] == [
        ("Love", "I-PER"),
        ("lace", "O"),
    ]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "Bob (PER), París (LOC)" in run_cli(capsys, "predict", model, "--text", text)[1]


@pytest.mark.parametrize("prompt", ["", "ask: "])
def test_a_long_text_is_tagged_to_its_end(tmp_path, monkeypatch, prompt):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 64)
    monkeypatch.setattr(windows, "_CONTEXT_CHARS", 16)
    table, names = scored(3, ada=1, love=2), ["O", "B-PER", "I-PER"]
    model = bundle(tmp_path, "classify-tokens", table, labels=names, prompt=prompt)
    texts = ["met " * n + "Ada Lovelace" + " in" * (n % 4) for n in range(30)]
    for n, found in enumerate(predict(model, texts=texts)):
        (entity,) = found.outputs["entities"]
        assert (entity["text"], entity["start"]) == ("Ada Lovelace", 4 * n)
        assert "".join(t["text"] for t in found.outputs["tokens"]) == texts[n].replace(" ", "")
        assert not found.outputs["cut"]


def test_an_answer_is_found_anywhere_in_a_long_context(tmp_path, capsys):
    model = bundle(tmp_path, "answer", scored(2, ada=0, **{"##lace": 1}, who=slice(None)))
    contexts = ["bob " * n + "Ada Lovelace" + " met" * (20 - n) for n in range(21)]
    path = tmp_path / "q.jsonl"
    path.write_text("\n".join(json.dumps({"context": c, "question": "who"}) for c in contexts))
    found, _ = answers(capsys, model, "--data", path)
    assert [(a["answer"], a["start"], a["end"], a["cut"]) for a in found] == [
        ("Ada Lovelace", 4 * n, 4 * n + 12, False) for n in range(21)
    ]
    close(found[0]["score"], (np.exp(6) / (np.exp(6) + 8)) ** 2)
    code, _, err = run_cli(capsys, "predict", model, "--text", "who")
    assert code == 1 and "a question and its context" in err


@pytest.mark.parametrize("piece", ["love", "##lace"])
def test_an_answer_never_splits_a_word(tmp_path, piece):
    model = bundle(tmp_path, "answer", scored(2, **{piece: slice(None)}))
    found = predict(model, texts=[("who", "Ada Lovelace, in Paris"), ("who", "Lovelace")])
    assert [(a.outputs["answer"], a.outputs["start"], a.outputs["end"]) for a in found] == [
        ("Lovelace", 4, 12),
        ("Lovelace", 0, 8),
    ]


def test_saved_answers_and_a_bare_package(embedder, tmp_path, capsys):
    bare, output = encoder(tmp_path / "bare.mlpackage").path, tmp_path / "out.npz"
    code, _, err = run_cli(capsys, "predict", bare, "--text", "ada")
    assert code == 1 and "has no tokenizer" in err
    found, _ = answers(capsys, bare, "--text", "ada", "--tokenizer", embedder / "tokenizer")
    assert len(found[0]["embedding"]) == 32
    answers(capsys, embedder, "--text", "ada", "--text", "bob", "-o", output)
    assert verify(output).manifest.results == {"samples": 2}
    with np.load(output) as arrays:
        close(arrays["1/embedding"], summed("bob"))
    lm = language_model(tmp_path / "lm.mlpackage", "logits").path
    assert "is a language model" in run_cli(capsys, "predict", lm, "--text", "ada")[2]


def test_rows_that_are_a_sample_are_not_taken_for_the_records(embedder, tmp_path, capsys):
    with Output(tmp_path / "rows.jsonl", "calibration-rows") as out:
        out.staging.write_text('{"input_ids": [2, 9, 3]}\n')
        out.publish("coreml-run", results={"dropped": {"not_sampled": 399}})
    code, out, err = run_cli(capsys, "predict", embedder, "--data", tmp_path / "rows.jsonl")
    assert code == 1 and not out and "give --data the text itself" in err


@pytest.mark.parametrize("mark", ["sampled", "filtered", "rearranged"])
def test_piped_rows_say_that_they_are_not_every_record(
    embedder, tmp_path, capsys, monkeypatch, mark
):
    def predict(package, marks):
        line = json.dumps({"input_ids": [2, 9, 3]} | marks)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(line.encode())))
        return run_cli(capsys, "predict", package, "--data", "-")

    assert predict(embedder, {mark: False, "truncated": True})[0] == 0
    code, _, err = predict(embedder, {mark: True})
    assert code == 1 and "give --data the text itself" in err
    lm = language_model(tmp_path / "lm.mlpackage", "logits").path
    assert "give --data the file" in predict(lm, {mark: True})[2]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": [2, 9, 3], mark: True}))
    assert run_cli(capsys, "predict", lm, "--data", tmp_path / "rows.jsonl")[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "either --text or --data"),
        ("--text a --text b --text-pair c", "as many as"),
        ("--text a --prompt query", "has no prompts"),
        ("--text a --top-k 2", "ranks none"),
        ("--text a --format csv", "are for --data"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(embedder, capsys, options, message):
    code, _, err = run_cli(capsys, "predict", embedder, *options.split())
    assert code == 2 and message in err
