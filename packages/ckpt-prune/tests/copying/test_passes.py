"""The copy and the hash of the input, and what they leave in the page cache."""

import os

import pytest
from prune_files import contents, write_checkpoint

from ckpt_prune import Selection, prune
from ckpt_prune.commands import pruning
from ckpt_prune.copying import passes
from manifest_common import ToolError, open_checkpoint


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "CHUNK_BYTES", 50)
    return open_checkpoint(write_checkpoint(tmp_path / "in", shard_bytes=2500))


@pytest.fixture
def released(monkeypatch):
    calls = []
    monkeypatch.setattr(passes, "release", lambda file, *span: calls.append((file.name, *span)))
    return calls


def covered(spans):
    return {(file, at) for file, start, length in spans for at in range(start, start + length)}


def bytes_of(tensors):
    return covered((tensor.file, tensor.offset, tensor.nbytes) for tensor in tensors)


def test_the_hash_is_that_of_the_whole_files(checkpoint, released):
    assert passes.Reader(checkpoint, [], streaming=False).describe() == checkpoint.describe()
    assert released == []


def test_a_tensor_stays_cached_until_both_passes_have_read_it(checkpoint, released):
    early, late, *dropped = checkpoint.tensors.values()
    reader = passes.Reader(checkpoint, [early, late], streaming=True)
    assert sum(map(len, reader.chunks(early))) == early.nbytes
    assert released == []
    reader.describe()
    assert covered(released) == bytes_of([early, *dropped])
    list(reader.chunks(late))
    assert covered(released) == bytes_of(checkpoint.tensors.values())


def test_neighbours_are_released_as_one_range(checkpoint, released):
    passes.Reader(checkpoint, [], streaming=True).describe()
    first_file = next(iter(checkpoint.headers.values())).tensors.values()
    assert len(first_file) > 1
    assert covered([released[len(first_file) - 1]]) == bytes_of(first_file)


def test_streaming_writes_the_same_bytes(checkpoint, tmp_path, monkeypatch):
    prune(tmp_path / "in", tmp_path / "out", Selection(layers=4))
    expected = contents(tmp_path)
    monkeypatch.setattr(pruning, "crowds_memory", lambda nbytes: True)
    monkeypatch.setattr("ckpt_prune.copying.writer.CHUNK_BYTES", 50)
    prune(tmp_path / "in", tmp_path / "out", Selection(layers=4), force=True)
    assert contents(tmp_path) == expected


def test_only_a_large_job_streams_and_only_where_pages_can_be_dropped(monkeypatch):
    assert not passes.crowds_memory(2**20)
    assert passes.crowds_memory(2**60) == hasattr(os, "posix_fadvise")
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
    assert not passes.crowds_memory(2**60)


def test_a_file_that_shrinks_meanwhile_is_named(checkpoint):
    *_, last = checkpoint.tensors.values()
    os.truncate(last.file, last.offset + 1)
    reader = passes.Reader(checkpoint, [last], streaming=False)
    for read in (reader.describe, lambda: list(reader.chunks(last))):
        with pytest.raises(ToolError, match=f"{last.file.name} was truncated"):
            read()


def test_a_bare_file_is_not_hashed_twice(checkpoint, tmp_path, monkeypatch):
    first_file = checkpoint.source.folder / next(iter(checkpoint.headers))
    bare = open_checkpoint(first_file.rename(tmp_path / "bare.safetensors"))
    expected = bare.describe()
    monkeypatch.delattr("manifest_common.disk.hashing.hash_file")
    assert passes.Reader(bare, [], streaming=False).describe() == expected
