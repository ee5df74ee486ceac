import shutil

import pytest
from shell import sh


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    import tiny_world

    folder = tmp_path_factory.mktemp("world")
    tiny_world.build(folder)
    return folder


@pytest.fixture(scope="session")
def prepared(pristine, tmp_path_factory):
    folder = shutil.copytree(pristine, tmp_path_factory.mktemp("prepared") / "world")
    script = """
        calib-data build notes.txt --tokenizer $M --pack --seq-len 32 --samples 8 -o calib.jsonl
        head -n 17 queries.csv > few.csv
        calib-data build few.csv --tokenizer $ENCODER --seq-len 32 -o queries.jsonl
        calib-data build few.csv --tokenizer $ENCODER -o uncut.jsonl
        torchao-ckpt quantize $M -o int8
        coreml-w8a8 convert $ENCODER --seq-len 64 -o fp16.mlpackage --no-verify
        coreml-w8a8 convert $ENCODER --seq-len 32,64 -o encoder --no-verify
    """
    sh(script, folder)
    return folder


@pytest.fixture
def world(pristine, tmp_path):
    """A fresh copy of the tiny models and the data files."""
    return shutil.copytree(pristine, tmp_path / "world")


@pytest.fixture
def stocked(prepared, tmp_path):
    """The same, with three files of rows, int8, fp16.mlpackage and encoder made."""
    return shutil.copytree(prepared, tmp_path / "wörld with spaces")
