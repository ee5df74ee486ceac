from collections import Counter

import pytest
from calib_fixtures import decoded, ids, jsonl, texts, write
from hypothesis import given, settings
from hypothesis import strategies as st

from calib_data import Source, build, prepare
from calib_data.selection import sampling
from calib_data.selection.allocation import apportion
from manifest_common import ToolError, UsageError


def lines(count, prefix="line"):
    return [f"{prefix} {n}" for n in range(count)]


def labelled(**sizes):
    return [{"text": t, "label": label} for label, n in sizes.items() for t in lines(n, label)]


def kinds(rows):
    return Counter(text.split()[0] for text in decoded(rows))


def assert_accounted_for(results, sampled):
    """`not_sampled` is what is left over, so a record counted twice or never shows only there."""
    left_over = results["dropped"].get("not_sampled", 0)
    assert left_over >= 0 if sampled else left_over == 0


@pytest.fixture(params=[40, 8192], ids=["pruned often", "never pruned"])
def _pruning(request, monkeypatch):
    monkeypatch.setattr(sampling, "_WAITING_RECORDS", request.param)


pruning = pytest.mark.usefixtures("_pruning")


@settings(derandomize=True, database=None, deadline=None)
@given(
    groups=st.lists(st.tuples(st.integers(1, 10**6), st.integers(0, 300)), min_size=1, max_size=30),
    total=st.integers(0, 500),
)
def test_shares_add_up_and_respect_caps(groups, total):
    weights, caps = zip(*groups, strict=True)
    shares = apportion(total, weights, caps, 1)
    assert sum(shares) == min(total, sum(caps))
    assert all(0 <= share <= cap for share, cap in zip(shares, caps, strict=True))
    if total >= len(caps):
        assert all(share or not cap for share, cap in zip(shares, caps, strict=True))


def test_the_sample_depends_on_the_seed_alone(llama, monkeypatch):
    data = lines(3000)
    sample = texts(data, llama, samples=20)
    assert sample != texts(data, llama, samples=20, seed=1)
    monkeypatch.setattr(sampling, "_WAITING_RECORDS", 30)
    assert texts(iter(data[::-1]), llama, samples=20) == sample[::-1]


def test_a_seed_keeps_its_sample_between_releases(llama):
    assert texts(lines(100), llama, samples=3) == ["line 54", "line 61", "line 97"]


