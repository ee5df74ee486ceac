"""Inputs and outputs: shapes, defaults, images, classifiers and named functions."""

import numpy as np
import pytest
import torch
from PIL import Image
from run_packages import build, classifier, convert, ct, edited, half, ints, mb, operations

from coreml_run import InputError, Model, inspect_package


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


def add(a, b):
    return mb.add(x=a, y=b, name="y")


def flexible(path, shape):
    inputs = [ct.TensorType("x", shape)]
    return Model(
        build(path, lambda x: mb.abs(x=x, name="y"), half(*shape.symbolic_shape), inputs=inputs)
    )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": [1, 2]}, "input 'b' is missing"),
        ({"a": [1, 2], "b": [1, 2], "c": 0}, "no input 'c'; it takes a, b"),
        ({"a": [1, 2, 3], "b": [1, 2]}, r"shape \[3\], but the model takes \[2\]"),
        ({"a": [1.5, 2], "b": [1, 2]}, "int32, but holds fractions"),
        ({"a": [np.nan, 2], "b": [1, 2]}, "int32, but holds fractions"),
        ({"a": [2**31, 2], "b": [1, 2]}, "outside int32"),
        ({"a": ["1", "2"], "b": [1, 2]}, "array of numbers"),
        ({"a": [[1], [2, 3]], "b": [1, 2]}, "different lengths"),
    ],
)
def test_inputs_are_checked(path, inputs, message):
    with pytest.raises(InputError, match=message):
        Model(build(path, add, ints(2), ints(2))).predict(inputs)


@pytest.mark.parametrize(
    "value",
    [
        np.array([1.0, 2.0]),
        np.array([2, 1])[::-1],
        np.array([1, 2], ">i4"),
        np.array([1, 2], np.uint64),
        torch.tensor([1, 2], dtype=torch.bfloat16),
    ],
)
def test_any_array_of_fitting_numbers_is_taken(path, value):
    result = Model(build(path, add, ints(2), ints(2))).predict({"a": value, "b": value})["y"]
    assert (result.tolist(), result.dtype) == ([2, 4], np.int32)


def test_ranged_shapes(path):
    model = flexible(path, ct.Shape((1, ct.RangeDim(2, 4))))
    assert model.predict({"x": -np.ones((1, 4))})["y"].sum() == 4
    for size in (1, 5):
        with pytest.raises(InputError, match=r"takes \[1, 2\.\.4\]"):
            model.predict({"x": np.ones((1, size))})


def test_enumerated_shapes(path):
    model = flexible(path, ct.EnumeratedShapes([(1, 2), (1, 4)]))
    assert model.predict({"x": -np.ones((1, 4))})["y"].sum() == 4
    with pytest.raises(InputError, match=r"takes \[1, 2\] or \[1, 4\]"):
        model.predict({"x": np.ones((1, 3))})


def test_an_optional_input_takes_its_default(path):
    default = ct.TensorType("b", (2,), default_value=np.full(2, 5, np.float32))
    specs = mb.TensorSpec((2,)), mb.TensorSpec((2,))
    model = Model(convert(path, add, *specs, inputs=[ct.TensorType("a", (2,)), default]))
    assert model.predict({"a": [1, 2]})["y"].tolist() == [6, 7]
    assert model.predict({"a": [1, 2], "b": [0, 0]})["y"].tolist() == [1, 2]


def test_scalars_go_in_and_out_as_one_element(path):
    def drop_axes(spec):
        for value in (*spec.mlProgram.functions["main"].inputs, *operations(spec)[0].outputs):
            value.type.tensorType.rank = 0
            value.type.tensorType.ClearField("dimensions")

    model = Model(edited(build(path, add, half(1), half(1)), drop_axes))
    assert model.run({"a": 1, "b": [2]})["y"].shape == ()
    assert model.predict({"a": 1, "b": [2]})["y"].tolist() == [3]


@pytest.mark.parametrize(
    ("color", "labels", "winner"),
    [("RGB", ("r", "g", "b"), "r"), ("BGR", ("b", "g", "r"), "r"), ("RGB", (7, 8, 9), 7)],
)
def test_an_image_classifier(path, color, labels, winner):
    model = Model(classifier(path, color, labels))
    result = model.predict({"image": Image.new("RGB", (8, 6), (100, 0, 0))})
    assert result["classLabel"] == winner and type(result["classLabel"]) is type(winner)
    assert list(result["classLabel_probs"]) == list(labels)
    assert result["classLabel_probs"][winner] == pytest.approx(np.e**2 / (np.e**2 + 2), abs=2e-3)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (Image.new("L", (8, 6)), "mode RGB, not mode L"),
        (np.zeros((1, 3, 6, 8)), "PIL image of mode RGB, not ndarray"),
        (Image.new("RGB", (6, 8)), r"height and width \[8, 6\]"),
    ],
)
def test_images_are_checked(path, image, message):
    with pytest.raises(InputError, match=message):
        Model(classifier(path)).predict({"image": image})


@pytest.mark.parametrize(
    ("source", "target", "mode", "pixel", "expected"),
    [
        ("RGB", "RGB", "RGB", (10, 20, 200), (20, 40, 255, 255)),
        ("RGB", "BGR", "RGB", (10, 20, 200), (255, 40, 20, 255)),
        ("GRAYSCALE", "GRAYSCALE", "L", 21, 42),
        ("GRAYSCALE_FLOAT16", "GRAYSCALE_FLOAT16", "F", -0.25, -0.5),
    ],
)
def test_image_outputs(path, source, target, mode, pixel, expected):
    shape = (1, 3 if mode == "RGB" else 1, 2, 4)
    package = convert(
        path,
        lambda x: mb.mul(x=x, y=2.0, name="y"),
        mb.TensorSpec(shape),
        inputs=[ct.ImageType("x", shape, color_layout=ct.colorlayout[source])],
    )

    def as_image(spec):
        image = spec.description.output[0].type.imageType
        image.width, image.height, image.colorSpace = 4, 2, image.ColorSpace.Value(target)

    package = edited(package, as_image)
    image = Model(package).predict({"x": Image.new(mode, (4, 2), pixel)})["y"]
    assert (image.size, image.getpixel((3, 1))) == ((4, 2), expected)


def test_image_size_ranges(path):
    def widen(spec):
        sizes = spec.description.input[0].type.imageType.imageSizeRange
        sizes.heightRange.lowerBound = sizes.heightRange.upperBound = 6
        sizes.widthRange.lowerBound, sizes.widthRange.upperBound = 8, 16

    model = Model(edited(classifier(path), widen))
    assert model.predict({"image": Image.new("RGB", (16, 6), "blue")})["classLabel"] == "blue"
    with pytest.raises(InputError, match=r"\[6, 8\.\.16\]"):
        model.predict({"image": Image.new("RGB", (17, 6))})


def test_multifunction_packages(tmp_path, path):
    descriptor = ct.utils.MultiFunctionDescriptor()
    bodies = {"up": lambda x: mb.ceil(x=x, name="y"), "down": lambda x: mb.floor(x=x, name="y")}
    for name, body in bodies.items():
        part = tmp_path / f"{name}.mlpackage"
        build(part, body, half(1))
        descriptor.add_function(str(part), "main", name)
    descriptor.default_function_name = "up"
    ct.utils.save_multifunction(descriptor, str(path))
    assert Model(path).predict({"x": [1.5]})["y"] == 2
    assert Model(path, "down").predict({"x": [1.5]})["y"] == 1
    assert inspect_package(path, "down").ops == {"floor": 1}
    with pytest.raises(InputError, match="no function 'main'; it has down, up"):
        Model(path, "main")
