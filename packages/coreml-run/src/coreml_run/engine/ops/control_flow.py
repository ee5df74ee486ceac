"""Branches, loops, and the lists that loops fill."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from coreml_run.engine.opdef import Context, OpDef


def cond(ctx: Context, pred: Tensor) -> tuple[Any, ...]:
    return ctx.run_block(0 if pred else 1)


def while_loop(ctx: Context, loop_vars: tuple[Any, ...]) -> tuple[Any, ...]:
    while ctx.run_block(0, *loop_vars)[0]:
        loop_vars = ctx.run_block(1, *loop_vars)
    return loop_vars


@dataclass(frozen=True)
class TensorList:
    """A MIL list. A write makes a new one, since the old one may still be read."""

    items: tuple[Tensor | None, ...]
    growable: bool
    blank: Tensor
    """Has the shape of an element, for reading one that was never written."""

    def read(self, index: int) -> Tensor:
        if not 0 <= index < len(self.items):
            raise ValueError(f"index {index} is outside a list of length {len(self.items)}")
        item = self.items[index]
        return torch.zeros_like(self.blank) if item is None else item

    def write(self, indices: list[int], values: Iterable[Tensor]) -> TensorList:
        items, blank = list(self.items), self.blank
        for index, value in zip(indices, values, strict=True):
            if index < 0 or (index >= len(items) and not self.growable):
                raise ValueError(f"index {index} is outside a list of length {len(items)}")
            items += [None] * (index + 1 - len(items))
            items[index] = blank = value
        return replace(self, items=tuple(items), blank=blank)


def make_list(
    ctx: Context,
    elem_shape: tuple[Any, ...] = (),
    init_length: int = 1,
    dynamic_length: bool = True,
    dtype: str = "fp32",
) -> TensorList:
    # A string names a size that is not known until an element is written.
    shape = [1 if isinstance(size, str) else int(size) for size in elem_shape]
    blank = torch.zeros(shape, device=ctx.device)
    return TensorList((None,) * init_length, dynamic_length, blank)


def list_length(ctx: Context, ls: Any) -> Tensor:
    return torch.tensor(len(ls.items), device=ctx.device)


def list_read(ls: Any, index: Tensor) -> Any:
    return ls.read(int(index))


def list_write(ls: Any, index: Tensor, value: Tensor) -> Any:
    return ls.write([int(index)], [value])


def list_gather(ls: Any, indices: list[int]) -> Tensor:
    return torch.stack([ls.read(index) for index in indices])


def list_scatter(ls: Any, indices: list[int], value: Tensor) -> Any:
    return ls.write(indices, value.unbind())


TABLE = {
    # A block may read any outer value, so constant inputs do not make these constant.
    "cond": OpDef(cond, pure=False),
    "while_loop": OpDef(while_loop, pure=False),
    "make_list": OpDef(make_list),
    "list_length": OpDef(list_length),
    "list_read": OpDef(list_read),
    "list_write": OpDef(list_write),
    "list_gather": OpDef(list_gather),
    "list_scatter": OpDef(list_scatter),
}
