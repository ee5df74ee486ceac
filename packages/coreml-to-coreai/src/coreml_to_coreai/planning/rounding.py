"""A W8A8 package without the rounding of its activations, on which two runtimes agree closely."""

from coreml_run.mlpackage.graph import Function, Op
from coreml_run.mlpackage.package import Package
from coreml_to_coreai.planning.editing import made_by, new_op, setting, with_ops


def rounds_activations(package: Package) -> bool:
    ops = (op for name in package.functions for op in package.function(name).block.ops)
    return any(op.type == "quantize" for op in ops)


def unrounded(package: Package) -> Package:
    functions = {}
    for function in map(package.function, package.functions):
        ops = (_bypassed(function, op) for op in function.block.ops)
        functions[function.name] = with_ops(function, ops)
    return package.with_functions(functions)


def _bypassed(f: Function, op: Op) -> Op:
    """A `dequantize` that undoes a `quantize` becomes the value from before both."""
    if op.type == "dequantize":
        for first in made_by(f, op.input("input"), "quantize"):
            grid = ("scale", "zero_point", "axis")
            if all(setting(f, first, key) == setting(f, op, key) for key in grid):
                return new_op("identity", op.outputs[0], x=first.input("input"))
    return op
