"""`compare` finds planted faults, and none where there are none."""

import json

import numpy as np
import pytest
from PIL import Image
from run_packages import (
    WEIGHT,
    WIDTH,
    build,
    classifier,
    convert,
    ct,
    dense,
    encoder,
    half,
    ints,
    language_model,
    mb,
    run_cli,
    write_lines,
)

from coreml_run import InputError, Model, compare, find_overflows
from coreml_run.mlpackage import metadata
from manifest_common import UsageError

X = np.random.default_rng(0).normal(size=(3, WIDTH))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "x.npz", x=X)
    return tmp_path / "x.npz"


@pytest.fixture
def rows(tmp_path):
    return write_lines(tmp_path / "rows.jsonl", {"input_ids": list(range(3, 13))})


def test_a_healthy_package_has_no_findings(path, rows):
    report = compare(language_model(path, "stateful"), data=rows)
    assert report.matched_values > 10
    assert (report.divergence, report.overflows) == (None, {"reference": [], "candidate": []})
    logits = report.outputs["logits"]
    assert logits["kl"] < 1e-4 and logits["top1"] == 1 and logits["max_error"] > 0
    assert logits["perplexity"] == pytest.approx(logits["reference_perplexity"], rel=0.01)


def test_a_naive_float16_rms_norm_is_caught_though_its_output_is_finite(tmp_path, path):
    def body(x):
        mean = mb.reduce_mean(x=mb.square(x=x, name="squares"), axes=[1], keep_dims=True)
        return mb.mul(x=x, y=mb.rsqrt(x=mean), name="y")

    outlier = X.copy()
    outlier[1, 7] = 26_154
    np.savez(tmp_path / "x.npz", x=outlier)
    report = compare(build(path, body, half(1, WIDTH)), data=tmp_path / "x.npz")
    assert report.worst_sample.endswith("sample 2") and report.divergence.op == "squares"
    (overflow,) = report.overflows["candidate"]
    assert overflow.describe() == "square 'squares' overflows fp16, reaching 6.843e+08"
    assert not report.overflows["reference"]


@pytest.mark.parametrize("blocked", [-1e4, -65504, -np.inf])
def test_a_mask_is_not_a_divergence(tmp_path, path, blocked):
    def body(x):
        return mb.softmax(x=mb.add(x=x, y=np.array([0, blocked, blocked], np.float16)))

    data = write_lines(tmp_path / "x.jsonl", {"x": [1, 3, -100]})
    report = compare(build(path, body, half(3)), data=data)
    assert (report.divergence, report.matched_values) == (None, 2)
    assert all(overflow.harmless for overflow in report.overflows["candidate"])


def test_the_op_with_another_weight_is_named(tmp_path, path, data):
    report = compare(dense(path), dense(tmp_path / "other.mlpackage", WEIGHT * 2), data=data)
    assert (report.divergence.op, report.divergence.error) == ("logits", pytest.approx(1))
    assert report.outputs["logits"]["relative_error"] == pytest.approx(1)
    assert report.outputs["logits"]["cosine"] == pytest.approx(1)


def test_one_wrong_element_of_a_large_tensor_is_found(tmp_path):
    def make(name, value):
        bias = np.zeros(100_000, np.float16)
        bias[54_321] = value
        return build(tmp_path / name, lambda x: mb.add(x=x, y=bias, name="y"), half(1))

    data = write_lines(tmp_path / "x.jsonl", {"x": [1]})
    report = compare(make("a.mlpackage", 0), make("b.mlpackage", 100), data=data)
    assert report.divergence.error == pytest.approx(100 / 100_000**0.5, rel=0.05)


def test_a_stale_state_read_is_named(tmp_path, path, rows):
    stale = language_model(tmp_path / "stale.mlpackage", "stateful", stale=True)
    assert compare(language_model(path, "stateful"), stale, data=rows).divergence.op == "keys"


def test_two_interfaces_are_compared_by_their_outputs(tmp_path, path, rows):
    other = language_model(tmp_path / "other.mlpackage", "logits")
    report = compare(language_model(path, "stateful"), other, data=rows)
    assert report.outputs["logits"]["kl"] < 1e-5 and report.matched_values == 0


def test_classifiers_are_compared_by_label_and_probability(tmp_path, path):
    Image.new("RGB", (8, 6), "red").save(tmp_path / "a.png")
    swapped = classifier(tmp_path / "swapped.mlpackage", "BGR")
    outputs = compare(classifier(path), swapped, data=tmp_path / "a.png").outputs
    assert outputs["classLabel"] == {"top1": 0} and outputs["classLabel_probs"]["kl"] > 4


def test_no_output_of_the_reference_goes_unmeasured(tmp_path, data):
    def make(name, sign):
        def body(x):
            first = mb.abs(x=x, name="a")
            return (first, mb.mul(x=x, y=np.float16(sign), name=name)) if sign else first

        return build(tmp_path / f"{name}.mlpackage", body, half(1, WIDTH))

    reference = make("var_12", 1)
    report = compare(reference, make("var_13", -1), data=data, min_cosine=0.9)
    assert report.outputs["var_12"]["cosine"] == pytest.approx(-1) and not report.passed
    with pytest.raises(InputError, match="no match for the output 'var_12'"):
        compare(reference, make("short", 0), data=data)


