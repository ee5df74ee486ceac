"""Find the constants that become 8-bit, and say why the other large ones do not."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from coreml_run.mlpackage.graph import Constant, Op
from coreml_w8a8.planning.dataflow import FLOATS, Array, Dataflow
from coreml_w8a8.planning.grids import Grid, pack, to_tensor
from coreml_w8a8.policy import Policy

MIN_ELEMENTS = 2048
_COARSE = 0.02  # The relative error of a table's rows up to which one grid will do.
_MEASURED_VALUES = 2**22  # at a time


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    constant: Constant
    role: Literal["linear", "conv", "matmul", "embedding", "tied"]
    axis: int | None
    """The axis with one symmetric int8 scale per index; None is per-tensor asymmetric uint8."""
    private: bool
    """One op reads it and nothing shares its storage, so its channels may be rescaled."""
    repeated: bool = False
    """The same, but several ops read it, as in ALBERT. They would all have to be rescaled alike."""


@dataclass(frozen=True)
class Kept:
    """Something left in float16."""

    name: str
    what: Literal["weight", "input"]
    reason: str


def find_weights(
    flow: Dataflow, policy: Policy, shared_blobs: Collection[tuple[str, int]] = ()
) -> tuple[dict[str, Weight], list[Kept]]:
    """`shared_blobs` is the storage that the package's other functions use."""
    constants = {
        op.outputs[0].name: constant
        for op in flow.ops
        if op.type == "const" and (constant := flow.constant(op, "val")) is not None
    }
    stored = Counter(constant.blob for constant in constants.values())
    weights, kept = {}, []
    for name, constant in constants.items():
        readers = flow.readers[name]
        if constant.type.dtype not in FLOATS or not readers:
            continue
        axes = {_channel_axis(flow, op, name) for op in readers}
        reason = _reason_to_keep(flow, policy, name, axes)
        if reason is not None:
            is_weight = None not in axes
            if constant.type.size >= MIN_ELEMENTS or (is_weight and len(constant.type.shape) > 1):
                kept.append(Kept(name, "weight", reason))
            continue
        types = {op.type for op in readers}
        alone = constant.blob is None or (
            stored[constant.blob] == 1 and constant.blob not in shared_blobs
        )
        axis, private = axes.pop(), alone and len(readers) == 1
        if types == {"gather"}:
            per_row = policy.embeddings == "per-row" or (
                policy.embeddings == "auto" and _needs_row_grids(constant.array(), axis or 0)
            )
            weights[name] = Weight(name, constant, "embedding", axis if per_row else None, False)
        elif "gather" in types:
            weights[name] = Weight(name, constant, "tied", axis, False)
        elif "matmul" in types:
            weights[name] = Weight(name, constant, "matmul", axis, False)
        else:
            role: Literal["conv", "linear"] = "conv" if "conv" in types else "linear"
            weights[name] = Weight(name, constant, role, axis, private, alone and not private)
    return _join_tied_tables(weights), kept


def _needs_row_grids(table: Array, axis: int) -> bool:
    """Whether one grid for the table costs its rows much, and more than a grid each would."""
    rows = np.moveaxis(table, axis, 0)
    parts = np.array_split(rows, min(len(rows), math.ceil(rows.size / _MEASURED_VALUES)))
    ends = torch.cat([torch.stack(to_tensor(part).aminmax()) for part in parts])
    if not ends.isfinite().all():
        return False
    shared, errors = Grid.covering(float(ends.min()), float(ends.max()), "uint8"), []
    for values in map(to_tensor, parts):
        packed, norms = pack(values.clone(), 0), values.norm(dim=1)
        on_one_grid = shared.snap(values)
        on_own_grids = to_tensor(packed.data) * to_tensor(packed.scale)
        distances = torch.stack([(x - values).norm(dim=1) for x in (on_one_grid, on_own_grids)])
        errors.append((distances / norms)[:, norms > 0])
    one, each = torch.cat(errors, 1).square().mean(1).sqrt().tolist()
    return bool(one > max(_COARSE, each))


def _join_tied_tables(weights: dict[str, Weight]) -> dict[str, Weight]:
    """A table and a head may be two constants over one blob. Both then get the head's format."""
    heads = {w.constant.blob: w for w in weights.values() if w.role in ("linear", "matmul")}
    for name, weight in weights.items():
        head = heads.get(weight.constant.blob) if weight.constant.blob else None
        if weight.role == "embedding" and head is not None:
            weights[name] = Weight(name, weight.constant, "tied", head.axis, False)
    return weights


def _reason_to_keep(flow: Dataflow, policy: Policy, name: str, axes: set[int | None]) -> str | None:
    readers = flow.readers[name]
    if None in axes or name in flow.function.block.outputs:
        return f"not a weight: read by {', '.join(sorted({op.type for op in readers}))}"
    if flow.function.types[name].size < MIN_ELEMENTS:
        return f"under {MIN_ELEMENTS:,} elements"
    if any(policy.skips(op) for op in readers):
        return "matches --skip"
    if len(axes) > 1:
        return "its readers disagree on the channel axis"
    if all(op.type == "gather" for op in readers) and not _is_embedding(flow, name):
        return "a mask or rotary table, not an embedding"
    if all(op.type == "matmul" for op in readers) and _is_mask(flow, name):
        return "a mask, not a weight"
    return None


def _channel_axis(flow: Dataflow, op: Op, name: str) -> int | None:
    """The output-channel axis of constant `name` in `op`; None if it is not the op's weight."""
    rank = len(flow.shape(name))
    if rank < 2:
        return None
    if op.type in ("linear", "conv") and op.input("weight") == name:
        return 0
    if op.type == "gather" and op.input("x") == name:
        return int(flow.setting(op, "axis", 0)) % rank
    if op.type == "matmul" and op.input("y") == name:
        return rank - (2 if flow.setting(op, "transpose_y", False) else 1)
    if op.type == "matmul" and op.input("x") == name:
        return rank - (1 if flow.setting(op, "transpose_x", False) else 2)
    return None


def _is_mask(flow: Dataflow, name: str) -> bool:
    """Running sums and shifts are often written as a product with zeros and ones."""
    values = flow.function.constants[name].array().reshape(-1)
    if not np.isin(values[:MIN_ELEMENTS], (-1, 0, 1)).all():  # Most weights need no full pass.
        return False
    return bool(np.isin(values, (-1, 0, 1)).all())


# Ops that only move the rows that a look-up returned.
_LAYOUT = {"cast", "expand_dims", "identity", "reshape", "squeeze", "tile", "transpose"}
_LAYOUT |= {"concat", "slice_by_index", "slice_by_size", "split"}


def _is_embedding(flow: Dataflow, name: str) -> bool:
    """Rotary tables are looked up too, but multiply activations; masks end in a softmax."""
    if len(flow.shape(name)) != 2:
        return False
    values = to_tensor(flow.function.constants[name].array())
    if values.min() <= -1e4:
        return False
    pending = [value.name for op in flow.readers[name] for value in op.outputs]
    while pending:
        rows = pending.pop()
        for op in flow.readers[rows]:
            if op.type in _LAYOUT:
                pending += [value.name for value in op.outputs]
            elif op.type == "scaled_dot_product_attention" or _gates(flow, op, rows):
                return False
    return True


def _gates(flow: Dataflow, op: Op, rows: str) -> bool:
    """Whether `op` multiplies `rows` into another activation, rather than just scaling them."""
    if op.type != "mul":
        return False
    other = flow.activation(op, "y" if op.input("x") == rows else "x")
    return other is not None and other != rows and flow.shape(other)[-1:] not in ((), (1,))
