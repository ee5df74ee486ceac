"""Ranges, smoothing, sensitivities and the search."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import w8a8_models as models
from w8a8_models import HALF, mb

from ckpt_run.running.devices import works
from coreml_run import LogitMetrics, Model, Session, cosine, open_package, run_row
from coreml_w8a8 import Policy, quantize
from coreml_w8a8.measuring.calibration import open_data, split
from coreml_w8a8.measuring.execution import Runner
from coreml_w8a8.measuring.ranges import positions
from coreml_w8a8.measuring.targets import Target, find_outputs
from coreml_w8a8.planning.grids import Grid, pack
from coreml_w8a8.planning.run_plan import make_plan
from coreml_w8a8.planning.source import open_source
from coreml_w8a8.search.recipes import searched_choices
from coreml_w8a8.search.smoothing import layer_means
from coreml_w8a8.writing.rewriting import Edits, write_package
from manifest_common import CheckFailed

LOOSE = {"min_cosine": -1}


def by_reader(manifest):
    return {entry["readers"]: entry for entry in manifest.results["inputs"]}


def one_linear(path):
    w = models.Weights()
    return models.save(path, lambda x: w.linear(x, 64, "y"), {"x": models.floats(1, 64)})


def searched(path, data):
    source = open_source(path)
    plan, samples = make_plan(source, Policy()), open_data(data, source, "data").whole()
    runner = Runner(source.package, find_outputs(source, "auto"))
    return plan, runner, samples, searched_choices(plan, runner, samples, samples.data.part([]))[0]


@pytest.mark.parametrize("recipe", ["smooth", "minmax", "coremltools"])
def test_ranges_cover_every_sample_and_not_only_the_last(tmp_path, out, recipe):
    x = np.random.default_rng(0).uniform(-1, 1, (12, 1, 64))
    x[0, 0, 0], x[5, 0, 9] = 7, -5
    np.savez(tmp_path / "x.npz", x=x)
    source = one_linear(tmp_path / "in.mlpackage")
    manifest = quantize(source, out, tmp_path / "x.npz", Policy(recipe), verify=False)
    assert (by_reader(manifest)["y"]["min"], by_reader(manifest)["y"]["max"]) == (-5, 7)


def test_padding_does_not_widen_a_range(tmp_path, rows, encoder):
    extreme = models.encoder(tmp_path / "extreme.mlpackage", pad_value=200)
    policy = Policy("minmax", embeddings="per-row", **LOOSE)
    found = [
        by_reader(quantize(source, tmp_path / f"{index}.mlpackage", rows, policy))
        for index, source in enumerate((encoder, extreme))
    ]
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("shape", "axis", "tokens"),
    [
        ((1, 5, 3), 2, 1),
        ((5, 1, 3), 2, 0),
        ((1, 3, 1, 5), 1, 3),
        ((2, 5, 3), 2, 1),
        ((1, 2, 5, 3), 3, 2),
    ],
)
@pytest.mark.parametrize("real", [[1, 1, 0, 0, 0], [0, 0, 0, 1, 1]])
def test_padding_is_found_in_any_layout(shape, axis, tokens, real):
    value, real = torch.ones(shape), np.array(real, bool)
    value.movedim(tokens, 0)[~real] = 99
    kept = positions(value, axis, real)
    assert kept.shape[1] == 3 and kept.max() == 1 and kept.numel() == (value == 1).sum()


@pytest.mark.parametrize("model", ["encoder", "bundle"])
def test_the_default_recipe_beats_min_max_at_the_same_share(request, rows, tmp_path, model):
    source, losses = request.getfixturevalue(model), {}
    for recipe in ("smooth", "minmax"):
        output = tmp_path / f"{recipe}{source.suffix}"
        loose = {"max_kl": 1e6} if model == "bundle" else LOOSE
        results = quantize(source, output, rows, Policy(recipe, **loose)).results
        assert results["int8_share"] == 1
        losses[recipe] = results["fidelity"].get("kl") or 1 - results["fidelity"]["cosine"]
    assert losses["smooth"] < losses["minmax"] / 5


@pytest.mark.parametrize(
    ("model", "folded", "multiplied"),
    [
        ("encoder", {"up", "down"}, {"project", "query, key, value", "out"}),
        ("bundle", {"l0_q, l0_k, l0_v", "l0_gate, l0_up", "l0_down"}, {"l0_o"}),
        ("convnet", {"grouped", "expand"}, set()),
    ],
)
def test_smoothing_alone_changes_nothing(request, out, model, folded, multiplied):
    """With rounding taken out again, any factors must give the source's outputs back."""
    from coreml_w8a8.planning.folding import can_smooth, find_fold

    data = request.getfixturevalue("pixels" if model == "convnet" else "rows")
    plan, runner, samples, choices = searched(request.getfixturevalue(model), data)
    flow, random, forced = plan.source.flow, torch.Generator().manual_seed(0), []
    for choice in choices:
        if can_smooth(flow, choice.site, plan.weights):
            factors = 2 ** torch.randint(-1, 2, choice.seen.low.shape, generator=random).float()
            fold = find_fold(flow, choice.site, plan.sites, plan.weights, plan.policy)
            forced.append(replace(choice, factors=factors, fold=fold))
    assert folded <= {choice.site.label for choice in forced if choice.fold}
    assert multiplied <= {choice.site.label for choice in forced if not choice.fold}
    write_package(plan.source.package, [Edits(flow, plan.weights, forced)], {}, out)

    candidate, values = Runner(open_package(out), runner.targets), {}

    def bypass(op, name, value):
        values[name] = value
        if op and op.type == "dequantize":
            return values[candidate.model.function.producers[op.input("input")].input("input")]
        return None

    sample, (target,) = next(iter(samples)), runner.targets
    ((step, result),) = candidate.run(sample, [target.tensor], observe=bypass)
    actual = target.vectors(result[target.tensor], step.real)
    assert cosine(runner.outputs(sample)[0], actual).mean() > 0.98
    muls = len(models.ops_of(out, "mul")) - sum(op.type == "mul" for op in flow.ops)
    assert muls == sum((not choice.fold) + len(choice.outputs) for choice in forced)


