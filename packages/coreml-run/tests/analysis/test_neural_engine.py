"""`inspect --target neural-engine`: each rule names the op that breaks it, and no other."""

import json
from pathlib import Path

import numpy as np
import pytest
from run_packages import build, half, language_model, mb, run_cli, state, types

from coreml_run import inspect_package
from coreml_run.analysis import neural_engine
from coreml_run.commands.reports import format_inspection


def ones(*shape):
    return np.ones(shape, np.float16)


def conv(x, weight=None, name="conv"):
    return mb.conv(x=x, weight=ones(32, 32, 1, 1) if weight is None else weight, name=name)


def blockwise(groups):
    data = np.ones((32, 32, 1, 1), types.np_int4_dtype)
    return mb.constexpr_blockwise_shift_scale(data=data, scale=ones(32, groups, 1, 1), name="bad")


def scaled_palette():
    indices = np.zeros((32, 32, 1, 1), types.np_uint4_dtype)
    dense = mb.constexpr_lut_to_dense(indices=indices, lut=ones(4, 1, 1, 1, 16, 1))
    return mb.constexpr_blockwise_shift_scale(data=dense, scale=ones(32, 1, 1, 1), name="bad")


def broken(package):
    return [(v.rule, v.op) for v in inspect_package(package, target="neural-engine").violations]


HALF = np.float16
BREAKS = {
    "float32": lambda x, mask: mb.cast(x=x, dtype="fp32", name="bad"),
    "rank": lambda x, mask: mb.expand_dims(x=x, axes=[0], name="bad"),
    "projection": lambda x, mask: mb.linear(x=x, weight=ones(4, 8), name="bad"),
    "projection matmul": lambda x, mask: mb.matmul(x=x, y=ones(8, 4), name="bad"),
    "fused-attention": lambda x, mask: mb.scaled_dot_product_attention(
        query=x, key=x, value=x, name="bad"
    ),
    "infinite-mask": lambda x, mask: mb.softmax(x=mb.add(x=x, y=mask), name="bad"),
    "infinite-mask constant": lambda x, mask: mb.softmax(
        x=mb.select(cond=mb.less(x=x, y=HALF(0)), a=HALF(-np.inf), b=x), name="bad"
    ),
    "silu": lambda x, mask: mb.silu(x=x, name="bad"),
    "silu unfused": lambda x, mask: mb.mul(x=mb.sigmoid(x=x), y=x, name="bad"),
    "subnormal-epsilon": lambda x, mask: mb.layer_norm(
        x=x, axes=[1], epsilon=HALF(1e-5), name="bad"
    ),
    "subnormal-epsilon added": lambda x, mask: mb.sqrt(x=mb.add(x=x, y=HALF(1e-6)), name="bad"),
    "width": lambda x, mask: conv(x, ones(16385, 32, 1, 1), "bad"),
    "blockwise": lambda x, mask: conv(x, blockwise(2)),
    "scaled-palette": lambda x, mask: conv(x, scaled_palette()),
}


@pytest.mark.parametrize("case", BREAKS)
def test_the_op_and_its_rule_are_named(tmp_path, case):
    package = build(tmp_path / "m.mlpackage", BREAKS[case], half(1, 32, 1, 8), half(8))
    assert broken(package) == [(case.split()[0], "bad")]
    assert [h.code for h in inspect_package(package).warnings] == [case] * (case == "blockwise")


def test_a_graph_that_keeps_the_rules_has_none(tmp_path, monkeypatch):
    def body(x, mask, cache):
        x = conv(mb.layer_norm(x=x, axes=[1], epsilon=HALF(2**-14)), blockwise(1))
        x = mb.mul(x=mb.matmul(x=x, y=x, transpose_x=True), y=mb.sigmoid(x=mask))
        return mb.softmax(x=mb.add(x=x, y=mb.maximum(x=mask, y=HALF(-3e4))))

    package = build(tmp_path / "m.mlpackage", body, half(1, 32, 1, 8), half(8), state(32))
    assert broken(package) == []
    monkeypatch.setattr(neural_engine, "MAX_FILE_BYTES", 1000)
    assert broken(package) == [("file-size", "m.mlpackage")]


def test_states(tmp_path):
    package = build(
        tmp_path / "m.mlpackage", lambda x, a, b: mb.abs(x=x), half(2), state(32), state(5)
    )
    assert broken(package) == [
        ("several-states", "a"),
        ("several-states", "b"),
        ("state-width", "b"),
    ]


def test_the_command_lists_every_op_of_a_model_for_the_gpu(tmp_path, capsys):
    path = language_model(tmp_path / "m.mlpackage", "stateful").path
    code, out, _ = run_cli(capsys, "inspect", path, "--target", "neural-engine", "--json")
    found = json.loads(out)["violations"]
    assert code == 0 and {"dynamic-shape", "projection"} <= {v["rule"] for v in found}
    text = format_inspection(inspect_package(path, target="neural-engine"))
    assert all(v["op"] in text and v["message"] in text for v in found)
    assert "broken rules: dynamic-shape (" in text.splitlines()[-1]
    assert json.loads(run_cli(capsys, "inspect", path, "--json")[1])["violations"] is None
    assert run_cli(capsys, "inspect", path, "--target", "tpu")[0] == 2


def test_each_rule_is_documented_with_its_source():
    manual = (Path(__file__).parents[4] / "docs/reference/neural-engine.md").read_text("utf-8")
    for rule in neural_engine.RULES:
        assert any(f"`{rule.code}`" in line and rule.source in line for line in manual.splitlines())
