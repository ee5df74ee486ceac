"""What the default recipe does for convolutional networks alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import w8a8_models as models
from w8a8_models import mb

from ckpt_run.running.devices import works
from coreml_run import Model
from coreml_w8a8 import Policy, quantize
from coreml_w8a8.commands.stages import Builder
from coreml_w8a8.measuring.calibration import open_data
from coreml_w8a8.measuring.execution import Runner
from coreml_w8a8.measuring.targets import find_outputs
from coreml_w8a8.planning.grids import pack, to_tensor
from coreml_w8a8.planning.placement import is_convolutional
from coreml_w8a8.planning.run_plan import make_plan
from coreml_w8a8.planning.source import open_source
from coreml_w8a8.search import recipes
from coreml_w8a8.search.concessions import Selection
from coreml_w8a8.search.rounding import Moments, is_small, pack_compensated

SHAPE = (1, 3, 12, 12)


def searched(path, data, policy=None):
    source = open_source(path)
    plan, samples = make_plan(source, policy or Policy()), open_data(data, source, "data").whole()
    runner = Runner(source.package, find_outputs(source, "auto"))
    return plan, recipes.searched_choices(plan, runner, samples, samples.data.part([]))[0]


def test_features_stronger_than_any_in_calibration_are_not_clipped(
    convnet, pixels, tmp_path, monkeypatch
):
    stronger = tmp_path / "stronger.npz"
    np.savez(stronger, pixels=np.sign(np.random.default_rng(7).normal(size=(8, *SHAPE))) * 1.8)

    def kl(name):
        manifest = quantize(convnet, tmp_path / name, pixels, Policy(max_kl=9), evaluation=stronger)
        assert manifest.results["int8_share"] == 1
        return manifest.results["fidelity"]["kl"]

    roomy = kl("roomy.mlpackage")
    monkeypatch.setattr(recipes, "_HEADROOM_BUDGET", 0)
    assert roomy < kl("tight.mlpackage") / 5


@pytest.mark.parametrize(("max_kl", "budget"), [(1e-4, 2e-5), (1e6, 0.004)])
def test_headroom_stays_within_its_part_of_the_limit(convnet, pixels, max_kl, budget):
    tight, roomy = (searched(convnet, pixels, Policy(max_kl=kl))[1] for kl in (0, max_kl))
    assert max(choice.clip for choice in roomy) > 1
    assert 0 < sum(c.harm for c in roomy) - sum(c.harm for c in tight) <= budget


@pytest.fixture
def lopsided(tmp_path):
    """A few channels are large and their weights small, so smoothing helps the weights too."""
    w, gains = models.Weights(), np.where(np.arange(96) % 8, 1, 60).astype(models.HALF)

    def build(x):
        x = mb.conv(x=x, weight=w.normal(96, 3, 3, 3) * gains[:, None, None, None], name="first")
        x = mb.max_pool(x=mb.relu(x=x), kernel_sizes=[2, 2], strides=[2, 2], pad_type="valid")
        return mb.conv(x=x, weight=w.normal(16, 96, 3, 3) / gains[:, None, None], name="second")

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(*SHAPE)})
    return source, models.write_arrays(tmp_path / "x.npz", SHAPE)


def test_a_gain_for_the_weights_does_not_hide_the_harm_of_an_input(lopsided):
    _, choices = searched(*lopsided, Policy(min_cosine=1))
    (second,) = (choice for choice in choices if choice.site.label == "second")
    assert second.keeps_factors and second.harm > 0


@pytest.mark.parametrize("correct_biases", [False, True])
def test_a_float16_input_keeps_the_factors_that_help_its_weights(lopsided, out, correct_biases):
    source, data = lopsided
    plan, choices = searched(source, data, Policy(min_cosine=1))
    (second,) = (choice for choice in choices if choice.site.label == "second")
    others, inputs = [c for c in choices if c is not second], {"x": np.load(data)["x"][0]}
    errors = []
    for dropped in (second, replace(second, keeps_factors=False)):
        Builder(plan, [], out, None, "cpu")._write(Selection(others, [dropped]), correct_biases)
        assert ("second", "x") not in models.quantized_edges(out)
        errors.append(np.abs(models.predict(out, inputs) - models.predict(source, inputs)).mean())
    assert errors[0] < errors[1] / 5


@pytest.mark.parametrize("kernel", [1, 3])
def test_rounding_errors_cancel_on_inputs_that_move_together(tmp_path, out, kernel):
    w, random = models.Weights(), np.random.default_rng(0)
    weight = w.normal(96, 32, kernel, kernel)

    def build(x):
        return w.conv(mb.conv(x=x, weight=weight, name="first"), 8, "last")

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 32, 6, 6)})
    causes = random.normal(size=(24, 1, 6, 6, 2)) / 4 + random.normal(size=(24, 1, 1, 1, 2))
    x = np.moveaxis(causes @ random.normal(size=(2, 32)), -1, 2)
    np.savez(tmp_path / "x.npz", x=x[:-1])
    plan, choices = searched(source, tmp_path / "x.npz")

    def first(path):
        return Model(path).run({"x": x[-1]}, outputs=["first"])["first"]

    errors = []
    for dropped in (choices[0], replace(choices[0], moments=None)):
        Builder(plan, [], out, None, "cpu")._write(Selection([], [dropped]), False)
        errors.append((first(out) - first(source)).square().mean())
    assert errors[0] < errors[1] / 4


@pytest.mark.parametrize("awake", [0, 1])
def test_dead_channels_leave_compensated_weights_near_their_values(awake):
    values = to_tensor(models.Weights().normal(16, 8, 3))
    mean = (torch.arange(8) < awake).double()
    packed = pack_compensated(values, Moments(mean, mean.diag()))
    assert (packed.scale == pack(values.clone(), 0).scale).all()
    assert (values / to_tensor(packed.scale) - to_tensor(packed.data)).abs().max() < 1.5


@pytest.mark.skipif(not works("cuda"), reason="needs cuda")
def test_a_gpu_gives_the_same_bytes_each_time(tmp_path, out):
    shape = (1, 3, 96, 96)
    path = models.save(
        tmp_path / "m.mlpackage", models.residual_network, {"pixels": models.floats(*shape)}
    )
    data = models.write_arrays(tmp_path / "pixels.npz", shape, name="pixels")
    first, second = (
        quantize(path, out, data, Policy(max_kl=9), device="cuda", force=True) for _ in range(2)
    )
    assert first.results == second.results
    assert first.output.sha256 == second.output.sha256


def test_large_and_grouped_convs_are_rounded_plainly():
    assert is_small((64, 64, 3, 3), 64)
    assert not any(is_small(shape, 128) for shape in [(128, 128, 3, 3), (128, 1, 5, 5), (64, 128)])


@pytest.mark.parametrize("model", ["encoder", "bundle"])
def test_a_transformer_gets_none_of_this(request, rows, model):
    _, choices = searched(request.getfixturevalue(model), rows)
    assert choices
    assert all(c.clip <= 1 and not c.keeps_factors and c.moments is None for c in choices)


def test_a_transformer_with_a_conv_stem_is_not_a_convolutional_network(convnet, tmp_path):
    def build(x):
        return mb.layer_norm(x=models.Weights().conv(x, 96, "stem"), axes=[1])

    hybrid = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(*SHAPE)})
    assert is_convolutional(open_source(convnet).flow)
    assert not is_convolutional(open_source(hybrid).flow)
