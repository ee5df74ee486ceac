"""The calls that the check makes, of the source and of the asset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

import coreml_run
from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.graph import Feature, Function
from coreml_run.mlpackage.package import Package
from coreml_to_coreai.planning import engine
from coreml_to_coreai.planning.calls import Arrays, Calls, engine_calls, plain_calls
from coreml_to_coreai.planning.source import is_language_model
from manifest_common import Row, ToolError
from manifest_common.disk.files import StrPath
from manifest_common.manifest import Input
from manifest_common.model.source import ModelSource

_STEPS = 2  # on the CPU runtime, each call decodes every compressed weight
_SAMPLES = 8
_PROMPT_TOKENS = 48
_ENCODER_TOKENS = (12, 512)  # with padding, and at the longest of the usual lengths
_ANY_SIZE = 3  # of a flexible axis, where its range allows that

# Model-written.
_TEXT = (
    "The night train left Porto at 22:40, twelve minutes late. Nobody on board seemed to mind: "
    "two students shared an orange, a nurse slept against the window, and the guard, who had "
    "worked this line since 1998, explained why the old bridge hums when it rains."
)


@dataclass(frozen=True)
class Case:
    """Calls on one fresh state. `tokens` counts a padded call's real ones."""

    source: Sequence[Arrays]
    asset: Calls
    tokens: int | None = None


def plan_cases(package: Package, data: StrPath | None) -> tuple[list[Case], Input | None]:
    """The cases of every function, and the record of `data` for the manifest."""
    given = None if data is None else coreml_run.read_samples(data, package)
    cases = []
    for function in map(package.function, package.functions):
        if given and function.name == package.default_function:
            samples = given[:_SAMPLES]
        elif coreml_run.takes_tokens(package, function.name):
            samples = list(_built_in_rows(package, function))
        else:
            samples = [_random_inputs(function, seed) for seed in range(2)]
        if is_language_model(package):
            cases.append(_decoding(package, samples[0]))
        else:
            cases += [_plain(package, function, sample) for sample in samples]
    return cases, given.source if given else None


def _decoding(package: Package, row: Row | Arrays) -> Case:
    """A prefill, then single tokens."""
    layout = coreml_run.token_layout(package)
    ids = layout.fit(row).input_ids[: engine.LONGEST_CALL] if isinstance(row, Row) else []
    if len(ids) <= _STEPS:
        raise ToolError(f"--data must begin with a row of over {_STEPS} tokens, to check decoding")
    calls = [call.inputs for call in layout.calls(ids, _STEPS)]
    chunks = [inputs[engine.SOURCE_IDS][0].tolist() for inputs in calls]
    return Case(calls, engine_calls(package.function(), chunks))


def _plain(package: Package, function: Function, sample: Row | Arrays) -> Case:
    tokens = None
    if isinstance(sample, Row):
        calls = coreml_run.token_layout(package, function.name).calls(sample, _STEPS)
        given = [call.inputs for call in calls]
        tokens = None if function.states else int(calls[0].real.sum())
    else:
        given = [sample] * (2 if function.states else 1)  # the second call reads the first's state
    inputs = [coreml_run.check_inputs(function, each) for each in given]
    return Case(given, plain_calls(function, inputs), tokens)


def _built_in_rows(package: Package, function: Function) -> Iterator[Row]:
    layout = coreml_run.token_layout(package, function.name)
    if package.bundle and package.bundle.tokenizer_dir:
        ids = ModelTokenizer(ModelSource(package.bundle.tokenizer_dir)).backend.encode(_TEXT).ids
    else:
        ids = np.random.default_rng(0).integers(layout.vocab_size or 2, size=64).tolist()
    for length in (_PROMPT_TOKENS,) if layout.is_language_model else _ENCODER_TOKENS:
        length = min(length, layout.context)
        yield Row(list(islice(cycle(ids), length)), [1] * length)


def _random_inputs(function: Function, seed: int) -> Arrays:
    """Whole numbers are zeros and ones, which suit both indices and masks."""
    random, inputs = np.random.default_rng(seed), {}
    for name, feature in function.inputs.items():
        dtype, shape = np.dtype(DTYPES[function.types[name].dtype].numpy), _shape(feature, seed)
        values = random.normal(size=shape) if dtype.kind == "f" else random.integers(2, size=shape)
        inputs[name] = values.astype(dtype)
    return inputs


def _shape(feature: Feature, seed: int) -> tuple[int, ...]:
    """The default one, and then another."""
    if seed and feature.shapes:
        return feature.shapes[-1]
    if seed and feature.ranges:
        return tuple(min(max(low, _ANY_SIZE), high or _ANY_SIZE) for low, high in feature.ranges)
    return feature.shape
