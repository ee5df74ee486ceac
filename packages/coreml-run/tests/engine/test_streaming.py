import subprocess
import sys

import numpy as np
import pytest
import torch
from run_packages import (
    CONTEXT,
    TABLE,
    VOCAB,
    WIDTH,
    build,
    ct,
    half,
    ints,
    language_model,
    lm_reference,
    mb,
    types,
)
from run_saving import save_program

from coreml_run import Model, RunError, Session, find_overflows, load, open_package, row_slabs
from coreml_run.engine import model as models
from coreml_run.engine import planner, weights

ROWS, COLUMNS = 150, 24
rng = np.random.default_rng(0)
X = rng.normal(size=(3, COLUMNS)).astype(np.float16)
IDS = np.array([[149, 0, 7, 8, 9, 7, 64, 63]], np.int32)


def floats(*shape):
    return rng.normal(size=shape).astype(np.float16)


def codes(dtype, count, shape=(ROWS, COLUMNS)):
    return rng.integers(0, count, shape).astype(dtype)


def blockwise(dtype, groups, **more):
    return mb.constexpr_blockwise_shift_scale(
        data=codes(dtype, 8), offset=codes(dtype, 8, groups), **({"scale": floats(*groups)} | more)
    )


def affine(axis, *shape):
    return mb.constexpr_affine_dequantize(
        quantized_data=codes(np.int8, 100), zero_point=np.int8(3), scale=floats(*shape), axis=axis
    )


def palette(dtype, lut, shape=(ROWS, COLUMNS), **more):
    return mb.constexpr_lut_to_dense(indices=codes(dtype, lut.shape[-2], shape), lut=lut, **more)


def sparse():
    mask = codes(types.np_uint1_dtype, 2)
    return mb.constexpr_sparse_to_dense(nonzero_data=floats(int(mask.sum())), mask=mask)


