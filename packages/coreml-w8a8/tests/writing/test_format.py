"""What is written, against coremltools' own passes and reader."""

import json
import sys

import numpy as np
import pytest
import w8a8_models as models
from run_saving import save_program
from w8a8_models import HALF, ct, mb, ops_of, quantized_edges

from coreml_run import Model, cosine, load, open_package, run_row
from coreml_w8a8 import Policy, preview, quantize

WEIGHTS_ONLY = Policy(recipe="weights-only")
TARGETS = [ct.target.iOS17, ct.target.iOS18]


def apple_program(path):
    """coremltools' reader runs each op's own validation and type inference."""
    from coremltools.converters.mil.frontend.milproto.load import load

    package = open_package(path)
    return load(package.spec, package.spec.specificationVersion, str(package.weights_dir))


def apple_pass(program, name, config, **options):
    import coremltools.optimize.coreml as optimize
    from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY

    step = type(PASS_REGISTRY[f"compression::{name}"])()
    step.config = optimize.OptimizationConfig(optimize.OpLinearQuantizerConfig(**config))
    for option, value in options.items():
        setattr(step, option, value)
    step.apply(program)


def parts(path, name):
    op = open_package(path).function().producers[name]
    return op.type, {parameter: op.input(parameter).array() for parameter in op.inputs}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "mode", "dtype"),
    [("up_weight", "linear_symmetric", "int8"), ("table", "linear", "uint8")],
)
def test_weights_have_the_form_that_coremltools_gives_them(
    tmp_path, out, target, name, mode, dtype
):
    source = models.encoder(tmp_path / "in.mlpackage", target)
    quantize(source, out, policy=WEIGHTS_ONLY)
    program = apple_program(source)
    granularity = "per_tensor" if name == "table" else "per_channel"
    config = {"mode": mode, "dtype": dtype, "granularity": granularity}
    apple_pass(program, "linear_quantize_weights", config)
    save_program(program, tmp_path / "apple.mlpackage")

    our_type, ours = parts(out, name)
    their_type, theirs = parts(tmp_path / "apple.mlpackage", f"{name}_quantized")
    assert our_type == their_type
    assert {k: (v.dtype, v.shape) for k, v in ours.items()} == {
        k: (v.dtype, v.shape) for k, v in theirs.items()
    }
    np.testing.assert_allclose(ours["scale"], theirs["scale"], rtol=0.006)
    data = "data" if "data" in ours else "quantized_data"
    assert np.abs(ours[data].astype(int) - theirs[data]).max() <= 1


@pytest.mark.parametrize("activations", ["uint8", "int8"])
@pytest.mark.parametrize("model", ["encoder", "bundle", "convnet"])
def test_coremltools_reads_the_result_and_the_description_is_kept(
    request, tmp_path, model, activations
):
    source = request.getfixturevalue(model)
    data = request.getfixturevalue("pixels" if model == "convnet" else "rows")
    output = tmp_path / source.name
    quantize(source, output, data, Policy(activations=activations))

    pairs = [
        op for op in apple_program(output).functions["main"].operations if op.op_type == "quantize"
    ]
    assert pairs and all(
        op.output_dtype.val == activations and op.scale.shape == () for op in pairs
    )
    assert all((op.zero_point is None) == (activations == "int8") for op in pairs)
    before, after = open_package(source), open_package(output)
    scheme = json.loads(after.metadata["corefit.w8a8"])
    assert scheme["activations"].startswith(activations) and scheme["calibration"]["samples"] > 1
    for spec in (before.spec, after.spec):
        for key in ("corefit.w8a8", "corefit.weights"):
            spec.description.metadata.userDefined.pop(key, None)
    assert before.spec.description == after.spec.description


def test_the_coremltools_recipe_places_pairs_where_coremltools_does(convnet, pixels, out, tmp_path):
    quantize(convnet, out, pixels, Policy(recipe="coremltools", max_kl=1))
    assert quantized_edges(out) == apples_edges(convnet, tmp_path)


