"""What the engine does for speed alone, against NumPy in float64."""

import numpy as np
import pytest
import torch
from PIL import Image
from run_packages import build, classifier, half, ints, mb

from ckpt_run.running import products
from coreml_run import Model, RunError, find_overflows
from coreml_run.engine import batching, planner, weights

rng = np.random.default_rng(0)
WEIGHT, BIAS = rng.normal(size=(300, 256)).astype(np.float16), np.arange(300, dtype=np.float16)


def assert_rounded(actual, exact):
    np.testing.assert_allclose(actual, exact, rtol=2**-10, atol=1e-4)


def tied(path, rows):
    def body(x, ids):
        weight = mb.const(val=WEIGHT)
        planes = mb.reshape(x=mb.transpose(x=x, perm=[1, 0]), shape=[1, 256, 1, rows])
        return (
            mb.gather(x=weight, indices=ids, name="rows"),
            mb.linear(x=x, weight=weight, bias=BIAS, name="product"),
            mb.conv(x=planes, weight=WEIGHT[..., None, None], bias=BIAS, name="planes"),
        )

    return build(path / "m.mlpackage", body, half(rows, 256), ints(2))


@pytest.mark.parametrize(("rows", "slab"), [(1, 2**22), (40, 2**22), (40, 2**14)])
@pytest.mark.parametrize("hardware", [False, products.HAS_FLOAT16])
def test_matrices_in_float16_give_the_rounded_product(tmp_path, monkeypatch, rows, slab, hardware):
    monkeypatch.setattr(weights, "_SLAB", slab)
    monkeypatch.setattr(products, "HAS_FLOAT16", hardware)
    model, x = Model(tied(tmp_path, rows)), rng.normal(size=(rows, 256)).astype(np.float16)
    inputs = {"x": x, "ids": [299, 0]}
    result, exact = model.predict(inputs), x.astype(np.float64) @ WEIGHT.T + BIAS
    assert len(model._planner._halves) == 2 * hardware
    np.testing.assert_array_equal(result["rows"], WEIGHT[[299, 0]])
    assert_rounded(result["product"], exact)
    assert_rounded(result["planes"][0, :, 0].T, exact)

    leaf = torch.ones(x.shape, requires_grad=True)
    model.run(inputs, observe=lambda *_: leaf, watch=["x"])["product"].sum().backward()
    np.testing.assert_allclose(leaf.grad[0], WEIGHT.astype(np.float64).sum(0), atol=1e-4)


