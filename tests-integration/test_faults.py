"""Every command that writes, under every fault. The folder's name has spaces and an accent."""

import os
import shutil
import signal
import time

import pytest
from shell import ENCODER, LLAMA, ROOT, attempt, contents, errors, finish, start

HOOKS = ROOT / "tests-integration/hooks"
WRITERS = {
    "calib-data build": ("notes.txt --tokenizer $M", ".jsonl"),
    "ckpt-run sample": ("$M --samples 8 --seq-len 16", ".jsonl"),
    "ckpt-run merge": ("my-adapter", ""),
    "ckpt-prune vocab": ("$ENCODER --keep uncut.jsonl", ""),
    "ckpt-prune prune": ("$M --layers 2", ""),
    "torchao-ckpt quantize": ("$M", ""),
    "torchao-ckpt dequantize": ("int8", ""),
    "coreml-export-llm export": ("$M --context 32 --no-verify --no-compile --zip", ""),
    "coreml-w8a8 convert": ("$ENCODER --no-verify", ".mlpackage"),
    "coreml-w8a8 quantize": ("fp16.mlpackage --recipe weights-only --no-verify", ".mlpackage"),
    "coreml-to-coreai convert": ("encoder --no-verify", ""),
    "coreml-run predict": ("fp16.mlpackage --data queries.jsonl", ".npz"),
}


def paused(command, folder, gate):
    """Start a command, and return once it has written part of its output."""
    process = start(f"exec {command}", folder, PYTHONPATH=HOOKS, FAULT_GATE=gate)
    while not gate.exists():
        assert process.poll() is None, finish(process).stderr
        time.sleep(0.02)
    return process


def as_ordinary_user():
    """A command prefix under which file modes count, as they do not for root."""
    if os.geteuid():
        return ""
    if not shutil.which("setpriv"):
        pytest.skip("root ignores file modes, and setpriv is not installed")
    return "setpriv --bounding-set=-dac_override --inh-caps=-dac_override "


def write_command(writer):
    arguments, suffix = WRITERS[writer]
    return f"{writer} {arguments} --force -o 'out/résultat final{suffix}'"


@pytest.mark.parametrize("writer", WRITERS)
def test_the_earlier_output_survives(writer, stocked, tmp_path):
    command, out, gate = write_command(writer), stocked / "out", tmp_path / "gate"

    # Two runs on one output: the second is turned away, and the first is not disturbed.
    first = paused(command, stocked, gate)
    second = attempt(command, stocked)
    gate.unlink()
    assert finish(first).returncode == 0
    assert "another run is writing" in errors(second)[0]
    earlier = contents(out)
    assert not any(".partial" in name for name in earlier)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        process = paused(command, stocked, gate)
        process.send_signal(number)
        gate.unlink()
        done = finish(process)
        if number == signal.SIGKILL:
            assert contents(out).items() > earlier.items()  # the work folder is left behind
        else:
            assert (done.returncode, errors(done)) == (
                128 + number,
                [f"error: stopped by {number.name}"],
            )
            assert contents(out) == earlier

    # A limit on file size stands in for a full disk. This run also clears up after the kill.
    # Under that limit, some Python versions would cache truncated bytecode.
    (message,) = errors(attempt(f"ulimit -f 2; {command}", stocked, PYTHONDONTWRITEBYTECODE=1))
    assert "disk is full" in message
    assert contents(out) == earlier


@pytest.mark.parametrize("writer", WRITERS)
def test_a_read_only_destination(writer, stocked):
    (stocked / "out").mkdir(mode=0o555)
    (message,) = errors(attempt(as_ordinary_user() + write_command(writer), stocked))
    assert "cannot write in" in message and "permission denied" in message


@pytest.mark.parametrize("writer", WRITERS)
def test_an_output_inside_a_checked_folder_is_refused(writer, stocked):
    before = contents(stocked)
    (message,) = errors(attempt(write_command(writer).replace("'out/", "'int8/"), stocked))
    assert "is inside" in message
    assert contents(stocked) == before


@pytest.mark.parametrize(
    ("writer", "model"),
    [
        ("ckpt-prune prune", LLAMA),
        ("ckpt-prune vocab", ENCODER),
        ("ckpt-run merge", LLAMA),
        ("ckpt-run merge", "my-adapter"),
        ("torchao-ckpt quantize", LLAMA),
        ("torchao-ckpt dequantize", "int8"),
        ("coreml-export-llm export", LLAMA),
        ("coreml-w8a8 convert", ENCODER),
    ],
)
def test_weights_replaced_during_a_run(writer, model, stocked, tmp_path):
    process = paused(write_command(writer), stocked, tmp_path / "gate")
    weights = next((stocked / model).glob("*.safetensors"))
    (tmp_path / "new").write_bytes(weights.read_bytes()[:-4] + bytes(4))
    (tmp_path / "new").replace(weights)
    (tmp_path / "gate").unlink()
    (message,) = errors(finish(process))
    assert f"{weights.name} changed while it was being read" in message
    assert contents(stocked / "out") == {}


@pytest.mark.parametrize(
    ("command", "hidden", "extra"),
    [
        ("calib-data build rows.parquet --tokenizer $M", "datasets pyarrow", "[datasets]"),
        ("ckpt-prune prune $M --drop 1 --calib calib.jsonl -o x", "torch transformers", "[score]"),
        ("ckpt-prune score $M --calib calib.jsonl", "torch transformers", "[score]"),
        ("ckpt-run merge my-adapter -o x", "torch transformers", "[run]"),
        ("coreml-w8a8 convert $ENCODER -o x.mlpackage", "transformers", "[convert]"),
    ],
)
def test_a_missing_extra_is_named(stocked, command, hidden, extra):
    (stocked / "rows.parquet").write_bytes(b"PAR1")
    before = contents(stocked)
    (message,) = errors(attempt(command, stocked, PYTHONPATH=HOOKS, FAULT_HIDE=hidden))
    assert extra in message
    assert contents(stocked) == before
