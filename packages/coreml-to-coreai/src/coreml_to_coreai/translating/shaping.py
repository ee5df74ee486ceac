"""Ops that move values and compute none."""

import coreai.authoring as ai
import numpy as np
from coreai.authoring import Value

from coreml_run.mlpackage.graph import Array
from coreml_to_coreai.translating.apple import with_sizes
from coreml_to_coreai.translating.values import (
    OPEN,
    Index,
    Site,
    Unsupported,
    like,
    literal,
    shape_of,
    size_of,
    sizes,
    transpose,
    unsigned,
    vector,
)

Mask = list[bool] | None


def _known(shape: list[Index]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]


def identity(x: Value) -> Value:
    return x


def reshape(site: Site, x: Value, shape: list[Index]) -> Value:
    declared, wanted = site.outputs[0].shape, list(shape)
    added = len(declared) - x.type.rank
    if added > 0 and declared.count(None) == 1 and list(declared) == [1] * added + sizes(x):
        # The optimizer moves such a reshape past an op that broadcasts, where its -1 is wrong.
        return expand_dims(x, list(range(added)))
    for axis, size in enumerate(shape):
        if (known := declared[axis]) is not None:
            wanted[axis] = known
        elif isinstance(size, int) and size == 0:  # that of the input's axis, counted from the end
            wanted[axis] = size_of(x, axis - len(shape))
    return with_sizes(ai.reshape(x, vector(wanted)), declared)


def expand_dims(x: Value, axes: list[int]) -> Value:
    return ai.expand_dims(x, sorted(axis % (x.type.rank + len(axes)) for axis in axes))


def squeeze(x: Value, axes: list[int] | None = None) -> Value:
    if axes is None:
        axes = [axis for axis, size in enumerate(sizes(x)) if size == 1]
    return ai.shrink_dims(x, sorted(axis % x.type.rank for axis in axes)) if axes else x


def tile(x: Value, reps: list[int]) -> Value:
    return ai.tile(x, unsigned(reps))


def concat(values: list[Value], axis: int, interleave: bool = False) -> Value:
    values = [x if x.type.rank else expand_dims(x, [0]) for x in values]
    first = values[0]
    axis %= first.type.rank
    if not interleave:
        return ai.concat(axis, values)
    if (size := sizes(first)[axis]) is None:
        raise Unsupported("interleave along an axis of unknown size")
    shape = [size_of(first, other) for other in range(first.type.rank)]
    shape[axis] = size * len(values)
    return with_sizes(ai.reshape(stack(values, axis + 1), vector(shape)), _known(shape))


def stack(values: list[Value], axis: int) -> Value:
    return concat([expand_dims(value, [axis]) for value in values], axis)


def pad(x: Value, pad: list[int], mode: str = "constant", constant_val: float = 0.0) -> Value:
    if not any(pad):
        return x
    amounts = [0] * (2 * x.type.rank - len(pad)) + pad
    return ai.pad(x, unsigned(amounts), like(x, constant_val), mode)


def fill(shape: list[Index], value: Array) -> Value:
    ones = literal(value.reshape([1] * len(shape)))
    return with_sizes(ai.broadcast_to(ones, ai.cast(vector(shape), np.uint32)), _known(shape))


def range_1d(start: Value, end: Value, step: Value) -> Value:
    return ai.range_(start, end, step)


def gather(
    x: Value, indices: Value, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False
) -> Value:
    if batch_dims:
        raise Unsupported("batch_dims")
    axis, count = axis % x.type.rank, indices.type.rank
    indices = ai.expand_dims(ai.cast(indices, np.int32), [count])
    if axis == 0:
        return ai.gather_nd(x, indices)
    others = [other for other in range(x.type.rank) if other != axis]
    y = ai.gather_nd(transpose(x, [axis, *others]), indices)
    before, after = range(count, count + axis), range(count + axis, y.type.rank)
    return transpose(y, [*before, *range(count), *after])


