"""Task metrics on labelled rows, against arithmetic that is written out here."""

import json
import os
import statistics as plain
import sys
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from run_bundles import NAMES, NOISY, TABLE, WORDS, bundle, checkpoint, cosine, summed, two
from run_packages import run_cli, write_lines

from ckpt_run import cli as ckpt_cli
from ckpt_run import compare_checkpoints
from ckpt_run.measuring import task_metrics
from coreml_run import InputError, compare, compare_with_checkpoint
from coreml_run.feeding.samples import labelled_npz

_random = np.random.default_rng(3)
TEXTS = [" ".join(_random.choice(WORDS[12:27], 4)) for _ in range(40)]
CLASSES = [int(summed(text).argmax()) if i % 5 else i % 3 for i, text in enumerate(TEXTS)]
PAIRS = list(zip(TEXTS, TEXTS[1:] + TEXTS[:1], strict=True))
SCORES = _random.integers(0, 4, 40).tolist()


def rows_of(path, texts, labels, words=WORDS):
    def record(text, label):
        parts = [text] if isinstance(text, str) else text
        tokens = ["[CLS]", *" [SEP] ".join(parts).split(), "[SEP]"]
        named = dict(zip(("text", "text_pair"), parts, strict=False))
        ids = [words.index(token if token in words else "[UNK]") for token in tokens]
        return {"input_ids": ids, "label": label, **named}

    return write_lines(path / "rows.jsonl", *map(record, texts, labels))


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    return two(tmp_path_factory.mktemp("classifiers"), "classify", labels=NAMES)


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    return two(tmp_path_factory.mktemp("embedders"), "embed")


def spearman(a, b):
    ranks = (
        [sum(y < x for y in side) + sum(y == x for y in side) / 2 for x in side] for side in (a, b)
    )
    return plain.correlation(*([float(rank) for rank in side] for side in ranks))


def neighbours_right(vectors, labels):
    others = ([j for j in range(len(labels)) if j != i] for i in range(len(labels)))
    nearest = [max(js, key=lambda j: cosine(vectors[i], vectors[j])) for i, js in enumerate(others)]
    return [labels[j] == label for j, label in zip(nearest, labels, strict=True)]


def assert_shares(metric, name, a, b):
    drops = [int(x) - int(y) for x, y in zip(a, b, strict=True)]
    assert (metric.name, metric.rows) == (name, len(a)) and any(drops)
    assert (metric.reference, metric.candidate, metric.drop) == pytest.approx(
        (np.mean(a), np.mean(b), np.mean(drops))
    )
    assert (metric.reference_stderr, metric.drop_stderr) == pytest.approx(
        [plain.stdev(map(int, side)) / len(a) ** 0.5 for side in (a, drops)]
    )


@pytest.mark.parametrize("spell", [int, float, NAMES.__getitem__, lambda i: NAMES[i].upper()])
def test_accuracy_by_class_names_or_numbers(classifiers, tmp_path, spell):
    report = compare(*classifiers, data=rows_of(tmp_path, TEXTS, map(spell, CLASSES)))
    right = (
        [summed(x, t).argmax() == c for x, c in zip(TEXTS, CLASSES, strict=True)]
        for t in (TABLE, NOISY)
    )
    assert_shares(report.task_metric, "accuracy", *right)


def named_rows(path, names):
    """Rows as a file that lists the classes hot, warm and cold under these names gives them."""
    path = rows_of(path, TEXTS, [names[2 - c] for c in CLASSES])
    rows = map(json.loads, path.read_text().splitlines())
    return write_lines(path, *(r | {"label_number": names.index(r["label"])} for r in rows))


@pytest.mark.parametrize("names", [["HOT", "Warm", "cold"], ["hottest", "war", "c-o-l-d"]])
def test_the_class_names_of_a_file_go_before_its_numbers(classifiers, tmp_path, names):
    expected = compare(*classifiers, data=rows_of(tmp_path, TEXTS, CLASSES)).task_metric
    assert compare(*classifiers, data=named_rows(tmp_path, names)).task_metric == expected


