"""An ML Program as plain frozen data, free of protobuf and of PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from numpy.typing import NDArray

from coreml_run.mlpackage.dtypes import DTYPES

Array = NDArray[Any]


@dataclass(frozen=True)
class ValueType:
    """A declared type. For a list or a state, `dtype` and `shape` describe what it holds."""

    kind: Literal["tensor", "list", "state", "dict"]
    dtype: str
    shape: tuple[int | None, ...] = ()

    @property
    def size(self) -> int:
        """The number of elements, counting an unknown dimension as 1."""
        return math.prod(1 if n is None else n for n in self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size * DTYPES[self.dtype].bits + 7) // 8


@dataclass(frozen=True)
class Value:
    name: str
    type: ValueType


@dataclass(frozen=True, eq=False)
class Constant:
    """A literal, stored in the specification or in a weight file."""

    type: ValueType
    array: Callable[[], Array] = field(repr=False)
    """Reads it in its stored type: memory-mapped where possible, sub-byte values unpacked."""
    blob: tuple[str, int] | None = None
    """The weight file and offset. Constants that share them are stored once."""
    mapped: Callable[[int, int], AbstractContextManager[Array]] | None = field(
        default=None, repr=False
    )

    def elements(self, start: int, stop: int) -> AbstractContextManager[Array]:
        """Some of its elements, flat. A weight file's pages leave memory when the block ends."""
        if self.mapped:
            return self.mapped(start, stop)
        return nullcontext(self.array().reshape(-1)[start:stop])

    @property
    def nbytes(self) -> int:
        return self.type.nbytes


@dataclass(frozen=True, eq=False)
class Op:
    type: str
    name: str
    inputs: Mapping[str, tuple[str | Constant, ...]]
    """Each parameter's bindings: names of values, or literals."""
    outputs: tuple[Value, ...]
    blocks: tuple[Block, ...] = ()

    def input(self, parameter: str) -> str | Constant | None:
        """The first binding of a parameter, if the op has it."""
        bindings = self.inputs.get(parameter)
        return bindings[0] if bindings else None

    def reads(self) -> list[str]:
        """The names of the values that the op reads, its nested blocks included."""
        names = [b for bindings in self.inputs.values() for b in bindings if isinstance(b, str)]
        for block in self.blocks:
            names += block.captures()
        return names


@dataclass(frozen=True, eq=False)
class Block:
    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[str, ...]

    def walk(self) -> Iterator[Op]:
        """Every op, nested ones included."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def captures(self) -> list[str]:
        """The names that the block takes from the scopes around it."""
        local = {value.name for value in self.inputs}
        captured = []
        for op in self.ops:
            captured += [name for name in op.reads() if name not in local]
            local.update(value.name for value in op.outputs)
        return captured + [name for name in self.outputs if name not in local]


@dataclass(frozen=True)
class Feature:
    """An input, output or state, as the model's description declares it."""

    name: str
    kind: str
    """array, image, state, string, int64, double, dictionary or sequence."""
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    """The default shape; (height, width) for an image."""
    ranges: tuple[tuple[int, int | None], ...] | None = None
    """Inclusive bounds for each dimension; None is unbounded."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """Enumerated shapes."""
    optional: bool = False
    default: float | None = None
    color: str | None = None
    """RGB, BGR, GRAYSCALE or GRAYSCALE_FLOAT16."""

    def accepts(self, shape: tuple[int, ...]) -> bool:
        if self.shapes:
            return shape in self.shapes
        if self.ranges is None:
            return shape == self.shape
        return len(shape) == len(self.ranges) and all(
            low <= n and (high is None or n <= high)
            for n, (low, high) in zip(shape, self.ranges, strict=True)
        )

    def largest(self, axis: int) -> int | None:
        """The upper bound of one dimension; None if it has none."""
        if self.shapes:
            return max(shape[axis] for shape in self.shapes)
        return self.shape[axis] if self.ranges is None else self.ranges[axis][1]

    def describe_shape(self) -> str:
        if self.shapes:
            return " or ".join(str(list(shape)) for shape in self.shapes)
        if self.ranges is None:
            return str(list(self.shape))
        sizes = (
            str(low) if low == high else f"{low}..{'' if high is None else high}"
            for low, high in self.ranges
        )
        return f"[{', '.join(sizes)}]"


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    opset: int
    """The iOS version of the op set: 15, 16, 17, 18 or 26."""
    inputs: Mapping[str, Feature]
    outputs: Mapping[str, Feature]
    states: Mapping[str, Feature]
    block: Block
    """Its inputs are the function's inputs and states."""

    @cached_property
    def producers(self) -> dict[str, Op]:
        """The op that defines each value. Where scopes reuse a name, the top block's wins."""
        ops = (*self.block.walk(), *self.block.ops)
        return {value.name: op for op in ops for value in op.outputs}

    @cached_property
    def types(self) -> dict[str, ValueType]:
        """The declared type of each value."""
        nested = [v for op in self.block.walk() for block in op.blocks for v in block.inputs]
        results = [v for op in (*self.block.walk(), *self.block.ops) for v in op.outputs]
        return {value.name: value.type for value in (*nested, *results, *self.block.inputs)}

    @cached_property
    def constants(self) -> dict[str, Constant]:
        """The value of each `const` op."""
        return {
            name: value
            for name, op in self.producers.items()
            if op.type == "const" and isinstance(value := op.input("val"), Constant)
        }

    def constant(self, binding: str | Constant | None) -> Constant | None:
        """What a literal or a `const` op holds. None for any other value."""
        return self.constants.get(binding) if isinstance(binding, str) else binding

    def maker(self, binding: str | Constant | None, through: Collection[str]) -> Op | None:
        """The op that makes a value, looking through the ops of some types to their `x`."""
        seen: set[Op] = set()
        while (op := self.producers.get(str(binding))) and op.type in through and op not in seen:
            seen.add(op)
            binding = op.input("x")
        return op

    def activation(self, output: str) -> str | None:
        """softmax or sigmoid, if that is what gives an output or a classifier's probabilities."""
        op = self.producers.get(output)
        scores = op.input("probabilities") if op and op.type == "classify" else output
        op = self.maker(scores, ("cast", "expand_dims", "identity", "reshape", "squeeze"))
        return op.type if op and op.type in ("softmax", "sigmoid") else None

    def type_of(self, binding: str | Constant) -> ValueType:
        return self.types[binding] if isinstance(binding, str) else binding.type
