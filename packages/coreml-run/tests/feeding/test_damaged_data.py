"""Damaged data gives samples or one of our errors, never another exception."""

import io
import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from run_fuzzing import JSON, SETTINGS, damaged
from run_packages import WIDTH, classifier, dense, encoder

from coreml_run import read_samples
from manifest_common import ToolError

X = np.ones((2, WIDTH), np.float16)
PICTURE = Image.linear_gradient("L").resize((8, 6)).convert("RGB")
FILES = {
    "x.npy": ("dense", lambda file: np.save(file, X)),
    "x.npz": ("dense", lambda file: np.savez(file, x=X)),
    "zipped.npz": ("dense", lambda file: np.savez_compressed(file, x=X)),
    "x.jsonl": ("dense", lambda file: file.write(json.dumps({"x": [1] * WIDTH}).encode())),
    "rows.jsonl": ("encoder", lambda file: file.write(b'{"input_ids": [1, 2]}\n' * 2)),
    "x.png": ("classifier", lambda file: PICTURE.save(file, "PNG")),
    "x.jpg": ("classifier", lambda file: PICTURE.save(file, "JPEG")),
    "x.tif": ("classifier", lambda file: PICTURE.save(file, "TIFF")),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    packages = {
        f.__name__: f(folder / f"{f.__name__}.mlpackage") for f in (dense, encoder, classifier)
    }

    def read(package, name, content):
        (folder / name).write_bytes(content)
        with suppress(ToolError):
            assert list(read_samples(folder / name, packages[package]))

    return read


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


@SETTINGS
@given(data=st.data())
@pytest.mark.parametrize("name", FILES)
@pytest.mark.filterwarnings("ignore")  # the libraries' own, about what they could still read
def test_damaged_bytes(read, name, data):
    package, save = FILES[name]
    read(package, name, data.draw(damaged(saved(save))))


@SETTINGS
@given(value=JSON)
def test_any_json_as_an_input(read, value):
    for package, name in (("dense", "x"), ("encoder", "input_ids"), ("classifier", "image")):
        for record in ({name: value}, {name: [value] * WIDTH}, value):
            read(package, "any.jsonl", json.dumps(record).encode())


@SETTINGS
@given(
    array=arrays.arrays(
        arrays.scalar_dtypes(),
        st.lists(st.sampled_from([0, 1, 3, 8, WIDTH]), max_size=4).map(tuple),
    )
)
def test_any_array_as_an_input(read, array):
    for package in ("dense", "encoder", "classifier"):
        read(package, "any.npy", saved(lambda file: np.save(file, array)))
