"""Looking inside a run: which ops overflow, and where two runs part ways."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coreml_run.engine import schedule
from coreml_run.engine.executor import Step, Values
from coreml_run.engine.model import Model
from coreml_run.mlpackage.graph import Op

Calls = Sequence[Mapping[str, Any]]
"""The inputs of predictions that are made in order on one fresh state."""

_HALF_MAX = 65504.0
# PyTorch wraps these inside the op, so they are redone in float64 to see whether it did.
_INTEGER_ARITHMETIC = frozenset({"add", "sub", "mul", "square", "pow", "reduce_sum", "cumsum"})
_SKETCH_SIZE = 8191
_NOISE_FLOOR = 1e-3


@dataclass(frozen=True)
class Overflow:
    """An op that turned ordinary values into infinity, NaN or a wrapped integer."""

    op: str
    type: str
    kind: str
    """overflow, nan or wrap-around."""
    dtype: str
    peak: float | None = None
    """The result of the largest magnitude before rounding, if that was finite."""
    harmless: bool = False
    """It gave only negative infinity, as a mask does by design."""

    def describe(self) -> str:
        what = {
            "overflow": f"overflows {self.dtype}" if self.peak else "gives infinity",
            "nan": "holds NaN or infinity" if self.type == "input" else "gives NaN",
            "wrap-around": f"wraps around {self.dtype}",
        }[self.kind]
        reached = f", reaching {self.peak:.4g}" if self.peak else ""
        aside = " (downwards only, as a mask does)" if self.harmless else ""
        return f"{self.type} {self.op!r} {what}{reached}{aside}"


class OverflowLog:
    """Collects, in the order met, the ops where trouble starts, not those that pass it on."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], Overflow] = {}

    @property
    def overflows(self) -> list[Overflow]:
        return list(self._found.values())

    def check_input(self, op: Op | None, name: str, value: Tensor) -> None:
        if value.is_floating_point() and _broken(value):
            self._add(Overflow(name, "input", "nan", "float"))

    def audit(self, step: Step, arguments: Values, exact: Tensor, rounded: Tensor) -> None:
        if not rounded.is_floating_point():
            self._audit_integers(step, arguments, exact, rounded)
        elif not math.isfinite(rounded.sum().item()) and not rounded.isfinite().all():
            self._audit_floats(step, arguments, exact, rounded)

    def _audit_floats(self, step: Step, arguments: Values, exact: Tensor, rounded: Tensor) -> None:
        op, dtype = step.op, step.op.outputs[0].type.dtype
        if exact.dtype == torch.half:  # the kernel has rounded it, which hides how large it was
            weight = replace(arguments["weight"], half=None)
            exact = step.row.function(**arguments | {"weight": weight})
        fresh = exact[exact.isfinite() & ~rounded.isfinite()]
        if fresh.numel():
            peak = fresh[fresh.abs().argmax()].item()
            masking = any(map(_is_mask, (rounded, *_floats(arguments.values()))))
            harmless = masking and bool((fresh < 0).all())
            self._add(Overflow(op.name, op.type, "overflow", dtype, peak, harmless))
        elif _broken(rounded):
            # A broken constant has no op of its own to blame, so it excuses nothing.
            computed = (value for name, value in arguments.items() if name not in step.fixed)
            if not any(map(_broken, _floats(computed))):
                kind = "nan" if rounded.isnan().any() else "overflow"
                self._add(Overflow(op.name, op.type, kind, dtype))
        elif all(tensor.isfinite().all() for tensor in _floats(arguments.values())):
            self._add(Overflow(op.name, op.type, "overflow", dtype, harmless=_is_mask(rounded)))

    def _audit_integers(
        self, step: Step, arguments: Values, exact: Tensor, rounded: Tensor
    ) -> None:
        if rounded.dtype == torch.bool:
            return
        if step.op.type in _INTEGER_ARITHMETIC:
            wide = {n: v.cpu().double() if torch.is_tensor(v) else v for n, v in arguments.items()}
            exact = step.row.function(**wide)
        true = exact.cpu().double()
        wrapped = true[(true - rounded.cpu()).abs() >= 1]
        if wrapped.numel():
            peak = wrapped[wrapped.abs().argmax()].item()
            op, dtype = step.op, step.op.outputs[0].type.dtype
            self._add(Overflow(op.name, op.type, "wrap-around", dtype, peak))

    def _add(self, found: Overflow) -> None:
        earlier = self._found.get((found.op, found.kind))
        if earlier is None or (earlier.harmless and not found.harmless):
            self._found[found.op, found.kind] = found


