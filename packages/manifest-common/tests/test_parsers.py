"""Whatever a file holds, a parser gives a result that can be used, or a `ToolError`."""

import copy
import io
import json
import os
from contextlib import contextmanager
from pathlib import Path

from common_samples import entry, safetensors_bytes
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ckpt_run.model import facts
from manifest_common import Manifest, Row, ToolError
from manifest_common.artifacts.rows import Rows
from manifest_common.manifest import Input
from manifest_common.model.config import check_config
from manifest_common.model.headers import header_length, parse_header
from manifest_common.terminal import console

# FUZZ_EXAMPLES=20000 makes this a longer search, with new inputs each time.
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
seeded = settings(
    derandomize=not EXAMPLES, database=None, deadline=None, max_examples=EXAMPLES or 100
)
edges = st.sampled_from([0, -1, 2**31, 2**63, 10**400, "", "\0", "\ud800", "..", "roberta"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | edges,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def mutated(draw, valid):
    """`valid`, with a value or two at any depth replaced or removed."""
    document = copy.deepcopy(valid)
    for _ in range(draw(st.integers(1, 2))):
        found = list(places(document))
        parent, key = found[draw(st.integers(0, len(found) - 1))]
        if draw(st.integers(0, 5)):
            parent[key] = draw(values)
        else:
            del parent[key]
    return document


@contextmanager
def refusable(is_damaged):
    """A parser that refused everything would otherwise pass."""
    try:
        yield
    except ToolError:
        if not is_damaged:
            raise


HEADER = {"__metadata__": {"k": "v"}, "a": entry(0, 8, "F16", [2, 2]), "b": entry(8, 12)}
TEXT = {"model_type": "roberta", "num_hidden_layers": 2, "vocab_size": 9, "pad_token_id": 1}
CONFIG = {"architectures": ["A"], "text_config": TEXT | {"max_position_embeddings": 514}} | TEXT
FIGURES = {"kl": 0.1, "top1": 0.9, "stderr": 0.01, "tokens": 9}
TOTAL = FIGURES | {"against": {"path": "m"}, "worst": "a", "kinds": {"a": FIGURES, "b": {"kl": 0}}}
STEP = {
    "schema": 1,
    "tool": {"name": "t", "version": "1"},
    "kind": "checkpoint",
    "output": {"path": "out", "bytes": 1, "sha256": "a", "weights_sha256": "b"},
    "results": {"total": TOTAL, "tokenizer": {"fingerprint": "f"}},
    "checks": [{"name": "kl", "value": 0.1, "limit": 1, "passed": True}],
}
EARLIER = {"role": "model", "path": "m", "unsure": True, "manifest": STEP}
MANIFEST = json.loads(json.dumps(STEP | {"inputs": [EARLIER]}))
ROW = {"input_ids": [3, 4], "attention_mask": [1, 0], "token_type_ids": [0, 1]}


@seeded
@given(mutated(HEADER))
@example(HEADER)
def test_headers(header):
    data = safetensors_bytes(header, bytes(12))
    with refusable(header is not HEADER):
        end = 8 + header_length(data[:64], len(data), Path("x"))
        tensors = parse_header(data[8:end], len(data), Path("x")).tensors.values()
        assert sum(tensor.nbytes for tensor in tensors) == 12
        assert all(end <= tensor.offset <= len(data) - tensor.nbytes for tensor in tensors)


@seeded
@given(mutated(CONFIG))
@example(CONFIG)
def test_configs(config):
    with refusable(config is not CONFIG):
        check_config(config, "config.json")
        if config.keys() & {"model_type", "architectures"}:
            assert 0 <= (facts.depth(config) or 0) <= 1024
            assert (facts.vocabulary(config) or 0) <= 2**24
            assert all(isinstance(name, str) for name in config.get("architectures") or ())
        assert (facts.positions(config) or 0) <= 2**25


@seeded
@given(mutated(MANIFEST))
@example(MANIFEST)
def test_manifests(data):
    base = Path("/some/folder")
    try:
        manifest = Manifest.from_json(data, base, "m")
    except ToolError:
        assert data is not MANIFEST
        return
    written = json.loads(json.dumps(manifest.to_json(base), allow_nan=False))
    assert Manifest.from_json(written, base, "m").to_json(base) == written
    for step in (manifest, *(item.manifest for _, item in manifest.lineage() if item.manifest)):
        assert console.format_total(step.results.get("total")).isprintable()
        assert all(map(console.format_check, step.checks))


@seeded
@given(mutated(ROW), st.binary(max_size=3), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
@example(ROW, b"", "utf-8")
def test_rows(record, tail, encoding):
    data = f"{json.dumps(ROW)}\n{json.dumps(record)}\n".encode(encoding) + tail
    try:
        rows = Rows(io.BytesIO(data), "rows", Input("rows"))
    except ToolError:
        assert record is not ROW
        return
    assert rows[1].input_ids == record["input_ids"] and rows[0] == Row(**ROW)
    for row in rows:
        assert len(row.input_ids) == len(row.attention_mask) and row.unpadded().input_ids
        assert all(type(n) is int and 0 <= n < 2**31 for n in row.input_ids)
