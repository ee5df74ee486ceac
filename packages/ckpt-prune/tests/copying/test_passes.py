"""Reading tensors through a small buffer."""

import os

import pytest
from prune_files import contents, write_checkpoint

from ckpt_prune import Selection, prune
from ckpt_prune.copying import passes
from manifest_common import ToolError, open_checkpoint


@pytest.fixture
def checkpoint(tmp_path):
    return open_checkpoint(write_checkpoint(tmp_path / "in", shard_bytes=2500))


def test_a_buffer_smaller_than_a_tensor_writes_the_same_bytes(checkpoint, tmp_path, monkeypatch):
    prune(tmp_path / "in", tmp_path / "out", Selection(layers=4))
    expected = contents(tmp_path)
    monkeypatch.setattr(passes, "CHUNK_BYTES", 50)
    prune(tmp_path / "in", tmp_path / "out", Selection(layers=4), force=True)
    assert contents(tmp_path) == expected


def test_a_file_that_shrinks_meanwhile_is_named(checkpoint):
    *_, last = checkpoint.tensors.values()
    os.truncate(last.file, last.offset + 1)
    with pytest.raises(ToolError, match=f"{last.file.name} was truncated"):
        list(passes.Reader(checkpoint).chunks(last))
