"""Rotated inputs, and the pairs on layers' outputs."""

import numpy as np
import pytest
import w8a8_models as models
from run_saving import save_program
from w8a8_models import HALF, ct, mb

from coreml_run import cosine, open_package
from coreml_w8a8 import Policy, quantize
from manifest_common import CheckFailed

WIDTH = 256


def spiky(count, seed, tokens=64):
    """Each position has one huge channel, and the next position another."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count * tokens, WIDTH))
    x[np.arange(len(x)), random.integers(WIDTH, size=len(x))] = 150
    return x.reshape(count, 1, tokens, WIDTH)


def spiky_model(path, flexible=False):
    w, length = models.Weights(), ct.RangeDim(1, 64, 64)
    spec = models.floats(1, length.symbol if flexible else 64, WIDTH)
    program = models.program_of(lambda x: w.linear(x, 512, "y"), {"x": spec})
    if flexible:
        program.functions["main"].set_input_types((ct.TensorType("x", (1, length, WIDTH), HALF),))
    save_program(program, path)
    return path


def loss(source, result, inputs):
    expected, actual = (
        np.concatenate([models.predict(path, {"x": x})[0] for x in inputs])
        for path in (source, result)
    )
    return 1 - cosine(expected, actual).mean()


@pytest.mark.parametrize("flexible", [False, True])
def test_a_rotation_mends_spikes_and_is_counted_as_float16_work(tmp_path, out, flexible):
    from coremltools.converters.mil.frontend.milproto.load import load

    source, data = spiky_model(tmp_path / "in.mlpackage", flexible), tmp_path / "x.npz"
    np.savez(data, x=spiky(40, 0))
    limits = {"min_cosine": 0.99985, "min_int8_share": 0.8}
    results = quantize(source, out, data, Policy(**limits)).results
    assert results["rotated_inputs"] == 1 and results["inputs"][0]["rotation"] == 64
    assert results["int8_share"] == pytest.approx(512 / (512 + 64))
    with pytest.raises(CheckFailed) as failure:
        quantize(source, tmp_path / "plain.mlpackage", data, Policy(rotation="none", **limits))
    fresh = spiky(4, 1, tokens=5 if flexible else 64)
    assert loss(source, out, fresh) < loss(source, failure.value.manifest.output.path, fresh) / 3
    package = open_package(out)  # coremltools' reader validates each op's ranks and types.
    program = load(package.spec, package.spec.specificationVersion, str(package.weights_dir))
    assert len(program.functions["main"].find_ops(op_type="linear")) == 2


def test_nothing_is_rotated_where_the_limit_holds_without(tmp_path, out):
    np.savez(tmp_path / "x.npz", x=spiky(20, 0))
    source = spiky_model(tmp_path / "in.mlpackage")
    results = quantize(source, out, tmp_path / "x.npz", Policy(min_cosine=0.9)).results
    assert (results["rotated_inputs"], results["int8_share"]) == (0, 1)


def test_layers_feed_a_quantize_as_in_coremltools(encoder, rows, out):
    results = quantize(encoder, out, rows).results
    function = open_package(out).function()
    feeding = {function.producers[op.input("input")].name for op in models.ops_of(out, "quantize")}
    # `up` does so through its ReLU, and `down` is the last layer, which makes the result.
    assert {"project", "query", "key", "value", "out", "hidden"} <= feeding
    assert "down" not in feeding and "up" not in feeding
    assert results["output_pairs"] == 5 and results["paired_share"] == pytest.approx(7 / 9)


def test_keys_and_values_get_a_pair_on_their_way_into_the_state(bundle, rows, tmp_path):
    quantize(bundle, tmp_path / "out", rows, Policy(max_kl=1))
    feeding = {op.input("input") for op in models.ops_of(tmp_path / "out", "quantize")}
    assert {"l0_k", "l0_v", "l1_k", "l1_v"} <= feeding and "logits" not in feeding


def two_layers(tmp_path):
    """The first layer's output channels differ 100-fold, and the second reads them gated."""
    w, gains = models.Weights(), np.geomspace(0.1, 10, 64).astype(HALF)

    def build(x):
        y = mb.mul(x=mb.sigmoid(x=x), y=w.linear(x, 64, "first", 1 / gains[:, None]))
        y = w.linear(y, 64, "second", gains)
        return w.linear(mb.layer_norm(x=y, axes=[-1]), 64, "last")

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 8, 64)})
    return source, models.write_arrays(tmp_path / "x.npz", (1, 8, 64), 30)


def test_an_output_pair_keeps_small_channels_and_a_later_sites_factors(tmp_path, out):
    source, data = two_layers(tmp_path)
    results = quantize(source, out, data, Policy(min_cosine=0.9)).results
    assert results["output_pairs"] == 2 and results["inputs"][1]["folded"]
    assert results["fidelity"]["cosine"] > 0.998


def test_a_harmful_output_pair_goes_and_its_layer_stays_int8(tmp_path, out):
    w = models.Weights()

    def build(x):
        weight = w.normal(64, 64)
        weight[0] *= 3000  # A massive channel, as in a language model's residual stream.
        y = mb.linear(x=x, weight=weight, name="massive")
        y = mb.slice_by_index(x=y, begin=[0, 0, 1], end=[1, 8, 64])
        return w.linear(mb.layer_norm(x=y, axes=[-1]), 64, "last")

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 8, 64)})
    results = quantize(source, out, models.write_arrays(tmp_path / "x.npz", (1, 8, 64))).results
    assert (results["int8_share"], results["paired_share"]) == (1, 0)
    assert [(kept["name"], kept["what"]) for kept in results["float16"]] == [("massive", "output")]


@pytest.mark.parametrize("flag", ["--output-pairs", "--rotation"])
def test_the_flags_belong_to_the_default_recipe(command, encoder, rows, out, flag):
    arguments = ["quantize", encoder, "--calib", rows, "-o", out, flag, "none"]
    assert command(*arguments, "--recipe", "minmax").refused(flag, "no effect", code=2)
    assert command(*arguments).json["options"][flag[2:].replace("-", "_")] == "none"