@pruning
def test_the_sample_is_uniform(llama):
    tenths = Counter(int(t.split()[1]) // 500 for t in texts(lines(5000), llama, samples=1000))
    assert sum((tenths[n] - 100) ** 2 / 100 for n in range(10)) < 27.9  # chi-square, p = 0.001


def test_few_records_are_tokenized_or_held(llama, monkeypatch):
    held, prune = [], sampling.Sampler._prune

    def watch(self, demand):
        held.append(sum(len(pool.entries) for pool in self.pools))
        prune(self, demand)

    monkeypatch.setattr(sampling, "_WAITING_RECORDS", 200)
    monkeypatch.setattr(sampling.Sampler, "_prune", watch)
    results = prepare(iter(lines(20_000)), llama, samples=10).results
    assert results["tokenized"] < 200
    assert max(held) < 250


@pruning
def test_filters_never_leave_the_sample_short(llama, tmp_path):
    good = lines(12, "long enough to pass")
    data = lines(3000) + good * 20 + lines(30, "long but held for evaluation") + ["", [-1]]
    exclude = write(tmp_path / "eval.txt", "\n".join(lines(30, "LONG  but held for evaluation")))
    rows = prepare(
        data, llama, samples=12, min_length=15, exclude=[exclude], skip_invalid=True, exact=True
    )
    assert decoded(rows) == good
    assert rows.results["read"] == len(data)
    assert_accounted_for(rows.results, sampled=True)


def test_a_short_or_empty_result_says_why(llama, caplog):
    data = ["long text", "long text", "a"]
    why = (
        "only 1 of the 3 rows of --samples exist: 3 records read; dropped 1 duplicate, 1 too short"
    )
    assert len(prepare(data, llama, samples=3, min_length=2)) == 1
    assert why in caplog.text
    with pytest.raises(ToolError, match=why):
        prepare(data, llama, samples=3, min_length=2, exact=True)
    with pytest.raises(ToolError, match=r"no rows are left.*2 too short"):
        prepare(data, llama, min_length=99)
    with pytest.raises(ToolError, match="10 tokens are usable and a row takes 511"):
        prepare(data, llama, pack=True)


def test_min_length_counts_real_tokens(bert):
    assert len(prepare(["card", "my card"], bert)) == 2
    assert len(prepare(["card", "my card"], bert, min_length=2)) == 1


def test_rows_that_only_become_equal_as_tokens_are_duplicates(bert):
    data = ["my card", "MY CARD", "my card lost", "my card"]
    assert prepare(data, bert, seq_len=4).results["dropped"] == {
        "duplicate": 1,
        "duplicate_tokens": 2,
    }
    assert len(prepare(data, bert, seq_len=4, keep_duplicates=True)) == 4


@pruning
def test_strata_are_proportional_and_all_present(llama):
    data = labelled(a=1, b=600, c=2400, d=2)  # sorted, so early shares are far from the last ones
    rows = prepare(data, llama, samples=52, stratify="label")
    assert kinds(rows) == {"a": 1, "b": 10, "c": 40, "d": 1}
    assert rows.results["strata"]["b"] == {"read": 600, "chosen": 10}


@pruning
def test_a_stratum_that_is_filtered_out_hands_over_its_share(llama):
    data = labelled(sufficiently_long=60, x=3000)
    rows = prepare(data, llama, samples=50, stratify="label", min_length=12)
    assert kinds(rows) == {"sufficiently_long": 50}


@pruning
def test_every_stratum_is_in_a_packed_sample(llama):
    data = labelled(A=2, B=900, C=2)
    rows = prepare(data, llama, samples=4, seq_len=64, pack=True, stratify="label")
    assert set("ABC") <= set("".join(decoded(rows)))


def test_strata_over_nested_and_list_columns(llama):
    data = [
        {"text": "1", "meta": {"lang": "en"}, "tags": ["b", "a"]},
        {"text": "2", "meta": {"lang": "en"}, "tags": ["a", "b"]},
        {"text": "3", "meta": {"lang": None}, "tags": []},
    ]
    strata = prepare(data, llama, samples=2, stratify="meta.lang,tags").results["strata"]
    assert strata == {
        "en | a+b": {"read": 2, "chosen": 1},
        "(none) | (none)": {"read": 1, "chosen": 1},
    }


def test_stratify_errors(llama, monkeypatch):
    with pytest.raises(ToolError, match="no column 'kind'; the row has 'text', 'label'"):
        prepare(labelled(a=3), llama, stratify="kind")
    monkeypatch.setattr(sampling, "MAX_STRATA", 2)
    with pytest.raises(ToolError, match="over 2 strata"):
        prepare(labelled(a=3), llama, stratify="text")


@pruning
def test_sources_mix_by_weight(llama, caplog):
    def mix(**options):
        return prepare(
            [Source(lines(100, "a"), 3), Source(lines(2000, "b" * 9), 1)], llama, **options
        )

    assert kinds(mix(samples=40)) == {"a": 30, "b" * 9: 10}
    packed = mix(samples=8, pack=True, seq_len=51).results["sources"]
    assert [source["tokens"] for source in packed] == [300, 100]
    assert not caplog.text
    assert kinds(mix(samples=400)) == {"a": 100, "b" * 9: 300}
    assert "too little data for its weight, and makes up 25%" in caplog.text
    with pytest.raises(UsageError, match="--weights needs a number"):
        mix(samples="all")


@pruning
@pytest.mark.parametrize("samples", [30, "all"])
@pytest.mark.parametrize("pack", [False, True])
def test_the_holdout_is_disjoint_and_stratified(llama, samples, pack):
    data = labelled(a=300, b=300, rare=1) * 2
    rows = prepare(
        data, llama, samples=samples, holdout=10, stratify="label", pack=pack, seq_len=16
    )
    held = rows.holdout
    assert len(held) == 10
    assert not set(rows.results["records"]) & set(held.results["records"])
    assert rows.results["strata"]["rare"]["chosen"] == 1
    assert min(held.results["strata"][name]["chosen"] for name in "ab") >= 5
    for results in (rows.results, held.results):
        assert results["read"] == len(data)
        assert_accounted_for(results, sampled=samples != "all")


def test_a_holdout_leaves_the_sample_as_it_was(llama):
    assert ids(prepare(lines(500), llama, samples=9, holdout=5)) == ids(
        prepare(lines(500), llama, samples=9)
    )
    with pytest.raises(ToolError, match=r"no rows are left for --holdout.*9 records went to"):
        prepare(lines(9), llama, samples=9, holdout=5)


def test_exclude_finds_text_inside_chats_and_documents(llama, tmp_path):
    long = "This sentence is long enough to count as a leak wherever it stands."
    exclude = write(tmp_path / "eval.jsonl", jsonl([{"text": "Why?"}, {"text": long}]))
    data = [
        {"q": [{"role": "user", "content": "why?"}]},
        {"q": f"Title\n{long}"},
        {"q": "Why not?"},
    ]
    assert texts(data, llama, text_column="q", exclude=exclude) == ["Why not?"]


@pytest.mark.parametrize(
    ("name", "pack"), [("e.jsonl", False), ("e.jsonl", True), ("e.npz", False)]
)
def test_exclude_takes_rows_built_earlier(llama, tmp_path, name, pack):
    earlier = build(lines(50), llama, tmp_path / name, samples=5, seq_len=16, pack=pack)
    if not pack:
        (tmp_path / f"{name}.manifest.json").unlink()
    rest = prepare(lines(50), llama, exclude=[tmp_path / name]).results
    assert rest["chosen"] == 50 - earlier.results["chosen"]
    assert not set(rest["records"]) & set(earlier.results["records"])


@pytest.mark.parametrize(
    ("leak", "excluded", "options"),
    [
        ({"a": "my card", "b": "x"}, "My card", {"template": "{b} {a}"}),
        ({"text": "my card", "text_pair": "x"}, "My card", {}),
        ({"question": "my card", "answer": "x"}, "My card", {}),
        ({"text": "my card"}, {"query": "My card", "passage": "x"}, {}),
        ({"title": "x", "text": "my card"}, "My card", {}),
        ({"text": "my card"}, {"question": "My card", "answer": "x"}, {}),
    ],
)
def test_exclude_finds_text_that_a_record_was_made_from(bert, tmp_path, leak, excluded, options):
    exclude = write(tmp_path / "eval.jsonl", jsonl([excluded]))
    other = {name: value.replace("my", "lost") for name, value in leak.items()}
    rows = prepare([leak, other], bert, exclude=exclude, **options)
    assert rows.results["dropped"] == {"excluded": 1}
    assert "lost card" in rows.text(0)


@pruning
@pytest.mark.parametrize("samples", [30, "all"])
def test_branches_of_one_conversation_stay_on_one_side(llama, samples):
    data = [{"question": q, "answer": a} for q in lines(60) for a in "abc"]
    rows = prepare(data, llama, samples=samples, holdout=10)
    ours, held = ({text.split("</s>")[0] for text in decoded(s)} for s in (rows, rows.holdout))
    assert len(rows.holdout) == 10
    assert not ours & held
    assert rows.results["dropped"]["related"] > 0
    assert rows.results["read"] == len(data)
    assert_accounted_for(rows.results, sampled=samples != "all")


def test_a_templates_own_lines_are_no_leak(llama, tmp_path):
    template = "Below is an instruction that describes a task. Write a response.\n{text}"
    exclude = write(tmp_path / "eval.txt", "line 1\n")
    rows = prepare(lines(3), llama, template=template, exclude=exclude)
    assert [text.split("\n")[1] for text in decoded(rows)] == ["line 0", "line 2"]


def test_a_holdout_left_short_by_related_records_says_so(llama):
    data = [{"question": "Why?", "answer": answer} for answer in "abc"]
    with pytest.raises(ToolError, match=r"2 related.*opening question; lower --samples"):
        prepare(data, llama, samples=1, holdout=1)
