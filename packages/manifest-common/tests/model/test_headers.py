import math
from pathlib import Path

import pytest
import safetensors
from common_samples import entry, safetensors_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt_run.model.shards import plan_shards
from manifest_common import ToolError
from manifest_common.model.headers import (
    DTYPE_BITS,
    TensorSpec,
    encode_header,
    header_length,
    parse_header,
    read_header,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
specs = st.lists(
    st.builds(
        TensorSpec,
        st.text(min_size=1, max_size=6),
        st.sampled_from(["BOOL", "U8", "F8_E4M3", "BF16", "F16", "F32", "I64"]),
        st.lists(st.integers(0, 4), max_size=3).map(tuple),
    ),
    min_size=1,
    max_size=6,
    unique_by=lambda spec: spec.name,
)


def parse(data):
    length = header_length(data[:64], len(data), Path("x"))
    return parse_header(data[8 : 8 + length], len(data), Path("x"))


def encode(tensors):
    body = b"".join(bytes([index]) * spec.nbytes for index, spec in enumerate(tensors))
    return encode_header(tensors, {"format": "pt"}) + body


@seeded
@given(specs)
def test_we_read_what_safetensors_reads(tensors):
    data = encode(tensors)
    ours = {
        t.name: (t.dtype, list(t.shape), data[t.offset : t.offset + t.nbytes])
        for t in parse(data).tensors.values()
    }
    theirs = safetensors.deserialize(data)
    assert ours == {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in theirs}


@seeded
@given(specs, st.data())
def test_a_damaged_file_is_refused_or_wholly_in_bounds(tensors, draw):
    data = bytearray(encode(tensors))
    with pytest.raises(ToolError, match="truncated"):
        parse(bytes(data[: draw.draw(st.integers(0, len(data) - 1))]))
    data[draw.draw(st.integers(0, len(data) - 1))] = draw.draw(st.sampled_from(b'019-."[{ \xff'))
    try:
        header = parse(bytes(data))
    except ToolError:
        return
    assert all(8 < t.offset <= len(data) - t.nbytes for t in header.tensors.values())


@seeded
@given(specs, st.integers(1, 200))
def test_shards_keep_every_tensor_aligned_and_within_the_size(tensors, limit):
    shards = plan_shards([[tensor] for tensor in tensors], limit).values()
    assert sorted(t.name for shard in shards for t in shard) == sorted(t.name for t in tensors)
    for shard in shards:
        assert len(shard) == 1 or sum(t.nbytes for t in shard) <= limit
        for tensor in parse(encode(shard)).tensors.values():
            assert tensor.offset % math.ceil(DTYPE_BITS[tensor.dtype] / 8) == 0


BAD = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "pickle or zip": b"PK\x03\x04" + bytes(60),
    "not a safetensors file": b"<!DOCTYPE html><html>",
    "oversized header": (2**40).to_bytes(8, "little") + b"{}",
    "truncated inside its header": (500).to_bytes(8, "little") + b"{}",
    "truncated: it has [0-9]+ of": safetensors_bytes({"a": entry(0, 8)}, bytes(4)),
    "a and b overlap": safetensors_bytes({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)),
    "gap before tensor a": safetensors_bytes({"a": entry(2, 4)}, bytes(4)),
    "stray bytes": safetensors_bytes({"a": entry(0, 4)}, bytes(9)),
    "does not match": safetensors_bytes({"a": entry(0, 4, shape=[2**40, 2**40])}, bytes(4)),
    "malformed shape": safetensors_bytes({"a": entry(0, 4, shape=[-2, -2])}, bytes(4)),
    "unknown type": safetensors_bytes({"a": entry(0, 4, "F7")}, bytes(4)),
    "twice": safetensors_bytes(b'{"a":1,"a":2}'),
    "not valid JSON": safetensors_bytes(b'{"a":'),
    "strings to strings": safetensors_bytes({"__metadata__": {"a": 1}}),
}


@pytest.mark.parametrize("message", BAD)
def test_each_fault_has_its_own_message(tmp_path, message):
    (tmp_path / "m.safetensors").write_bytes(BAD[message])
    with pytest.raises(ToolError, match=rf"m\.safetensors.*{message}"):
        read_header(tmp_path / "m.safetensors")
