"""8-bit layers that are summed in integers, against NumPy in float64."""

import numpy as np
import pytest
from run_packages import build, half, mb

from ckpt_run.running import products
from coreml_run import Model
from coreml_run.engine import planner

rng = np.random.default_rng(0)
LEVELS = rng.integers(-128, 128, (80, 256), dtype=np.int8)
SCALES = rng.uniform(0.002, 0.02, 80).astype(np.float16)
WEIGHTS = LEVELS * SCALES[:, None].astype(float)
BIAS, STEP = rng.normal(size=80).astype(np.float16), np.float16(0.03)
X = rng.normal(0, 2, (1, 5, 256)).astype(np.float16)
X[0, 0, :3] = np.nan, np.inf, -np.inf
ZEROS = [np.uint8(0), np.uint8(99), np.uint8(255), np.int8(0), np.int8(-7)]


@pytest.fixture(autouse=True)
def hardware(monkeypatch):
    monkeypatch.setattr(products, "HAS_INT8", True)


def on_grid(x, zero):
    grid = {"scale": STEP, "zero_point": zero}
    levels = mb.quantize(input=x, output_dtype=zero.dtype.name, **grid)
    return mb.dequantize(input=levels, name="snapped", **grid)


def affine(levels=LEVELS, scales=SCALES, zero=0, axis=0):
    zeros = np.full(scales.shape, zero, levels.dtype)
    return mb.constexpr_affine_dequantize(
        quantized_data=levels, scale=scales, zero_point=zeros, axis=axis
    )


def blockwise(scales=SCALES[:, None]):
    return mb.constexpr_blockwise_shift_scale(data=LEVELS, scale=scales)


def layer(path, weight=affine, zero=ZEROS[1], **options):
    def body(x):
        return mb.linear(x=on_grid(x, zero), weight=weight(), bias=BIAS, name="y")

    return Model(build(path / "m.mlpackage", body, half(*X.shape)), **options)


def exact(x, zero=ZEROS[1], weights=WEIGHTS):
    limits, steps = np.iinfo(zero.dtype), np.round(x.astype(np.float32) / STEP)
    levels = np.nan_to_num(np.clip(steps + int(zero), limits.min, limits.max))
    return (levels - int(zero)) * np.float64(STEP) @ weights.T + BIAS


def assert_rounded_once(actual, expected):
    """Rounding the factors to float16 would miss this near zero."""
    np.testing.assert_allclose(actual, expected, rtol=2**-10, atol=2e-5)


@pytest.mark.parametrize("zero", ZEROS)
@pytest.mark.parametrize("weight", [affine, blockwise])
def test_a_layer_is_its_exact_sum_alone_and_in_a_batch(tmp_path, monkeypatch, weight, zero):
    model = layer(tmp_path, weight, zero)
    assert_rounded_once(model.predict({"x": X})["y"], exact(X, zero))
    monkeypatch.setattr(model, "run", lambda *_, **__: pytest.fail("a call ran alone"))
    for x, result in zip((X, -X), model.predict([{"x": X}, {"x": -X}]), strict=True):
        assert_rounded_once(result["y"], exact(x, zero))


@pytest.mark.parametrize("stride", [1, 2])
def test_only_a_convolution_that_is_a_product_is_summed_so(tmp_path, stride):
    def body(x):
        weight = affine(LEVELS[..., None, None])
        x = on_grid(x, ZEROS[1])
        return mb.conv(x=x, weight=weight, bias=BIAS, strides=[1, stride], name="y")

    model = Model(build(tmp_path / "m.mlpackage", body, half(1, 256, 1, 5)))
    call = {"x": X.mT[:, :, None]}
    for result in (model.predict(call), *model.predict([call, call])):
        found, expected = result["y"][:, :, 0].mT, exact(X)[:, ::stride]
        np.testing.assert_allclose(found, expected, rtol=2**-9, atol=2e-5 if stride == 1 else 0.05)


SHIFTED = LEVELS.view(np.uint8)
COLUMNS, BLOCKS = np.resize(SCALES, 256), np.stack([SCALES, 2 * SCALES], 1)


@pytest.mark.parametrize(
    ("weight", "values"),
    [
        (lambda: affine(zero=3), (LEVELS - 3.0) * SCALES[:, None]),
        (lambda: affine(SHIFTED), SHIFTED * SCALES[:, None].astype(float)),
        (lambda: affine(scales=COLUMNS, axis=1), LEVELS * COLUMNS.astype(float)),
        (lambda: blockwise(BLOCKS), LEVELS * BLOCKS.repeat(128, 1).astype(float)),
    ],
)
def test_other_weights_keep_their_values(tmp_path, weight, values):
    found = layer(tmp_path, weight).predict({"x": X})["y"]
    np.testing.assert_allclose(found, exact(X, weights=values), rtol=2**-9, atol=0.1)


def test_layers_that_share_weights_hold_them_once(tmp_path):
    def body(x):
        weight = affine()
        return tuple(mb.linear(x=on_grid(x, zero), weight=weight) for zero in ZEROS[:2])

    model = Model(build(tmp_path / "m.mlpackage", body, half(*X.shape)))
    first, second = model._planner.shortcuts.integer_weights.values()
    assert first is second


def test_a_watcher_gets_the_ops_as_written(tmp_path):
    silenced = layer(tmp_path).run({"x": X}, observe=lambda *seen: seen[2] * 0, watch=["snapped"])
    np.testing.assert_array_equal(silenced["y"][0, 0], BIAS)


def test_a_head_runs_apart_from_the_grid_before_it(tmp_path):
    slabs = layer(tmp_path).predict_slabs({"x": X}, None, "y", slice(1, 4))
    np.testing.assert_allclose(np.concatenate(list(slabs)), exact(X)[0, 1:4], atol=0.1)


def test_streamed_weights_stay_in_their_file(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "_LARGE", 500)
    monkeypatch.setattr(planner, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(products, "integer_linear", lambda *_: pytest.fail("they were held"))
    found = layer(tmp_path, stream=True).predict({"x": X})["y"]
    np.testing.assert_allclose(found, exact(X), atol=0.1)
