"""Decide which activations get a quantize/dequantize pair.

coremltools 9.0 puts one on both sides of each layer, in the passes
`insert_prefix_quantize_dequantize_pair` and `insert_suffix_quantize_dequantize_pair`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from coreml_run.mlpackage.graph import Op
from coreml_w8a8.planning.dataflow import Dataflow, key
from coreml_w8a8.planning.weights import Kept, Weight
from coreml_w8a8.policy import Policy

LAYERS = ("linear", "conv")
_POOLS = ("avg_pool", "max_pool")
# What Apple's int8 path fuses into the conv, add or pool before it.
_FUSED = ("leaky_relu", "relu", "relu6", "scaled_tanh", "sigmoid", "tanh")
# What these read is not a model's result. A key or a value reaches later layers through the state.
_INNER = (*LAYERS, "layer_norm", "write_state")

Edge = tuple[str, Op]  # A tensor, and an op that is to read it dequantized.


@dataclass(frozen=True, eq=False)
class Site:
    """One activation with one 8-bit grid."""

    tensor: str
    readers: tuple[Op, ...]
    """The ops that read it dequantized. Any other op keeps reading the float16 value."""
    layers: tuple[Op, ...]
    """Those of the readers that multiply it by an int8 weight."""
    axis: int
    """The channel axis."""
    in_block: bool
    """Inside a convolutional block, where an extra op would break the int8 chain."""

    @property
    def label(self) -> str:
        return ", ".join(op.name for op in self.layers or self.readers)


def find_sites(
    flow: Dataflow, weights: Mapping[str, Weight], policy: Policy
) -> tuple[list[Site], list[Kept]]:
    """The sites in graph order, and the layers whose input cannot be one."""
    if policy.recipe == "weights-only":
        return [], []

    def has_int8_weight(op: Op) -> bool:
        return op.type in LAYERS and op.input("weight") in weights

    in_blocks: set[str] = set()
    if policy.recipe == "coremltools":
        edges = list(_apple_edges(flow, policy))
    else:
        in_blocks = _block_tensors(flow)
        layers = [op for op in flow.ops if has_int8_weight(op)]
        edges = [*_edges(flow, layers, policy, in_blocks)]

    readers: dict[str, dict[Op, None]] = defaultdict(dict)
    for tensor, op in edges:
        readers[tensor][op] = None
    order = {op: index for index, op in enumerate(flow.ops)}
    sites = []
    for tensor, found in readers.items():
        ops = tuple(sorted(found, key=order.__getitem__))
        layers = [op for op in ops if has_int8_weight(op) and op.input("x") == tensor]
        rank = len(flow.shape(tensor))
        spatial = any(op.type == "conv" for op in layers) or (tensor in in_blocks and not layers)
        axis = 1 if spatial and rank > 2 else rank - 1
        sites.append(Site(tensor, ops, tuple(layers), axis, spatial and tensor in in_blocks))
    sites.sort(key=lambda site: order[site.readers[0]])

    covered = {op for site in sites for op in site.readers if op.input("x") == site.tensor}
    kept = [
        Kept(op.name, "input", "matches --skip" if policy.skips(op) else "its weight is not int8")
        for op in flow.ops
        if op.type in LAYERS and op not in covered
    ]
    nested = [op for outer in flow.ops for block in outer.blocks for op in block.walk()]
    kept += [
        Kept(op.name, "input", "inside a loop or branch") for op in nested if op.type in LAYERS
    ]
    return sites, kept


def find_output_sites(flow: Dataflow, sites: Sequence[Site], policy: Policy) -> dict[Op, Site]:
    """The pair that may follow each layer, as in coremltools, where the next site is not it."""
    if policy.recipe != "smooth" or policy.output_pairs == "none" or is_convolutional(flow):
        return {}
    # A model's last layer makes its scores, which would be left with 256 values.
    inner: set[str] = set()
    for op in reversed(flow.ops):
        if op.type in _INNER or any(value.name in inner for value in op.outputs):
            inner.update(op.reads())
    taken = {site.tensor for site in sites} | _block_tensors(flow) | {*flow.function.block.outputs}
    found = {}
    for op in (op for site in sites for op in site.layers):
        tensor, readers = key(op), flow.readers[key(op)]
        free = tensor in inner and taken.isdisjoint((tensor, after_activation(flow, op)))
        if free and not any(reader.blocks or policy.skips(reader) for reader in readers):
            axis = 1 if op.type == "conv" else len(flow.shape(tensor)) - 1
            found[op] = Site(tensor, tuple(readers), (), axis, False)
    return found


def is_projection(flow: Dataflow, op: Op) -> bool:
    """A `linear`, or the 1x1 `conv` that stands for one on the Neural Engine."""
    if op.type != "conv":
        return op.type == "linear"
    kernel = flow.function.type_of(op.inputs["weight"][0]).shape[2:]
    keeps_positions = flow.shape(str(op.input("x")))[2:] == flow.shape(key(op))[2:]
    return kernel == (1, 1) and keeps_positions and flow.setting(op, "groups", 1) == 1


def after_activation(flow: Dataflow, op: Op) -> str:
    """The output of `op`, or of the activation that is fused into it."""
    readers = flow.readers[key(op)]
    fused = len(readers) == 1 and readers[0].type in _FUSED and flow.readers[key(readers[0])]
    return key(readers[0] if fused else op)


def _operands(flow: Dataflow, op: Op) -> list[str]:
    """The tensors to quantize before `op`; none unless each is a float activation."""
    names = [flow.activation(op, p) for p in (("x", "y") if op.type == "add" else ("x",))]
    found = [name for name in names if name is not None and flow.shape(name)]
    return found if len(found) == len(names) else []


def _trailing(flow: Dataflow, op: Op, policy: Policy) -> list[Edge]:
    """The pair that follows `op`, or follows the activation fused into it."""
    tensor = after_activation(flow, op)
    return [(tensor, r) for r in flow.readers[tensor] if not r.blocks and not policy.skips(r)]


def _apple_edges(flow: Dataflow, policy: Policy) -> Iterator[Edge]:
    """What `linear_quantize_activations` places under a global config, less its integer adds."""
    for op in flow.ops:
        if op.type in (*LAYERS, *_POOLS, "add") and not policy.skips(op):
            operands = _operands(flow, op)
            yield from ((tensor, op) for tensor in operands)
            if operands:
                yield from _trailing(flow, op, policy)


def _edges(flow: Dataflow, layers: list[Op], policy: Policy, in_blocks: set[str]) -> Iterator[Edge]:
    joins = [
        op
        for op in flow.ops
        if op.type in (*_POOLS, "add")
        and not policy.skips(op)
        and (operands := _operands(flow, op))
        and in_blocks.issuperset(operands)
    ]
    quantized = {*layers, *joins}
    # Where a transformer follows, the last block's output is the start of its residual stream.
    hybrid = any(_starts_transformer(flow, op) for op in flow.ops)
    for op in (*layers, *joins):
        yield from ((tensor, op) for tensor in _operands(flow, op))
        if op.type != "linear" and key(op) in in_blocks:
            after = _trailing(flow, op, policy)
            if not hybrid or all(reader in quantized for _, reader in after):
                yield from after


def is_convolutional(flow: Dataflow) -> bool:
    """Whether the model has feature maps and no transformer."""
    return bool(_block_tensors(flow)) and not any(_starts_transformer(flow, op) for op in flow.ops)


def _block_tensors(flow: Dataflow) -> set[str]:
    """Feature maps: what follows a conv with a real kernel, and precedes any transformer."""

    def is_spatial(op: Op) -> bool:
        return op.type == "conv" and any(
            size != 1 for size in flow.function.type_of(op.inputs["weight"][0]).shape[2:]
        )

    maps = flow.downstream(is_spatial) - flow.downstream(lambda op: _starts_transformer(flow, op))
    return {name for name in maps if len(flow.shape(name)) > 2}


def _starts_transformer(flow: Dataflow, op: Op) -> bool:
    if op.type == "softmax":
        return any(reader.type in ("matmul", "einsum") for reader in flow.readers[key(op)])
    if op.type == "gather":
        return flow.constant(op, "x") is not None and len(op.outputs[0].type.shape) > 1
    return op.type in ("layer_norm", "scaled_dot_product_attention")
