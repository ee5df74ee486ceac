"""Small artifacts for the tests."""

import io
import json
import sys

from manifest_common.artifacts.inputs import describe
from manifest_common.artifacts.output import Output


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - start], "data_offsets": [start, end]}


def write_weights(path, *names):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = {name: entry(4 * i, 4 * i + 4) for i, name in enumerate(names)}
    path.write_bytes(safetensors_bytes(header, bytes(4 * len(names))))
    return path


def is_thing(folder):
    return (folder / "data").is_file()


def publish_folder(path, text="new", *, sources=(), force=False, **fields):
    with Output(path, "thing", force=force, inputs=sources, folder=is_thing) as out:
        (out.staging / "data").write_text(text)
        described = [describe("model", source) for source in sources]
        return out.publish("manifest-common", inputs=described, **fields)


def publish_file(path, text="new", *, force=False, **fields):
    with Output(path, "note", force=force) as out:
        out.staging.write_text(text)
        return out.publish("manifest-common", **fields)


def pipe_in(monkeypatch, data):
    data = data if isinstance(data, bytes) else data.encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
