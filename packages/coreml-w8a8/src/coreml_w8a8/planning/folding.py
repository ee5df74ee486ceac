"""Find where a per-channel factor on an activation can be absorbed by earlier constants.

Those are a norm's, a constant `mul`'s or a layer's, also through a slice, a transpose, a ReLU or a
gate. Elsewhere the factors become one `mul`, except inside a convolutional block, where that would
break the int8 chain.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from coreml_run.mlpackage.graph import Op
from coreml_w8a8.planning.dataflow import Dataflow
from coreml_w8a8.planning.placement import LAYERS, Site, is_projection
from coreml_w8a8.planning.weights import Weight
from coreml_w8a8.policy import Policy

# f(s * x) == s * f(x) for every s > 0, channel by channel.
_HOMOGENEOUS = ("identity", "relu", "leaky_relu", "max_pool", "avg_pool")


@dataclass(frozen=True)
class Fold:
    """A constant parameter to multiply by the factor."""

    op: Op
    parameter: str
    trailing: int = 0
    """How many of the constant's axes follow the one that the factor runs along."""
    before: int = 0
    after: int = 0
    """Channels on either side that a later slice drops. They keep their values."""
    through: tuple[str, ...] = ()
    """The tensors on the way, which are scaled as well."""


def can_smooth(flow: Dataflow, site: Site, weights: Mapping[str, Weight]) -> bool:
    """Whether every reader can undo the factor in a weight of its own."""
    own = all(weights[str(op.input("weight"))].private for op in site.layers)
    return own and _only_layers_read(flow, site)


def find_repeats(
    flow: Dataflow, sites: Sequence[Site], weights: Mapping[str, Weight]
) -> list[list[Site]]:
    """Groups of sites that are all the uses of the same weights, so one set of factors serves."""
    groups = defaultdict(list)
    for site in sites:
        names = frozenset(str(op.input("weight")) for op in site.layers)
        linear = all(is_projection(flow, op) for op in site.layers)
        if linear and _only_layers_read(flow, site) and all(weights[n].repeated for n in names):
            groups[names].append(site)
    return [
        group
        for names, group in groups.items()
        if {op for name in names for op in flow.readers[name]}
        == {op for site in group for op in site.layers}
    ]


def _only_layers_read(flow: Dataflow, site: Site) -> bool:
    return (
        site.readers == site.layers
        and len({op.type for op in site.layers}) == 1
        and flow.shape(site.tensor)[site.axis] is not None
    )


def find_fold(
    flow: Dataflow, site: Site, sites: Sequence[Site], weights: Mapping[str, Weight], policy: Policy
) -> tuple[Fold, ...]:
    """The constants that scale the site's tensor and nothing else; empty if there are none."""
    shape = flow.shape(site.tensor)
    others = {other.tensor: other for other in sites if other is not site}

    def search(
        tensor: str, readers: list[Op], channels: int | None, trailing: int
    ) -> tuple[Fold, ...]:
        """`trailing` axes of the tensor follow its channels."""
        other, axis = others.get(tensor), len(flow.shape(tensor)) - 1 - trailing
        # Another site's grid can follow the factors only if it has the very same channels.
        if other and (other.axis != axis or channels != shape[site.axis]):
            return ()
        found = step(tensor, readers, channels, trailing)
        return tuple(replace(fold, through=(*fold.through, tensor)) for fold in found)

    def step(
        tensor: str, readers: list[Op], channels: int | None, trailing: int
    ) -> tuple[Fold, ...]:
        op, found = flow.producer(tensor), flow.shape(tensor)
        if op is None or policy.skips(op) or not flow.read_only_by(tensor, readers):
            return ()
        if channels is None or len(found) <= trailing or found[-1 - trailing] != channels:
            return ()
        x = str(op.input("x"))
        if op.type in _HOMOGENEOUS or (op.type == "cast" and flow.activation(op, "x")):
            pools_channels = op.type.endswith("pool") and trailing != len(found) - 2
            return () if pools_channels else search(x, [op], channels, trailing)
        if (moved := _trailing_before(flow, op, trailing)) is not None:
            return search(x, [op], channels, moved)
        if op.type == "slice_by_index" and (window := _window(flow, op, -1 - trailing)):
            before, after = window
            return tuple(
                replace(fold, before=fold.before + before, after=fold.after + after)
                for fold in search(x, [op], before + channels + after, trailing)
            )
        if op.type == "mul":
            for parameter in ("y", "x"):
                if flow.constant(op, parameter) is not None:
                    return (Fold(op, parameter, trailing),)
            y = str(op.input("y"))
            if x == y:
                return ()
            return search(y, [op], channels, trailing) or search(x, [op], channels, trailing)
        if op.type == "layer_norm":
            axes = [axis % len(found) for axis in flow.setting(op, "axes", [])]
            if axes != [len(found) - 1 - trailing] or flow.constant(op, "gamma") is None:
                return ()
            return _with_offset(flow, Fold(op, "gamma"), "beta")
        if op.type in LAYERS:
            folds = output_fold(flow, op, weights)
            return folds if folds and trailing == folds[0].trailing - 1 else ()
        return ()

    return search(site.tensor, list(site.readers), shape[site.axis], len(shape) - 1 - site.axis)


def _trailing_before(flow: Dataflow, op: Op, trailing: int) -> int | None:
    """How many axes follow the channels in the input of an op that only moves axes."""
    rank = len(op.outputs[0].type.shape)
    axis = rank - 1 - trailing
    if op.type == "transpose":
        return rank - 1 - int(flow.setting(op, "perm", [])[axis]) % rank
    if op.type == "expand_dims":
        added = [each % rank for each in flow.setting(op, "axes", [])]
        return None if axis in added else trailing - sum(each > axis for each in added)
    return None


def output_fold(flow: Dataflow, layer: Op, weights: Mapping[str, Weight]) -> tuple[Fold, ...]:
    """The layer's own constants that scale its output channels; empty if they are not its own."""
    weight = weights.get(str(layer.input("weight")))
    if weight is None or not weight.private:
        return ()
    return _with_offset(flow, Fold(layer, "weight", len(weight.constant.type.shape) - 1), "bias")


def _window(flow: Dataflow, op: Op, axis: int) -> tuple[int, int] | None:
    """How many channels a plain slice drops before and after those that it keeps."""
    source, result = flow.shape(str(op.input("x"))), op.outputs[0].type.shape
    if len(source) != len(result) or flow.constant(op, "begin") is None:
        return None
    total, kept = source[axis], result[axis]
    if total is None or kept is None or flow.setting(op, "stride", [1] * len(source))[axis] != 1:
        return None
    from_start = flow.setting(op, "begin_mask", [False] * len(source))[axis]
    written = 0 if from_start else flow.setting(op, "begin", [])[axis]
    begin, _, _ = slice(written, None).indices(total)  # It may count from the end.
    return begin, total - begin - kept


def _with_offset(flow: Dataflow, fold: Fold, offset: str) -> tuple[Fold, ...]:
    if fold.op.input(offset) is None:
        return (fold,)
    return () if flow.constant(fold.op, offset) is None else (fold, Fold(fold.op, offset))