def gather_along_axis(
    x: Value, indices: Value, axis: int = 0, validate_indices: bool = False
) -> Value:
    return ai.gather_along_axis(x, ai.cast(indices, np.int32), axis % x.type.rank)


def _bounds(
    begin: list[Index],
    end: list[Index],
    stride: list[int] | None,
    begin_mask: Mask,
    end_mask: Mask,
    squeeze_mask: Mask,
) -> tuple[list[Index], list[Index], list[int]]:
    """The same slice without masks. A squeezed axis keeps its one element."""
    starts, stops, steps = list(begin), list(end), list(stride or [1] * len(begin))
    if min(steps) < 1:
        raise Unsupported("a negative stride")
    for axis in range(len(begin)):
        if begin_mask and begin_mask[axis]:
            starts[axis] = 0
        if end_mask and end_mask[axis]:
            stops[axis] = OPEN
        if squeeze_mask and squeeze_mask[axis]:
            if not isinstance(start := starts[axis], int):
                raise Unsupported("a computed index on a squeezed axis")
            stops[axis], steps[axis] = start + 1 or OPEN, 1
    return starts, stops, steps


def _marked(mask: Mask) -> list[int]:
    return [axis for axis, marked in enumerate(mask or ()) if marked]


def _sliced(x: Value, starts: list[Index], stops: list[Index], steps: list[int]) -> Value:
    known: list[int | None] = []
    for size, *bounds in zip(sizes(x), starts, stops, steps, strict=True):
        fixed = all(isinstance(bound, int) for bound in bounds)
        known.append(len(range(size)[slice(*bounds)]) if fixed and size is not None else None)
    return with_sizes(ai.slice_(x, vector(starts), vector(stops), vector(steps)), known)


def slice_by_index(
    site: Site,
    x: Value,
    begin: list[Index],
    end: list[Index],
    stride: list[int] | None = None,
    begin_mask: Mask = None,
    end_mask: Mask = None,
    squeeze_mask: Mask = None,
) -> Value:
    y = _sliced(x, *_bounds(begin, end, stride, begin_mask, end_mask, squeeze_mask))
    squeezed, declared = _marked(squeeze_mask), list(site.outputs[0].shape)
    for axis in squeezed:
        declared.insert(axis, 1)
    return squeeze(with_sizes(y, declared), squeezed)


def slice_update(
    x: Value,
    update: Value,
    begin: list[Index],
    end: list[Index],
    stride: list[int] | None = None,
    begin_mask: Mask = None,
    end_mask: Mask = None,
    squeeze_mask: Mask = None,
) -> Value:
    bounds = _bounds(begin, end, stride, begin_mask, end_mask, squeeze_mask)
    if squeezed := _marked(squeeze_mask):
        update = expand_dims(update, squeezed)
    return ai.slice_update(x, *map(vector, bounds), update)


def cut(x: Value, axis: int, start: int, stop: int = OPEN) -> Value:
    begin: list[Index] = [0] * x.type.rank
    end: list[Index] = [OPEN] * x.type.rank
    begin[axis], end[axis] = start, stop
    return _sliced(x, begin, end, [1] * x.type.rank)


def split(
    site: Site,
    x: Value,
    axis: int,
    num_splits: int | None = None,
    split_sizes: list[int] | None = None,
) -> list[Value]:
    parts, start = [], 0
    for output in site.outputs:
        if (size := output.shape[axis]) is None:
            raise Unsupported("parts of unknown size")
        parts.append(cut(x, axis, start, start + size))
        start += size
    return parts


def shape(x: Value) -> Value:
    return shape_of(x)


TABLE = {
    "concat": concat,
    "expand_dims": expand_dims,
    "fill": fill,
    "gather": gather,
    "gather_along_axis": gather_along_axis,
    "identity": identity,
    "pad": pad,
    "range_1d": range_1d,
    "reshape": reshape,
    "shape": shape,
    "slice_by_index": slice_by_index,
    "slice_update": slice_update,
    "split": split,
    "squeeze": squeeze,
    "stack": stack,
    "tile": tile,
    "transpose": transpose,
}