def test_the_numbers_of_a_file_serve_only_where_no_name_disagrees(classifiers, tmp_path):
    nameless = bundle(tmp_path / "m", "classify")
    expected = np.mean([summed(t).argmax() == 2 - c for t, c in zip(TEXTS, CLASSES, strict=True)])
    for model, names in ((nameless, NAMES[::-1]), (classifiers[0], ["1", "2", "3"])):
        assert compare(model, data=named_rows(tmp_path, names)).task_metric.candidate == expected
    with pytest.raises(InputError, match="'chilly' is none of the model's classes"):
        compare(*classifiers, data=named_rows(tmp_path, ["hot", "warm", "chilly"]))


@pytest.mark.parametrize("kind", ["classifiers", "embedders"])
def test_minus_one_is_no_label(request, tmp_path, kind):
    models = request.getfixturevalue(kind)
    expected = compare(*models, data=rows_of(tmp_path, TEXTS[2:], CLASSES[2:])).task_metric
    rows = rows_of(tmp_path, TEXTS, [-1, -1, *CLASSES[2:]])
    assert compare(*models, data=rows).task_metric == expected


def test_names_that_are_numbers_go_before_class_numbers(tmp_path):
    model = bundle(tmp_path / "m", "classify", labels=["2", "1", "0"])
    report = compare(
        model, data=rows_of(tmp_path, TEXTS, [2 - summed(t).argmax().item() for t in TEXTS])
    )
    assert report.task_metric.candidate == 1


@pytest.mark.parametrize("width", [1, 2])
def test_true_and_false_count_however_a_file_spells_them(tmp_path, width):
    model = bundle(tmp_path / "m", "classify", TABLE[:, :width].copy())
    truth = [c == 1 for c in CLASSES]
    says = [summed(t)[0] > 0 if width == 1 else summed(t)[1] > summed(t)[0] for t in TEXTS]
    for spell in (bool, int, str, json.dumps, lambda value: str(value).upper()):
        metric = compare(model, data=rows_of(tmp_path, TEXTS, map(spell, truth))).task_metric
        assert (metric.name, metric.candidate) == ("accuracy", np.equal(says, truth).mean())


def test_the_drop_is_a_check_in_points(classifiers, tmp_path, capsys, monkeypatch):
    command = "compare", *classifiers, "--data", rows_of(tmp_path, TEXTS, CLASSES)
    points = 100 * json.loads(run_cli(capsys, *command)[1])["task_metric"]["drop"]
    assert run_cli(capsys, *command, "--max-drop", round(points, 6))[0] == 0
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    code, out, err = run_cli(capsys, *command, "--max-drop", points - 0.1)
    assert code == 3 and "drop_points" in err and f"{points:.2f} ± " in out


def test_labels_in_an_npz(classifiers, tmp_path):
    rows = rows_of(tmp_path, TEXTS, CLASSES)
    ids = [json.loads(line)["input_ids"] for line in rows.read_text().splitlines()]
    np.savez(tmp_path / "r.npz", input_ids=ids, label=[NAMES[c] for c in CLASSES])
    a, b = (compare(*classifiers, data=d, samples=30) for d in (rows, tmp_path / "r.npz"))
    assert a.task_metric == b.task_metric and a.task_metric.rows == 30


def test_a_named_pipe_is_not_opened_to_look_for_labels(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "rows")
    monkeypatch.setattr(zipfile, "ZipFile", lambda path: pytest.fail(f"opened {path}"))
    assert labelled_npz(tmp_path / "rows", "evaluation") is None


@pytest.mark.parametrize("multi_hot", [False, True])
def test_a_multi_label_head_must_get_every_label_right(tmp_path, multi_hot):
    models = two(tmp_path, "classify", labels=NAMES, problem_type="multi_label_classification")
    hot = [summed(text) > 0.1 for text in TEXTS]
    labels = [h.astype(int).tolist() if multi_hot else np.array(NAMES)[h].tolist() for h in hot]
    right = (
        [((summed(x, t) > 0) == h).all() for x, h in zip(TEXTS, hot, strict=True)]
        for t in (TABLE, NOISY)
    )
    assert_shares(
        compare(*models, data=rows_of(tmp_path, TEXTS, labels)).task_metric, "exact_match", *right
    )


