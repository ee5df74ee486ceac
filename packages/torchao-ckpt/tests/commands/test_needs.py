"""The room that `quantize` says it needs, against what it takes."""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from ckpt_models import save_tiny, save_tokenizer
from torchao_models import run

from ckpt_run.running.spool import Spool
from ckpt_run.running.tensor_files import TensorWriter
from torchao_ckpt.commands.preparing import Job

JOBS = {
    "int8": [],
    "calibrated": ["--type", "int4-weight-only", "--samples", 2, "--calib", "ROWS"],
    "one width": ["--type", "palette", "--bits", 6, "--samples", 2],
    "many rows": ["--type", "palette", "--max-bytes", "1GB", "--samples", 24, "--calib", "ROWS"],
}


@pytest.fixture(params=JOBS)
def command(request, rows, tmp_path):
    source = save_tokenizer(save_tiny(tmp_path / "source", num_hidden_layers=3))
    return ["quantize", source, *(rows if arg == "ROWS" else arg for arg in JOBS[request.param])]


def test_the_stated_disk_bounds_the_files_and_scratch_has_no_name(
    command, tmp_path, capsys, monkeypatch
):
    needs = run(capsys, *command, "--dry-run")[1]["needs"]
    folder, opened, peaks, names = tmp_path / "results", [], [], set()
    make = tempfile.TemporaryFile

    def watched(dir=None):
        file = make(dir=dir)
        if dir == folder:
            opened.append(file)
        return file

    def and_measure(method):
        def measured(*args):
            result = method(*args)
            files = [path for path in folder.rglob("*") if path.is_file()]
            names.update(path.name for path in files)
            scratch = [file for file in opened if not file.closed]
            for file in scratch:
                file.flush()
            sizes = [os.fstat(file.fileno()).st_size for file in scratch]
            peaks.append(sum(sizes) + sum(map(os.path.getsize, files)))
            return result

        return measured

    monkeypatch.setattr(tempfile, "TemporaryFile", watched)
    monkeypatch.setattr(Spool, "append", and_measure(Spool.append))
    monkeypatch.setattr(TensorWriter, "finish", and_measure(TensorWriter.finish))
    assert run(capsys, *command, "-o", folder / "out")[0] == 0
    assert max(peaks) <= needs["disk_bytes"] < 2 * max(peaks)
    assert names == {"lock", *(path.name for path in Path(folder, "out").iterdir())}


@pytest.mark.parametrize("short_of", ["disk", "memory"])
def test_too_little_room_is_said_before_the_work(short_of, command, tmp_path, capsys, monkeypatch):
    needs = run(capsys, *command, "--dry-run")[1]["needs"]
    if short_of == "disk":
        free = needs["disk_bytes"] + needs["temporary_bytes"] - 1
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    else:
        free = needs["memory_bytes"] - 1
        monkeypatch.setattr("ckpt_run.resources.available_memory", lambda: free)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delattr(Job, "write")
    code, _, message = run(capsys, *command, "-o", tmp_path / "out")
    assert code == 1 and short_of in message and "needed" in message