def apples_edges(source, folder):
    from collections import defaultdict

    program, ranges = apple_program(source), defaultdict(lambda: {"rmin": -1.0, "rmax": 1.0})
    for where in ("prefix", "suffix"):
        name = f"insert_{where}_quantize_dequantize_pair"
        apple_pass(program, name, {"mode": "linear_symmetric"}, activation_stats=ranges)
    return {
        (op.name, parameter)
        for op in program.functions["main"].operations
        for parameter, var in op.inputs.items()
        if op.op_type != "quantize" and getattr(var, "op", None) and var.op.op_type == "dequantize"
    }


def test_it_does_so_in_a_transformer_block_too(tmp_path, out):
    w = models.Weights()

    def block(x):
        h = mb.layer_norm(x=x, axes=[-1], name="norm")
        h = mb.gelu(x=w.linear(h, 64, "up"), name="gelu")
        x = mb.add(x=x, y=w.linear(h, 64, "down"), name="residual")
        return mb.layer_norm(x=x, axes=[-1], name="last")

    source = models.save(tmp_path / "in.mlpackage", block, {"x": models.floats(1, 4, 64)})
    data = models.write_arrays(tmp_path / "x.npz", (1, 4, 64))
    quantize(source, out, data, Policy(recipe="coremltools", min_cosine=0))
    assert ("residual", "x") in quantized_edges(out)
    assert quantized_edges(out) == apples_edges(source, tmp_path)


def test_conv_blocks_get_those_pairs_by_default(convnet, pixels, out):
    quantize(convnet, out, pixels)
    unary = {
        (name, "x") for name in ("stem", "pool", "squeeze", "grouped", "expand", "features", "head")
    }
    assert quantized_edges(out) == unary | {("join", "x"), ("join", "y")}
    # Nothing may stand between a fused activation and its quantize.
    function = open_package(out).function()
    before = {
        function.producers[op.input("input")].name
        for op in ops_of(out, "quantize")
        if op.input("input") != "pixels"
    }
    assert {"stem_relu", "pool", "squeeze_relu", "grouped_relu", "expand", "join_relu"} <= before


def test_a_transformer_can_get_pairs_on_linear_inputs_alone(encoder, rows, out):
    manifest = quantize(encoder, out, rows, Policy(output_pairs="none"))
    names = ("project", "query", "key", "value", "out", "up", "down")
    assert quantized_edges(out) == {(name, "x") for name in names}
    assert len(ops_of(out, "quantize")) == 5  # The three projections share one.
    assert manifest.results["int8_share"] == 1


def test_a_transformer_written_with_convs_keeps_its_residual_stream(tmp_path, out):
    w = models.Weights()

    def build(x):
        x = w.conv(x, 96, "patches")
        for name in ("first", "second"):
            h = w.conv(mb.layer_norm(x=x, axes=[1]), 96, name, 1)
            x = mb.add(x=x, y=h)
        return x

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 3, 4, 4)})
    data = models.write_arrays(tmp_path / "x.npz", (1, 3, 4, 4))
    quantize(source, out, data, Policy(min_cosine=0.9))
    readers = ("patches", "first", "first_restored", "second")
    assert quantized_edges(out) == {(name, "x") for name in readers}


def test_integer_adds_and_infinite_masks_do_not_stop_apples_placement(
    encoder, bundle, rows, tmp_path
):
    for source, loose in ((encoder, {"min_cosine": -1}), (bundle, {"max_kl": 1e6})):
        policy = Policy(recipe="coremltools", **loose)
        output = tmp_path / source.name
        quantize(source, output, rows, policy)
        types = open_package(output).function().types
        assert {types[op.input("input")].dtype for op in ops_of(output, "quantize")} == {"fp16"}


def test_a_tied_table_is_stored_once_and_a_rotary_table_is_not_touched(bundle, rows, tmp_path):
    manifest = quantize(bundle, tmp_path / "out", rows)
    function = open_package(tmp_path / "out").function()
    assert [op.type for op in function.block.ops if "table" in op.reads()] == ["gather", "linear"]
    assert parts(tmp_path / "out", "table")[1]["scale"].shape == (models.VOCAB, 1)
    assert function.constants["rotary"].type.dtype == "fp16"
    assert "rotary" in {entry["name"] for entry in manifest.results["float16"]}
    for op_type in ("read_state", "write_state"):
        assert len(ops_of(tmp_path / "out", op_type)) == len(ops_of(bundle, op_type))


