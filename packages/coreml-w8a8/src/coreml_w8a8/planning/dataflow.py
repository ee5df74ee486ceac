"""Who reads what in a function's top block."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from coreml_run.mlpackage.graph import Constant, Function, Op

Array = NDArray[Any]
FLOATS = ("fp16", "fp32")


def key(op: Op) -> str:
    """What identifies an op. Op names may repeat; the name of its first output cannot."""
    return op.outputs[0].name


class Dataflow:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.ops = function.block.ops
        self.readers: dict[str, list[Op]] = defaultdict(list)
        for op in self.ops:
            for name in dict.fromkeys(op.reads()):
                self.readers[name].append(op)

    def producer(self, name: str) -> Op | None:
        return self.function.producers.get(name)

    def shape(self, name: str) -> tuple[int | None, ...]:
        return self.function.types[name].shape

    def constant(self, op: Op, parameter: str) -> Constant | None:
        return self.function.constant(op.input(parameter))

    def setting(self, op: Op, parameter: str, default: Any) -> Any:
        """A small constant parameter as a Python value."""
        constant = self.constant(op, parameter)
        return default if constant is None else constant.array().tolist()

    def activation(self, op: Op, parameter: str) -> str | None:
        """The name of a parameter's value, if that is a float tensor computed at run time."""
        name = op.input(parameter)
        if not isinstance(name, str) or name in self.function.constants:
            return None
        declared = self.function.types[name]
        return name if declared.kind == "tensor" and declared.dtype in FLOATS else None

    def read_only_by(self, name: str, ops: list[Op]) -> bool:
        return name not in self.function.block.outputs and all(
            reader in ops for reader in self.readers[name]
        )

    def downstream(self, starts: Callable[[Op], bool]) -> set[str]:
        """The outputs of the ops that `starts` picks, and all that is computed from them."""
        reached: set[str] = set()
        for op in self.ops:
            if starts(op) or not reached.isdisjoint(op.reads()):
                reached.update(value.name for value in op.outputs)
        return reached
