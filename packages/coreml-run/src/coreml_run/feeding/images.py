"""Turning image files and pixel arrays into what an image input takes."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from coreml_run.engine.features import IMAGE_MODES
from coreml_run.mlpackage.graph import Array, Feature
from coreml_run.mlpackage.layout import require_content
from manifest_common.errors import InputError

SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
UNREADABLE = (".heic", ".heif")
RESIZING = ("crop", "stretch", "none")
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")


def read_image(path: Path, feature: Feature, resize: str) -> Image.Image:
    """An image file, upright, in the input's colour space and at a size that it takes."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a very long name)
        raise InputError(f"the image {path} does not exist")
    require_content(path, "image")
    if path.suffix.lower() in UNREADABLE:
        raise InputError(f"{path} is a HEIF image, which Pillow cannot read; convert it to JPEG")
    try:
        with Image.open(path, formats=_FORMATS) as opened:
            image = ImageOps.exif_transpose(opened)
            return _fit(image, feature, resize)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path} as an image: {error}") from error


def from_pixels(array: Array, feature: Feature, resize: str) -> Image.Image:
    """Pixels from 0 to 255, laid out as HW, HWC or CHW, with or without a batch axis of 1."""
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array
    if pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[-1] == 1:
        pixels = pixels[..., 0]
    if not pixels.size or not (pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))):
        raise InputError(f"input {feature.name!r} is an image, not the shape {list(array.shape)}")
    if feature.color == "GRAYSCALE_FLOAT16" and pixels.ndim == 2:
        return _fit(Image.fromarray(pixels.astype(np.float32)), feature, resize)
    if pixels.min() < 0 or pixels.max() > 255 or not np.array_equal(pixels, np.rint(pixels)):
        raise InputError(
            f"input {feature.name!r} is an image: give whole pixel values from 0 to 255, "
            "since the package scales them itself"
        )
    return _fit(Image.fromarray(pixels.astype(np.uint8)), feature, resize)


def _fit(image: Image.Image, feature: Feature, resize: str) -> Image.Image:
    mode = IMAGE_MODES.get(feature.color or "", "RGB")
    if image.mode[0] in "IF" and mode != "F":
        # Pillow would clip deep samples to 255 instead of scaling them.
        samples = np.asarray(image)
        if image.mode == "F" or samples.min() < 0 or samples.max() > 65535:
            raise ValueError("its 32-bit samples have no known range; save it with 8 or 16 bits")
        deep = image.mode != "I" or samples.max() > 255
        image = Image.fromarray((samples >> 8 * deep).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    image = image.convert(mode)
    if resize == "none" or feature.accepts((image.height, image.width)):
        return image
    height, width = feature.shape
    if resize == "stretch":
        return image.resize((width, height), Image.Resampling.BILINEAR)
    return ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
