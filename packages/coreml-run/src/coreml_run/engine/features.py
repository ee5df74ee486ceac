"""Checking a caller's inputs against the description, and presenting outputs as Core ML does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from coreml_run.errors import PackageError
from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.graph import Array, Feature, Function
from manifest_common.errors import InputError

IMAGE_MODES = {"RGB": "RGB", "BGR": "RGB", "GRAYSCALE": "L", "GRAYSCALE_FLOAT16": "F"}
"""The Pillow mode for each colour space."""


def check_inputs(function: Function, given: Mapping[str, Any]) -> dict[str, Array]:
    """Each input as an array in the graph's layout, with defaults filled in."""
    names = ", ".join(function.inputs) or "no inputs"
    if unknown := [name for name in given if name not in function.inputs]:
        raise InputError(f"the model has no input {unknown[0]!r}; it takes {names}")
    arrays = {}
    for name, feature in function.inputs.items():
        declared = function.types[name]
        if name not in given:
            if not feature.optional:
                raise InputError(f"input {name!r} is missing; the model takes {names}")
            shape = feature.shape
            if feature.kind == "image":
                shape = (1, declared.shape[1] or 1, *shape)
            array = np.full(shape, feature.default or 0, DTYPES[declared.dtype].numpy)
        elif feature.kind == "image":
            array = _pixels(feature, given[name])
        elif feature.kind == "array":
            array = _numbers(feature, given[name])
        else:
            raise InputError(f"input {name!r} is a {feature.kind}; only arrays and images run")
        # The description has no rank 0, so it shows a scalar as one element.
        arrays[name] = array.reshape(()) if not declared.shape and array.size == 1 else array
    return arrays


def _numbers(feature: Feature, value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
        value = value.numpy()
    try:
        array = np.atleast_1d(np.asarray(value))
    except ValueError as error:
        raise InputError(f"input {feature.name!r} has rows of different lengths") from error
    if array.dtype.kind not in "biuf" or isinstance(value, Image.Image):
        raise InputError(f"input {feature.name!r} takes an array of numbers")
    if not feature.accepts(array.shape):
        raise InputError(
            f"input {feature.name!r} has the shape {list(array.shape)}, "
            f"but the model takes {feature.describe_shape()}"
        )
    if feature.dtype and feature.dtype.startswith("int") and array.size:
        limits = np.iinfo(feature.dtype)
        if array.dtype.kind == "f" and not np.array_equal(array, np.trunc(array)):
            raise InputError(f"input {feature.name!r} is {feature.dtype}, but holds fractions")
        if array.min().item() < limits.min or array.max().item() > limits.max:
            raise InputError(f"input {feature.name!r} holds values outside {feature.dtype}")
    return array


def _pixels(feature: Feature, image: Any) -> Array:
    mode = IMAGE_MODES.get(feature.color or "")
    if not isinstance(image, Image.Image) or image.mode != mode:
        found = f"mode {image.mode}" if isinstance(image, Image.Image) else type(image).__name__
        raise InputError(f"input {feature.name!r} takes a PIL image of mode {mode}, not {found}")
    if not feature.accepts((image.height, image.width)):
        raise InputError(
            f"input {feature.name!r} has the height and width {[image.height, image.width]}, "
            f"but the model takes {feature.describe_shape()}"
        )
    pixels = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1)
    if feature.color == "GRAYSCALE_FLOAT16":
        pixels = pixels.astype(np.float16)
    if feature.color == "BGR":
        pixels = pixels[::-1]
    return pixels[None]


def present_output(feature: Feature, value: Any) -> Any:
    """An output in the form that `MLModel.predict` gives it."""
    if not isinstance(value, np.ndarray):
        return value
    if feature.kind == "image":
        return _image(feature, value)
    if feature.kind in ("int64", "double", "string"):
        return value.item()
    return np.atleast_1d(value)


def _image(feature: Feature, value: Array) -> Image.Image:
    channels = 3 if feature.color in ("RGB", "BGR") else 1
    if value.ndim != 4 or value.shape[:2] != (1, channels):
        raise PackageError(
            f"output {feature.name!r} is declared an image, but has the shape {list(value.shape)}"
        )
    planes = value[0]
    if feature.color == "GRAYSCALE_FLOAT16":
        return Image.fromarray(planes[0].astype(np.float32))
    planes = np.clip(np.rint(np.nan_to_num(planes)), 0, 255).astype(np.uint8)
    if feature.color == "GRAYSCALE":
        return Image.fromarray(planes[0])
    planes = planes[::-1] if feature.color == "BGR" else planes
    # Core ML returns colour images with an opaque alpha channel.
    return Image.fromarray(planes.transpose(1, 2, 0)).convert("RGBA")