@pytest.mark.parametrize("rows", [1, 2])
def test_an_overflow_keeps_its_size_though_the_kernel_rounds(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(weights, "_SLAB", 2**14)
    inputs = {"x": np.full((rows, 256), 8192), "ids": [0, 0]}
    exact = 8192 * WEIGHT.astype(np.float64).sum(1) + BIAS
    peaks = [found.peak for found in find_overflows(Model(tied(tmp_path, rows)), [inputs])]
    assert peaks == pytest.approx([exact[np.abs(exact).argmax()]] * 2, rel=1e-5)


def test_float16_matrices_take_half_of_the_room(tmp_path, monkeypatch):
    monkeypatch.setattr(products, "HAS_FLOAT16", True)
    monkeypatch.setattr(planner, "_LARGE", 500)
    monkeypatch.setattr(planner, "RESIDENT_BYTES", 2 * WEIGHT.nbytes)
    package = tied(tmp_path, 1)
    assert not Model(package, stream=True).streams
    assert Model(package, stream=True, precision="float32").streams


@pytest.mark.parametrize(("axis", "sources"), [(2, [0, 0, 0, 1, 1, 1]), (1, [0, 1, 0, 1, 0, 1])])
def test_only_heads_that_repeat_side_by_side_are_grouped(tmp_path, axis, sources):
    def repeated(x, name):
        reps = [3 if dimension == axis else 1 for dimension in range(5)]
        tiled = mb.tile(x=mb.expand_dims(x=x, axes=[axis]), reps=reps)
        return mb.reshape(x=tiled, shape=[1, 6, -1, 8], name=name)

    def body(q, k, v):
        key, value = repeated(k, "keys"), repeated(v, "values")
        return mb.scaled_dot_product_attention(query=q, key=key, value=value, name="y")

    shapes = {"q": (1, 6, 3, 8), "k": (1, 2, 5, 8), "v": (1, 2, 5, 8)}
    model = Model(build(tmp_path / "m.mlpackage", body, *(half(*s) for s in shapes.values())))
    inputs = {name: rng.normal(size=shape).astype(np.float16) for name, shape in shapes.items()}
    q, k, v = (values.astype(np.float64) for values in inputs.values())
    weights = np.exp(q @ k[:, sources].mT / 8**0.5)
    exact = weights / weights.sum(-1, keepdims=True) @ v[:, sources]
    assert_rounded(model.predict(inputs)["y"], exact)
    assert len(model._plan(None, frozenset()).steps) == (1 if axis == 2 else 7)

    np.testing.assert_array_equal(model.run(inputs, outputs=["y", "keys"])["keys"], k[:, sources])
    for watch in (None, ["values"]):

        def silence(op, name, value):
            return value * 0 if name == "values" else None

        assert not model.run(inputs, observe=silence, watch=watch)["y"].any()


def mixer(path):
    """Its ops reach across the first axis, where a batch would go wrong first."""

    def body(x, ids):
        rows = mb.add(x=mb.gather(x=WEIGHT, indices=ids), y=x)
        rows = mb.sub(x=rows, y=mb.reduce_mean(x=rows, axes=[0]))
        grid = {"scale": np.float16(0.05), "zero_point": np.uint8(128)}
        rows = mb.dequantize(input=mb.quantize(input=rows, output_dtype="uint8", **grid), **grid)
        heads = mb.reshape(x=rows, shape=[1, 2, 4, 64])
        mask = np.triu(np.full((4, 4), -np.inf, np.float16), 1)
        seen = mb.scaled_dot_product_attention(query=heads, key=heads, value=heads, attn_mask=mask)
        return (
            mb.linear(x=rows, weight=WEIGHT, bias=BIAS),
            mb.matmul(x=rows, y=WEIGHT, transpose_y=True),
            mb.matmul(x=rows, y=WEIGHT[:2], transpose_x=True),
            mb.gather(x=rows, indices=[7, 0], axis=1),
            mb.conv(x=seen, weight=WEIGHT[:3, :18].reshape(3, 2, 3, 3)),
        )

    return Model(build(path / "m.mlpackage", body, half(2, 256), ints(2)))


def test_calls_in_one_pass_give_what_each_gives_alone(tmp_path, monkeypatch):
    model, passes = mixer(tmp_path), []
    calls = [{"x": rng.normal(size=(2, 256)), "ids": np.array([n, 9])} for n in range(7)]
    alone = [model.predict(call) for call in calls]
    monkeypatch.setattr(batching, "_MOST_CALLS", 4)
    monkeypatch.setattr(model, "run", lambda *_, **__: pytest.fail("a call ran alone"))
    results = model.predict_each(passes.append(call) or call for call in calls)
    for number, (result, expected) in enumerate(zip(results, alone, strict=True)):
        assert len(passes) == (4 if number < 4 else 7)
        for name, value in expected.items():
            np.testing.assert_allclose(result[name], value, rtol=2**-9, atol=1e-3)


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_calls_may_refill_one_array(tmp_path, zeros):
    model, call = mixer(tmp_path), {"x": zeros((2, 256)), "ids": np.array([0, 9])}

    def calls():
        for number in range(3):
            call["x"][0] = number
            yield call

    alone = [model.predict(each) for each in calls()]
    for result, expected in zip(model.predict_each(calls()), alone, strict=True):
        for name, value in expected.items():
            np.testing.assert_allclose(result[name], value, rtol=2**-9, atol=1e-3)


def test_a_faulty_call_fails_in_its_turn(tmp_path):
    calls = [{"x": np.ones((2, 256)), "ids": np.array([0, n])} for n in (1, 2, 300, 3)]
    results = mixer(tmp_path).predict_each(calls)
    assert next(results) and next(results)
    with pytest.raises(RunError, match="index 300 is out of bounds"):
        next(results)


def test_what_cannot_share_a_pass_runs_alone(tmp_path):
    model = Model(classifier(tmp_path / "m.mlpackage"))
    ((name, feature),) = model.function.inputs.items()
    calls = [{name: Image.new("RGB", feature.shape[::-1], color)} for color in ("red", "blue")]
    assert [result["classLabel"] for result in model.predict(calls)] == ["red", "blue"]


@pytest.mark.parametrize("is_order", [True, False])
def test_tiers_of_rows_give_the_whole_product(tmp_path, is_order):
    order = rng.permutation(300) if is_order else rng.integers(0, 300, 300)

    def body(x):
        tiers = [
            mb.linear(x=x, weight=WEIGHT[rows], bias=BIAS[rows], name=f"from_{rows.start}")
            for rows in (slice(0, 20), slice(20, 300))
        ]
        joined = mb.concat(values=tiers, axis=-1)
        return mb.gather(x=joined, indices=order.astype(np.int32), axis=-1, name="y")

    model = Model(build(tmp_path / "m.mlpackage", body, half(1, 1, 256)))
    x = rng.normal(size=(1, 1, 256)).astype(np.float16)
    assert_rounded(
        model.predict({"x": x})["y"], (x.astype(np.float64) @ WEIGHT.T + BIAS)[..., order]
    )
    is_joined = is_order and products.HAS_FLOAT16
    assert len(model._plan(None, frozenset()).steps) == (1 if is_joined else 4)
    assert [found.op for found in find_overflows(model, [{"x": x * 8192}])] == ["from_0", "from_20"]


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 31), ("int8", -5), ("int8", None)])
def test_a_grid_without_integers_gives_every_float16_the_same_value(tmp_path, dtype, zero):
    grid = {"scale": np.float16(0.037)} | (
        {"zero_point": np.dtype(dtype).type(zero)} if zero else {}
    )

    def body(x):
        levels = mb.quantize(input=x, output_dtype=dtype, **grid)
        other = mb.quantize(input=x, output_dtype=dtype, scale=np.float16(0.5))
        return mb.dequantize(input=levels, **grid, name="y"), mb.dequantize(input=other, **grid)

    model = Model(build(tmp_path / "m.mlpackage", body, half(2**16)))
    inputs = {"x": np.arange(2**16, dtype=np.uint16).view(np.float16)}
    as_written = model.predict_with(inputs, observe=lambda *_: None)
    np.testing.assert_equal(model.predict(inputs), as_written)
    assert len(model._plan(None, frozenset()).steps) == 3
