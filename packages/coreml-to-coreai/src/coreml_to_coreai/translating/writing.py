"""The table of ops, and the loop that turns a package into an asset.

A rule has MIL's names for its parameters, and their annotations say how it wants each: a `Value`
of the graph, a list of those or of `Index`es, a constant `Array`, or else a plain constant.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

import coreai.authoring as ai
import numpy as np
from coreai.authoring import Value

from coreml_run.mlpackage.dtypes import DTYPES
from coreml_run.mlpackage.graph import Array, Function, Op
from coreml_run.mlpackage.package import Package, PackageLike, open_package
from coreml_to_coreai.planning.editing import Binding, made_by
from coreml_to_coreai.planning.rounding import unrounded
from coreml_to_coreai.planning.source import planned_functions
from coreml_to_coreai.translating import apple, arithmetic, composites, compression, shaping
from coreml_to_coreai.translating.apple import Program
from coreml_to_coreai.translating.values import Index, Site, Unsupported, element, literal
from manifest_common import ToolError
from manifest_common.disk.files import read_json_object, write_json

OPS: Mapping[str, Any] = {
    **arithmetic.TABLE,
    **composites.TABLE,
    **compression.TABLE,
    **shaping.TABLE,
}
_OF_THE_LOOP = ("const", "read_state", "write_state")


def write_asset(source: PackageLike, path: Path) -> None:
    translate(open_package(source)).save_asset(path)
    described = path / "metadata.json"  # its keys come in another order in each process
    write_json(described, dict(sorted(read_json_object(described).items())))


def write_unrounded(source: PackageLike, path: Path) -> None:
    write_asset(unrounded(open_package(source)), path)


def translate(package: Package) -> ai.AIProgram:
    functions = planned_functions(package)
    _require_rules(package, functions)
    program = Program()
    try:
        with program.module:  # leaving the block runs Apple's optimizer
            for function in functions:
                _Translation(package, function, program).add()
    except RuntimeError as error:
        raise ToolError(f"Core AI refuses the graph of {package.name}: {error}") from error
    return ai.AIProgram(program.module)


@cache
def _parameters(rule: Callable[..., object]) -> dict[str, Any]:
    return get_type_hints(rule)


def _require_rules(package: Package, functions: Sequence[Function]) -> None:
    missing: set[str] = set()
    for op in (op for function in functions for op in function.block.ops):
        if op.type in OPS:
            unknown = op.inputs.keys() - _parameters(OPS[op.type]).keys()
            missing.update(f"{op.type} with `{parameter}`" for parameter in unknown)
        elif op.type not in _OF_THE_LOOP:
            missing.add(op.type)
    if missing:
        raise ToolError(
            f"{package.name} has ops with no translation to Core AI: {', '.join(sorted(missing))}"
        )


class _Translation:
    def __init__(self, package: Package, function: Function, program: Program) -> None:
        self._package, self._function, self._program = package, function, program
        self._values: dict[Binding, Value] = {}

    def add(self) -> None:
        function, inputs = self._function, {}
        for given in function.block.inputs:
            shape = [-1 if size is None else size for size in given.type.shape]
            inputs[given.name] = ai.TensorType(shape, np.dtype(DTYPES[given.type.dtype].numpy).type)
        self._program.add_function(function.name, inputs, function.states, self._body)

    def _body(self, *arguments: Value) -> dict[str, Value]:
        block, values = self._function.block, self._values
        values.update(zip((given.name for given in block.inputs), arguments, strict=True))
        for op in block.ops:
            if op.type == "read_state":
                values[op.outputs[0].name] = values[op.inputs["input"][0]]
            elif op.type == "write_state":
                values[op.inputs["input"][0]] = self._value(op.inputs["data"][0])
            elif op.type != "const":  # a constant is made when it is first read
                values.update(zip((v.name for v in op.outputs), self._apply(op), strict=True))
        states = [given.name for given in block.inputs if given.name in self._function.states]
        return {name: self._value(name) for name in (*states, *block.outputs)}

    def _apply(self, op: Op) -> list[Value]:
        rule, arguments = OPS[op.type], {}
        wanted = _parameters(rule)
        try:
            for name, bindings in op.inputs.items():
                arguments[name] = self._argument(name, bindings, wanted[name])
            if "site" in wanted:
                types = {name: self._function.type_of(b[0]) for name, b in op.inputs.items()}
                arguments["site"] = Site(types, [v.type for v in op.outputs], self._program)
            result = rule(**arguments)
        except (Unsupported, ValueError) as error:  # the second is Core AI's own refusal
            cause = f"it has {error}" if isinstance(error, Unsupported) else error
            raise ToolError(
                f"the {op.type} {op.name!r} of {self._package.name} has no translation to "
                f"Core AI: {cause}"
            ) from error
        return result if isinstance(result, list) else [result]

    def _argument(self, name: str, bindings: Sequence[Binding], wanted: Any) -> Any:
        if wanted == list[Value]:
            return list(map(self._value, bindings))
        if wanted == list[Index]:
            return self._indices(bindings[0])
        if wanted in (Value, Value | None):
            return self._value(bindings[0])
        if (known := self._function.constant(bindings[0])) is None:
            raise Unsupported(f"a computed `{name}`")
        return known.array() if wanted in (Array, Array | None) else known.array().tolist()

    def _value(self, binding: Binding) -> Value:
        if binding not in self._values:
            known = self._function.constant(binding)
            assert known is not None  # a package that opens defines all that it reads
            declared = known.type
            if known.blob and DTYPES[declared.dtype].bits < 8:
                value = apple.stored(declared.dtype, declared.shape, self._package.packed(known))
            else:
                value = literal(known.array(), declared.dtype)
            self._values[binding] = value
        return self._values[binding]

    def _indices(self, binding: Binding) -> list[Index]:
        if known := self._function.constant(binding):
            return list(known.array().reshape(-1).tolist())
        for joined in made_by(self._function, binding, "concat"):
            return [index for part in joined.inputs["values"] for index in self._indices(part)]
        value, count = self._value(binding), self._function.type_of(binding).size
        if count == 1:
            return [ai.reshape(value, [1])]
        return [element(value, place) for place in range(count)]