def test_neighbours_with_a_tokenizer_for_each_side(embedders, tmp_path):
    kept = [i for i, word in enumerate(WORDS) if word not in ("ask", "paris")]
    cut = bundle(tmp_path / "cut", "embed", NOISY[kept], [WORDS[i] for i in kept])
    rows = rows_of(tmp_path, TEXTS, CLASSES)
    whole = neighbours_right([summed(text) for text in TEXTS], CLASSES)
    lossy = neighbours_right([summed(t.replace("paris", "[UNK]"), NOISY) for t in TEXTS], CLASSES)
    name = "nearest_neighbour_accuracy"
    assert_shares(compare(embedders[0], cut, data=rows).task_metric, name, whole, lossy)
    assert_shares(compare(cut, embedders[0], data=rows).task_metric, name, lossy, whole)
    assert compare(cut, cut, data=rows).task_metric.candidate == np.mean(lossy)


def test_rank_correlation_of_bi_encoders_and_cross_encoders(embedders, tmp_path):
    rows = rows_of(tmp_path, PAIRS, SCORES)
    for models, score in (
        (embedders, lambda a, b, table: cosine(summed(a, table), summed(b, table))),
        (two(tmp_path, "classify", 1), lambda a, b, table: summed(f"{a} [SEP] {b}", table)[0]),
    ):
        metric = compare(*models, data=rows).task_metric
        expected = [spearman(SCORES, [score(*p, t) for p in PAIRS]) for t in (TABLE, NOISY)]
        assert (metric.name, metric.rows) == ("spearman", 40)
        assert [metric.reference, metric.candidate] == pytest.approx(expected, abs=0.003)


def test_ties_and_the_standard_error_of_a_rank_correlation():
    def draw(random):
        truth = random.integers(0, 5, 200).astype(float)
        scores = (truth + random.normal(0, 2, 200)).round()
        return truth, scores, scores + random.normal(0, 1, 200).round()

    random = np.random.default_rng(0)
    truth, a, b = draw(random)
    metric = task_metrics.rank_correlation(truth, a, b)
    assert metric.drop == pytest.approx(spearman(truth, a) - spearman(truth, b))
    again = [draw(random) for _ in range(300)]
    each = np.array([[plain.correlation(t, x) for x in sides] for t, *sides in again])
    assert metric.reference_stderr == pytest.approx(each[:, 0].std(), rel=0.25)
    assert metric.drop_stderr == pytest.approx((each[:, 0] - each[:, 1]).std(), rel=0.25)
    assert np.isnan(task_metrics.rank_correlation(truth, a, np.where(b > 3, np.nan, b)).drop)


