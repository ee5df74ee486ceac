"""Header-only reads, against a Hub that the test serves on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from prune_files import LLAMA, contents, llama_shapes, run, write_checkpoint

from ckpt_prune import Selection, measure, prune
from manifest_common.model import hub as hub_client

REPO, COMMIT = "tests/tiny", "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        files = contents(hub.folder)
        name = path.rpartition("/")[2]
        if path.startswith(f"/api/models/{REPO}/tree"):
            listing = [
                {
                    "type": "file",
                    "path": n,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for n, data in files.items()
            ]
            return self.reply(200, json.dumps(listing).encode())
        if path.startswith(f"/api/models/{REPO}"):
            info = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            return self.reply(200, json.dumps(info).encode())
        if name not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        data, wanted = files[name], self.headers.get("Range")
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if wanted and not path.startswith("/store/"):  # The Hub hands weights over to a CDN.
            return self.reply(302, b"", {"Location": f"/store/{name}"})
        if wanted and hub.ranges == "refused":
            return self.reply(416, b"")
        status = 200
        if wanted and hub.ranges == "served":
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
            status, data = 206, data[first : last + 1]
        if self.command == "GET" and name.endswith(".safetensors"):
            hub.weight_bytes.append(len(data))
        return self.reply(status, data, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None  # The client hangs up on a reply that ignores its range.
    config, shapes = LLAMA | {"vocab_size": 60_000}, llama_shapes(vocab=60_000)
    server.folder = write_checkpoint(tmp_path / "served", config, shapes, shard_bytes=1_000_000)
    server.ranges, server.weight_bytes = "served", []
    url = f"http://127.0.0.1:{server.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def cached_weights(tmp_path):
    return list((tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.parametrize("first_request", [100, hub_client.FIRST_REQUEST_BYTES])
def test_only_headers_are_fetched(hub, tmp_path, capsys, monkeypatch, first_request):
    monkeypatch.setattr(hub_client, "FIRST_REQUEST_BYTES", first_request)
    assert measure(REPO) == measure(hub.folder)
    assert 0 < sum(hub.weight_bytes) <= 2 * max(first_request, 5000)
    assert run(capsys, "validate", REPO).json["valid"]
    assert run(capsys, "prune", REPO, "--layers", 2, "--dry-run").json["kept_layers"] == [0, 1]
    assert "6 layers" in run(capsys, "prune", REPO, "--layers", 9, "-o", tmp_path / "out").error()
    assert not cached_weights(tmp_path)


@pytest.mark.parametrize("ranges", ["ignored", "refused"])
def test_falls_back_to_a_download(hub, tmp_path, capsys, ranges):
    hub.ranges = ranges
    done = run(capsys, "measure", REPO)
    assert done.json == run(capsys, "measure", hub.folder).json
    assert "downloading" in done.err and len(cached_weights(tmp_path)) == 2


def test_prune_downloads_and_then_works_offline(hub, tmp_path, monkeypatch):
    manifest = prune(REPO, tmp_path / "a", Selection(layers=2))
    local = prune(hub.folder, tmp_path / "b", Selection(layers=2))
    assert manifest.output.sha256 == local.output.sha256
    [source] = manifest.inputs
    assert (source.hub_id, source.revision, source.sha256) == (REPO, COMMIT, local.inputs[0].sha256)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prune(REPO, tmp_path / "c", Selection(layers=2)).output.sha256 == local.output.sha256


def test_damage_on_the_server_is_named(hub, capsys):
    shard = next(hub.folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "truncated" in run(capsys, "validate", REPO).error()
    shard.unlink()
    assert f"{shard.name} is missing" in run(capsys, "validate", REPO).error()
