"""Ops that rearrange, join or pad tensors without computing new values."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coreml_run.engine.opdef import Context, OpDef
from coreml_run.engine.ops.arguments import along, one_of


def identity(x: Any) -> Any:
    return x


def reshape(ctx: Context, x: Tensor, shape: list[int]) -> Tensor:
    if 0 in shape and (x.numel() or len(shape) == x.dim()):
        if ctx.opset < 17 and len(shape) != x.dim():
            raise ValueError("before iOS 17, a shape with a 0 must have the rank of the input")
        # A 0 keeps the size at the same place, counting from the right.
        sizes = [1] * len(shape) + list(x.shape)
        shape = [size or sizes[axis] for axis, size in enumerate(shape, -len(shape))]
    return x.reshape(shape)


def reshape_like(
    x: Tensor,
    ref_tensors: tuple[Tensor, ...],
    begins: tuple[Tensor, ...],
    ends: tuple[Tensor, ...],
    end_masks: tuple[Tensor, ...],
) -> Tensor:
    shape: list[int] = []
    for reference, begin, end, to_end in zip(ref_tensors, begins, ends, end_masks, strict=True):
        shape += reference.shape[int(begin) : None if to_end else int(end)]
    return x.reshape(shape)


def expand_dims(x: Tensor, axes: list[int]) -> Tensor:
    rank = x.dim() + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes)


def flatten2d(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def transpose(x: Tensor, perm: list[int]) -> Tensor:
    return x.permute(perm)


def reverse(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.flip(list(range(x.dim())) if axes is None else axes)


def reverse_sequence(x: Tensor, lengths: Tensor, seq_axis: int = 0, batch_axis: int = 0) -> Tensor:
    if ((lengths < 0) | (lengths > x.shape[seq_axis])).any():
        raise ValueError(f"a length is outside 0 to {x.shape[seq_axis]}")
    steps = along(torch.arange(x.shape[seq_axis], device=x.device), seq_axis, x.dim())
    lengths = along(lengths, batch_axis, x.dim())
    source = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x.gather(seq_axis, source.expand_as(x))


def concat(values: tuple[Tensor, ...], axis: int, interleave: bool = False) -> Tensor:
    if values[0].dim() == 0:  # scalars join into a vector, which is how shapes are built
        return torch.stack(values)
    if not interleave:
        return torch.cat(values, axis)
    axis %= values[0].dim()
    return torch.stack(values, axis + 1).flatten(axis, axis + 1)


def stack(values: tuple[Tensor, ...], axis: int) -> Tensor:
    return torch.stack(values, axis)


def split(
    x: Tensor, axis: int, num_splits: int = 1, split_sizes: list[int] | None = None
) -> tuple[Tensor, ...]:
    sizes = split_sizes or [x.shape[axis] // num_splits] * num_splits
    return tuple(x.split_with_sizes(sizes, axis))


def tile(x: Tensor, reps: list[int]) -> Tensor:
    return x.tile(reps)


def pad(x: Tensor, pad: list[int], mode: str = "constant", constant_val: float = 0.0) -> Tensor:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    mode = one_of("mode", mode, "constant", "reflect", "replicate")
    if mode == "constant":
        return F.pad(x, [amount for pair in reversed(pairs) for amount in pair], value=constant_val)
    # F.pad has these modes only for some ranks.
    for axis, (before, after) in enumerate(pairs, -len(pairs)):
        last = x.shape[axis] - 1
        if mode == "reflect" and max(before, after) > last:
            raise ValueError(f"cannot reflect {max(before, after)} of {last + 1} elements")
        source = torch.arange(-before, last + 1 + after, device=x.device)
        source = last - (last - source.abs()).abs() if mode == "reflect" else source.clamp(0, last)
        x = x.index_select(axis, source)
    return x


def band_part(x: Tensor, lower: int = -1, upper: int = -1) -> Tensor:
    if lower >= 0:
        x = x.triu(-lower)
    return x.tril(upper) if upper >= 0 else x


def sliding_windows(x: Tensor, axis: int, size: int, stride: int = 1) -> Tensor:
    # Windows overlap in memory, so a later in-place update needs them copied.
    return x.unfold(axis, size, stride).movedim(-1, axis % x.dim() + 1).contiguous()


def depth_to_space(x: Tensor, block_size: int) -> Tensor:
    """Unlike pixel_shuffle, the position in the block is the slow part of the channel index."""
    n, _, height, width = x.shape
    blocks = x.reshape(n, block_size, block_size, -1, height, width)
    return blocks.permute(0, 3, 4, 1, 5, 2).reshape(n, -1, height * block_size, width * block_size)


def space_to_depth(x: Tensor, block_size: int) -> Tensor:
    blocks: Tensor = x.unflatten(3, (-1, block_size)).unflatten(2, (-1, block_size))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    return torch.pixel_shuffle(x, upscale_factor)


def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    return torch.pixel_unshuffle(x, downscale_factor)


def space_to_batch(x: Tensor, block_shape: list[int], paddings: list[list[int]]) -> Tensor:
    x = F.pad(x, paddings[1] + paddings[0])
    blocks: Tensor = x.unflatten(3, (-1, block_shape[1])).unflatten(2, (-1, block_shape[0]))
    return blocks.permute(3, 5, 0, 1, 2, 4).flatten(0, 2)


def batch_to_space(x: Tensor, block_shape: list[int], crops: list[list[int]]) -> Tensor:
    blocks = x.unflatten(0, (*block_shape, -1)).permute(2, 3, 4, 0, 5, 1)
    return crop(blocks.flatten(4, 5).flatten(2, 3), *crops)


def crop(x: Tensor, crop_height: list[int], crop_width: list[int]) -> Tensor:
    (top, bottom), (left, right) = crop_height, crop_width
    return x[..., top : x.shape[-2] - bottom, left : x.shape[-1] - right]


TABLE = {
    "band_part": OpDef(band_part, exact=True),
    "batch_to_space": OpDef(batch_to_space, exact=True),
    "concat": OpDef(concat, exact=True),
    "crop": OpDef(crop, exact=True),
    "depth_to_space": OpDef(depth_to_space, exact=True),
    "expand_dims": OpDef(expand_dims, exact=True),
    "flatten2d": OpDef(flatten2d, exact=True),
    "identity": OpDef(identity, exact=True),
    "pad": OpDef(pad, exact=True),
    "pixel_shuffle": OpDef(pixel_shuffle, exact=True),
    "pixel_unshuffle": OpDef(pixel_unshuffle, exact=True),
    "reshape": OpDef(reshape, exact=True),
    "reshape_like": OpDef(reshape_like, exact=True),
    "reverse": OpDef(reverse, exact=True),
    "reverse_sequence": OpDef(reverse_sequence, exact=True),
    "sliding_windows": OpDef(sliding_windows, exact=True),
    "space_to_batch": OpDef(space_to_batch, exact=True),
    "space_to_depth": OpDef(space_to_depth, exact=True),
    "split": OpDef(split, exact=True),
    "squeeze": OpDef(squeeze, exact=True),
    "stack": OpDef(stack, exact=True),
    "tile": OpDef(tile, exact=True),
    "transpose": OpDef(transpose, exact=True),
}
