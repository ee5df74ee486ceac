"""Running the installed console scripts the way a user does: in a shell, through real pipes."""

import json
import os
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TOOLS = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
QWEN = "Qwen/Qwen3.5-0.8B"


def skip_without_core_ai(script):
    if "coreml-to-coreai convert" in script and find_spec("coreai") is None:
        pytest.skip("coreai-core has no wheel for this system")


def environment(**extra):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    # Offline unless a test says otherwise, so that a wrong name cannot fetch a real model.
    names = {"M": LLAMA, "ENCODER": ENCODER, "QWEN": QWEN, "HF_HUB_OFFLINE": "1"}
    return os.environ | names | {"PATH": path} | {key: str(value) for key, value in extra.items()}


def start(script, folder, **env):
    skip_without_core_ai(script)
    return subprocess.Popen(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=folder,
        env=environment(**env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def attempt(script, folder, **env):
    return finish(start(script, folder, **env))


def sh(script, folder, **env):
    """Run a script that must succeed."""
    done = attempt(script, folder, **env)
    assert done.returncode == 0, f"{script}\nexited with {done.returncode}:\n{done.stderr}"
    return done


def sh_json(script, folder, **env):
    return json.loads(sh(script, folder, **env).stdout.splitlines()[-1])


def errors(done):
    """The `error:` lines of a failed run, which printed no data and no traceback."""
    assert done.returncode != 0
    assert done.stdout == ""
    assert "Traceback" not in done.stderr and "unexpected" not in done.stderr, done.stderr
    return [line for line in done.stderr.splitlines() if line.startswith("error: ")]


def contents(folder):
    """Every path below a folder, with the bytes of each file."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
