"""The benchmarks' runner, and the page that it writes."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import chart
import page
import pytest
import run
from harness import Case, Skipped
from results import Point, Result, figure, ratio

HEADER = "| Case | Measure | Ours | Baseline | Target |\n|---|---|---|---|---|\n"
SOME_PAGE = f"""## tool

Some prose.

{HEADER}| `first` | Old | 1 | | |
| | Older | 2 | | |
| `gone` | Old | 3 | | |
| `last` | Kept | 4 | | |

## other

{HEADER}| `first` | Another's | 5 | | |
"""
FIGURE = r"-?\d[\d,.]*(?:[×%]| \w+)?"


@pytest.mark.parametrize(
    ("value", "unit", "shown"),
    [
        (0.0000153, "", "0.0000153"),
        (0.9999984, "", "0.9999984"),
        (0.97234, "", "0.972"),
        (0.9961, "%", "99.6%"),
        (0.5549, "×", "0.555×"),
        (1634.2, "MiB", "1,634 MiB"),
        (-0.16, "", "-0.16"),
        (33, "", "33"),
    ],
)
def test_a_figure_shows_the_digits_that_matter(value, unit, shown):
    assert figure(value, unit) == shown


@pytest.mark.parametrize("bound", [{"at_most": 1}, {"at_least": 3}])
@pytest.mark.parametrize("value", [2, float("nan")])
def test_a_miss_is_marked(value, bound):
    assert Result("Loss", value, **bound).cells()[1] == f"**{value}, missed**"


def test_a_point_over_its_budget_is_a_miss():
    assert Point("Ours", "95 MB", 95_000_000, (0.1, 0.1), most_megabytes=95).met
    assert not Point("Ours", "95 MB", 95_000_001, (0.1, 0.1), most_megabytes=95).met


def test_a_case_replaces_its_own_rows_alone():
    rows = [ratio("Time", 1, 4, "s", 0.5).cells()]
    written = page.with_rows(SOME_PAGE, "tool", "first", rows, ["first", "new", "last"])
    old = "| `first` | Old | 1 | | |\n| | Older | 2 | | |\n| `gone` | Old | 3 | | |\n"
    assert written == SOME_PAGE.replace(old, "| `first` | Time | 0.25× | 4 s | ≤ 0.5× |\n")


def threads(bench):
    yield Result("Threads", int(os.environ["OMP_NUM_THREADS"]), at_most=1)


def broken(bench):
    raise RuntimeError("no figure")


def unequipped(bench):
    raise Skipped("it lacks a tool")


CASES = {
    "first": Case(threads),
    "timed": Case(threads, alone=True),
    "gone": Case(broken),
    "last": Case(unequipped),
}


def test_a_run_goes_on_past_a_failure_and_leaves_no_stale_figure(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    monkeypatch.setattr(page, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(run, "cases_of", lambda _: CASES)
    # A new process could not import this file.
    monkeypatch.setattr(run, "ProcessPoolExecutor", lambda count, _: ThreadPoolExecutor(count))
    page.PAGE.write_text(SOME_PAGE, "utf-8")
    jobs = [run.Job("tool", name) for name in CASES]
    assert [job.name for job in run.run_jobs(jobs, tmp_path, tmp_path)] == ["timed", "gone"]
    assert [job.name for job in jobs if job.mark(tmp_path).exists()] == ["first"]
    assert page.read_table(page.PAGE.read_text("utf-8"), "tool") == {
        "first": [["Threads", "1", "", "≤ 1"]],
        "timed": [["Threads", "**7, missed**", "", "≤ 1"]],
        "last": [["Kept", "4", "", ""]],
    }


@pytest.mark.parametrize("package", run.PACKAGES)
def test_the_page_has_every_case_and_one_figure_in_a_cell(package):
    text = page.PAGE.read_text("utf-8")
    tables = [page.read_table(text, package)]
    if package == "torchao-ckpt":
        tables.append(page.read_table(text, page.POINTS))
    assert {case for table in tables for case in table} == set(run.cases_of(package))
    for rows in (rows for table in tables for rows in table.values()):
        for cell in (cell for row in rows for cell in row[1:] if cell):
            assert re.fullmatch(rf"(?:[≤≥] )?{FIGURE}|\*\*{FIGURE}, missed\*\*", cell)


def test_the_chart_reads_a_series_from_left_to_right():
    points = [
        Point("Ours", "large", 94_000_000, (0.02, 0.01), most_kl=(0.01, None)),
        Point("Ours, zipped", "other", 1, (1, 1)),
        Point("Ours", "small", 74_100_000, (0.081, 0.05)),
    ]
    table = {point.label: [point.cells()] for point in points}
    assert chart._series(table, "Ours") == ([(74.1, 0.081), (94, 0.02)], ["small", "large"])
