"""A model's sensitivities in one file, which the cache keeps for the next size or type."""

import json
import zipfile
from collections.abc import Iterable
from typing import IO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckpt_run.format.tiers import TieredLayout
from torchao_ckpt.solver.sums import Sensitivity

# A Hessian is kept as its diagonal, and the correlations above that in 16 bits.
_UNIT = 2**15 - 1
# Of each diagonal entry. It outweighs that rounding, and that of products in bfloat16.
_DAMPING = 0.005
_INDEX = "index.json"
_ENTRY_BYTES = 1000  # the headers of a weight's arrays


def saved_bytes(layouts: Iterable[TieredLayout], related_rows: Iterable[int]) -> int:
    between = sum(rows**2 + _ENTRY_BYTES for rows in related_rows)
    return between + sum(m.width * (m.width + 3) + 4 * m.rows + _ENTRY_BYTES for m in layouts)


def save(measured: Iterable[tuple[str, Sensitivity, str]], file: IO[bytes]) -> None:
    readers = {}
    with zipfile.ZipFile(file, "w") as archive:
        for number, (name, found, reader) in enumerate(measured):
            readers[name] = reader
            sizes, above = _packed(found.hessian)
            arrays = {"rows": found.rows.cpu().numpy(), "sizes": sizes, "above": above}
            if found.between_rows is not None:
                arrays["between"] = _packed(found.between_rows)[1]
            for part, array in arrays.items():
                with archive.open(f"{number}.{part}", "w", force_zip64=True) as entry:
                    np.save(entry, array)
        archive.writestr(_INDEX, json.dumps(readers))


class Saved:
    """`first_readers` has, for each weight that was measured, the first that reads its input."""

    def __init__(self, file: IO[bytes]) -> None:
        self._archive = zipfile.ZipFile(file)
        self.first_readers: dict[str, str] = json.loads(self._archive.read(_INDEX))
        self._numbers = {name: number for number, name in enumerate(self.first_readers)}

    def read(self, name: str) -> Sensitivity:
        rows, sizes, above = (self._array(name, part) for part in ("rows", "sizes", "above"))
        hessian, between = _correlations(above, len(sizes)).mul_(sizes).mul_(sizes[:, None]), None
        if f"{self._numbers[name]}.between" in self._archive.namelist():
            between = _correlations(self._array(name, "between"), len(rows))
        return Sensitivity(hessian, rows, between)

    def _array(self, name: str, part: str) -> Tensor:
        with self._archive.open(f"{self._numbers[name]}.{part}") as entry:
            return torch.from_numpy(np.lib.format.read_array(entry))


def _packed(products: Tensor) -> tuple[NDArray[np.float32], NDArray[np.int16]]:
    products = products.cpu()
    sizes = products.diagonal().sqrt()
    inverse = torch.where(sizes > 0, 1 / sizes, 0)
    products.mul_(inverse).mul_(inverse[:, None]).clamp_(-1, 1).mul_(_UNIT).round_()
    return sizes.numpy(), products.short().numpy()[_upper(len(sizes))]


def _correlations(above: Tensor, width: int) -> Tensor:
    half = torch.zeros(width, width, dtype=above.dtype)
    half.numpy()[_upper(width)] = above.numpy()
    return (half + half.T).div(_UNIT).fill_diagonal_(1 + _DAMPING)


def _upper(width: int) -> NDArray[np.bool_]:
    return ~np.tri(width, dtype=np.bool_)
