"""Each rule on Apple's runtime against coreml-run, and the weights bit for bit."""

import re
from pathlib import Path

import numpy as np
import pytest
from coreai_runs import predict
from run_packages import build, ct, half, mb, state, types
from run_saving import save_program

import coreml_to_coreai
from coreml_run import Model, open_package
from coreml_to_coreai.planning.source import planned_functions
from coreml_to_coreai.translating import writing
from manifest_common import ToolError

RANDOM = np.random.default_rng(0)
MADE_BY_PLANNING = {"causal_mask", "causal_mask_shape", "rms_norm", "rope"}


def noise(*shape):
    return RANDOM.normal(size=shape).astype(np.float16)


def elementwise(x, y):
    for name in "abs cos erf exp identity relu sigmoid silu sin softplus tanh".split():  # noqa: SIM905
        yield getattr(mb, name)(x=x)
    for name in ("log", "rsqrt", "sqrt"):
        yield getattr(mb, name)(x=mb.abs(x=x))
    for name in ("add", "maximum", "minimum", "mul", "real_div", "sub"):
        yield getattr(mb, name)(x=x, y=y)
    yield mb.pow(x=mb.abs(x=x), y=y)
    some_equal = mb.maximum(x=x, y=y)
    order = ("equal", "greater", "greater_equal", "less", "less_equal", "not_equal")
    truths = [getattr(mb, name)(x=y, y=z) for name in order for z in (x, some_equal)]
    truths += [mb.logical_and(x=truths[1], y=truths[6]), mb.logical_or(x=truths[0], y=truths[2])]
    truths.append(mb.logical_not(x=mb.logical_and(x=truths[2], y=noise(4, 6, 8) > 0)))
    yield from (mb.cast(x=truth, dtype="fp16") for truth in truths)
    yield mb.select(cond=truths[2], a=x, b=y)
    yield mb.clip(x=x, alpha=np.float16(-0.5), beta=np.float16(1))
    yield from (mb.gelu(x=x, mode=mode) for mode in ("EXACT", "TANH_APPROXIMATION"))
    scale, zero = np.float16([1, 2, 4, 8]) / 64, np.uint8([128, 100, 3, 200])
    levels = mb.quantize(input=x, scale=scale, zero_point=zero, axis=1, output_dtype="uint8")
    yield mb.dequantize(input=levels, scale=scale, zero_point=zero, axis=1)
    levels = mb.quantize(input=x, scale=scale[0], output_dtype="int8")
    yield mb.dequantize(input=levels, scale=scale[0])


def along_axes(x, y):
    for name in ("l2_norm", "max", "mean", "min", "sum"):
        yield getattr(mb, f"reduce_{name}")(x=x, axes=[-1, 1], keep_dims=name == "sum")
    yield mb.softmax(x=x, axis=1)
    yield mb.cumsum(x=x, axis=-1, exclusive=True, reverse=True)
    yield mb.layer_norm(x=x, axes=[-1], gamma=noise(8), beta=noise(8))
    yield mb.layer_norm(x=x, axes=[1], gamma=noise(4))
    yield mb.linear(x=x, weight=noise(5, 8), bias=noise(5))
    yield mb.matmul(x=x, y=noise(3, 6), transpose_x=True, transpose_y=True)
    yield mb.conv(x=x, weight=noise(6, 2, 3, 2), bias=noise(6), groups=2, pad_type="same")
    yield mb.conv(x=x, weight=noise(2, 4, 3, 3), strides=[2, 3], pad_type="same")
    custom = {"pad_type": "custom", "pad": [2, 1], "dilations": [2], "strides": [2]}
    yield mb.conv(x=mb.squeeze(x=x), weight=noise(3, 6, 2), bias=noise(3), **custom)
    yield mb.max_pool(x=x, kernel_sizes=[3, 2], strides=[2, 2], pad_type="custom", pad=[1, 1, 1, 0])
    for mask in (None, noise(6, 6), np.tri(6, dtype=bool)):
        yield mb.scaled_dot_product_attention(query=x, key=x, value=mb.abs(x=x), attn_mask=mask)


