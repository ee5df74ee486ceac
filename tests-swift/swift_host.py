"""Runs `drive`, and off a Mac answers its stand-ins for Core ML, tokenizers and Jinja."""

import base64
import functools
import json
import subprocess
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import coreml_run
from ckpt_run.tokenizer import sandbox

# By the raw values of MLMultiArrayDataType.
CODES = {"fp16": 0x10010, "fp32": 0x10020, "int32": 0x20020}
DTYPES = {0x10010: np.float16, 0x10020: np.float32, 0x20020: np.int32}


def drive(command, job, folder):
    """The answer to each of the job's steps, and the shape of each call's ids."""
    (folder / "job.json").write_text(json.dumps(job, default=str))
    host, answers, pipe = Host(), [], subprocess.PIPE
    with subprocess.Popen([*command, folder / "job.json"], stdin=pipe, stdout=pipe) as program:
        try:
            for message in map(json.loads, program.stdout):
                if "answer" in message:
                    answers.append(message["answer"])
                else:
                    result = getattr(host, message["method"])(*message["arguments"])
                    program.stdin.write(json.dumps(result).encode() + b"\n")
                    program.stdin.flush()
        finally:
            program.stdin.close()
    assert program.returncode == 0
    return answers, host.lengths


class Host:
    def __init__(self):
        self.held, self.lengths = [], []

    def hold(self, thing):
        self.held.append(thing)
        return len(self.held) - 1

    def load_model(self, compiled):
        return self.hold(coreml_run.load(Path(compiled).with_suffix(".mlpackage")))

    def make_state(self, model):
        return self.hold(self.held[model].make_state())

    def read_state(self, state, name):
        return to_swift(self.held[state].read_state(name), "fp16")

    def write_state(self, state, name, tensor):
        self.held[state].write_state(name, from_swift(tensor))

    def predict(self, handle, tensors, state):
        model = self.held[handle]
        declared = {name: CODES[feature.dtype] for name, feature in model.function.inputs.items()}
        assert {name: tensor["dataType"] for name, tensor in tensors.items()} == declared
        inputs = {name: from_swift(tensor) for name, tensor in tensors.items()}
        self.lengths.append(inputs.get("inputIds", inputs.get("input_ids")).shape[1])
        outputs = model.predict(inputs, None if state is None else self.held[state])
        return {n: to_swift(value, model.function.outputs[n].dtype) for n, value in outputs.items()}

    def vocabulary(self, path):
        return {index: piece for piece, index in tokenizer(path).get_vocab().items()}

    def tokenize(self, path, text):
        ids = tokenizer(path).encode(text, add_special_tokens=False).ids
        return list(map(tokenizer(path).id_to_token, ids))

    def decode(self, path, ids, skip_special):
        return tokenizer(path).decode(ids, skip_special)

    def render(self, source, variables):
        plain = {name: unwrapped(value) for name, value in variables.items() if name != "tojson"}
        return sandbox.render(source.replace("corefit_string", "string"), plain, today=True)


@functools.cache
def tokenizer(path):
    loaded = Tokenizer.from_file(path)
    loaded.no_padding()  # swift-transformers reads neither
    loaded.no_truncation()
    return loaded


def unwrapped(value):
    if isinstance(value, list):
        return list(map(unwrapped, value))
    if not isinstance(value, dict):
        return value
    if "float" in value:
        return float(value["float"])
    return {key: unwrapped(item) for key, item in value["pairs"]}


def from_swift(tensor):
    cells = np.frombuffer(base64.b64decode(tensor["bytes"]), DTYPES[tensor["dataType"]])
    strides = [step * cells.itemsize for step in tensor["strides"]]
    return np.lib.stride_tricks.as_strided(cells, tensor["shape"], strides).copy()


def to_swift(array, dtype):
    """With NaN after each row, since Core ML may pad them."""
    padding = [(0, 0)] * (array.ndim - 1) + [(0, 5)]
    padded = np.pad(array.astype(DTYPES[CODES[dtype]], "C"), padding, constant_values=np.nan)
    return {
        "dataType": CODES[dtype],
        "shape": array.shape,
        "strides": [step // padded.itemsize for step in padded.strides],
        "bytes": base64.b64encode(padded.tobytes()).decode(),
    }


def differences(found, wanted, place=""):
    """Where Swift's answer is not Python's. It may have more keys, and a tagger has no `cut`."""
    if isinstance(wanted, dict):
        keys = [key for key in wanted if key != "cut" or "entities" not in wanted]
        if [key for key in keys if key not in found] or (place == ".scores" and [*found] != keys):
            return [(place, found, wanted)]
        return [d for key in keys for d in differences(found[key], wanted[key], f"{place}.{key}")]
    if isinstance(wanted, list | np.ndarray) and len(found) == len(wanted):
        pairs = enumerate(zip(found, wanted, strict=True))
        return [d for index, pair in pairs for d in differences(*pair, f"{place}[{index}]")]
    if isinstance(wanted, float | np.floating):
        # A step of float16, since `predict` may run several texts in one product.
        return [] if np.isclose(found, wanted, 1e-3, 1e-3) else [(place, found, wanted)]
    return [] if found == wanted else [(place, found, wanted)]
