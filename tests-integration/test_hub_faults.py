"""Hub ids against a stand-in Hub on loopback: gated, mistyped, and gone with a warm cache."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from shell import ENCODER, LLAMA, attempt, errors, sh_json

COMMIT = "0123456789abcdef0123456789abcdef01234567"
MODELS = {"tiny/llama": LLAMA, "tiny/encoder": ENCODER}
READERS = {
    "calib-data build notes.txt -o out.jsonl --tokenizer": "tiny/llama",
    "ckpt-prune prune --layers 2 -o out": "tiny/llama",
    "torchao-ckpt quantize -o out": "tiny/llama",
    "coreml-export-llm export --context 32 --no-verify -o out": "tiny/llama",
    "coreml-w8a8 convert --no-verify -o out.mlpackage": "tiny/encoder",
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        name, action = "/".join(parts[:2]), parts[2:3]
        if name not in MODELS:
            code = "GatedRepo" if name == "tiny/gated" else "RepoNotFound"
            return self.answer(401 if code == "GatedRepo" else 404, b"{}", {"X-Error-Code": code})
        folder = self.server.world / MODELS[name]
        files = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in folder.rglob("*")
            if path.is_file()
        }
        ids = {
            file: hashlib.sha1(b"blob %d\0%b" % (len(d), d)).hexdigest()
            for file, d in files.items()
        }
        if action == ["resolve"]:
            file = "/".join(parts[4:])
            if file not in files:
                return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            return self.answer(200, files[file], {"ETag": f'"{ids[file]}"'})
        if action == ["tree"]:
            body = [
                {"type": "file", "path": f, "size": len(files[f]), "oid": ids[f]} for f in files
            ]
        else:
            body = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
        return self.answer(200, json.dumps(body).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (
            headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        ).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(world, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.world = world
    server.env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": tmp_path / "home",
        "HF_HUB_CACHE": tmp_path / "home/hub",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_TOKEN": "",
        "NO_PROXY": "127.0.0.1",
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        yield server
        server.shutdown()


@pytest.mark.parametrize("command", READERS)
def test_hub_faults(command, world, hub):
    for name, cause in (("tiny/gated", "is gated"), ("tiny/lama", "check the spelling")):
        (message,) = errors(attempt(f"{command} {name}", world, **hub.env))
        assert name in message and cause in message
    assert list(world.glob("*out*")) == []

    online = sh_json(f"{command} {READERS[command]}", world, **hub.env)
    sources = [(item.get("hub_id"), item.get("revision")) for item in online["inputs"]]
    assert (READERS[command], COMMIT) in sources

    # From here on the server hangs up on every request, as a broken network would.
    hub.verify_request = lambda request, address: False
    assert sh_json(f"{command} {READERS[command]} --force", world, **hub.env) == online


def test_no_network_and_a_cold_cache(world, hub):
    hub.verify_request = lambda request, address: False
    (message,) = errors(attempt("ckpt-prune measure tiny/llama", world, **hub.env))
    assert "cannot be reached" in message
