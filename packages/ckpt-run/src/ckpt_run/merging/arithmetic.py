"""One merged tensor, computed a few megabytes at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ckpt_run.running.tensor_files import read_tensor, slabs
from manifest_common.model.headers import TensorInfo


@dataclass(frozen=True)
class Update:
    """`scale * B @ A`, which is [outputs, inputs]. `magnitude` is DoRA's norm of each output.

    mlx-lm stores both factors transposed, and takes the norms of a table by its rows.
    """

    a: TensorInfo | None  # a bias has only B
    b: TensorInfo
    scale: float
    magnitude: TensorInfo | None = None
    transposed: bool = False  # tables and GPT-2's layers are stored as [inputs, outputs]
    is_table: bool = False
    is_mlx: bool = False


@dataclass(frozen=True)
class Merged:
    """A stored tensor with an update added, or with the rows `ids` replaced by `rows`."""

    stored: TensorInfo
    update: Update | None = None
    rows: TensorInfo | None = None
    ids: tuple[int, ...] = ()

    @property
    def changes(self) -> bool:
        return bool(self.update or self.rows)

    def pieces(self) -> Iterator[Tensor]:
        """Its rows in order: in float32 if it changes, and otherwise as stored."""
        if self.update:
            return self._updated(self.update)
        if self.rows:
            return self._replaced(_floats(self.rows))
        return (read_tensor(self.stored, rows) for rows in slabs(self.stored))

    def _replaced(self, new: Tensor) -> Iterator[Tensor]:
        ids = torch.tensor(self.ids)
        for rows in slabs(self.stored):
            piece, inside = _floats(self.stored, rows), (ids >= rows.start) & (ids < rows.stop)
            piece[ids[inside] - rows.start] = new[inside]
            yield piece

    def _updated(self, update: Update) -> Iterator[Tensor]:
        if update.magnitude is None:
            yield from (piece for _, piece in self._sums(update))
            return
        magnitude = _floats(update.magnitude).flatten()
        if update.transposed and not (update.is_mlx and update.is_table):
            squares = torch.zeros_like(magnitude, dtype=torch.float64)
            for _, piece in self._sums(update):
                squares += piece.square().sum(0)
            gain = _gain(magnitude, squares.sqrt().float())
            yield from (piece * gain for _, piece in self._sums(update))
            return
        for rows, piece in self._sums(update):
            yield piece * _gain(magnitude[rows], piece.norm(dim=1))[:, None]

    def _sums(self, update: Update) -> Iterator[tuple[slice, Tensor]]:
        left = _floats(update.b)
        right = _floats(update.a) if update.a else None
        if right is not None and update.is_mlx:
            left, right = left.T, right.T
        if right is not None and update.transposed:
            left, right = right.T.contiguous(), left.T.contiguous()
        for rows in slabs(self.stored):
            step = left[rows] if right is None else left[rows] @ right
            yield rows, _floats(self.stored, rows).add_(step, alpha=update.scale)


def _gain(magnitude: Tensor, norm: Tensor) -> Tensor:
    return torch.where(norm == 0, 0, magnitude / norm)


def _floats(info: TensorInfo, rows: slice = slice(None)) -> Tensor:
    return read_tensor(info, rows).float()


def is_zero(info: TensorInfo) -> bool:
    return not _floats(info).any()


def are_equal(first: Merged, second: Merged) -> bool:
    if first == second:
        return True
    if (first.stored.shape, first.stored.dtype) != (second.stored.shape, second.stored.dtype):
        return False
    pairs = zip(first.pieces(), second.pieces(), strict=True)
    return all(torch.allclose(a.float(), b.float(), rtol=1e-6, atol=1e-7) for a, b in pairs)