def test_embeddings_can_be_per_row(encoder, out):
    quantize(encoder, out, policy=Policy(recipe="weights-only", embeddings="per-row"))
    table = parts(out, "table")[1]
    assert (table["quantized_data"].dtype, table["scale"].shape) == (np.int8, (models.VOCAB,))


@pytest.mark.parametrize(
    ("side", "transposed", "axis"),
    [("y", False, 1), ("y", True, 0), ("x", False, 0), ("x", True, 1)],
)
def test_matmul_weights_are_scaled_per_output_channel(tmp_path, out, side, transposed, axis):
    weight = models.Weights().normal(64, 64)
    np.moveaxis(weight, axis, 0)[5] *= 300
    np.moveaxis(weight, axis, 0)[6] = 0

    def build(x):
        operands = {"x": x, "y": x, side: mb.const(val=weight, name="weight")}
        return mb.matmul(**operands, **{f"transpose_{side}": transposed})

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(64, 64)})
    quantize(source, out, policy=WEIGHTS_ONLY)
    assert parts(out, "weight")[1]["axis"] == axis
    error = np.abs(Model(out).constant("weight").numpy() - weight)
    assert (error.max(1 - axis) <= np.abs(weight).max(1 - axis) / 200).all()


def test_masks_stay_exact_even_where_weights_usually_stand(tmp_path):
    w, triangle = models.Weights(), np.triu(np.ones((64, 64), HALF), 1)

    def build(x, position):
        x = mb.matmul(x=w.linear(x, 64, "y"), y=mb.const(val=triangle, name="running_sum"))
        table = mb.const(val=triangle * HALF(-65504), name="causal")
        return mb.softmax(x=mb.add(x=x, y=mb.gather(x=table, indices=position)))

    inputs = {"x": models.floats(1, 64), "position": mb.TensorSpec((1,), models.types.int32)}
    plan = preview(models.save(tmp_path / "in.mlpackage", build, inputs))
    assert [entry["name"] for entry in plan["float16"]] == ["running_sum", "causal"]


def test_a_table_with_outliers_gets_a_grid_for_each_row(tmp_path, out):
    source = models.encoder(tmp_path / "in.mlpackage", pad_value=200)
    table = open_package(source).function().constants["table"].array()
    for embeddings, exact in (("auto", True), ("per-tensor", False)):
        quantize(source, out, policy=Policy("weights-only", embeddings=embeddings), force=True)
        assert (np.abs(Model(out).constant("table").numpy() - table)[1:].max() < 0.02) == exact


@pytest.mark.parametrize("recipe", ["weights-only", "smooth"])
def test_values_at_the_float16_maximum_stay_finite(tmp_path, out, recipe):
    w = models.Weights()
    weight, table = w.normal(64, 64, scale=1000), w.normal(64, 64, scale=1000)
    weight[3, 5], table[0] = 65504, 65504
    table = np.abs(table)

    def build(x):
        row = mb.gather(x=mb.const(val=table, name="table"), indices=mb.reduce_argmax(x=x, axis=1))
        return mb.linear(x=x, weight=weight, name="y"), row

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 64)})
    np.savez(data := tmp_path / "x.npz", x=w.normal(40, 1, 64, scale=0.01))
    manifest = quantize(source, out, data, Policy(recipe, embeddings="per-tensor", min_cosine=0.99))
    assert manifest.results["fidelity"]["outputs"]["y"]["cosine"] > 0.998
    assert Model(out).constant("table").max() == pytest.approx(65504, rel=0.002)


@pytest.mark.parametrize("target", [ct.target.iOS15, ct.target.iOS16])
def test_an_upgrade_keeps_the_meaning_of_negative_indices(tmp_path, out, target):
    w = models.Weights()

    def build(x, at):
        y = w.linear(x, 64, "y")
        first, grid = (
            mb.slice_by_size(x=y, begin=[0, 0], size=[1, 64]),
            mb.reshape(x=at, shape=[1, 1]),
        )
        across, pair = mb.tile(x=grid, reps=[1, 64]), mb.tile(x=grid, reps=[1, 2])
        return (
            mb.gather(x=y, indices=at, axis=-1),
            mb.gather(x=y, indices=[-2]),
            mb.gather_along_axis(x=y, indices=across),
            mb.gather_nd(x=y, indices=pair),
            mb.scatter(data=y, indices=at, updates=first),
            mb.scatter_along_axis(data=y, indices=across, updates=first),
            mb.scatter_nd(data=y, indices=grid, updates=first),
        )

    inputs = {"x": models.floats(4, 64), "at": mb.TensorSpec((1,), models.types.int32)}
    source = models.save(tmp_path / "in.mlpackage", build, inputs, target)
    x = w.normal(8, 4, 64, scale=1)
    np.savez(data := tmp_path / "x.npz", x=x, at=np.ones((8, 1), np.int32))
    quantize(source, out, data, Policy("minmax"), verify=False)
    assert apple_program(out).functions["main"].opset_version == ct.target.iOS17
    before, after = (
        Model(path).predict({"x": x[0], "at": np.array([-1], np.int32)}) for path in (source, out)
    )
    for name, expected in before.items():
        np.testing.assert_allclose(after[name], expected, atol=0.1)


