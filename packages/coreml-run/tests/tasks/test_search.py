"""Search metrics, against trec_eval on scores that are worked out here."""

import json
import statistics as plain
import sys
import tracemalloc

import numpy as np
import pandas
import pytest
from run_bundles import NOISY, TABLE, WORDS, bundle, checkpoint, cosine, summed, two
from run_packages import run_cli, write_lines

from ckpt_run import compare_checkpoints
from ckpt_run.measuring import ranking
from coreml_run import InputError, compare, compare_with_checkpoint
from manifest_common import ToolError

pytrec_eval = pytest.importorskip("pytrec_eval")

_random = np.random.default_rng(4)
_texts = {
    frozenset(t): " ".join(t) for t in (_random.choice(WORDS[12:27], 4, False) for _ in range(30))
}
QUERIES, PASSAGES = list(_texts.values())[:8], list(_texts.values())[8:24]
JUDGED = {query: {PASSAGES[at]: 1, PASSAGES[8 + at]: 0} for at, query in enumerate(QUERIES)}
GRADED = {
    query: {PASSAGES[(at + step) % 14]: grade for step, grade in enumerate([2, 0, 1, 0, 3])}
    for at, query in enumerate(QUERIES)
}
NAMES = {"ndcg@10": "ndcg_cut_10", "mrr@10": "recip_rank"} | {
    f"recall@{k}": f"recall_{k}" for k in (1, 5, 10)
}


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    return two(tmp_path_factory.mktemp("embedders"), "embed")


@pytest.fixture(scope="module")
def rerankers(tmp_path_factory):
    return two(tmp_path_factory.mktemp("rerankers"), "classify", 1)


def by_cosine(embed, before_query="", before_passage=""):
    return lambda q, p: cosine(embed(before_query + q), embed(before_passage + p))


def table_cosines(*prompts):
    return [by_cosine(lambda text, t=t: summed(text, t), *prompts) for t in (TABLE, NOISY)]


def assert_as_trec_eval(metric, judged, scorers, candidates=lambda query: PASSAGES):
    def figures(score):
        run = {q: {p: float(score(q, p)) for p in candidates(q)} for q in judged}
        best = {q: dict(sorted(run[q].items(), key=lambda item: -item[1])[:10]) for q in run}
        wanted = {"ndcg_cut.10", "recip_rank", "recall.1,5,10"}
        return pytrec_eval.RelevanceEvaluator(judged, wanted).evaluate(best)

    sides = list(map(figures, scorers))
    assert metric.rows == len(judged) and [metric.name, *metric.others] == list(NAMES)
    for ours in (metric, *metric.others.values()):
        a, b = (np.array([side[query][NAMES[ours.name]] for query in judged]) for side in sides)
        assert (ours.reference, ours.candidate) == pytest.approx((a.mean(), b.mean()))
        assert ours.drop_stderr == pytest.approx(plain.stdev(a - b) / len(a) ** 0.5)
    assert 0 < metric.reference < 1


def triplets(path):
    names = "anchor", "positive", "negative"
    rows = (dict(zip(names, (query, *own), strict=True)) for query, own in JUDGED.items())
    return write_lines(path / "triplets.jsonl", *rows)


