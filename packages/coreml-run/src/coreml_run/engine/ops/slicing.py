"""Reading and replacing NumPy-style slices. Reads are views, so a cache is not copied."""

from __future__ import annotations

from torch import Tensor

from coreml_run.engine.opdef import OpDef


def _view(
    x: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None,
    begin_mask: list[bool] | None,
    end_mask: list[bool] | None,
    squeeze_mask: list[bool] | None,
) -> tuple[Tensor, list[int]]:
    """The slice as a view, and its axes that run backwards, which a view cannot express."""
    index: list[int | slice] = []
    backwards = []
    kept = 0
    for axis, size in enumerate(x.shape):
        start = None if begin_mask and begin_mask[axis] else begin[axis]
        if squeeze_mask and squeeze_mask[axis]:
            if not -size <= (start or 0) < size:
                raise ValueError(f"index {start} is out of bounds for a dimension of size {size}")
            index.append(start or 0)
            continue
        stop = None if end_mask and end_mask[axis] else end[axis]
        step = stride[axis] if stride else 1
        if step < 0:
            forwards = range(size)[start:stop:step][::-1]
            start, stop, step = (forwards[0], forwards[-1] + 1, -step) if forwards else (0, 0, 1)
            backwards.append(kept)
        index.append(slice(start, stop, step))
        kept += 1
    return x[tuple(index)], backwards


def slice_by_index(
    x: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Tensor:
    view, backwards = _view(x, begin, end, stride, begin_mask, end_mask, squeeze_mask)
    return view.flip(backwards) if backwards else view


def slice_by_size(x: Tensor, begin: list[int], size: list[int]) -> Tensor:
    for axis, (start, length) in enumerate(zip(begin, size, strict=True)):
        if start < 0:
            start += x.shape[axis]
        x = x.narrow(axis, start, x.shape[axis] - start if length == -1 else length)
    return x


def slice_update_in_place(
    x: Tensor,
    update: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Tensor:
    view, backwards = _view(x, begin, end, stride, begin_mask, end_mask, squeeze_mask)
    # Broadcasting would hide a write past the end of a cache.
    if view.shape != update.shape and not view.numel() == update.numel() == 1:
        raise ValueError(f"the update has shape {list(update.shape)}, its slice {list(view.shape)}")
    if backwards:
        update = update.flip(backwards)
    elif update.untyped_storage().data_ptr() == x.untyped_storage().data_ptr():
        update = update.clone()  # one part of x is moving onto another
    view.copy_(update.reshape(view.shape))
    return x


def slice_update(
    x: Tensor,
    update: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Tensor:
    return slice_update_in_place(
        x.clone(), update, begin, end, stride, begin_mask, end_mask, squeeze_mask
    )


TABLE = {
    "slice_by_index": OpDef(slice_by_index, exact=True),
    "slice_by_size": OpDef(slice_by_size, exact=True),
    "slice_update": OpDef(slice_update, exact=True, in_place=slice_update_in_place),
}
