"""The dispatch loop: rounding, hooks, partial runs and the lifetime of values."""

import weakref

import numpy as np
import pytest
import torch
from run_packages import (
    WEIGHT,
    WIDTH,
    build,
    dense,
    dense_reference,
    edited,
    half,
    ints,
    mb,
    operations,
)

from coreml_run import InputError, Model, PackageError, RunError

X = np.random.default_rng(1).normal(size=(1, WIDTH)).astype(np.float16).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


def test_each_result_is_rounded_to_float16(path):
    package = dense(path)
    weight = WEIGHT.astype(np.float32)
    hidden = np.maximum((X @ weight.T).astype(np.float16), 0).astype(np.float32)
    rounded = Model(package).predict({"x": X})["logits"]
    assert rounded.dtype == np.float32
    np.testing.assert_array_equal(rounded, (hidden @ weight.T).astype(np.float16))
    exact = Model(package, precision="float32").predict({"x": X})["logits"]
    np.testing.assert_allclose(exact, dense_reference(X), atol=1e-5)
    assert not np.array_equal(exact, rounded)


def test_float16_overflows_as_on_a_device(path):
    package = build(path, lambda x: mb.square(x=x, name="y"), half(2))
    assert Model(package).predict({"x": [255, 256]})["y"].tolist() == [65024, np.inf]
    assert Model(package, precision="float32").predict({"x": [255, 256]})["y"][1] == 65536


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_integers_wrap_around(path, dtype):
    values = np.array([-1, 127, 128, 256, 32768, 70000], np.int32)

    def body(x):
        return mb.cast(x=mb.cast(x=x, dtype=dtype), dtype="int32", name="y")

    result = Model(build(path, body, ints(6))).predict({"x": values})["y"]
    np.testing.assert_array_equal(result, values.astype(dtype))


def test_all_unknown_ops_are_named_at_load(path):
    def rename(spec):
        for op in operations(spec):
            op.type = {"linear": "teleport", "relu": "levitate"}.get(op.type, op.type)

    with pytest.raises(PackageError, match=r"levitate \(x1\), teleport \(x2\)"):
        Model(edited(dense(path), rename))


def test_an_unknown_parameter_is_not_ignored(path):
    def extend(spec):
        relu = next(op for op in operations(spec) if op.type == "relu")
        relu.inputs["leak"].arguments.add().name = "x"

    with pytest.raises(PackageError, match="relu with leak"):
        Model(edited(dense(path), extend))


@pytest.mark.parametrize("where", ["graph", "description"])
def test_a_wrongly_declared_shape_gets_one_warning(path, caplog, where):
    def misdeclare(spec):
        if where == "graph":
            operations(spec)[-1].outputs[0].type.tensorType.dimensions[1].constant.size = 7
        else:
            spec.description.output[0].type.multiArrayType.shape[1] = 7

    package = dense(path)
    for model in (Model(package), Model(edited(package, misdeclare))):
        model.predict([{"x": X}, {"x": X}])
    assert caplog.text.count("declares") == caplog.text.count("'logits' as [1, 7]") == 1


def test_a_failing_op_is_named(path):
    def body(x, shape):
        return mb.reshape(x=x, shape=shape, name="folded")

    with pytest.raises(RunError, match="reshape 'folded' failed"):
        Model(build(path, body, half(6), ints(2))).predict({"x": np.ones(6), "shape": [4, 4]})


def test_a_hook_sees_values_in_order_and_they_are_freed(path):
    seen = {}

    def observe(op, name, value):
        alive = [earlier for earlier, (ref, _) in seen.items() if ref() is not None]
        seen[name] = weakref.ref(value), alive

    Model(dense(path)).run({"x": X}, observe=observe)
    assert list(seen) == ["x", "first", "active", "logits"]
    assert seen["logits"][1] == ["active"]


def test_a_hook_replaces_a_value_or_a_weight_for_one_run(path):
    model = Model(dense(path))
    weight = model.function.producers["logits"].input("weight")
    plain = model.run({"x": X})["logits"]
    for name in ("x", "active", weight):
        doubled = model.run({"x": X}, observe=lambda op, _, value: 2 * value, watch=[name])
        torch.testing.assert_close(doubled["logits"], 2 * plain)
    assert torch.equal(model.run({"x": X})["logits"], plain)


def test_only_the_ops_behind_the_outputs_run(path):
    seen = []
    model = Model(dense(path))
    result = model.run({"x": X}, outputs=["first"], observe=lambda op, name, _: seen.append(name))
    assert (list(result), seen) == (["first"], ["x", "first"])
    with pytest.raises(InputError, match="no value named 'nothing'"):
        model.run({"x": X}, outputs=["nothing"])


def test_gradients_flow_even_after_a_prediction(path):
    model = Model(dense(path), precision="float32")
    model.predict({"x": X})
    x = torch.tensor(X, requires_grad=True)
    model.run({"x": X}, observe=lambda *_: x, watch=["x"])["logits"].sum().backward()
    weight = WEIGHT.astype(np.float32)
    np.testing.assert_allclose(x.grad, (weight.sum(0) * (X @ weight.T > 0)) @ weight, atol=1e-5)


def test_writing_to_an_output_does_not_change_the_weights(path):
    def body(begin):
        return mb.slice_by_size(x=WEIGHT, begin=begin, size=[1, WIDTH], name="y")

    model = Model(build(path, body, ints(2)))
    model.predict({"begin": [3, 0]})["y"][:] = 0
    np.testing.assert_array_equal(model.predict({"begin": [3, 0]})["y"][0], WEIGHT[3])


def test_nested_blocks_see_outer_values_and_constants(path):
    def body(x, limit):
        step = mb.const(val=np.float16(0.5))
        _, total = mb.while_loop(
            _cond=lambda i, _: mb.less(x=i, y=limit),
            _body=lambda i, total: (mb.add(x=i, y=1), mb.add(x=total, y=mb.mul(x=x, y=step))),
            loop_vars=(mb.const(val=np.array([0], np.int32)), x),
        )
        return mb.identity(x=total, name="y")

    model = Model(build(path, body, half(2), ints(1)))
    assert model.predict({"x": [2, 4], "limit": [3]})["y"].tolist() == [5, 10]


def test_a_list_is_a_batch(path):
    model = Model(dense(path))
    first, second = model.predict([{"x": X}, {"x": 0 * X}])
    assert first["logits"].any() and not second["logits"].any()
