"""`inspect`: weight formats, the int8 share and each warning."""

from pathlib import Path

import numpy as np
import pytest
from run_packages import build, ct, dense, edited, half, language_model, mb, operations, state

from coreml_run import inspect_package, int8_share, multiply_adds
from coreml_run.analysis.hazards import RULES

SCALE = np.float16(0.1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


def test_a_language_model(path):
    report = inspect_package(language_model(path, "stateful"))
    assert (report.minimum_os, report.interface) == ("iOS 18, macOS 15", "stateful")
    assert [(port.name, port.type, port.shape) for port in report.inputs + report.states] == [
        ("inputIds", "int32", "[1, 1..16]"),
        ("causalMask", "fp16", "[1, 1, 1..16, 1..16]"),
        ("keyCache", "fp16", "[1, 16, 32]"),
    ]
    assert (report.state_bytes, report.ops["linear"]) == (1024, 2)
    assert [hazard.code for hazard in report.warnings] == ["ranged-shape"]
    assert {p.op.name: p.is_head for p in multiply_adds(path)} == {"out": False, "logits": True}


@pytest.mark.parametrize(
    ("compress", "config", "options", "label", "size"),
    [
        ("linear_quantize_weights", "OpLinearQuantizerConfig", {}, "int8 per-channel", 4096 + 128),
        (
            "linear_quantize_weights",
            "OpLinearQuantizerConfig",
            {"dtype": "int4", "granularity": "per_block"},
            "int4 blockwise",
            2048 + 256,
        ),
        (
            "palettize_weights",
            "OpPalettizerConfig",
            {"mode": "uniform", "nbits": 3},
            "3-bit palette",
            1536 + 16,
        ),
        (
            "prune_weights",
            "OpMagnitudePrunerConfig",
            {"n_m_ratio": (3, 4)},
            "sparse fp16",
            512 + 2048,
        ),
    ],
)
def test_bytes_of_weights_that_apple_compressed(
    tmp_path, path, compress, config, options, label, size
):
    weight = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float16)
    build(path, lambda x: mb.linear(x=x, weight=weight), half(1, 64))
    tools = ct.optimize.coreml
    settings = tools.OptimizationConfig(getattr(tools, config)(**options))
    model = getattr(tools, compress)(ct.models.MLModel(str(path), skip_model_load=True), settings)
    model.save(str(tmp_path / "small.mlpackage"))
    assert inspect_package(tmp_path / "small.mlpackage").weight_bytes == {label: size, "fp16": 128}


def test_the_int8_share_counts_multiply_adds_with_both_operands_int8(path):
    def activations(x):
        return mb.dequantize(
            input=mb.quantize(input=x, scale=SCALE, output_dtype="uint8"), scale=SCALE
        )

    def weights(*shape):
        scale = np.full((1,) * len(shape), SCALE)
        return mb.constexpr_blockwise_shift_scale(data=np.ones(shape, np.int8), scale=scale)

    def body(x):
        x = mb.conv(x=activations(x), weight=weights(4, 2, 3, 3), name="both")
        x = mb.linear(x=mb.reshape(x=x, shape=[1, 16]), weight=weights(8, 16), name="weight_only")
        x = mb.linear(x=activations(x), weight=np.ones((5, 8), np.float16), name="input_only")
        return mb.matmul(x=x, y=x, transpose_x=True, name="no_weight")

    package = build(path, body, half(1, 2, 4, 4))
    counts = {product.op.name: product.count for product in multiply_adds(package)}
    assert counts == {"both": 16 * 18, "weight_only": 128, "input_only": 40}
    assert int8_share(package) == 288 / 456


def ranged(feature, upper):
    for size in feature.type.multiArrayType.shape:
        feature.type.multiArrayType.shapeRange.sizeRanges.add(lowerBound=size, upperBound=upper)


def listed(feature, count):
    for size in range(count):
        feature.type.multiArrayType.enumeratedShapes.shapes.add(shape=[size + 1])


def state_type(spec):
    return spec.mlProgram.functions["main"].inputs[2].type.stateType.wrappedType.tensorType


def raise_rank(spec):
    for _ in range(5):
        operations(spec)[-1].outputs[0].type.tensorType.dimensions.add().constant.size = 1


def enumerate_both_on_ios17(spec):
    function = spec.mlProgram.functions["main"]
    function.block_specializations["CoreML7"].CopyFrom(function.block_specializations["CoreML8"])
    function.opset = "CoreML7"
    for feature in spec.description.input:
        listed(feature, 2)


def scale_in_blocks(spec):
    op = operations(spec)[-1]
    op.type = "constexpr_blockwise_shift_scale"
    for name in ("data", "scale"):
        op.inputs[name].CopyFrom(op.inputs["weight"])


CAUSES = {
    "blockwise": scale_in_blocks,
    "rank": raise_rank,
    "state-type": lambda spec: setattr(state_type(spec), "dataType", ct.proto.MIL_pb2.FLOAT32),
    "state-shape": lambda spec: state_type(spec).dimensions[0].unknown.SetInParent(),
    "state-width": lambda spec: spec.description.state[0].type.stateType.arrayType.shape.append(
        270
    ),
    "ranged-shape": lambda spec: ranged(spec.description.input[0], 64),
    "unbounded-shape": lambda spec: ranged(spec.description.input[0], -1),
    "many-shapes": lambda spec: listed(spec.description.input[0], 129),
    "several-enumerated": enumerate_both_on_ios17,
    "uneven-enumerated": lambda s: [listed(s.description.input[i], i + 2) for i in (0, 1)],
    "mixed-shapes": lambda s: (
        ranged(s.description.input[0], 64),
        listed(s.description.input[1], 2),
    ),
    "fixed-beside-ranged": lambda spec: ranged(spec.description.input[0], 64),
    "float32": lambda s: setattr(
        operations(s)[-1].outputs[0].type.tensorType, "dataType", ct.proto.MIL_pb2.FLOAT32
    ),
}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.code)
def test_each_warning_has_a_cause_and_a_documented_source(path, rule):
    def body(a, b, cache):
        total = mb.add(x=mb.add(x=a, y=b), y=mb.read_state(input=cache))
        return mb.linear(x=total, weight=np.ones((2, 32), np.float16))

    package = build(path, body, half(32), half(32), state(32))
    assert not inspect_package(package).warnings
    assert rule.code in [
        h.code for h in inspect_package(edited(package, CAUSES[rule.code])).warnings
    ]
    manual = (Path(__file__).parents[4] / "docs/reference/neural-engine.md").read_text("utf-8")
    assert any(f"`{rule.code}`" in line and rule.source in line for line in manual.splitlines())


def test_a_blob_that_two_constants_share_is_counted_once(path):
    def share(spec):
        values = [op.attributes["val"] for op in operations(spec) if op.type == "const"]
        weights = [value for value in values if value.type.tensorType.rank == 2]
        weights[1].CopyFrom(weights[0])

    package = dense(path, np.ones((32, 32), np.float16))
    before, after = (
        inspect_package(p).weight_bytes["fp16"] for p in (package, edited(package, share))
    )
    assert before - after == 2048