FORMATS = {
    "float16": lambda: mb.const(val=floats(ROWS, COLUMNS)),
    "int4 groups": lambda: blockwise(types.np_int4_dtype, (ROWS, 3)),
    "int8 blocks of rows": lambda: blockwise(np.int8, (6, 2)),
    "nested scale": lambda: blockwise(
        types.np_uint4_dtype,
        (ROWS, 3),
        scale=palette(types.np_uint2_dtype, floats(1, 1, 4, 1), (ROWS, 3)),
    ),
    "affine rows": lambda: affine(0, ROWS),
    "affine columns": lambda: affine(1, COLUMNS),
    "3-bit palettes": lambda: palette(types.np_uint3_dtype, floats(10, 1, 8, 1)),
    "vector palette": lambda: palette(
        types.np_uint6_dtype, floats(1, 1, 64, 2), (ROWS, COLUMNS // 2), vector_axis=1
    ),
    "packed palette": lambda: mb.constexpr_lut_to_dense(
        indices=codes(np.uint8, 256, ROWS * COLUMNS // 2),
        lut=floats(16),
        shape=np.array([ROWS, COLUMNS], np.uint32),
    ),
    "whole: vectors down the rows": lambda: palette(
        np.uint8, floats(1, 1, 256, 2), (ROWS // 2, COLUMNS), vector_axis=0
    ),
    "whole: sparse": sparse,
}


def shrink(patch):
    """Make tiny weights count as large, in pieces and slabs that do not divide them."""
    patch.setattr(planner, "_LARGE", 500)
    patch.setattr(planner, "RESIDENT_BYTES", 0)
    patch.setattr(weights, "_PIECE", 7 * COLUMNS)
    patch.setattr(weights, "_SLAB", 1)
    patch.setattr(models, "_SLAB_VALUES", 3 * VOCAB)


@pytest.mark.parametrize("name", FORMATS)
def test_a_streamed_weight_gives_what_apple_decodes(tmp_path, monkeypatch, name):
    decoded, bias = [], floats(ROWS)

    def body(x, ids):
        weight = FORMATS[name]()
        decoded.append(weight.op.materialized_val_inference() if weight.val is None else weight.val)
        return (
            mb.gather(x=weight, indices=ids, name="rows"),
            mb.linear(x=x, weight=weight, bias=bias, name="product"),
            mb.matmul(x=x, y=weight, transpose_y=True, name="turned"),
            mb.concat(values=[weight, x], axis=0, name="joined"),
        )

    target = ct.target.iOS16 if name == "packed palette" else ct.target.iOS18
    program = mb.program(input_specs=[half(*X.shape), ints(1, 8)], opset_version=target)(body)
    save_program(program, tmp_path / "m.mlpackage")
    package, inputs = open_package(tmp_path / "m.mlpackage"), {"x": X, "ids": IDS}
    kept = Model(package).predict(inputs)
    np.testing.assert_array_equal(kept["joined"][:ROWS], decoded[0])

    shrink(monkeypatch)
    model = Model(package, stream=True)
    for result in (model.predict(inputs), model.predict(inputs), Model(package).predict(inputs)):
        for output in ("rows", "joined"):
            np.testing.assert_array_equal(result[output], kept[output])
        for output in ("product", "turned"):  # the order of a float32 sum may move the last bit
            np.testing.assert_allclose(result[output], kept[output], rtol=1e-3, atol=1e-3)
    (streamed,) = model._planner.streamed
    assert streamed not in model._planner._decoded
    assert (model._planner._weight(streamed) is None) == name.startswith("whole")
    with pytest.raises(RunError, match="index 150 is out of bounds"):
        model.predict(inputs | {"ids": IDS + 1})


def test_only_what_does_not_fit_is_streamed(tmp_path, monkeypatch):
    def body(ids):
        rows = mb.gather(x=mb.const(val=floats(ROWS, COLUMNS), name="table"), indices=ids)
        return mb.linear(x=rows, weight=mb.const(val=floats(ROWS, COLUMNS), name="head"))

    package, size = build(tmp_path / "m.mlpackage", body, ints(1, 8)), 4 * ROWS * COLUMNS
    shrink(monkeypatch)
    for budget, streamed in ((2 * size, set()), (size, {"table"}), (size - 1, {"table", "head"})):
        monkeypatch.setattr(planner, "RESIDENT_BYTES", budget)
        assert load(package, stream=True)._planner.streamed == streamed
        assert not load(package).streams


def test_gradients_and_overflows_are_found_while_streaming(tmp_path, monkeypatch):
    weight = floats(ROWS, COLUMNS)
    package = build(
        tmp_path / "m.mlpackage", lambda x: mb.linear(x=x, weight=weight, name="y"), half(*X.shape)
    )
    shrink(monkeypatch)
    model, x = Model(package, stream=True, precision="float32"), torch.ones(X.shape)
    x.requires_grad_()
    model.run({"x": X}, observe=lambda *_: x, watch=["x"])["y"].sum().backward()
    np.testing.assert_allclose(x.grad[0], weight.astype(np.float32).sum(0), atol=1e-4)
    found = find_overflows(Model(package, stream=True), [{"x": np.full(X.shape, 3e4)}])
    assert [(overflow.op, overflow.kind) for overflow in found] == [("y", "overflow")]


@pytest.mark.parametrize("interface", ["logits", "stateful", "swift-transformers"])
def test_logits_come_in_slabs_on_every_interface(tmp_path, monkeypatch, interface):
    ids = rng.integers(0, VOCAB, CONTEXT - 2)
    shrink(monkeypatch)
    model = load(language_model(tmp_path / "m.mlpackage", interface), stream=True)
    session = Session(model)
    unread = session.slabs(ids[:9])  # the state moves on before the logits are read
    later = list(session.slabs(ids[9:]))
    for slabs in (list(row_slabs(model, ids, steps=2)), [*unread, *later]):
        assert max(map(len, slabs)) == 3
        np.testing.assert_allclose(np.concatenate(slabs), lm_reference(ids), atol=0.03)


def test_an_output_that_mixes_positions_is_not_split(tmp_path, monkeypatch):
    def body(input_ids):
        scores = mb.linear(x=mb.gather(x=TABLE, indices=input_ids), weight=TABLE)
        return mb.add(x=scores, y=np.arange(8, dtype=np.float16)[:, None], name="logits")

    shrink(monkeypatch)
    (slab,) = row_slabs(load(build(tmp_path / "m.mlpackage", body, ints(1, 8))), range(8))
    table = TABLE.astype(np.float32)
    np.testing.assert_allclose(slab, table[:8] @ table.T + np.arange(8)[:, None], atol=0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_follow_the_weights(tmp_path):
    matrix = np.full((2**18, WIDTH), 2**-10, np.float16)  # 16 MiB

    def body(x):
        return [mb.reduce_sum(x=mb.linear(x=x, weight=matrix)) for _ in range(8)]

    build(tmp_path / "m.mlpackage", body, half(1, WIDTH))
    script = f"""
import re, sys, numpy, coreml_run
from coreml_run.engine import planner
planner.RESIDENT_BYTES = 0
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = peak()
coreml_run.load(sys.argv[1], stream=True).predict({{"x": numpy.ones((1, {WIDTH}))}})
print(peak() - before)
"""
    command = [sys.executable, "-c", script, tmp_path / "m.mlpackage"]
    # The file is 128 MiB, and twice that once decoded.
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) < 90