def test_neighbours_are_found_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr(task_metrics, "_BLOCK", 128)
    vectors = np.random.default_rng(0).normal(size=(1500, 8))
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    similar = unit @ unit.T - 3 * np.eye(1500)
    vectors[5], similar[:, 5] = np.nan, -3
    tracemalloc.start()
    found = task_metrics.nearest_others(vectors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < similar.nbytes / 10
    assert found.tolist() == np.where(np.arange(1500) == 5, -1, similar.argmax(1)).tolist()


@pytest.mark.parametrize("ids", ["the original's", "the cut's"])
def test_the_original_reads_the_words_that_a_cut_vocabulary_lost(tmp_path, ids):
    run, kept = checkpoint(tmp_path, "embed"), [i for i, w in enumerate(WORDS) if w != "paris"]
    cut = bundle(tmp_path / "cut", "embed", TABLE[kept], words := [WORDS[i] for i in kept])
    rows = rows_of(tmp_path, TEXTS, CLASSES, words if ids == "the cut's" else WORDS)
    report = compare_with_checkpoint(tmp_path / "m", cut, data=rows)
    sides = list(map(run, TEXTS)), [summed(text.replace("paris", "[UNK]")) for text in TEXTS]
    right = (neighbours_right(side, CLASSES) for side in sides)
    assert_shares(report.task_metric, "nearest_neighbour_accuracy", *right)
    assert report.total["cosine"] == pytest.approx(np.mean(list(map(cosine, *sides))), abs=0.001)


@pytest.mark.parametrize("task", ["classify", "embed", "pairs"])
def test_a_checkpoint_is_graded_as_transformers_runs_it(classifiers, embedders, tmp_path, task):
    run = checkpoint(tmp_path, task)
    labelled = (PAIRS, SCORES) if task == "pairs" else (TEXTS, [NAMES[c] for c in CLASSES])
    package = (classifiers if task == "classify" else embedders)[0]
    report = compare_with_checkpoint(
        tmp_path / "m", package, data=rows_of(tmp_path, *labelled), max_drop=100
    )
    metric, sides = report.task_metric, (run, summed)
    assert [check.name for check in report.checks] == ["drop_points"]
    if task == "pairs":
        expected = [spearman(SCORES, [cosine(f(a), f(b)) for a, b in PAIRS]) for f in sides]
        assert [metric.reference, metric.candidate] == pytest.approx(expected, abs=0.003)
    elif task == "embed":
        right = (neighbours_right(list(map(f, TEXTS)), CLASSES) for f in sides)
        assert_shares(metric, "nearest_neighbour_accuracy", *right)
        mean = np.mean([cosine(run(text), summed(text)) for text in TEXTS])
        assert report.total["cosine"] == pytest.approx(mean, abs=0.001)
    else:
        right = ([f(x).argmax() == c for x, c in zip(TEXTS, CLASSES, strict=True)] for f in sides)
        assert_shares(metric, "accuracy", *right)


@pytest.mark.parametrize("task", ["classify", "embed", "pairs"])
def test_two_checkpoints_are_graded_too(tmp_path, capsys, monkeypatch, task):
    runs = [checkpoint(tmp_path / name, task, seed) for seed, name in enumerate("ab")]
    models = tmp_path / "a" / "m", tmp_path / "b" / "m"
    texts, labels = (PAIRS, SCORES) if task == "pairs" else (TEXTS, CLASSES)
    plain_rows = compare_checkpoints(*models, rows_of(tmp_path, texts, [None] * len(texts)))
    found = compare_checkpoints(*models, rows := rows_of(tmp_path, texts, labels))
    metric = found.task_metric
    assert task == "pairs" or replace(found, task_metric=None) == plain_rows
    assert found.rows == (80 if task == "pairs" else 40)  # an embedder reads each text by itself
    if task == "pairs":
        expected = [spearman(SCORES, [cosine(f(a), f(b)) for a, b in PAIRS]) for f in runs]
        assert [metric.reference, metric.candidate] == pytest.approx(expected, abs=0.003)
    elif task == "embed":
        right = (neighbours_right(list(map(f, TEXTS)), CLASSES) for f in runs)
        assert_shares(metric, "nearest_neighbour_accuracy", *right)
    else:
        right = ([f(x).argmax() == c for x, c in zip(TEXTS, CLASSES, strict=True)] for f in runs)
        assert_shares(metric, "accuracy", *right)
    better_first = models if metric.drop > 0 else models[::-1]
    command = ["compare", *map(str, better_first), "--data", str(rows), "--max-drop"]
    assert ckpt_cli.main([*command, "100"]) == 0
    assert json.loads(capsys.readouterr().out)["task_metric"]["name"] == metric.name
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert ckpt_cli.main([*command, "0"]) == 3
    assert " points" in capsys.readouterr().out


def test_foreign_labels_stop_two_checkpoints_only_under_a_limit(tmp_path):
    checkpoint(tmp_path, "classify")
    given = tmp_path / "m", tmp_path / "m", rows_of(tmp_path, TEXTS, ["hot", "tepid"])
    assert compare_checkpoints(*given).task_metric is None
    with pytest.raises(InputError, match="'tepid' is none of"):
        compare_checkpoints(*given, max_drop=1)


@pytest.mark.parametrize(
    ("kind", "texts", "labels", "code", "message"),
    [
        ("classifiers", TEXTS, ["hot", "tepid"], 1, "row 2: the label 'tepid' is none of"),
        ("classifiers", TEXTS, [1, 2, 3], 1, "row 3: the label '3' is none of"),
        ("classifiers", TEXTS, [1, 0, -1], 1, "row 3: the label '-1' is none of"),
        ("classifiers", TEXTS, [-1, -1], 1, "stands for no label"),
        ("classifiers", TEXTS, [1, None], 1, "row 2: it has no label"),
        ("classifiers", TEXTS, [None], 2, "--max-drop needs --data rows with labels"),
        ("embedders", TEXTS, [0.1, 0.2], 1, "2 different labels on 2 rows"),
        ("embedders", PAIRS, [1, "3,5"], 1, "'3,5' is no number"),
        ("embedders", PAIRS, [1, 1], 1, "all alike"),
    ],
)
def test_labels_that_cannot_judge_are_refused(
    request, tmp_path, capsys, kind, texts, labels, code, message
):
    command = "compare", *request.getfixturevalue(kind), "--data", rows_of(tmp_path, texts, labels)
    found = run_cli(capsys, *command, "--max-drop", 1)
    assert found[:2] == (code, "") and message in found[2]
