"""What Apple documents, or users report, as failing to load or leaving the Neural Engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from coreml_run.mlpackage.graph import Feature, Function, ValueType

_ISSUES = "https://github.com/apple/coremltools/issues"
_SOURCE = "https://github.com/apple/coremltools/blob/9.0/coremltools/converters"
_FLEXIBLE_SHAPES = "https://apple.github.io/coremltools/docs-guides/source/flexible-inputs.html"


@dataclass(frozen=True)
class Hazard:
    code: str
    subjects: tuple[str, ...]
    """The values, inputs or states that it concerns."""
    message: str
    source: str


class Rule(NamedTuple):
    code: str
    find: Callable[[Function], Iterable[str]]
    message: str
    source: str


def find_hazards(function: Function) -> list[Hazard]:
    found = ((rule, tuple(rule.find(function))) for rule in RULES)
    return [Hazard(rule.code, names, rule.message, rule.source) for rule, names in found if names]


def is_ranged(feature: Feature) -> bool:
    return any(low != high for low, high in feature.ranges or ())


def _high_ranks(function: Function) -> list[str]:
    # A constant that only feeds a decompression, such as a palette, may have any rank.
    ops = [op for op in function.block.walk() if not op.type.startswith("constexpr_")]
    used = {name for op in ops for name in op.reads()} | {*function.inputs, *function.outputs}
    return [name for name, type in function.types.items() if len(type.shape) > 5 and name in used]


def _mixed_flexibility(function: Function) -> list[str]:
    ranged = [name for name, feature in function.inputs.items() if is_ranged(feature)]
    listed = list(_enumerated_counts(function))
    return ranged + listed if ranged and listed else []


def _enumerated_counts(function: Function) -> dict[str, int]:
    return {name: len(f.shapes) for name, f in function.inputs.items() if len(f.shapes) > 1}


def _several_enumerated(function: Function) -> list[str]:
    counts = _enumerated_counts(function)
    return list(counts) if function.opset < 18 and len(counts) > 1 else []


def _uneven_enumerated(function: Function) -> list[str]:
    counts = _enumerated_counts(function)
    return list(counts) if len(set(counts.values())) > 1 else []


def _fixed_beside_ranged(function: Function) -> list[str]:
    if not function.states or not any(map(is_ranged, function.inputs.values())):
        return []
    return [name for name, f in function.inputs.items() if f.ranges is None and not f.shapes]


def _float32_products(function: Function) -> list[str]:
    products = (op for op in function.block.walk() if op.type in ("linear", "conv", "matmul"))
    return [op.name for op in products if op.outputs[0].type.dtype == "fp32"]


def is_blockwise(data: ValueType, scale: ValueType) -> bool:
    """Whether the scales of `constexpr_blockwise_shift_scale` are finer than one to a channel."""
    whole = all(s in (1, d) for s, d in zip(scale.shape, data.shape, strict=False))
    return sum(n != 1 for n in scale.shape) > 1 or not whole


def _blockwise_weights(function: Function) -> Iterator[str]:
    for op in function.block.walk():
        data, scale = op.input("data"), op.input("scale")
        scaled = op.type == "constexpr_blockwise_shift_scale"
        if scaled and data and scale and is_blockwise(*map(function.type_of, (data, scale))):
            yield op.name


RULES = (
    Rule(
        "rank",
        _high_ranks,
        "Core ML does not load tensors of rank above 5",
        f"{_SOURCE}/mil/mil/program.py",
    ),
    Rule(
        "state-type",
        lambda f: [name for name in f.states if f.types[name].dtype != "fp16"],
        "Core ML supports only float16 states",
        f"{_SOURCE}/mil/backend/mil/load.py",
    ),
    Rule(
        "state-shape",
        lambda f: [name for name in f.states if None in f.types[name].shape],
        "Core ML does not support states of flexible shape",
        f"{_ISSUES}/2537",
    ),
    Rule(
        "state-width",
        lambda f: [name for name, state in f.states.items() if (state.shape or (1,))[-1] % 32],
        "a state whose width is not a multiple of 32 is reported to fail on the Neural Engine",
        f"{_ISSUES}/2631",
    ),
    Rule(
        "ranged-shape",
        lambda f: [name for name, feature in f.inputs.items() if is_ranged(feature)],
        "with a range of shapes, those other than the default may leave the Neural Engine",
        "https://developer.apple.com/forums/thread/724930",
    ),
    Rule(
        "unbounded-shape",
        lambda f: [n for n, i in f.inputs.items() if any(hi is None for _, hi in i.ranges or ())],
        "an ML Program's shape ranges need an upper bound",
        f"{_SOURCE}/_converters_entry.py",
    ),
    Rule(
        "many-shapes",
        lambda f: [name for name, feature in f.inputs.items() if len(feature.shapes) > 128],
        "an input may enumerate at most 128 shapes",
        _FLEXIBLE_SHAPES,
    ),
    Rule(
        "several-enumerated",
        _several_enumerated,
        "before iOS 18 only one input may have enumerated shapes",
        f"{_SOURCE}/_converters_entry.py",
    ),
    Rule(
        "uneven-enumerated",
        _uneven_enumerated,
        "inputs with enumerated shapes must all list the same number of them",
        f"{_SOURCE}/_converters_entry.py",
    ),
    Rule(
        "mixed-shapes",
        _mixed_flexibility,
        "Core ML refuses a mixture of enumerated shapes and ranges",
        f"{_ISSUES}/2548",
    ),
    Rule(
        "fixed-beside-ranged",
        _fixed_beside_ranged,
        "a stateful model with both fixed and ranged inputs is reported to fail",
        f"{_ISSUES}/2548",
    ),
    Rule(
        "float32",
        _float32_products,
        "float32 ops do not run on the Neural Engine",
        "https://apple.github.io/coremltools/docs-guides/source/typed-execution.html",
    ),
    Rule(
        "blockwise",
        _blockwise_weights,
        "blockwise integers, such as int4 in groups, are a format for the GPU, and are reported "
        "to give wrong output on the Neural Engine",
        "https://github.com/apple/coreai-models/issues/279",
    ),
)
