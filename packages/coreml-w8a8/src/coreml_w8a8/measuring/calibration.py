"""Data as model calls, read again on each pass, and its split into calibration and evaluation."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coreml_run import TokenLayout, check_inputs, read_samples
from coreml_w8a8.planning.dataflow import Array
from coreml_w8a8.planning.source import Source
from manifest_common import Row, ToolError
from manifest_common.artifacts.rows import Rows
from manifest_common.manifest import Input
from manifest_common.terminal import console

HELD_OUT_SHARE = 5  # One distinct sample in this many.
MAX_HELD_OUT = 256


@dataclass(frozen=True)
class ModelCall:
    inputs: Mapping[str, Any]
    real: Array | None
    """For each position, whether it is a real token; None if the model has no such thing."""


@dataclass(frozen=True)
class Sample:
    """The calls to make, in order, on one fresh state."""

    name: str
    steps: tuple[ModelCall, ...]
    row: Row | None = None

    @property
    def tokens(self) -> int | None:
        masks = [step.real for step in self.steps if step.real is not None]
        return sum(int(mask.sum()) for mask in masks) if masks else None


class Data:
    """Validated samples. Only a hash and a token count of each stay in memory."""

    def __init__(self, name: str, source: Input, count: int, read: Callable[[int], Sample]) -> None:
        self.name, self.source, self.read = name, source, read
        self.hashes: list[str] = []
        self.tokens: list[int | None] = []
        for sample in map(read, range(count)):
            self.hashes.append(_digest(sample))
            self.tokens.append(sample.tokens)

    def part(self, indices: Collection[int]) -> Part:
        return Part(self, frozenset(indices))

    def whole(self) -> Part:
        return self.part(range(len(self.hashes)))


@dataclass(frozen=True)
class Part:
    data: Data
    indices: frozenset[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.data.read, sorted(self.indices))

    def describe(self) -> dict[str, Any]:
        order = sorted(self.indices)
        tokens = sum(self.data.tokens[index] or 0 for index in order)
        hashes = [self.data.hashes[index] for index in order]
        return {"samples": len(order), "tokens": tokens or None, "hashes": hashes}


def open_data(given: Rows | Path, source: Source, role: str) -> Data:
    """Token rows for a model that takes tokens; else `.npz`, JSONL of named inputs, or images."""
    layout, function = source.layout, source.flow.function
    if layout is None and isinstance(given, Rows):
        raise ToolError(
            f"{source.package.name} takes {', '.join(function.inputs)}, and a pipe carries only "
            "token rows; give an .npz file with those arrays, or a folder of images"
        )
    samples = read_samples(given, source.package, function.name, role)

    def read(index: int) -> Sample:
        item, name = samples[index], samples.label(index)
        if not isinstance(item, Row):
            return _named_sample(item, source, name)
        assert layout is not None
        return token_sample(layout, item, name)

    return Data(samples.name, samples.source, len(samples), read)


def token_sample(layout: TokenLayout, row: Row, name: str, decode: int = 0) -> Sample:
    """A stateful model gets the last `decode` tokens one at a time."""
    steps = tuple(ModelCall(call.inputs, call.real) for call in layout.calls(row, decode))
    return Sample(name, steps, row.unpadded())


def _named_sample(inputs: Mapping[str, Any], source: Source, name: str) -> Sample:
    arrays = check_inputs(source.flow.function, inputs)
    for label, array in arrays.items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise ToolError(f"{name}: input {label!r} holds NaN")
    mask = arrays.get("attention_mask")
    real = mask != 0 if mask is not None and mask.ndim == 2 else None
    if real is not None and not real.any():
        raise ToolError(f"{name} has no real tokens; remove it")
    return Sample(name, (ModelCall(inputs, real),))


def _digest(sample: Sample) -> str:
    digest = hashlib.sha256()
    for step in sample.steps:
        for name in sorted(step.inputs):
            digest.update(np.asarray(step.inputs[name]).tobytes())
    return digest.hexdigest()[:16]


def extended(part: Part, more: Data, held_out: Part | None) -> Part:
    """With those samples of `more` that are in neither part yet."""
    data, first = part.data, len(part.data.hashes)
    known = {*data.hashes, *(held_out.data.hashes if held_out else ())}
    fresh = [index for index, digest in enumerate(more.hashes) if digest not in known]

    def read(index: int) -> Sample:
        return data.read(index) if index < first else more.read(fresh[index - first])

    both = Data(data.name, data.source, first + len(fresh), read)
    return both.part([*part.indices, *range(first, first + len(fresh))])


def split(calibration: Data, evaluation: Data | None, seed: int) -> tuple[Part, Part]:
    """Samples to calibrate on, and samples to judge on. No sample's equal is on both sides."""
    everything = range(len(calibration.hashes))
    if evaluation is not None:
        seen = set(calibration.hashes)
        fresh = [index for index, digest in enumerate(evaluation.hashes) if digest not in seen]
        if not fresh:
            raise ToolError(
                f"every sample of {evaluation.name} is also in {calibration.name}; "
                "give other data, or leave out --eval to hold out a part"
            )
        if repeated := len(evaluation.hashes) - len(fresh):
            console.note(f"{repeated:,} evaluation samples are also calibration data; left out")
        return calibration.whole(), evaluation.part(fresh)

    distinct = sorted(set(calibration.hashes))
    if len(distinct) < 2:
        raise ToolError(
            f"{calibration.name} has one distinct sample, so none can be held out to check the "
            "result; give more, or --eval"
        )
    count = min(max(len(distinct) // HELD_OUT_SHARE, 1), MAX_HELD_OUT)
    held = {distinct[i] for i in np.random.default_rng(seed).permutation(len(distinct))[:count]}
    return (
        calibration.part([i for i in everything if calibration.hashes[i] not in held]),
        calibration.part([i for i in everything if calibration.hashes[i] in held]),
    )