def beir(folder):
    (folder / "qrels").mkdir(parents=True)
    split = [passage.split(" ", 1) for passage in PASSAGES]
    corpus = (
        {"_id": str(n), "title": title, "text": text} for n, (title, text) in enumerate(split)
    )
    write_lines(folder / "corpus.jsonl", *corpus)
    write_lines(folder / "queries.jsonl", *({"_id": n, "text": q} for n, q in enumerate(QUERIES)))
    lines = [
        f"{QUERIES.index(query)}\t{PASSAGES.index(passage)}\t{grade}\n"
        for query, own in GRADED.items()
        for passage, grade in own.items()
    ]
    (folder / "qrels/test.tsv").write_text("".join(["query-id\tcorpus-id\tscore\n", *lines]))
    (folder / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\n0\t0\t1\n")
    return folder


def test_an_embedder_searches_every_passage(embedders, tmp_path):
    for data, judged in ((triplets(tmp_path), JUDGED), (beir(tmp_path / "beir"), GRADED)):
        metric = compare(*embedders, data=data).task_metric
        assert_as_trec_eval(metric, judged, table_cosines())
        assert metric.passages == len(PASSAGES)


def test_a_reranker_ranks_its_own_passages_or_rivals(rerankers, tmp_path):
    scorers = [lambda q, p, t=t: summed(f"{q} [SEP] {p}", t)[0] for t in (TABLE, NOISY)]
    listed = [
        {"query": q, "docs": list(own), "labels": list(own.values())} for q, own in GRADED.items()
    ]
    metric = compare(*rerankers, data=write_lines(tmp_path / "lists.jsonl", *listed)).task_metric
    assert_as_trec_eval(metric, GRADED, scorers, GRADED.get)

    pairs = {query: {passage: 1} for query, passage in zip(QUERIES, PASSAGES, strict=False)}
    pandas.DataFrame({"question": QUERIES, "answer": PASSAGES[:8]}).to_csv(tmp_path / "pairs.csv")
    metric = compare(*rerankers, data=tmp_path / "pairs.csv").task_metric
    assert_as_trec_eval(metric, pairs, scorers, lambda query: PASSAGES[:8])


def test_scores_that_are_all_alike_or_broken_do_not_find_the_first_listed(rerankers, tmp_path):
    flat, broken = (
        bundle(tmp_path / str(x), "classify", np.full_like(TABLE[:, :1], x)) for x in (0, np.nan)
    )
    assert compare(flat, data=triplets(tmp_path)).task_metric.others["recall@1"].candidate < 0.9
    assert compare(rerankers[0], broken, data=triplets(tmp_path)).task_metric.candidate == 0


def test_prompts_are_given_or_the_bundles_own(embedders, tmp_path):
    run, data, prompts = checkpoint(tmp_path, "embed"), triplets(tmp_path), ("ask : ", "doc : ")
    given = dict(zip(("query_prompt", "passage_prompt"), prompts, strict=True))
    metric = compare(*embedders, data=data, **given).task_metric
    assert_as_trec_eval(metric, JUDGED, table_cosines(*prompts))

    saved = bundle(tmp_path / "saved", "embed", prompts={"query": "ask : ", "passage": "doc : "})
    report = compare_with_checkpoint(tmp_path / "m", saved, data=data, max_drop=100)
    assert_as_trec_eval(report.task_metric, JUDGED, [by_cosine(f, *prompts) for f in (run, summed)])
    texts = [prompts[0] + query for query in QUERIES] + [prompts[1] + p for p in PASSAGES]
    mean = np.mean([cosine(run(text), summed(text)) for text in texts])
    assert report.total["cosine"] == pytest.approx(mean, abs=0.001)


def test_two_checkpoints_with_the_similarity_that_the_model_names(tmp_path):
    runs = [checkpoint(tmp_path / name, "embed", seed) for seed, name in enumerate("ab")]
    settings = {"similarity_fn_name": "dot", "prompts": {"query": "ask : "}}
    (tmp_path / "a/m/config_sentence_transformers.json").write_text(json.dumps(settings))
    found = compare_checkpoints(tmp_path / "a/m", tmp_path / "b/m", triplets(tmp_path), samples=6)
    scorers = [lambda q, p, f=f: f(f"ask : {q}") @ f(p) for f in runs]
    assert_as_trec_eval(found.task_metric, {q: JUDGED[q] for q in QUERIES[:6]}, scorers)


def test_a_sample_of_queries_searches_their_passages_and_rivals(embedders, tmp_path, monkeypatch):
    monkeypatch.setattr("ckpt_run.measuring.searches._RIVALS", 1)
    rows = [
        {"query": "who met bob", "passage": "1 2"},
        {"query": "3", "passage": "4 5"},
        {"query": "6", "passage": "bob in paris"},
        {"query": "7", "passage": "who met bob"},
    ]
    report = compare(*embedders, data=write_lines(tmp_path / "p.jsonl", *rows), samples=1)
    assert (report.task_metric.rows, report.task_metric.passages, report.samples) == (1, 2, 3)
    # The query is a passage too, and would always be the best.
    whole = compare(embedders[0], data=write_lines(tmp_path / "q.jsonl", rows[0], rows[3]))
    assert whole.task_metric.others["recall@1"].candidate >= 0.5


def test_keywords_rank_by_rare_words():
    passages = ["the cat", "the the the", "a dog", "the dog and the cat", "猫と犬", "the end"]
    found = ranking.by_keywords(["The DOG?", "犬"], passages, 2)
    assert [own[: 2 - at] for at, own in enumerate(found)] == [[3, 2], [4]]


@pytest.mark.parametrize("similarity", ranking.SIMILARITIES)
def test_a_corpus_is_searched_a_block_at_a_time(monkeypatch, similarity):
    from scipy.spatial.distance import cdist

    monkeypatch.setattr(ranking, "_PASSAGE_BLOCK", 256)
    monkeypatch.setattr(ranking, "_QUERY_BLOCK", 16)
    queries, passages = np.split(np.random.default_rng(0).normal(size=(3040, 8)), [40])
    metric = {"manhattan": "cityblock"}.get(similarity, similarity)
    far = -queries @ passages.T if similarity == "dot" else cdist(queries, passages, metric)
    worst = far[0].argmin()
    passages[worst], far[:, worst] = np.nan, np.inf
    tracemalloc.start()
    found = ranking.nearest(queries, passages, similarity, 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.tolist() == far.argsort(1)[:, :10].tolist() and peak < far.nbytes / 3


def test_the_drop_in_ndcg_is_the_check(embedders, tmp_path, capsys, monkeypatch):
    data = beir(tmp_path / "beir")
    metric = json.loads(run_cli(capsys, "compare", *embedders, "--data", data)[1])["task_metric"]
    assert metric["others"]["mrr@10"]["drop_stderr"] > 0
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    command = (
        "compare",
        *embedders[:: 1 if metric["drop"] > 0 else -1],
        "--data",
        data,
        "--max-drop",
    )
    assert run_cli(capsys, *command, abs(100 * metric["drop"]) + 0.01)[0] == 0
    code, out, err = run_cli(capsys, *command, abs(100 * metric["drop"]) - 0.01)
    assert code == 3 and "drop_points" in err and "8 queries, 16 passages" in out


def test_data_that_cannot_judge_is_refused(embedders, rerankers, tmp_path):
    with pytest.raises(InputError, match="only an embedder, or a reranker"):
        compare(bundle(tmp_path / "c", "classify"), data=triplets(tmp_path))
    with pytest.raises(ToolError, match="for an embedder"):
        compare(*rerankers, data=triplets(tmp_path), query_prompt="ask : ")
    rows = [{"query": query, "passage": "1", "label": 0} for query in QUERIES]
    with pytest.raises(InputError, match="needs a query with a relevant passage"):
        compare(*embedders, data=write_lines(tmp_path / "none.jsonl", *rows))
    rows = [{"query": query, "docs": PASSAGES} for query in QUERIES]  # any order is perfect
    with pytest.raises(InputError, match="a passage that is less so"):
        compare(*rerankers, data=write_lines(tmp_path / "all.jsonl", *rows))
    folder = beir(tmp_path / "beir")
    write_lines(folder / "corpus.jsonl", {"_id": "doc1", "text": "1"}, {"_id": "2", "text": "2"})
    with pytest.raises(ToolError, match="lacks 11 of the 12 passages"):
        compare(*embedders, data=folder)
