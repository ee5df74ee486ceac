"""A bundle's zip: its size, its readers, and its limit."""

import shutil
import subprocess
import zipfile
import zlib

import numpy as np
import pytest

from coreml_export_llm.bundle.archive import write_zip

RANDOM = np.random.default_rng(0)
COARSE = np.rint(RANDOM.normal(0, 4, 2**19)).astype(np.int8)


def zipped(folder, weights):
    (folder / "b/weights").mkdir(parents=True)
    weights.tofile(folder / "b/weights/weight.bin")
    write_zip(folder / "b", folder / "b.zip")
    with zipfile.ZipFile(folder / "b.zip") as archive:
        assert archive.read("weights/weight.bin") == weights.tobytes()
        return archive.getinfo("weights/weight.bin").compress_size


def test_weights_come_close_to_their_entropy(tmp_path):
    """This fails if zipfile stops using the compressor that it is given."""
    shares = np.unique(COARSE, return_counts=True)[1] / COARSE.size
    entropy = -(shares * np.log2(shares)).sum() * COARSE.size / 8
    assert zipped(tmp_path, COARSE) < 1.015 * entropy < 0.95 * len(zlib.compress(COARSE))


def test_weights_that_cannot_shrink_do_not_grow(tmp_path):
    assert zipped(tmp_path, RANDOM.integers(0, 256, 2**19, np.uint8)) < 1.0005 * 2**19


@pytest.mark.parametrize("tool", [("unzip", "-q", "b.zip"), ("ditto", "-xk", "b.zip", ".")])
def test_other_tools_unzip_it(tool, tmp_path):
    if not shutil.which(tool[0]):
        pytest.skip(f"{tool[0]} is not installed")
    zipped(tmp_path, COARSE)
    subprocess.run(tool, cwd=tmp_path, check=True)
    assert (tmp_path / "weights/weight.bin").read_bytes() == COARSE.tobytes()
