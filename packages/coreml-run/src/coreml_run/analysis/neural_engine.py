"""The rules that a graph keeps to stay on the Neural Engine, and the ops that break them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from coreml_run.analysis import hazards
from coreml_run.analysis.hazards import Rule
from coreml_run.mlpackage.graph import Constant, Function, Op
from coreml_run.mlpackage.limits import MAX_FILE_BYTES, MAX_WIDTH, PRODUCTS, SMALLEST_NORMAL
from coreml_run.mlpackage.package import Package, PackageLike, open_package
from manifest_common.disk.hashing import folder_bytes

_APPLE = "https://github.com/apple/coreai-models"
_ANEMLL = "https://github.com/Anemll/Anemll"
_GUIDE = "https://apple.github.io/coremltools/docs-guides/source"
_NORMS = ("layer_norm", "instance_norm", "batch_norm", "l2_norm")
# The ops through which an infinite mask stays infinite.
_PASSING = frozenset(
    {"add", "sub", "mul", "real_div", "minimum", "select", "cast", "identity", "gather", "concat"}
    | {"reshape", "transpose", "expand_dims", "squeeze", "tile", "split", "fill", "fill_like"}
    | {"slice_by_index", "slice_by_size", "band_part"}
)
_FILE_RULE = "file-size", "a file is at most 950 MB, since iOS is reported to stop at 1 GB", _ANEMLL


@dataclass(frozen=True)
class Violation:
    package: str
    function: str | None
    op: str
    """The op's name, or that of a state or a file."""
    type: str
    rule: str
    message: str
    source: str


def find_violations(package: PackageLike, function: str | None = None) -> list[Violation]:
    """Each op that breaks a rule, in one function or else in all, and in every part of a bundle."""
    package = open_package(package)
    if function is not None:
        package.function(function)
    return [
        violation
        for part in package.parts
        for violation in _violations(part, function if part is package else None)
    ]


def _violations(package: Package, function: str | None) -> Iterator[Violation]:
    name = package.path.name if package.path else package.name
    if package.path and folder_bytes(package.path) > MAX_FILE_BYTES:
        yield Violation(name, None, name, "file", *_FILE_RULE)
    for graph in map(package.function, [function] if function else package.functions):
        types = {op.name: op.type for op in graph.block.walk()}
        for code, find, message, source in RULES:
            for op in find(graph):
                yield Violation(name, graph.name, op, types.get(op, "state"), code, message, source)


def _ops(breaks: Callable[[Function, Op], object]) -> Callable[[Function], Iterable[str]]:
    """The ops that compute something and fail a test."""
    return lambda f: [op.name for op in f.block.walk() if not _is_constant(op) and breaks(f, op)]


def _is_constant(op: Op | None) -> bool:
    return op is not None and op.type.startswith("const")


def _is_dynamic(f: Function, op: Op) -> bool:
    flexible = [i for i in f.inputs.values() if len(i.shapes) > 1 or hazards.is_ranged(i)]
    enumerated = flexible and not any(map(hazards.is_ranged, flexible))
    return not enumerated and any(None in value.type.shape for value in op.outputs)


def _has_float32(f: Function, op: Op) -> bool:
    computed = (name for name in op.reads() if not _is_constant(f.producers.get(name)))
    return any(f.types[n].dtype == "fp32" for n in (*computed, *(v.name for v in op.outputs)))


def _is_projection(f: Function, op: Op) -> bool:
    operands = (op.input("x"), op.input("y")) if op.type == "matmul" else ()
    makers = (f.maker(operand, ("cast", "transpose")) for operand in operands)
    literal = any(isinstance(operand, Constant) for operand in operands)
    return op.type == "linear" or literal or any(map(_is_constant, makers))