def test_a_single_score_has_working_limits(tmp_path):
    def make(scale):
        def body(x):
            return mb.mul(x=x, y=np.float16(scale), name="logits")

        return build(tmp_path / f"{scale}.mlpackage", body, half(1, 1))

    data = write_lines(tmp_path / "x.jsonl", {"x": [0.5]})
    report = compare(make(1), make(9), data=data, max_kl=0.1, max_error=1)
    assert [check.passed for check in report.checks] == [False, False]
    assert report.checks[1].value == 8 and "cosine" not in report.outputs["logits"]


def test_packages_with_different_tokenizers_are_refused(tmp_path, rows):
    a, b = (encoder(tmp_path / f"{n}.mlpackage", {metadata.TOKENIZER: n}) for n in "ab")
    with pytest.raises(InputError, match="different tokenizers"):
        compare(a, b, data=rows)


@pytest.mark.parametrize(
    ("body", "spec", "x", "expected"),
    [
        (lambda x: mb.exp(x=mb.sqrt(x=x, name="a")), half(2), [-1, 1], "sqrt 'a' gives NaN"),
        (
            lambda x: mb.real_div(x=np.float16(1), y=x, name="a"),
            half(2),
            [0, 1],
            "real_div 'a' gives infinity",
        ),
        (lambda x: mb.exp(x=x), half(2), [np.nan, 1], "input 'x' holds NaN or infinity"),
        (
            lambda x: mb.mul(x=x, y=x, name="a"),
            ints(2),
            [10**5, 1],
            "mul 'a' wraps around int32, reaching 1e+10",
        ),
        (
            lambda x: mb.cast(x=x, dtype="int8", name="a"),
            ints(2),
            [300, 1],
            "cast 'a' wraps around int8, reaching 300",
        ),
        (
            lambda x: mb.add(x=x, y=np.array([-65504, 0], np.float16), name="a"),
            half(2),
            [-496, 3],
            "add 'a' overflows fp16, reaching -6.6e+04 (downwards only, as a mask does)",
        ),
        (
            lambda x: mb.softmax(x=mb.cast(x=x, dtype="fp16", name="a")),
            mb.TensorSpec((2,)),
            [-1e9, 0],
            "cast 'a' overflows fp16, reaching -1e+09 (downwards only, as a mask does)",
        ),
    ],
)
def test_only_the_op_where_trouble_starts_is_named(path, body, spec, x, expected):
    found = find_overflows(Model(build(path, body, spec)), [{"x": x}])
    assert [overflow.describe() for overflow in found] == [expected]


def test_limits_set_the_exit_code(tmp_path, path, data, rows, capsys):
    other = dense(tmp_path / "other.mlpackage", WEIGHT.T.copy()).path
    command = "compare", dense(path).path, other, "--data", data, "--samples", 2
    code, out, err = run_cli(capsys, *command, "--max-kl", 0.01, "--min-cosine", -1)
    assert code == 3 and err.startswith("error: check failed: kl is")
    assert [check["passed"] for check in json.loads(out)["checks"]] == [False, True]
    assert json.loads(out)["samples"] == 2
    assert run_cli(capsys, *command)[::2] == (0, "")
    embedder = encoder(tmp_path / "encoder.mlpackage").path
    code, _, err = run_cli(capsys, "compare", embedder, "--data", rows, "--max-kl", 1)
    assert code == 2 and "--max-kl applies to none of the outputs" in err


def shifted(path, bias, problem):
    def body(x):
        return mb.add(x=x, y=np.float16(bias), name="logits")

    return build(path, body, half(1, 3), metadata={metadata.PROBLEM_TYPE: problem})


def test_each_label_of_a_multi_label_head_is_judged_alone(tmp_path, path):
    data = write_lines(tmp_path / "x.jsonl", {"x": [0, 0, 0]})
    off = shifted(path, -3, "multi_label_classification")
    figures = compare(off, shifted(tmp_path / "on.mlpackage", 3, ""), data=data).outputs["logits"]
    p = 1 / (1 + np.exp(3))
    one_label = p * np.log(p / (1 - p)) + (1 - p) * np.log((1 - p) / p)
    assert (figures["kl"], figures["top1"]) == (pytest.approx(3 * one_label), 0)
    with pytest.raises(UsageError, match="--max-kl applies to none"):
        compare(shifted(tmp_path / "plain.mlpackage", 0, "regression"), data=data, max_kl=1)


def test_a_classifier_that_ends_in_a_sigmoid_is_judged_label_by_label(tmp_path):
    def make(bias):
        return convert(
            tmp_path / f"{bias}.mlpackage",
            lambda x: mb.sigmoid(x=mb.add(x=x, y=bias)),
            mb.TensorSpec((1, 2)),
            classifier_config=ct.ClassifierConfig(["a", "b"]),
        )

    data = write_lines(tmp_path / "x.jsonl", {"x": [0, 0]})
    figures = compare(make(-3.0), make(3.0), data=data).outputs["classLabel_probs"]
    assert figures["kl"] == pytest.approx(2 * 3 * np.tanh(1.5), rel=0.01)
