"""Apple's op tests on a seeded sample, and the runner that counts them."""

import json

import pytest

from ckpt_run.running.devices import works
from coreml_run.conformance import runner
from coreml_run.conformance.results import Journal, Result
from coreml_run.conformance.summary import Summary
from coreml_run.engine.ops import OPS

SAMPLE = "10"
RELU = "iOS14/test_activation.py::TestReLU"
NORM = "iOS14/test_normalization.py::TestNormalizationInstanceNorm::test_builder_to_backend_smoke"


def run(folder, *arguments):
    return runner.run(runner.parse(["--results", str(folder), "--workers", "1", *arguments]))


def test_a_seeded_sample_passes(tmp_path):
    summary = run(tmp_path, "--sample", SAMPLE)
    assert summary.problems() == []
    assert summary.pending == 0
    assert not any("test_efficient_type_inference" in result.case for result in summary.results)
    assert summary.counts().keys() == {"fp16", "fp32", "mixed"}
    # The sample favours small tests, which hold all the known failures, so its rate is no measure.
    assert summary.unproven_ops() == []


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_sample_passes_on_an_accelerator(tmp_path, device):
    if not works(device):
        pytest.skip(f"there is no {device} device")
    summary = run(tmp_path, "--sample", "1", "--device", device)
    assert summary.problems() == []


def test_a_wrong_op_fails_the_run(tmp_path, capsys):
    arguments = [NORM, "--results", str(tmp_path), "--workers", "1", "--wrong-op", "instance_norm"]
    assert runner.main(arguments) == 1
    printed = capsys.readouterr().out
    assert "0 of 1 fp32 cases pass" in printed
    assert "0 of 1 mixed cases pass (0.00%)\n" in printed  # and is not put down to rounding
    assert "Not equal to tolerance" in printed


def test_a_run_that_is_out_of_time_goes_on_later(tmp_path):
    options = runner.parse([RELU, "--results", str(tmp_path), "--workers", "1"])
    options.seconds = 0.001
    stopped = runner.run(options)
    assert (stopped.results, stopped.pending) == ([], 5)

    first = Journal(tmp_path).selected()[0]
    Journal(tmp_path).append(0, Result(first, "failed", "fp16", "from the earlier run"))
    resumed = run(tmp_path, RELU, "--workers", "2")
    assert [r.outcome for r in resumed.results] == ["failed", *["passed"] * 3, "no prediction"]

    retried = run(tmp_path, RELU, "--failed")
    assert [r.outcome for r in retried.results] == [*["passed"] * 4, "no prediction"]


@pytest.mark.parametrize("argument", ["iOS17/test_nothing.py", "--wrong-op=nothing"])
def test_a_mistyped_name_is_an_error(tmp_path, capsys, argument):
    assert runner.main([argument, "--results", str(tmp_path), "--workers", "1"]) == 1
    assert "nothing" in capsys.readouterr().err


def test_a_whole_run_needs_its_pass_rate_and_proof_of_every_op():
    good = Result("a", "passed", "fp32", caught=list(OPS))
    known = Result("iOS16/x::TestCropResize::y", "failed", "fp32", "7.8990001 (DESIRED)")
    assert Summary([good] * 99 + [known], 0, whole=True).problems() == []
    low = Summary([good] * 98 + [known] * 2, 0, whole=True)
    assert low.problems() == ["only 98 of 100 fp32 cases pass"]

    partly = Result("a", "passed", "fp32", caught=[name for name in OPS if name != "conv"])
    (problem,) = Summary([partly], 0, whole=True).problems()
    assert problem.endswith("made wrong: conv")
    (problem,) = Summary([good], 0, wrong_op="conv").problems()
    assert problem == "no selected case noticed that conv was wrong"


def test_results_of_other_settings_are_not_reused(tmp_path):
    journal = Journal(tmp_path)
    journal.begin("--seed=0", keep=False)
    journal.append(0, Result("a", "passed", "fp32"))
    journal.begin("--seed=0", keep=False)
    assert list(journal.read()) == ["a"]
    journal.begin("--seed=1", keep=False)
    assert journal.read() == {}


def test_a_line_cut_short_by_a_kill_loses_only_its_case(tmp_path):
    journal = Journal(tmp_path)
    (tmp_path / "results-0.jsonl").write_text(json.dumps({"case": "a"})[:-3])
    journal.append(0, Result("b", "passed", "fp32"))
    assert list(journal.read()) == ["b"]


def test_only_compared_cases_count_and_every_failure_needs_a_reason():
    idle = [Result("a", "no prediction", "fp32"), Result("b", "skipped", "fp32", "why")]
    assert Summary(idle, 0).problems() == ["no case compared a prediction"]

    prelu = "TestPReLU::test", "broken", "fp32"
    results = [
        *idle,
        Result("c", "passed", "fp32"),
        Result("d", "passed", "fp32", apple_xfail=True),
        Result(*prelu, "rank 3 or rank 5 input is only supported when"),
    ]
    assert Summary(results, 0).counts() == {"fp32": {"passed": 1}}
    assert Summary(results, 0).problems() == []
    another_cause = Result(*prelu, "KeyError")
    assert Summary([*results, another_cause], 0).problems() == ["TestPReLU::test: KeyError"]
