"""Against a stand-in for the Hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from common_samples import write_weights
from huggingface_hub import constants

from ckpt_run.model.opening import open_headers
from manifest_common import ToolError, open_checkpoint
from manifest_common.disk.hashing import list_files
from manifest_common.model.layout import INDEX

REPO, COMMIT = "org/model", "ab" * 20


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        files = {name: (hub.folder / name).read_bytes() for name in list_files(hub.folder)}
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in files.items()
            ]
            return 200, json.dumps(tree).encode(), {}
        if path.startswith("/api/"):
            return 200, json.dumps({"id": REPO, "sha": COMMIT}).encode(), {}
        data = files[name := path.partition(f"{COMMIT}/")[2]]
        if "Range" in self.headers:
            return (
                hub.refusals.pop()
                if hub.refusals
                else (206, data, {"Content-Range": f"bytes 0-{len(data) - 1}/{len(data)}"})
            )
        if self.command == "GET" and not name.endswith(".json"):
            hub.downloads.add(name)
        return 200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}

    def do_GET(self):
        status, body, headers = self.answer()
        self.send_response_only(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.downloads, server.refusals = tmp_path / "served", set(), []
    write_weights(server.folder / "model.safetensors", "a", "b")
    (server.folder / "config.json").write_text("{}")
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def stale_index(folder):
    write_weights(folder / "model-00001-of-00002.safetensors", "old")
    shards = {"old": "model-00001-of-00002.safetensors", "gone": "model-00002-of-00002.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    return {"model.safetensors"}


def subfolders(folder):
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    write_weights(folder / "step-100/model.safetensors", "old")
    write_weights(folder / "1_old/deeper/model.safetensors", "old")
    return {"weights.safetensors"}


def named_in_the_config(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    write_weights(folder / "model.safetensors", "old")
    (folder / "config.json").write_text('{"transformers_weights": "tuned.safetensors"}')
    return {"tuned.safetensors"}


def head_and_module(folder):
    write_weights(folder / "backup.safetensors", "a", "b")
    write_weights(folder / "head.safetensors", "score")
    write_weights(folder / "dense/model.safetensors", "linear")
    (folder / "modules.json").write_text('[{"type": "Dense", "path": "dense"}]')
    return {"model.safetensors", "head.safetensors", "dense/model.safetensors"}


@pytest.mark.parametrize("arrange", [stale_index, subfolders, named_in_the_config, head_and_module])
def test_the_same_files_count_on_the_hub_as_on_disk(hub, arrange):
    needed = arrange(hub.folder)
    assert list(open_headers(REPO).tensors) == ["a", "b"]
    assert hub.downloads <= {"dense/model.safetensors"}
    assert open_checkpoint(REPO).describe().sha256 == open_checkpoint(hub.folder).describe().sha256
    assert hub.downloads == needed


def test_an_adapter_is_refused_before_any_download(hub):
    write_weights(hub.folder / "adapter_model.safetensors", "q.lora_A.weight")
    with pytest.raises(ToolError, match="adapter"):
        open_checkpoint(REPO)
    assert not hub.downloads


def test_a_busy_hub_is_asked_again_and_never_for_the_weights(hub):
    hub.refusals = [(status, b"", {"Retry-After": 0}) for status in (429, 503)]
    assert list(open_headers(REPO).tensors) == ["a", "b"]
    for refusals in ([(429, b"", {"Retry-After": 0})] * 9, [(429, b"", {"Retry-After": 3600})]):
        hub.refusals = refusals
        with pytest.raises(ToolError, match="rate limit"):
            open_headers(REPO)
    assert not hub.downloads