@pytest.mark.parametrize("model", ["encoder", "bundle"])
def test_estimated_harm_matches_a_full_run_per_layer(request, rows, model):
    plan, runner, samples, choices = searched(request.getfixturevalue(model), rows)
    exact = Runner(plan.source.package, runner.targets, precision="float32")
    (target,), samples = runner.targets, list(samples)[:12]
    expected = torch.cat([exact.outputs(sample)[0] for sample in samples])
    choices = [
        c for c in choices if plan.source.flow.read_only_by(c.site.tensor, list(c.site.readers))
    ]
    assert len(choices) >= 4
    for choice in choices:
        grid = Grid.covering(float(choice.seen.low.min()), float(choice.seen.high.max()), "uint8")
        hooks = {
            "observe": lambda op, name, x, grid=grid: grid.snap(x),
            "watch": [choice.site.tensor],
        }
        runs = [run for sample in samples for run in exact.run(sample, [target.tensor], **hooks)]
        actual = torch.cat([target.vectors(values[target.tensor], s.real) for s, values in runs])
        metrics = LogitMetrics()
        metrics.add(expected, actual)
        loss = metrics.kl if target.metric == "kl" else 1 - cosine(expected, actual).mean()
        assert loss / 3 < choice.plain_harm < loss * 3, choice.site.label


def test_the_most_harmful_input_goes_back_to_float16_until_the_limit_holds(tmp_path):
    w = models.Weights()

    def build(x):
        x = w.linear(w.linear(x, 64, "first"), 64, "second")
        # One position dwarfs the others, which no per-channel factor can mend.
        gains = np.array([300] + [1] * 7, HALF)[:, None]
        x = w.linear(mb.mul(x=x, y=gains), 64, "spiked")
        return w.linear(mb.layer_norm(x=x, axes=[-1]), 64, "last")

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 8, 64)})
    data = models.write_arrays(tmp_path / "x.npz", (1, 8, 64), 30)
    results = quantize(source, tmp_path / "a.mlpackage", data).results
    assert results["float16"] == [
        {"name": "spiked", "what": "input", "reason": "too harmful at 8 bits"}
    ]
    assert results["int8_share"] == 0.75 and results["fidelity"]["cosine"] > 0.999
    with pytest.raises(CheckFailed) as failure:
        quantize(source, tmp_path / "b.mlpackage", data, Policy(min_int8_share=0.8))
    results = failure.value.manifest.results
    assert results["int8_inputs"] == 4 and results["int8_share"] >= 0.8