def _infinite_masks(f: Function) -> Iterator[str]:
    """Softmaxes that a constant -inf reaches, or a caller's mask, with no floor on the way."""
    masks = (name for name in f.inputs if "mask" in name.lower())
    reached = {name for name in masks if f.types[name].dtype.startswith("fp")}

    def is_infinite(op: Op, binding: str | Constant) -> bool:
        constant = f.constant(binding)
        if constant is None or not constant.type.dtype.startswith("fp"):
            return binding in reached
        # A table is not read whole for this: a mask that is looked up by position is square.
        square = len(set(constant.type.shape[-2:])) == 1
        return (square or op.type != "gather") and bool(np.isneginf(constant.array()).any())

    for op in f.block.walk():
        attends = op.type in ("softmax", "scaled_dot_product_attention")
        bindings = (binding for bound in op.inputs.values() for binding in bound)
        if (attends or op.type in _PASSING) and any(is_infinite(op, b) for b in bindings):
            if attends:
                yield op.name
            else:
                reached.update(v.name for v in op.outputs if v.type.dtype.startswith("fp"))


def _is_silu(f: Function, op: Op) -> bool:
    x, y = op.input("x"), op.input("y")
    gates = ((f.maker(a, ()), b) for a, b in ((x, y), (y, x)) if op.type == "mul")
    return op.type == "silu" or any(
        gate and gate.type == "sigmoid" and gate.input("x") == other for gate, other in gates
    )


def _has_small_epsilon(f: Function, op: Op) -> bool:
    if op.type in _NORMS:
        terms = [op.input("epsilon")]
    elif op.type in ("rsqrt", "sqrt") and (total := f.maker(op.input("x"), ("cast",))):
        terms = [total.input("x"), total.input("y")] if total.type == "add" else []
    else:
        return False
    constants = filter(None, map(f.constant, terms))
    return any(c.type.size == 1 and c.array().item() < SMALLEST_NORMAL for c in constants)


def _is_too_wide(f: Function, op: Op) -> bool:
    axis = 1 if op.type == "conv" else -1
    shape = op.outputs[0].type.shape if op.type in PRODUCTS else ()
    return len(shape) > max(axis, 0) and (shape[axis] or 0) > MAX_WIDTH


def _scaled_palettes(f: Function) -> Iterator[str]:
    for op in f.block.walk():
        data = f.maker(op.input("data"), ())
        if op.type == "constexpr_blockwise_shift_scale" and data and "lut" in data.type:
            yield op.name


RULES = (
    Rule(
        "dynamic-shape",
        _ops(_is_dynamic),
        "shapes must be static or enumerated",
        f"{_GUIDE}/faqs.html",
    ),
    Rule(
        "float32",
        _ops(_has_float32),
        "no tensor may be float32",
        f"{_GUIDE}/typed-execution.html",
    ),
    Rule(
        "rank",
        _ops(lambda _, op: any(len(value.type.shape) > 4 for value in op.outputs)),
        "keep to rank 4, as ANEMLL's graphs do; 5 is the engine's limit",
        _APPLE,
    ),
    Rule("projection", _ops(_is_projection), "write a projection as a 1x1 conv", _APPLE),
    Rule(
        "fused-attention",
        _ops(lambda _, op: op.type == "scaled_dot_product_attention"),
        "write attention as matmul, softmax, matmul",
        _APPLE,
    ),
    Rule(
        "infinite-mask",
        _infinite_masks,
        "-inf must not reach a softmax; floor the mask at a finite value",
        _APPLE,
    ),
    Rule(
        "silu",
        _ops(_is_silu),
        "write SiLU as 0.5 x (1 + tanh(x / 2)); the native op is inexact near 0",
        _APPLE,
    ),
    Rule(
        "subnormal-epsilon",
        _ops(_has_small_epsilon),
        "an epsilon under 6.1e-5 is reported to be flushed to 0, so a row of zeros gives NaN",
        "https://github.com/pytorch/executorch/issues/19523",
    ),
    Rule(
        "width",
        _ops(_is_too_wide),
        "a product is reported to be limited to 16,384 outputs; split it",
        _ANEMLL,
    ),
    Rule(
        "several-states",
        lambda f: list(f.states) if len(f.states) > 1 else [],
        "a model with several states is reported to run only on the GPU",
        "https://github.com/john-rocky/CoreML-LLM",
    ),
    Rule(
        "scaled-palette",
        _scaled_palettes,
        "scale the product and not the palette, which is reported to fail at load",
        "https://github.com/apple/coremltools/issues/2688",
    ),
    *(rule for rule in hazards.RULES if rule.code in ("state-width", "blockwise")),
)