def moving(x, y):
    shape = mb.shape(x=x)
    yield mb.reshape(x=x, shape=[0, 0, -1, 2])
    yield mb.reshape(x=mb.transpose(x=x, perm=[0, -1, 1, 2]), shape=shape)
    yield mb.add(x=x, y=mb.fill(shape=shape, value=np.float16(2)))
    yield mb.tile(x=mb.expand_dims(x=y, axes=[-1, 0]), reps=[2, 1, 3])
    yield mb.concat(values=(x, mb.abs(x=x)), axis=2, interleave=True)
    yield mb.concat(values=(mb.reduce_max(x=y), np.float16(2)), axis=0)
    yield mb.stack(values=(y, mb.abs(x=y)), axis=-1)
    yield mb.concat(values=mb.split(x=x, split_sizes=[1, 3, 2], axis=-2)[::-1], axis=2)
    yield from (mb.pad(x=x, pad=[1, 2, 0, 1], mode=m) for m in ("constant", "reflect", "replicate"))
    yield mb.gather(x=x, indices=np.int32([[5, 0], [1, 1]]), axis=2)
    yield mb.gather(x=x, indices=mb.range_1d(start=1, end=mb.reduce_max(x=shape), step=3), axis=-1)
    yield mb.gather_along_axis(x=x, indices=RANDOM.integers(0, 6, (1, 4, 3, 8), np.int32), axis=2)
    bounds = {"begin": [0, -1, 3, -7], "end": [0, 0, -1, 0], "stride": [1, 1, 1, 2]}
    bounds |= {"begin_mask": [False, False, True, False], "end_mask": [True, False, False, True]}
    bounds["squeeze_mask"] = [False, True, False, False]
    yield (part := mb.slice_by_index(x=x, **bounds))
    yield mb.slice_update(x=x, update=mb.exp(x=part), **bounds)


@pytest.fixture(scope="module")
def all_ops(tmp_path_factory):
    def body(x, y):
        return [value for make in (elementwise, along_axes, moving) for value in make(x, y)]

    return build(tmp_path_factory.mktemp("ops") / "x.mlpackage", body, half(1, 4, 6, 8), half(8))


def test_every_op(all_ops):
    inputs = {"x": noise(1, 4, 6, 8), "y": noise(8)}
    (found,), expected = predict(all_ops, inputs), Model(all_ops).predict(inputs)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=4e-3, atol=6e-3, err_msg=name)


def test_no_rule_goes_untested(all_ops):
    tested = {op.type for op in planned_functions(all_ops)[0].block.ops} | MADE_BY_PLANNING
    assert {name for name in writing.OPS.keys() - tested if "constexpr" not in name} == set()


def codes(dtype, *shape):
    kind = types.string_to_builtin(dtype)
    limits = types.type_mapping.builtin_to_range(kind)
    values = RANDOM.integers(limits.low, limits.high + 1, shape)
    return values.astype(types.nptype_from_builtin(kind))


def powers_of_two(*shape):
    """As scales they round nothing, in whichever order a runtime applies them."""
    return np.float16(2.0 ** RANDOM.integers(-9, 2, shape))