def test_trials_use_ranges_that_have_not_seen_their_samples(tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (12, 1, 64))
    last = int(np.random.default_rng(0).permutation(12)[-1])  # Trials take from this end.
    x[last, 0, 0] = 9
    np.savez(tmp_path / "x.npz", x=x)
    plan, runner, samples, _ = searched(one_linear(tmp_path / "in.mlpackage"), tmp_path / "x.npz")
    tried = samples.data.part([last])
    (final,), (trial,) = searched_choices(plan, runner, samples, tried)
    assert final.seen.high.max() == 9 and trial.seen.high.max() <= 1


@pytest.mark.parametrize("count", [2, 3])
def test_very_few_samples_are_enough_to_run(encoder, tmp_path, out, count):
    data = models.write_rows(tmp_path / "rows.jsonl", models.token_rows(count))
    assert quantize(encoder, out, data, Policy(**LOOSE)).results["fidelity"]["cosine"] > 0.9


def test_a_grid_follows_factors_that_are_folded_through_it(tmp_path, out):
    w = models.Weights()

    def build(x):
        x = mb.relu(x=w.conv(x, 96, "first"), name="relu")
        x = mb.max_pool(x=x, kernel_sizes=[2, 2], strides=[2, 2], pad_type="valid")
        weight = w.normal(16, 96, 3, 3)
        weight[:, :3] *= 60
        return mb.conv(x=x, weight=weight, name="second")

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 3, 8, 8)})
    data = models.write_arrays(tmp_path / "x.npz", (1, 3, 8, 8))
    found = by_reader(quantize(source, out, data, Policy(**LOOSE), verify=False))
    assert found["second"]["folded"]
    (entry,) = (entry for entry in found.values() if entry["tensor"] == "relu")
    model = Model(out)
    highest = max(model.run({"x": x}, outputs=["relu"])["relu"].max() for x in np.load(data)["x"])
    assert highest > 1.5 * entry["max"] and entry["clip"] == found["second"]["clip"]
    assert highest * entry["clip"] == pytest.approx(255 * entry["scale"], rel=0.1)


def test_a_rare_harmless_outlier_is_clipped(tmp_path, out):
    w = models.Weights()

    def build(x):
        y = w.linear(x, 64, "y")
        return mb.slice_by_index(x=y, begin=[0, 1, 0], end=[1, 8, 64])

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 8, 64)})
    x = np.random.default_rng(0).normal(size=(20, 1, 8, 64))
    x[:, :, 0] *= 4  # The position that the output ignores.
    np.savez(tmp_path / "x.npz", x=x)
    assert by_reader(quantize(source, out, tmp_path / "x.npz"))["y"]["clip"] < 0.6


def test_biases_are_corrected_where_that_measures_better(tmp_path, out):
    x = np.random.default_rng(0).normal(size=(40, 1, 64)) * 0.02 + np.linspace(1, 3, 64)
    np.savez(tmp_path / "x.npz", x=x)
    results = quantize(one_linear(tmp_path / "in.mlpackage"), out, tmp_path / "x.npz").results
    plain, corrected = results["trials"]
    assert results["corrected_biases"] and corrected["strain"] < plain["strain"] / 2


def test_a_float16_input_gets_its_bias_corrected_too(tmp_path):
    x = np.random.default_rng(0).normal(size=(16, 1, 64)) * 0.02 + np.geomspace(1, 50, 64)
    np.savez(tmp_path / "x.npz", x=x)
    source = one_linear(tmp_path / "in.mlpackage")
    plan, _, _, (choice,) = searched(source, tmp_path / "x.npz")
    errors = []
    for index, means in enumerate(({}, layer_means([], [choice]))):
        path = tmp_path / f"{index}.mlpackage"
        write_package(
            plan.source.package, [Edits(plan.source.flow, plan.weights, [], means)], {}, path
        )
        errors.append(
            np.abs(models.predict(path, {"x": x[0]}) - models.predict(source, {"x": x[0]})).mean()
        )
    assert errors[1] < errors[0] / 10


