"""Calls of a package, as its asset takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.graph import Array, Function
from coreml_to_coreai.planning import engine

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Calls:
    """Consecutive calls of one function. The states, by shape and type, start as zeros."""

    function: str
    inputs: Sequence[Arrays]
    states: dict[str, tuple[tuple[int, ...], str]]


def plain_calls(function: Function, inputs: Sequence[Arrays]) -> Calls:
    def numpy_type(name: str) -> str:
        return DTYPES[function.types[name].dtype].numpy

    typed = [{name: x.astype(numpy_type(name)) for name, x in call.items()} for call in inputs]
    states = {name: (state.shape, numpy_type(name)) for name, state in function.states.items()}
    return Calls(function.name, typed, states)


def engine_calls(function: Function, chunks: Sequence[Sequence[int]]) -> Calls:
    """As Apple's engine feeds a language model, with caches that just hold the tokens."""
    inputs, total = [], 0
    for ids in chunks:
        total += len(ids)
        positions = np.arange(total, dtype=np.int32)
        inputs.append({engine.IDS: np.array([ids], np.int32), engine.POSITIONS: positions[None]})
    states = plain_calls(function, ()).states
    for name in engine.CACHES:
        shape, dtype = list(states[name][0]), states[name][1]
        shape[engine.CAPACITY_AXIS] = total
        states[name] = tuple(shape), dtype
    return Calls(function.name, inputs, states)
