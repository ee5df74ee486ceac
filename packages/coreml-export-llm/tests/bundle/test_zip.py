"""A bundle's zip: its size, its readers, and its limit."""

import shutil
import subprocess
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from export_compiler import pretend_mac
from export_tiers import coarse

from coreml_export_llm.bundle.archive import write_zip
from manifest_common import verify

QUICK = ("--context", 64, "--no-verify")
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


def test_a_zip_past_the_size_that_the_checkpoint_was_made_for_fails(run):
    coarse(Path("m"), max_download=2000)
    for interface, remedy in (("stateful", "--context 64"), ("anemll", "--target neural-engine")):
        done = run("export", "m", "-o", interface, *QUICK, "--zip", "--interface", interface)
        assert done.code == 3 and "zip_bytes" in done.err and remedy in done.err
        assert not list(Path().glob("*.zip"))
    made = run("export", "m", "-o", "b", *QUICK, "--max-download", "1MB").json
    size = Path("b.zip").stat().st_size
    assert made["checks"] == [{"name": "zip_bytes", "value": size, "limit": 10**6, "passed": True}]
    done = run("export", "m", "-o", "half", *QUICK, "--zip", "--weights", "fp16")
    assert done.code == 0 and "--max-download does not hold" in done.err


def test_compiling_keeps_the_limit(run, monkeypatch):
    coarse(Path("m"), max_download=2000)
    assert run("export", "m", "-o", "over", *QUICK).code == 0
    assert run("export", "m", "-o", "within", *QUICK, "--max-download", "1MB").code == 0
    pretend_mac(monkeypatch)
    run("compile", "over", "--zip").refused("--max-download is 2,000", code=3)
    assert not Path("over.zip").exists() and not list(Path("over").glob("*.mlmodelc"))
    (check,) = run("compile", "within").json["checks"]
    assert check["value"] == Path("within.zip").stat().st_size
    verify("within.zip")
