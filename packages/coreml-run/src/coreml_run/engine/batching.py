"""Several predictions in one pass, though the package takes one at a time.

`torch.vmap` hides the batch from each op, so none can mix two predictions. It raises on whatever
it cannot batch, such as a shape or a branch that depends on values.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from coreml_run.engine.executor import BoundBlock, Observer, Step, Values, execute
from coreml_run.engine.integer_layers import INTEGER_PRODUCT
from coreml_run.engine.weights import keep_freed_memory
from coreml_run.mlpackage.graph import Function

_BATCH_VALUES = 2**21  # in a batch's largest tensor; more would leave the processor's cache
_INPUT_VALUES = 2**14  # calls with more gain nothing from each other
_MOST_CALLS = 64
Inputs = Mapping[str, Any]


def windows(
    calls: Iterable[Inputs], function: Function, constants: Collection[str]
) -> Iterator[list[Inputs]]:
    """Consecutive calls, as many as suit one batch."""
    types = {t for name, t in function.types.items() if name not in constants}
    window: list[Inputs] = []
    values = given = 0
    for call in calls:
        # An input that has no shape to show, such as an image, counts as a large one.
        shapes = [getattr(value, "shape", [_INPUT_VALUES]) for value in call.values()]
        given += sum(map(math.prod, shapes))
        # A size that is not declared is taken for the longest side of an input.
        side = max(chain.from_iterable(shapes), default=1)
        values += max(t.size * side ** t.shape.count(None) for t in types)
        window.append({name: _held(value) for name, value in call.items()})
        if values >= _BATCH_VALUES or given >= _INPUT_VALUES or len(window) == _MOST_CALLS:
            yield window
            window, values, given = [], 0, 0
    if window:
        yield window


def _held(value: Any) -> Any:
    """A caller may fill the same array again for its next call."""
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def run_together(
    plan: BoundBlock,
    function: Function,
    inputs: Sequence[Values],
    outputs: Collection[str],
    observe: Observer | None,
) -> list[Values]:
    """The outputs for each of `inputs`. Those with the same shapes share a pass."""
    keep_freed_memory()
    plan = replace(plan, steps=[_lifted(step, function) for step in plan.steps])

    def one(values: Values) -> Values:
        execute(plan, values, observe)
        return {name: values[name] for name in outputs}

    alike: dict[tuple[torch.Size, ...], list[int]] = {}
    for index, values in enumerate(inputs):
        alike.setdefault(tuple(value.shape for value in values.values()), []).append(index)
    results: dict[int, Values] = {}
    for group in alike.values():
        stacked = {name: torch.stack([inputs[i][name] for i in group]) for name in inputs[0]}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap then loops
            found = torch.vmap(one)(stacked)
        for place, index in enumerate(group):
            results[index] = {name: value[place].clone() for name, value in found.items()}
    return [results[index] for index in range(len(inputs))]


def _lifted(step: Step, function: Function) -> Step:
    """These ops choose a kernel or check their indices, so they must see the whole batch."""
    if len(step.direct) != 1 or any(name not in step.fixed for name, _ in step.converted):
        return step
    ((parameter, _),), fixed, kind = step.direct, step.fixed, step.op.type
    if kind == "gather":
        fits = parameter == "indices" and not (fixed.get("axis") or fixed.get("batch_dims"))
    elif kind == "matmul" and parameter == "x":
        fits = len(function.type_of(step.op.inputs["y"][0]).shape) == 2
        fits = fits and not fixed.get("transpose_x")
    else:
        fits = kind in ("linear", "conv", INTEGER_PRODUCT) and parameter == "x"
    if not fits:
        return step

    def whole(arguments: Values, batch: Tensor) -> Any:
        if kind != "conv":
            return step.row.function(**arguments, **{parameter: batch})
        result = step.row.function(**arguments, x=batch.flatten(0, 1))
        return result.unflatten(0, batch.shape[:2])

    def lifted(**arguments: Any) -> Any:
        value = arguments.pop(parameter)
        return _WholeBatch.apply(partial(whole, arguments), value)  # type: ignore[no-untyped-call]

    return replace(step, row=replace(step.row, function=lifted))


class _WholeBatch(torch.autograd.Function):
    """Calls a function with the batch as the first axis. A constant is a batch of one."""

    @staticmethod
    def forward(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x[None])[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Any, function: Any, x: Tensor) -> tuple[Tensor, int]:
        return function(x.movedim(axes[1], 0)), 0