def test_decoding_matches_prefill_and_the_source(bundle, rows, tmp_path):
    quantize(bundle, tmp_path / "out", rows)
    source, result, metrics = Model(bundle), Model(tmp_path / "out"), LogitMetrics()
    for row in models.token_rows(6, seed=5):
        session = Session(result)
        decoded = np.concatenate([session.feed([token]) for token in row])
        metrics.add(run_row(source, row), decoded)
        assert cosine(run_row(result, row), decoded).min() > 0.999
    assert metrics.kl < 0.02


def test_reported_fidelity_is_that_of_the_saved_package(encoder, rows, tmp_path, out):
    fresh = models.token_rows(6, seed=9)
    evaluation = models.write_rows(tmp_path / "eval.jsonl", fresh)
    manifest = quantize(encoder, out, rows, evaluation=evaluation)
    before, after = Model(encoder), Model(out)
    expected = np.mean([cosine(run_row(before, row), run_row(after, row)) for row in fresh])
    assert manifest.results["fidelity"]["cosine"] == pytest.approx(expected, abs=1e-9)


def test_a_repeated_row_is_never_on_both_sides(encoder, tmp_path):
    path = models.write_rows(tmp_path / "rows.jsonl", models.token_rows(10) * 3)
    data = open_data(path, open_source(encoder), "calibration")
    calibration, held_out = split(data, None, seed=0)
    assert (len(calibration), len(held_out)) == (24, 6)
    assert set(calibration.describe()["hashes"]).isdisjoint(held_out.describe()["hashes"])
    assert split(data, None, seed=1)[1].indices != held_out.indices


def test_padded_rows_give_the_same_result_as_bare_ones(encoder, rows, tmp_path):
    lines = [
        json.dumps({"input_ids": [0, 0, *row], "attention_mask": [0, 0] + [1] * len(row)})
        for row in models.token_rows(40)
    ]
    (tmp_path / "padded.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    found = [
        quantize(encoder, tmp_path / f"{index}.mlpackage", data).results
        for index, data in enumerate((rows, tmp_path / "padded.jsonl"))
    ]
    assert found[0] == found[1]


def test_under_kl_a_single_logit_is_its_sigmoid():
    target, metrics = Target("logits", "logits", "logits"), LogitMetrics()
    metrics.add(*(target.vectors(torch.tensor([[score]]), None) for score in (0.0, np.log(3))))
    assert metrics.kl == pytest.approx(0.5 * np.log(0.5 / 0.75) + 0.5 * np.log(0.5 / 0.25))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("low", "high"), [(0, 0), (2, 9), (-9, -2), (-1e-6, 3e-6), (-65504, 65504), (-0.17, 40)]
)
def test_a_grid_holds_zero_and_both_ends(low, high, dtype):
    grid = Grid.covering(low, high, dtype)
    values = torch.tensor([low, 0.0, high])
    assert grid.scale == float(HALF(grid.scale)) > 0 and grid.snap(values)[1] == 0
    assert max(map(abs, grid.steps)) * grid.scale <= 65504  # Half a step is given up for this.
    error = (grid.snap(values) - values).abs().max()
    assert error <= grid.scale * (1 if high == 65504 else 0.501)


def test_weights_with_subnormal_scales_are_not_clipped():
    values = torch.linspace(-1.1e-5, 1.1e-5, 64)[None]
    packed = pack(values.clone(), 0)
    assert (
        np.abs(packed.data * packed.scale.astype(float) - values.numpy()).max()
        <= packed.scale / 2 + 1e-9
    )


@pytest.mark.skipif(not (torch.cuda.is_available() or works("mps")), reason="no GPU")
def test_calibrating_on_a_gpu_meets_the_same_limit(encoder, rows, out):
    device = "cuda" if torch.cuda.is_available() else "mps"
    assert quantize(encoder, out, rows, device=device).results["fidelity"]["cosine"] > 0.997