def weights():
    for bits in (1, 2, 3, 4, 6, 8):
        indices = codes(f"uint{bits}", 6, 20)
        yield mb.constexpr_lut_to_dense(indices=indices, lut=noise(3, 1, 2**bits, 1))
    vectors = {"indices": codes("uint4", 6, 20), "lut": noise(1, 1, 16, 2)}
    yield mb.constexpr_lut_to_dense(**vectors, vector_axis=1)
    for dtype, blocks in (("int4", 4), ("uint4", 2), ("int8", 1), ("uint8", 3)):
        parts = {"data": codes(dtype, 6, 96), "scale": powers_of_two(6, blocks)}
        yield mb.constexpr_blockwise_shift_scale(**parts)
        yield mb.constexpr_blockwise_shift_scale(**parts, offset=codes(dtype, 6, blocks) // 2)
    for axis, count in ((0, (96,)), (1, (70,)), (0, ())):
        scale, zero = powers_of_two(*count), np.int8(3)
        data = codes("int8", 96, 70)
        yield mb.constexpr_affine_dequantize(
            quantized_data=data, zero_point=zero, scale=scale, axis=axis
        )


def test_weights_are_exact_and_int8_is_in_blocks(tmp_path):
    def body(x):
        return [mb.mul(x=weight, y=x) for weight in weights()]

    package, one = build(tmp_path / "x.mlpackage", body, half(1)), {"x": np.float16([1])}
    (found,) = predict(package, one)
    for name, values in Model(package).predict(one).items():
        np.testing.assert_array_equal(found[name], values, err_msg=name)
    graph = str(writing.translate(package))
    scales = re.findall(r"blockwise_shift_scale.*?\(tensor<\S+i8>, tensor<(\S+)xf16>", graph)
    assert scales == ["6x3"] * 4 + ["96x2", "3x70", "1x1"]
    assert re.findall(r"lut_to_dense.*?\(tensor<6x20x(\w+)>", graph)[:6] == [
        f"ui{bits}" for bits in (1, 2, 3, 4, 6, 8)
    ]


def test_palettes_from_before_ios_18(tmp_path):
    @mb.program([half(1)], opset_version=ct.target.iOS17)
    def program(x):
        outputs = []
        for bits in (1, 2, 4, 6, 8):
            indices = RANDOM.integers(256, size=-(-35 * bits // 8), dtype=np.uint8)
            parts = {"indices": indices, "lut": noise(2**bits), "shape": np.uint32([5, 7])}
            outputs.append(mb.mul(x=mb.constexpr_lut_to_dense(**parts), y=x))
        return outputs

    save_program(program, path := tmp_path / "x.mlpackage")
    (found,) = predict(path, one := {"x": np.float16([1])})
    for name, values in Model(path).predict(one).items():
        np.testing.assert_array_equal(found[name], values, err_msg=name)


def test_states_and_several_functions(tmp_path):
    def counting(x, total):
        return mb.coreml_update_state(state=total, value=mb.add(x=mb.read_state(input=total), y=x))

    settings = {"opset_version": ct.target.iOS18}
    program = mb.program([half(2), state(2)], **settings)(counting)
    program.add_function("twice", mb.function([half(3)], **settings)(lambda x: mb.add(x=x, y=x)))
    program.export_as_multifunction = True
    save_program(program, path := tmp_path / "x.mlpackage")
    counted = predict(path, {"x": [1, 2]}, {"x": [10, 20]})
    assert [next(iter(found.values())).tolist() for found in counted] == [[1, 2], [11, 22]]
    (found,) = predict(path, {"x": [1, 2, 3]}, function="twice")
    assert next(iter(found.values())).tolist() == [2, 4, 6]
    assert coreml_to_coreai.convert(path, tmp_path / "out").checks[0].passed


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x: mb.argsort(x=mb.floor(x=x)), "no translation to Core AI: argsort, floor$"),
        (lambda x: mb.gelu(x=x, mode="SIGMOID_APPROXIMATION"), "gelu .* SIGMOID_APPROXIMATION"),
        (lambda x: mb.slice_by_index(x=x, begin=[3], end=[0], stride=[-1]), "negative stride"),
        (lambda x: mb.tile(x=x, reps=mb.cast(x=mb.reduce_sum(x=x, keep_dims=True), dtype="int32")),
         "computed `reps`"),
    ],
)  # fmt: skip
def test_what_has_no_translation_is_named(body, words, tmp_path):
    build(tmp_path / "x.mlpackage", body, half(4))
    with pytest.raises(ToolError, match=words):
        writing.write_asset(open_package(tmp_path / "x.mlpackage"), tmp_path / "x.aimodel")
    assert not (tmp_path / "x.aimodel").exists()


def test_products_are_widened_for_the_check(tmp_path):
    """This and the tests above use each private name of Core AI, and fail if one moves."""
    ones = np.ones((1, 4096), np.float16)
    package = build(tmp_path / "x.mlpackage", lambda x: mb.linear(x=x, weight=ones), half(1, 4096))
    (found,) = predict(package, {"x": ones})
    assert [value.item() for value in found.values()] == [4096]


def test_only_one_module_touches_what_is_private():
    private = re.compile(r"coreai\._|graph_builder|\._(to_mlir|from_mlir|module|body|context)\b")
    files = Path(coreml_to_coreai.__file__).parent.rglob("*.py")
    sources = {file.name: file.read_text().replace("self._body", "") for file in files}
    assert [name for name, text in sources.items() if private.search(text)] == ["apple.py"]
