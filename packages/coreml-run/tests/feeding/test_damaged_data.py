"""Damaged data gives what its own library reads, or one of our errors. Sound data is read."""

import io
import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from run_fuzzing import JSON, SETTINGS, damaged
from run_packages import WIDTH, classifier, dense, encoder

from coreml_run import read_samples
from manifest_common import Row, ToolError

X = np.arange(2 * WIDTH, dtype=np.float16).reshape(2, WIDTH)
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
        """The samples, or None for a refusal."""
        (folder / name).write_bytes(content)
        try:
            return list(read_samples(folder / name, packages[package]))
        except ToolError:
            return None

    return read


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def held(name, content):
    """The values in a file, by a reader that is not ours."""
    if name.endswith(".jsonl"):
        records = [
            json.loads(line)
            for line in content.decode(errors="replace").split("\n")
            if line.strip()
        ]
        return [record.get("x", record.get("input_ids")) for record in records]
    if name.endswith((".npy", ".npz")):
        loaded = np.load(io.BytesIO(content))
        return [loaded["x"] if name.endswith(".npz") else loaded]
    return [Image.open(io.BytesIO(content)).convert("RGB")]


def assert_holds(samples, values):
    given = [s.input_ids if isinstance(s, Row) else next(iter(s.values())) for s in samples]
    found, expected = (np.concatenate([np.ravel(v) for v in side]) for side in (given, values))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", FILES)
def test_sound_bytes(read, name):
    package, save = FILES[name]
    assert_holds(read(package, name, saved(save)), held(name, saved(save)))


@SETTINGS
@given(data=st.data())
@pytest.mark.parametrize("name", FILES)
@pytest.mark.filterwarnings("ignore")  # the libraries' own, about what they could still read
def test_damaged_bytes(read, name, data):
    package, save = FILES[name]
    content = data.draw(damaged(saved(save)))
    if (samples := read(package, name, content)) is None:
        assert content != saved(save)
    elif package == "classifier" and held(name, content)[0].size != PICTURE.size:
        assert [sample["image"].size for sample in samples] == [PICTURE.size]
    else:
        assert_holds(samples, held(name, content))


@SETTINGS
@given(value=JSON)
@example(value=1)
def test_any_json_as_an_input(read, value):
    for package, name in (("dense", "x"), ("encoder", "input_ids"), ("classifier", "image")):
        assert read(package, "any.jsonl", json.dumps(value).encode()) is None
        for given_value in (value, [value] * WIDTH):
            samples = read(package, "any.jsonl", json.dumps({name: given_value}).encode())
            if samples is None:
                assert package == "classifier" or repr(given_value) != repr([1] * WIDTH)
            elif package != "classifier":
                assert_holds(samples, [given_value])


@SETTINGS
@given(
    array=arrays.arrays(
        arrays.scalar_dtypes(),
        st.lists(st.sampled_from([0, 1, 3, 8, WIDTH]), max_size=4).map(tuple),
    )
)
@example(array=X)
def test_any_array_as_an_input(read, array):
    for package in ("dense", "encoder", "classifier"):
        samples = read(package, "any.npy", saved(lambda file: np.save(file, array)))
        if samples is None:
            assert package != "dense" or array is not X
        elif package == "classifier":
            assert {sample["image"].size for sample in samples} == {PICTURE.size}
        else:
            assert array.dtype.kind in "biuf"
            assert_holds(samples, [array])