def find_overflows(model: Model, calls: Calls) -> list[Overflow]:
    """Every op that overflows, or first gives NaN, over these calls."""
    log, state = OverflowLog(), model.make_state()
    with torch.inference_mode():
        for inputs in calls:
            watch = model.function.inputs
            model.run(inputs, state, observe=log.check_input, watch=watch, audit=log.audit)
    return log.overflows


def _broken(tensor: Tensor) -> bool:
    return bool(tensor.numel()) and not tensor.max().item() < math.inf


def _is_mask(tensor: Tensor) -> bool:
    """Whether it holds hugely negative values, and otherwise only zeros."""
    masked = tensor <= -1e4
    return bool(masked.any() and (masked | (tensor == 0)).all())


def _floats(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple):
            yield from _floats(value)
        elif isinstance(value, Tensor) and value.is_floating_point():
            yield value


@dataclass(frozen=True)
class Divergence:
    """The first value that differs by more than the tolerance."""

    op: str
    type: str
    value: str
    error: float
    """The norm of the difference over the norm of the reference; infinite if one is broken."""
    call: int
    """Which of the sample's calls, from 0."""


class _Sketch(NamedTuple):
    shape: torch.Size
    projection: Tensor
    broken: bool


def first_divergence(
    reference: Model, candidate: Model, calls: Calls, tolerance: float
) -> tuple[Divergence | None, int]:
    """Where the candidate first parts from the reference, and how many values were matched.

    Values are matched by name and shape, and taken in the candidate's order.
    """
    names = _computed(reference) & _computed(candidate)
    states = reference.make_state(), candidate.make_state()
    matched: set[str] = set()
    first = None
    for index, inputs in enumerate(calls):
        expected = _sketches(reference, inputs, states[0], names)
        for name, sketch in _sketches(candidate, inputs, states[1], names).items():
            if name in expected and expected[name].shape == sketch.shape:
                matched.add(name)
                if first is None and (error := _error(expected[name], sketch)) > tolerance:
                    op = candidate.function.producers[name]
                    first = Divergence(op.name, op.type, name, error, index)
        if first:
            break
    return first, len(matched)


def _computed(model: Model) -> set[str]:
    """The values worth comparing. A whole cache is not: what is written to it is compared."""
    ops = model.function.block.ops
    constants, updates = schedule.constant_ops(ops), schedule.in_place_updates(ops)
    kept = (op for op in ops if op.type != "read_state" and op not in updates)
    return {value.name for op in kept for value in op.outputs if value.name not in constants}


def _sketches(
    model: Model, inputs: Mapping[str, Any], state: Any, names: set[str]
) -> dict[str, _Sketch]:
    sketches = {}

    def observe(op: Op | None, name: str, value: Tensor) -> None:
        sketches[name] = _sketch(value)

    with torch.inference_mode():
        model.run(inputs, state, observe=observe, watch=names)
    return sketches


def _sketch(value: Tensor) -> _Sketch:
    """A fixed-size summary that keeps distances, since a whole run's tensors may not fit.

    Elements are summed into buckets with random signs, so every one of them counts.
    """
    flat = value.detach().cpu().float().flatten()
    broken = _broken(flat)
    # A mask is as negative as its type allows, which is the same thing in any precision.
    flat = flat.clamp(min=-_HALF_MAX).nan_to_num(0, 0)
    if len(flat) > _SKETCH_SIZE:
        rows = torch.nn.functional.pad(flat, (0, -len(flat) % _SKETCH_SIZE)).view(-1, _SKETCH_SIZE)
        flat = (rows * _signs(1 << (len(rows) - 1).bit_length())[: len(rows)]).sum(0)
    return _Sketch(value.shape, flat.double(), broken)


@lru_cache(maxsize=16)
def _signs(rows: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (rows, _SKETCH_SIZE), generator=generator, dtype=torch.int8) * 2 - 1


def _error(reference: _Sketch, candidate: _Sketch) -> float:
    if reference.broken != candidate.broken:
        return math.inf
    # Where values cancel to almost nothing, rounding noise is not a divergence.
    floor = _NOISE_FLOOR * math.sqrt(max(reference.shape.numel(), 1))
    scale = max(reference.projection.norm().item(), floor)
    return float((candidate.projection - reference.projection).norm().item() / scale)