def test_the_threshold_is_2048_elements(tmp_path):
    w = models.Weights()

    def build(x):
        return w.linear(w.linear(x, 32, "large"), 63, "small")

    plan = preview(models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 64)}))
    assert (plan["int8_weights"], plan["int8_inputs"]) == (1, 1)
    assert [entry["name"] for entry in plan["float16"]] == ["small_weight", "small"]


def test_skipped_ops_keep_their_weights_and_inputs(encoder, rows, out):
    manifest = quantize(encoder, out, rows, Policy(skip=("k?y", "up", "gather")))
    before, after = (open_package(path).function().constants for path in (encoder, out))
    for name in ("key_weight", "up_weight", "table"):
        np.testing.assert_array_equal(before[name].array(), after[name].array())
    assert {name.removesuffix("_restored") for name, _ in quantized_edges(out)} == {
        "project",
        "query",
        "value",
        "out",
        "down",
    }
    assert manifest.results["int8_share"] == pytest.approx(6 / 9)


def test_functions_that_share_weights_still_share_them(tmp_path, out):
    w = models.Weights()
    source = models.save(
        tmp_path / "in.mlpackage",
        lambda x: w.linear(x, 256, "y"),
        {"x": models.floats(1, 256)},
        ct.target.iOS18,
    )
    descriptor = ct.utils.MultiFunctionDescriptor()
    for name in ("first", "second"):
        descriptor.add_function(str(source), "main", name)
    descriptor.default_function_name = "first"
    ct.utils.save_multifunction(descriptor, str(both := tmp_path / "both.mlpackage"))

    data = models.write_arrays(tmp_path / "x.npz", (1, 256))
    manifest = quantize(both, out, data, function="second")
    assert manifest.output.bytes < 1.1 * 256 * 256
    inputs = {"x": w.normal(1, 256, scale=1)}
    for name, pairs in (("first", 0), ("second", 1)):
        ops = open_package(out).function(name).block.ops
        assert sum(op.type == "quantize" for op in ops) == pairs
        assert (
            cosine(models.predict(source, inputs), models.predict(out, inputs, function=name))
            > 0.999
        )


def test_ops_inside_a_branch_keep_their_weights(tmp_path, out):
    w = models.Weights()

    def build(x):
        x = w.linear(x, 64, "outer")
        positive = mb.greater(x=mb.reduce_sum(x=x), y=HALF(0))
        return mb.cond(
            pred=positive, _true_fn=lambda: w.linear(x, 64, "inner"), _false_fn=lambda: mb.relu(x=x)
        )

    source = models.save(tmp_path / "in.mlpackage", build, {"x": models.floats(1, 64)})
    manifest = quantize(source, out, models.write_arrays(tmp_path / "x.npz", (1, 64), 40))
    assert manifest.results["int8_share"] == 0.5
    assert "inner" in {entry["name"] for entry in manifest.results["float16"]}


@pytest.mark.skipif(sys.platform != "darwin", reason="Apple's runtime exists only on macOS")
@pytest.mark.parametrize("model", ["encoder", "bundle"])
def test_apples_runtime_agrees_with_the_simulation(request, rows, tmp_path, model):
    source = request.getfixturevalue(model)
    quantize(source, output := tmp_path / source.name, rows)
    row = models.token_rows(1, seed=7)[0]
    assert (
        cosine(run_row(load(output), row), run_row(load(output, backend="coreml"), row)).min()
        > 0.99
    )
